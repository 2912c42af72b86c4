package broker

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// salvage is the emptying of a queue that RetireType is about to delete. It treats the messages
// as a node would: one with no other copy becomes a dead letter, and the rest are dropped.
type salvage struct {
	began   time.Time
	lastOld atomic.Int64 // how long after that the last message came that was sent before it, or to this queue alone
	dropped atomic.Int64
	failure atomic.Pointer[error] // of a dead letter, or because the queue is wanted again
}

var errNoSuchQueue = errors.New("there is no such queue")

// salvageTopic empties a subscription's side queues on a topic, and last the queue itself, since that may still be sent to.
func (b *Broker) salvageTopic(ctx context.Context, main Queue, sides map[Queue]string) error {
	main.Ordered = b.profile.Features.Order // the roster does not say which it is
	for side := range sides {
		if err := b.salvageQueue(ctx, main, side); err != nil && !errors.Is(err, errNoSuchQueue) {
			return err
		}
	}
	err := b.salvageQueue(ctx, main, main)
	if errors.Is(err, errNoSuchQueue) && main.Ordered {
		main.Ordered = false
		err = b.salvageQueue(ctx, main, main)
	}
	if err != nil && !errors.Is(err, errNoSuchQueue) {
		return err
	}
	return b.checkUnwanted(ctx, main, time.Now())
}

// checkUnwanted fails if a build had come to take something from the queue by that time.
func (b *Broker) checkUnwanted(ctx context.Context, main Queue, at time.Time) error {
	view, err := b.roster.For(ctx, rosterQueueOf(main), at)
	if err != nil {
		return b.explain("reading", b.rosterBox(), err)
	}
	return b.checkUnwantedIn(view, main)
}

func (b *Broker) checkUnwantedIn(view *roster.View, main Queue) error {
	if wanted := view.Wanted(rosterQueueOf(main)); len(wanted) > 0 {
		return b.invalidf("a build takes %s from %s again, so the queue stays; to retire that too, stop the build first", describe(wanted[0]), main)
	}
	return nil
}

func (b *Broker) salvageQueue(ctx context.Context, main, source Queue) error {
	s := &salvage{began: time.Now()}
	var f *feed
	err := b.explain("finding", source, b.probe(ctx, source))
	if err == nil {
		f, err = b.startFeed(ctx, main, source, fetching{prefetch: spare}, s.deliver)
	}
	if errors.Is(err, ErrNotFound) || errors.Is(err, sentinel.ErrInvalid) && source.Ordered {
		return errNoSuchQueue
	} else if err != nil {
		return err
	}
	err = s.await(ctx, f)
	f.stop()
	finish(ctx, []*feed{f})
	if failure := s.failure.Load(); failure != nil {
		err = *failure
	}
	if count := s.dropped.Load(); count > 0 {
		f.log(slog.LevelWarn, "dropped the messages of a retired type", "count", count)
	}
	return b.explain("emptying", source, err)
}

// await returns nil once no old message has come for more than a deadline, in which a dead
// consumer's come too. No driver can say that a queue is empty, and its topic may still be in use.
func (s *salvage) await(ctx context.Context, f *feed) error {
	quiet, opened := f.broker.deadline+keepInterval(f.broker.deadline), time.Since(s.began)
	for time.Since(s.began)-max(opened, time.Duration(s.lastOld.Load())) < quiet {
		if err := wait.For(ctx, lookInterval); err != nil {
			return err
		} else if err := cmp.Or(s.failure.Load(), f.trouble.Load()); err != nil {
			return *err
		} else if err := f.broker.checkUnwantedIn(f.broker.roster.Latest(), f.queue); err != nil { // that build waits for this call
			return err
		}
	}
	return nil
}

func (s *salvage) deliver(ctx context.Context, h *hold) (err error) {
	f := h.session.feed
	if err = f.broker.checkUnwanted(ctx, f.queue, h.at); err != nil {
		s.failure.Store(&err)
		return err
	}
	e, _ := f.broker.read(&h.Delivery)
	isSole := e.only == f.queue.Name
	switch {
	case h.hasExpired(&e):
	case e.only == "" && !f.queue.ForHandler():
		s.dropped.Add(1)
	case isSole || e.only == "" && e.kind == "" && !f.isForAnother(e.Type):
		cause := &transport.RemoteError{Node: f.broker.nodeName(), Text: "type " + e.Type + " has been retired", Code: transport.CodeNoHandler}
		if err = h.bury(ctx, &e, f.queue.Name, cause); err != nil {
			s.failure.Store(&err)
		}
	}
	if isSole || h.waited() > time.Since(s.began) || h.Age <= 0 && e.kind != "" {
		s.lastOld.Store(int64(time.Since(s.began)))
	}
	return err
}

// isForAnother reports whether the handler of a feed's queue would pass over another program's message of a type.
func (f *feed) isForAnother(typ string) bool {
	own := validText(f.queue.handles())
	return slices.ContainsFunc(f.broker.roster.Latest().Known(f.rosterQueue()), func(c roster.Claim) bool {
		return c.Type == validText(typ) && c.Type != own && c.AliasOf != own
	})
}

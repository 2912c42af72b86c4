package mqtt

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/transport/broker"
)

// session is one consumer. It reads the queue's own session if that is temporary, or
// is ordered and it leads. Otherwise it reads a share, in a session that is made for it.
type session struct {
	driver   *driver
	declared broker.Queue
	queue    queue
	window   int
	roster   *roster // nil for a temporary queue

	source *conn
	ready  chan struct{} // closed once source is set

	ctx     context.Context // ends when it fails
	fail    context.CancelCauseFunc
	staying context.Context // ends at Close too, while what is being passed on still finishes
	leave   context.CancelFunc
	duties  sync.WaitGroup // which Close lets finish
	tasks   sync.WaitGroup

	receiving atomic.Bool // Receive is waiting
}

func (d *driver) Consume(ctx context.Context, q broker.Queue, c broker.Consumption) (broker.Session, error) {
	s := &session{driver: d, declared: q, queue: queueOf(q), window: min(c.MaxHeld, maxWindow) + d.config.Window, ready: make(chan struct{})}
	s.ctx, s.fail = context.WithCancelCause(context.Background())
	s.staying, s.leave = context.WithCancel(s.ctx)
	if err := s.start(ctx, c); err != nil {
		_ = s.Close(ctx, nil) // err says more
		return nil, err
	}
	s.tasks.Go(func() { // or a consumer with no room would learn only at its next Keep
		<-s.ctx.Done()
		c.Lose(func(any) bool { return true })
	})
	return s, nil
}

func (s *session) start(ctx context.Context, c broker.Consumption) (err error) {
	d, self := s.driver, newID()
	if s.declared.Temporary {
		held, err := d.holdTemporary(ctx, s.declared, s.window)
		if err == nil {
			err = held.restore(ctx)
		}
		if err == nil {
			s.consume(held)
		}
		return err
	}
	if err := d.find(ctx, s.queue); err != nil {
		return err
	}
	// The share's session comes before the entry, and subscribes after it. A leader that
	// forgets this member must end this connection, so no share is ever without an entry.
	if !s.declared.Ordered {
		share, err := d.connect(ctx, login{id: memberID(self), expiry: forever, window: s.window})
		if err != nil {
			return err
		}
		s.consume(share)
	}
	if s.roster, err = d.join(ctx, s.queue, self, c.Deadline); err != nil {
		return err
	}
	s.tasks.Go(func() { s.fail(s.roster.follow(s.ctx)) })
	if !s.declared.Ordered {
		if err := s.source.collect(ctx, s.queue.share()); err != nil {
			return err
		}
		s.duty(s.shareSurplus)
	}
	s.duty(s.lead)
	return nil
}

func (s *session) consume(source *conn) {
	s.source = source
	close(s.ready)
	s.duty(func() error { return s.saveStuck(source) })
	s.tasks.Go(func() {
		<-source.ctx.Done()
		s.fail(context.Cause(source.ctx))
	})
}

func (s *session) duty(work func() error) {
	s.duties.Go(func() {
		if err := work(); err != nil && s.staying.Err() == nil {
			s.fail(err)
		}
	})
}

func (s *session) Receive(ctx context.Context, limit int) ([]broker.Delivery, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	s.receiving.Store(true)
	defer s.receiving.Store(false)
	var batch []*arrival
	var err error
	select {
	case <-s.ready:
		batch, err = s.source.take(ctx, limit)
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err = cmp.Or(context.Cause(s.ctx), err); err != nil {
		return nil, err
	}
	deliveries := make([]broker.Delivery, len(batch))
	for i, a := range batch {
		deliveries[i] = deliveryOf(a)
	}
	return deliveries, nil
}

func (s *session) Ack(ctx context.Context, tokens []any) error {
	own := make([]*token, len(tokens))
	for i, t := range tokens {
		own[i] = t.(*token) //nolint:forcetypeassert // see deliveryOf
	}
	return ack(ctx, own)
}

func (s *session) Keep(ctx context.Context, _ []any) error {
	if s.ctx.Err() != nil || s.roster == nil { // the client's pings find a dead connection
		return context.Cause(s.ctx)
	}
	return s.roster.beat(ctx, !s.declared.Ordered && s.receiving.Load())
}

// Assure sends a heartbeat. The server publishes a silent member's will after more than its keep-alive.
func (s *session) Assure(ctx context.Context) (broker.Assurance, error) {
	a := broker.Assurance{Lasts: min(s.roster.deadline, keepAlive*time.Second), EndsWithConnection: true}
	return a, cmp.Or(s.roster.beat(ctx, false), context.Cause(s.ctx))
}

// Close leaves the roster last, so that the next leader finds the sessions free.
func (s *session) Close(ctx context.Context, _ []any) (err error) {
	defer context.AfterFunc(ctx, func() { s.fail(ctx.Err()) })()
	s.leave()
	s.duties.Wait()
	if s.source != nil {
		err = s.source.leave(ctx)
	}
	if s.roster != nil {
		err = errors.Join(err, s.roster.leave(ctx))
	}
	s.fail(nil)
	s.tasks.Wait()
	return err
}

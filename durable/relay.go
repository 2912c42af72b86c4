package durable

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

const (
	relayAtOnce  = 64 // from each queue, at first
	relayCrashes = 5  // with one message, before it is a dead letter

	// confirmLimit is how long Shutdown waits for the brokers to confirm what is on its way to them.
	confirmLimit = 2 * time.Second
)

// relay forwards the outbox. Only the head of each line is claimed, so each row
// can have a goroutine.
type relay struct {
	store *Store
	lanes lanes

	claiming, toBrokers       context.Context
	stopClaiming, stopBrokers context.CancelFunc
}

func newRelay(s *Store) *relay {
	r := &relay{store: s}
	r.lanes.relay, r.lanes.open, r.lanes.done = r, map[string]*source{}, make(chan struct{})
	r.claiming, r.stopClaiming = context.WithCancel(s.ctx)
	r.toBrokers, r.stopBrokers = context.WithCancel(s.ctx)
	return r
}

func (r *relay) start() {
	r.store.keeper.consume(r.sourceOf(outboxQueue))
	r.store.tasks.Go(func() { r.lanes.watch(r.claiming) })
}

// drain ends the store's claims. A row that an actor has stays leased until that actor settles it or gives
// it back, as each does before the system has stopped. A broker is closed whatever it has, so those are awaited here.
func (r *relay) drain(ctx context.Context) error {
	defer r.stopBrokers()
	k := &r.store.keeper
	k.stopClaiming()
	r.stopClaiming()
	<-r.lanes.done
	ctx, cancel := context.WithTimeout(ctx, confirmLimit)
	defer cancel()
	_ = k.await(ctx, func() bool { // what is not confirmed stays in the outbox
		for s := range k.sources {
			if strings.HasPrefix(s.wanted[0], carrierLane) && len(s.holds) > 0 {
				return false
			}
		}
		return true
	})
	return nil
}

func (r *relay) sourceOf(queue string) *source {
	parent, send := r.store.ctx, r.forward
	if queue == outboxQueue {
		send = r.sort
	} else if strings.HasPrefix(queue, carrierLane) {
		parent = r.toBrokers
	}
	return &source{wanted: []string{queue}, base: relayAtOnce, deliver: func(_ context.Context, h *hold) (transport.Held, error) {
		// A deadline, or the wait for its handlers would have the usual 10 s.
		ctx, cancel := context.WithTimeout(parent, century)
		r.store.tasks.Go(func() {
			defer cancel()
			c := r.consign(h)
			r.conclude(ctx, c, send(ctx, c))
		})
		return forwarding(cancel), nil
	}}
}

type forwarding context.CancelFunc

func (forwarding) Abandon()  {}
func (f forwarding) Revoke() { f() }

// consignment is a row that the relay has claimed.
type consignment struct {
	*hold
	conn       *router.System
	m          *transport.Message
	to         transport.Address
	isHopeless bool
	next       []row // which take its place
}

func (r *relay) consign(h *hold) *consignment {
	c := &consignment{hold: h, conn: r.store.attach.Load().conn, m: h.message()}
	c.to = *cmp.Or(h.stored.GetTarget().Address(), new(transport.Address))
	c.m.Redelivered = c.m.Redelivered || h.stored.GetMayHaveRun()
	return c
}

var errNotHere = errors.New("this node cannot relay it")

// open gives the message its Value. A codec or a handler in memory can kill its relay, and neither
// runs before this. So a row that is only being put in its lanes is not blamed for any death.
func (c *consignment) open() (err error) {
	if c.m.Value != nil {
		return nil
	} else if c.m.Crashes >= relayCrashes {
		c.isHopeless = true
		return fmt.Errorf("mailroom: %d relays died while they had the message", c.m.Crashes)
	}
	c.m.Value, err = c.conn.Types().Decode(&c.m.Payload)
	if c.m.Type != "" && errors.Is(err, actors.ErrNoHandler) { // another node may know it
		return fmt.Errorf("%w: %w", errNotHere, err)
	}
	c.isHopeless = err != nil
	return err
}

// forward sends a lane's row to its recipient.
func (r *relay) forward(ctx context.Context, c *consignment) error {
	if err := c.open(); err != nil {
		return err
	}
	var to *wire.Recipient
	if list := c.stored.GetRecipients(); len(list) > 0 {
		to = list[0]
	}
	if to.GetOnEveryNode() && !c.conn.IsClustered() {
		return fmt.Errorf("%w: %w: %q runs on every node of a cluster, and this has joined none", errNotHere, actors.ErrNoHandler, to.GetName())
	} else if to.GetKind() != wire.Recipient_COPY {
		return c.conn.Forward(ctx, c.to, c.m)
	}
	hasCarrier := false
	err := c.conn.ForwardCopy(ctx, c.to, c.m, func(carrier transport.Carrier) bool {
		matches := r.store.carrierName(carrier) == string(to.GetName())
		hasCarrier = hasCarrier || matches
		return matches
	})
	if !hasCarrier {
		return fmt.Errorf("%w: %w: the type has no AlsoTo %q", errNotHere, actors.ErrNoHandler, to.GetName())
	}
	return err
}

// conclude records how a try has ended.
func (r *relay) conclude(ctx context.Context, c *consignment, err error) {
	if c.stored.GetOptional() && errors.Is(err, actors.ErrNoHandler) && !errors.Is(err, errNotHere) {
		err = nil
	}
	// An operator can mend a broker's set-up, so that is no fault of the message.
	isHopeless := c.isHopeless || (errors.Is(err, actors.ErrInvalid) || errors.Is(err, actors.ErrTooLarge)) && !errors.Is(err, transport.ErrSetUp)
	queue := c.queue
	if queue != outboxQueue && errors.Is(err, actors.ErrOutcomeUnknown) && !c.stored.GetMayHaveRun() {
		r.markMayHaveRun(c)
	}
	switch retry, isRetry := errors.AsType[*router.RetryError](err); {
	case err == nil, isHopeless && r.deadLetter(ctx, c, err) == nil:
		c.report(outcome{ending: c.endingOf(transport.Result{}), next: c.next})
	case r.store.ctx.Err() != nil: // it is as if this node had died
	case isRetry:
		_, _ = c.Defer(ctx, retry.At, retry.Attempts)
	case ctx.Err() != nil || r.claiming.Err() != nil:
		_ = c.Release(ctx)
	case queue != outboxQueue && !strings.HasPrefix(queue, carrierLane): // the row's attempts are its handler's
		if c.to.Node != "" || errors.Is(err, errNotHere) { // or its lane's takers tell
			r.noteStall(c, err)
		}
		_, _ = c.Defer(ctx, time.Now().Add(time.Second), c.attempts)
	default:
		r.noteStall(c, err)
		const warnAt = 10
		if c.attempts == warnAt {
			r.store.log(slog.LevelWarn, "a message is waiting in the outbox", "id", c.m.ID(), "type", c.m.Type, "error", err)
		}
		_, _ = c.Defer(ctx, time.Now().Add(min(20*time.Millisecond<<min(c.attempts, 10), 5*time.Second)), c.attempts+1)
	}
}

// markMayHaveRun has a row's next try marked as redelivered.
func (r *relay) markMayHaveRun(c *consignment) {
	marked := proto.CloneOf(c.stored)
	marked.MayHaveRun = true
	r.store.keeper.later(func(t *txn) { t.run(`UPDATE @messages SET envelope = ? WHERE seq = ?`, encode(marked), c.seq) })
}

// noteStall keeps, for Health, a cause that will not pass by itself.
func (r *relay) noteStall(c *consignment, err error) {
	switch typ := c.m.Type; {
	case errors.Is(err, transport.ErrSetUp):
		err = fmt.Errorf("the outbox cannot relay a %q, and will try again: %w", typ, err)
	case errors.Is(err, errFewSubscribers):
		err = waitingf("the outbox has a %q that an earlier version wrote, and %w; start the others, or call StopCounting", typ, err)
	case errors.Is(err, actors.ErrNoHandler) || errors.Is(err, actors.ErrUnknownNode):
		err = waitingf("the outbox has a %q that nothing takes; start a build that does, or call RetireType with durable.Outbox: %w", typ, err)
	default:
		return
	}
	r.store.stalls.note(c.m.Type+"\x00"+c.queue, c.seq, err)
}

// deadLetter stores one, with the bytes that were written. If that fails, the row stays.
func (r *relay) deadLetter(ctx context.Context, c *consignment, cause error) error {
	m := c.m
	l := actors.DeadLetter{
		Serial: newID(), Actor: outboxQueue, Message: m.Payload, ID: m.ID(), Source: m.Source, Key: m.Key, Headers: m.Headers.Map(), Sender: m.Sender,
		Priority: m.Priority, Err: cause, Attempts: m.Attempts + 1, Time: time.Now(), To: &c.to,
	}
	unhandled := l // as its recipient would have made it
	unhandled.Actor, unhandled.Payload, unhandled.Attempts = c.to.Name, &m.Payload, 0
	err := c.conn.Letters().Prepare(ctx, &unhandled)
	if err == nil {
		err = letters{r.store}.put(ctx, []actors.DeadLetter{l}, c.fence, nil)
	}
	if err == nil {
		r.store.log(slog.LevelError, "dead letter", "actor", outboxQueue, "id", l.ID, "error", cause)
	}
	return err
}

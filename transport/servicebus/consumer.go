package servicebus

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"golang.org/x/sync/errgroup"

	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/clock"
	"github.com/mailroom/mailroom/transport/internal/locks"
)

// touch peeks past the end. That shows that the entity can be reached, and puts off its AutoDeleteOnIdle.
func touch(ctx context.Context, r reader) error {
	_, err := r.PeekMessages(ctx, 1, &azservicebus.PeekMessagesOptions{FromSequenceNumber: new(int64(math.MaxInt64 - 1))})
	return err
}

// each makes a call for every item, several at once, and returns their outcomes.
func each[T any](items []T, call func(T) error) []error {
	outcomes := make([]error, len(items))
	var calls errgroup.Group
	calls.SetLimit(32)
	for i, item := range items {
		calls.Go(func() error {
			outcomes[i] = call(item)
			return nil
		})
	}
	_ = calls.Wait() // none returns an error
	return outcomes
}

// consumer receives from an entity that has no sessions, where each message has its own lock.
type consumer struct {
	newReceiver func() (receiver, error)
	terms       locks.Terms
	clock       *clock.Clock
	lose        func(func(any) bool)

	mu      sync.Mutex
	current receiver
}

// locked is one delivery of a message.
type locked struct {
	locks.Lock
	from    *consumer
	message *azservicebus.ReceivedMessage
	acking  atomic.Bool
}

// stillLocked leaves out the messages that have been completed or lost.
func stillLocked(tokens []any) (held []*locked) {
	for _, token := range tokens {
		if l, ok := token.(*locked); ok && !l.HasEnded() {
			held = append(held, l)
		}
	}
	return held
}

func newConsumer(newReceiver func() (receiver, error), terms locks.Terms, service *clock.Clock, c broker.Consumption) (*consumer, error) {
	r, err := newReceiver()
	return &consumer{newReceiver: newReceiver, terms: terms, clock: service, lose: c.Lose, current: r}, err
}

func (s *consumer) receiver() receiver {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current
}

// replaceReceiver follows a failed receive, since the SDK would go on using a link that a
// busy service has detached. The locks outlast their link, and any receiver can use them.
func (s *consumer) replaceReceiver() error {
	next, err := s.newReceiver()
	if err != nil {
		return err
	}
	s.mu.Lock()
	old := s.current
	s.current = next
	s.mu.Unlock()
	_ = shut(old) // it has failed already
	return nil
}

// call makes a call with the current receiver. If that is replaced meanwhile, a failure is passing.
func (s *consumer) call(do func(receiver) error) error {
	r := s.receiver()
	err := do(r)
	switch {
	case isLockLost(err):
		return locks.ErrLost
	case err != nil && r != s.receiver():
		return passing(err)
	}
	return classifyCall(err)
}

// maxCredit limits what one call asks for. The credit that it does not use outlives
// it, and the SDK releases the messages which that brings before the next call.
const maxCredit = 100

func (s *consumer) Receive(ctx context.Context, limit int) ([]broker.Delivery, error) {
	messages, err := s.receiver().ReceiveMessages(ctx, min(limit, maxCredit), nil)
	switch {
	case len(messages) > 0:
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case err == nil: // as the SDK reports it; the next call shows if the connection has gone too
		return nil, cmp.Or(s.replaceReceiver(), passing(errors.New("the service has detached the link")))
	default:
		return nil, cmp.Or(s.replaceReceiver(), classifyCall(err))
	}
	deliveries := make([]broker.Delivery, len(messages))
	for i, m := range messages {
		l := &locked{from: s, message: m}
		l.Begin()
		deliveries[i] = deliveryOf(m, l, s.clock)
	}
	return deliveries, nil
}

// settle ends the locks that are still held. It passes over a lost one, whose message comes again by itself.
func (s *consumer) settle(tokens []any, do func(receiver, *azservicebus.ReceivedMessage) error) error {
	return gravest(each(stillLocked(tokens), func(l *locked) error {
		l.acking.Store(true)
		err := s.call(func(r receiver) error { return do(r, l.message) })
		if err != nil && !errors.Is(err, locks.ErrLost) {
			return err
		}
		l.End()
		return nil
	})...)
}

func (s *consumer) Ack(ctx context.Context, tokens []any) error {
	return s.settle(tokens, func(r receiver, m *azservicebus.ReceivedMessage) error { return r.CompleteMessage(ctx, m, nil) })
}

func (s *consumer) Keep(ctx context.Context, tokens []any) error {
	return locks.Renew(ctx, s.terms, stillLocked(tokens), s.renew, func(lost []*locked) {
		isLost := make(map[any]bool, len(lost))
		for _, l := range lost {
			isLost[l] = true
		}
		s.lose(func(token any) bool { return isLost[token] })
	})
}

func (s *consumer) renew(ctx context.Context, due []*locked) []error {
	return each(due, func(l *locked) error {
		err := s.call(func(r receiver) error { return r.RenewMessageLock(ctx, l.message, nil) })
		if errors.Is(err, locks.ErrLost) && l.acking.Load() { // its completion has overtaken the renewal
			l.End()
		}
		return err
	})
}

func (s *consumer) check(ctx context.Context) error {
	return s.call(func(r receiver) error { return touch(ctx, r) })
}

func (s *consumer) Close(ctx context.Context, tokens []any) error {
	return s.settle(tokens, func(r receiver, m *azservicebus.ReceivedMessage) error { return r.AbandonMessage(ctx, m, nil) })
}

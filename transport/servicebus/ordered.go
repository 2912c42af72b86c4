package servicebus

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/google/uuid"

	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/clock"
	"github.com/mailroom/mailroom/transport/internal/locks"
)

const (
	// maxBusyLanes limits the sessions that one consumer works on, and leaves the rest to others.
	maxBusyLanes = 128
	// maxLanes also counts those that have stalled. Each has a receive under way, and a
	// topic allows 5,000 of those over all its subscriptions.
	maxLanes = 1000
	// acceptors is how many sessions it asks for at once. One takes several round trips.
	acceptors = 4
)

// ordered receives from an entity that has sessions. Each session that it holds is a lane.
type ordered struct {
	broker.Consumption
	client client
	entity entity
	terms  locks.Terms
	clock  *clock.Clock
	probe  sessionReceiver // of a session with no messages, since the SDK cannot peek without one; only check uses it

	ctx      context.Context
	fail     context.CancelCauseFunc
	tasks    sync.WaitGroup
	slots    chan struct{} // has a token for each lane, and each that is being accepted
	places   chan struct{} // likewise, but not for a lane that has stalled
	wanted   chan struct{} // Receive is waiting
	ready    chan *inLane
	failures chan error // of the acceptors, for Receive

	mu    sync.Mutex
	lanes map[*lane]struct{}
}

// inLane is one delivery of a message.
type inLane struct {
	lane        *lane
	message     *azservicebus.ReceivedMessage
	isCompleted bool // only Ack uses it
}

func inLaneOf(token any) *inLane { return token.(*inLane) } //nolint:forcetypeassert // see Receive

func startOrdered(ctx context.Context, conn client, e entity, terms locks.Terms, service *clock.Clock, c broker.Consumption) (*ordered, error) {
	s := &ordered{
		Consumption: c, client: conn, entity: e, terms: terms, clock: service, lanes: map[*lane]struct{}{},
		slots:  make(chan struct{}, min(max(c.MaxHeld, c.Prefetch)+acceptors, maxLanes)),
		places: make(chan struct{}, min(c.Prefetch+acceptors, maxBusyLanes)),
		wanted: make(chan struct{}), ready: make(chan *inLane), failures: make(chan error),
	}
	if err := s.openProbe(ctx); err != nil {
		return nil, err
	}
	s.ctx, s.fail = context.WithCancelCause(context.Background())
	for range acceptors {
		s.tasks.Go(s.accept)
	}
	return s, nil
}

func (s *ordered) openProbe(ctx context.Context) error {
	probe, err := s.client.accept(ctx, s.entity, "mailroom-"+uuid.NewString())
	if err == nil {
		s.probe = probe
	}
	return err
}

// accept starts lanes, while there is a place for one and room for its messages.
func (s *ordered) accept() {
	for s.take(s.slots) && s.take(s.places) {
		select {
		case <-s.wanted:
		case <-s.ctx.Done():
			return
		}
		r, err := s.client.acceptNext(s.ctx, s.entity)
		if err == nil {
			s.tasks.Go(func() { s.runLane(r) })
			continue
		}
		<-s.places
		<-s.slots
		switch {
		case hasCode(err, azservicebus.CodeTimeout) || conditionOf(err) == "com.microsoft:session-cannot-be-locked":
		case !isBusy(err) && len(s.heldLanes()) == 0: // a new connection costs nothing
			s.fail(classify(err))
		default:
			select {
			case s.failures <- err:
			case <-s.ctx.Done():
			}
		}
	}
}

// take adds a token, and reports false if the consumer has ended.
func (s *ordered) take(tokens chan<- struct{}) bool {
	select {
	case tokens <- struct{}{}:
		return s.ctx.Err() == nil
	case <-s.ctx.Done():
		return false
	}
}

func (s *ordered) heldLanes() []*lane {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.lanes))
}

func (s *ordered) Receive(ctx context.Context, _ int) ([]broker.Delivery, error) {
	for {
		select {
		case s.wanted <- struct{}{}:
		case next := <-s.ready:
			if !next.lane.hasEnded() { // Lose may have been called for it before this call
				return []broker.Delivery{deliveryOf(next.message, next, s.clock)}, nil
			}
		case err := <-s.failures:
			return nil, passing(err)
		case <-s.ctx.Done():
			return nil, context.Cause(s.ctx)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Ack completes a lane's messages in turn, so that a failure leaves none to come again after a later one.
func (s *ordered) Ack(ctx context.Context, tokens []any) error {
	byLane := map[*lane][]*inLane{}
	for _, token := range tokens {
		if t := inLaneOf(token); !t.isCompleted {
			byLane[t.lane] = append(byLane[t.lane], t)
		}
	}
	return cmp.Or(each(slices.Collect(maps.Keys(byLane)), func(l *lane) error {
		for _, t := range byLane[l] {
			if l.hasEnded() {
				break
			} else if err := l.receiver.CompleteMessage(ctx, t.message, nil); err != nil {
				return l.failed(err)
			}
			t.isCompleted = true
			l.release()
		}
		return nil
	})...)
}

// Keep renews the sessions, whose locks cover their messages.
func (s *ordered) Keep(ctx context.Context, _ []any) error {
	if s.ctx.Err() != nil {
		return context.Cause(s.ctx)
	}
	renew := func(ctx context.Context, due []*lane) []error {
		return each(due, func(l *lane) error { return l.failed(l.receiver.RenewSessionLock(ctx, nil)) })
	}
	return locks.Renew(ctx, s.terms, s.heldLanes(), renew, func(lost []*lane) {
		for _, l := range lost {
			l.end()
		}
	})
}

// check replaces a probe that has lost its lock or its link, which says nothing of the lanes.
func (s *ordered) check(ctx context.Context) error {
	err := s.probe.RenewSessionLock(ctx, nil)
	if err == nil {
		err = touch(ctx, s.probe)
	}
	if err != nil && !isBusy(err) {
		old := s.probe
		err = s.openProbe(ctx)
		if err == nil {
			_ = shut(old) // it holds no message
		}
	}
	return classifyCall(err)
}

// Close abandons nothing. Closing a session gives its messages back in order, with no delivery counted.
func (s *ordered) Close(context.Context, []any) error {
	s.fail(nil)
	s.tasks.Wait()
	return nil
}

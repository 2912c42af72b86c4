package mailbox

import (
	"context"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// park is a key, or a serial mailbox, that waits for a dead letter to be replayed or
// discarded. The letter can be seen a moment before its message has ended.
type park[T any] struct {
	place       slot[T] // where a replay goes; its ticket is nil until the message has ended
	isDiscarded bool
}

func (m *Mailbox[T]) expectPark(serial string) {
	x := m.extras()
	if x.parks == nil {
		x.parks = map[string]*park[T]{}
	}
	x.parks[serial] = new(park[T])
}

// park is conclude, except that the message's key or line stays held.
func (m *Mailbox[T]) park(s *slot[T], o outcome, serial string) {
	p := m.more.parks[serial]
	p.place = slot[T]{meta: s.meta, lane: s.lane, rank: s.rank, at: s.at, ticket: &Ticket{dedupKey: s.ticket.dedupKey}}
	m.holdLine(&p.place)
	m.stopRunning(s.ticket, s.lane)
	m.size--
	m.finish(s.ticket, nil, true, o)
	p.isDiscarded = p.isDiscarded || s.hasMoved()
	m.liftIfDiscarded(serial)
}

// Unpark lets the messages behind a letter go on.
func (m *Mailbox[T]) Unpark(serial string) {
	m.mu.Lock()
	defer m.unlockAndAct()
	if p := m.extras().parks[serial]; p != nil {
		p.isDiscarded = true
		m.liftIfDiscarded(serial)
	}
}

func (m *Mailbox[T]) liftIfDiscarded(serial string) {
	if p := m.more.parks[serial]; p.isDiscarded && p.place.ticket != nil {
		delete(m.more.parks, serial)
		m.freeLine(p.place.ticket)
		m.hasChanged = true
		if l := p.place.lane; l != nil && !m.state.IsClosed {
			m.leaveLane(l, true)
		}
	}
}

// Replay sends a dead letter's message again. That of a park takes the park's place, with or
// without room, since the messages behind it may have taken all there is.
//
// One that a store or broker brought is taken only if it is parked here, since otherwise it should go
// back there. Replay then waits until it is settled again, and the letter should stay until then.
func (m *Mailbox[T]) Replay(ctx context.Context, serial string, value any, a Arrival, isCarried bool) (isTaken bool, err error) {
	msg, err := m.Cast(value)
	if err != nil {
		return true, err
	}
	a.IsRepeat, a.Ticket.IsKept = true, true
	if m.hasFlows {
		if err := m.findKeys(msg, &a); err != nil {
			return true, err
		}
	}
	result := make(settlement, 1)
	if isCarried {
		a.Ticket.Sink, a.Ticket.Carried = result, new(Carried)
	}
	switch isTaken = m.takePark(serial, msg, &a); {
	case isTaken && isCarried:
		return true, result.await(ctx)
	case isTaken || isCarried:
		return isTaken, nil
	}
	room, err := m.Post(msg, &a)
	if room != nil {
		err = room.Result(ctx)
	}
	return true, err
}

func (m *Mailbox[T]) takePark(serial string, msg T, a *Arrival) bool {
	m.mu.Lock()
	defer m.unlockAndAct()
	x := m.extras()
	for x.parks[serial] != nil && x.parks[serial].place.ticket == nil {
		x.settled.Wait()
	}
	p := x.parks[serial]
	if p == nil || !m.state.admits(a.From, false) {
		a.IsForced = len(x.parks) > 0 // parked keys may hold all the room, and wait for a later letter
		return false
	}
	delete(x.parks, serial)
	s := p.place
	if s.meta.IsKept() {
		a.Meta = a.Meta.WithOrigin(s.meta.Origin(), nil) // which knows where its next letter goes
	}
	a.Meta = a.Meta.WithLease(s.meta.Lease())
	a.Ticket.holdsLine, a.Ticket.dedupKey = s.ticket.holdsLine, s.ticket.dedupKey
	s.msg, s.meta, s.ticket = msg, a.Meta, a.Ticket
	m.claim(m.track(&s), true)
	m.ledger.Accepted++
	m.size++
	if m.hasFlows {
		m.joinFlows(s.ticket, &a.keys)
		m.countLoad(s.ticket.flow, 1)
	}
	m.hasChanged = true
	m.makeReady(&s, false)
	return true
}

// settlement is a sink that only passes on whether its message was settled.
type settlement chan error

func (s settlement) Settle(context.Context, message.Outcome) error     { s <- nil; return nil }
func (s settlement) Release(context.Context) error                     { s <- sentinel.ErrStopped; return nil }
func (settlement) Defer(context.Context, time.Time, int) (bool, error) { return false, nil }
func (settlement) IsInstant() bool                                     { return true }

func (s settlement) await(ctx context.Context) error {
	select {
	case err := <-s:
		return err
	case <-ctx.Done():
		return fmt.Errorf("%w: its handler has it, and the letter stays: %w", sentinel.ErrOutcomeUnknown, ctx.Err())
	}
}

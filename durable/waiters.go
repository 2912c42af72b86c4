package durable

import (
	"context"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/internal/wire"
)

// eagerFor is how long a waiter's ticket is looked up whenever another node has stored a result. After that, only at each poll.
const eagerFor = 2 * time.Second

// waiters is the senders that wait for outcomes. The keeper tells each of its own as it records
// that. One goroutine looks for those that other nodes have recorded, with one query for many.
type waiters struct {
	store *Store
	wake  chan struct{}

	mu       sync.Mutex
	byTicket map[string]map[*waiter]struct{}
	count    uint64 // of those that have ever waited
}

type waiter struct {
	number uint64
	since  time.Time
	told   chan *wire.Ending // nil if the store has nothing under its ticket
}

// await goes on through an outage, for as long as ctx lasts.
func (w *waiters) await(ctx context.Context, ticket []byte) (*wire.Ending, error) {
	w.mu.Lock()
	w.count++
	one := &waiter{w.count, time.Now(), make(chan *wire.Ending, 1)}
	if w.byTicket[string(ticket)] == nil {
		w.byTicket[string(ticket)] = map[*waiter]struct{}{}
	}
	w.byTicket[string(ticket)][one] = struct{}{}
	w.mu.Unlock()
	wait.Poke(w.wake)
	var err error
	select {
	case ending := <-one.told:
		if ending == nil {
			return nil, ErrUnknownFuture
		}
		return ending, nil
	case <-ctx.Done():
		err = ctx.Err()
	case <-w.store.ctx.Done():
		err = errClosed
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.remove(ticket, one)
	return nil, err
}

func (w *waiters) remove(ticket []byte, one *waiter) {
	if delete(w.byTicket[string(ticket)], one); len(w.byTicket[string(ticket)]) == 0 {
		delete(w.byTicket, string(ticket))
	}
}

// soFar returns the number of the latest waiter. What is found out from now on is news for those up to it, while
// a later one may wait for another use of the same ID.
func (w *waiters) soFar() uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.count
}

func (w *waiters) tell(ticket []byte, ending *wire.Ending, upTo uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for one := range w.byTicket[string(ticket)] {
		if one.number <= upTo {
			w.remove(ticket, one)
			one.told <- ending
		}
	}
}

func (w *waiters) run() {
	poll := time.NewTicker(pollEvery)
	defer poll.Stop()
	for {
		isPoll := false
		select {
		case <-w.wake:
		case <-poll.C:
			isPoll = true
		case <-w.store.ctx.Done():
			return
		}
		var tickets []any
		w.mu.Lock()
		now, upTo := time.Now(), w.count
		for ticket, all := range w.byTicket {
			for one := range all {
				if isPoll || now.Sub(one.since) < eagerFor {
					tickets = append(tickets, []byte(ticket))
					break
				}
			}
		}
		w.mu.Unlock()
		for ; len(tickets) > 0; tickets = tickets[min(len(tickets), maxLookup):] {
			w.lookUp(tickets[:min(len(tickets), maxLookup)], upTo)
		}
	}
}

func (w *waiters) lookUp(tickets []any, upTo uint64) {
	ctx, cancel := context.WithTimeout(w.store.ctx, writeLimit)
	defer cancel()
	found, err := w.store.progressOf(ctx, tickets)
	for i := 0; i < len(tickets) && err == nil; i++ { // or the next poll will try again
		ticket, _ := tickets[i].([]byte)
		if p, isKnown := found[string(ticket)]; !isKnown || p.ending != nil {
			w.tell(ticket, p.ending, upTo)
		}
	}
}

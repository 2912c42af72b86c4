package durable

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/internal/wire"
)

// waiters is the senders that wait for outcomes. The keeper tells each of its own as it records
// that. One goroutine reads the results that other nodes have stored. It looks a ticket up only if it may have missed its result, and at each poll.
type waiters struct {
	store *Store
	wake  chan struct{}
	since snapshot // its goroutine's own

	mu       sync.Mutex
	byTicket map[string][]*waiter
	fresh    []string // the tickets that are to be looked up
	count    uint64   // of those that have ever waited
}

type waiter struct {
	ticket    string
	number    uint64            // unborn until its message is stored
	hasMissed bool              // a result came before that
	told      chan *wire.Ending // nil if the store has nothing under its ticket
}

const unborn = math.MaxUint64

// expect comes before a message is stored, so that no result can pass unseen, and its ticket need not be looked up.
func (w *waiters) expect(ticket []byte) *waiter {
	one := &waiter{ticket: string(ticket), number: unborn, told: make(chan *wire.Ending, 1)}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.byTicket[one.ticket] = append(w.byTicket[one.ticket], one)
	return one
}

// begin follows once the store has the ticket. mayHaveEnded says that its result may be older than the waiter.
func (w *waiters) begin(one *waiter, mayHaveEnded bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.count++
	if one.number = w.count; mayHaveEnded || one.hasMissed {
		w.lookUp(one.ticket)
	}
}

// await goes on through an outage, for as long as ctx lasts.
func (w *waiters) await(ctx context.Context, ticket []byte) (*wire.Ending, error) {
	one := w.expect(ticket)
	w.begin(one, true)
	return w.awaitBegun(ctx, one)
}

func (w *waiters) awaitBegun(ctx context.Context, one *waiter) (*wire.Ending, error) {
	select {
	case ending := <-one.told:
		if ending == nil {
			return nil, ErrUnknownFuture
		}
		return ending, nil
	case <-ctx.Done():
		w.giveUp(one)
		return nil, ctx.Err()
	case <-w.store.ctx.Done():
		w.giveUp(one)
		return nil, errClosed
	}
}

func (w *waiters) giveUp(one *waiter) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.removeIf(one.ticket, func(other *waiter) bool { return other == one })
}

func (w *waiters) removeIf(ticket string, leaves func(*waiter) bool) {
	if w.byTicket[ticket] = slices.DeleteFunc(w.byTicket[ticket], leaves); len(w.byTicket[ticket]) == 0 {
		delete(w.byTicket, ticket)
	}
}

// soFar returns the number of the latest waiter. What is found out from now on is news for those up to it, while
// a later one may wait for another use of the same ID.
func (w *waiters) soFar() uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.count
}

// tell answers the waiters up to a number, and has the ticket looked up for the others.
func (w *waiters) tell(ticket []byte, ending *wire.Ending, upTo uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.removeIf(string(ticket), func(one *waiter) bool {
		switch {
		case one.number <= upTo:
			one.told <- ending
		case one.number == unborn:
			one.hasMissed = true
		default:
			w.lookUp(one.ticket)
		}
		return one.number <= upTo
	})
}

// recheck has a ticket looked up, if it has waiters.
func (w *waiters) recheck(ticket []byte) { w.tell(ticket, nil, 0) }

// lookUp needs the lock.
func (w *waiters) lookUp(ticket string) {
	w.fresh = append(w.fresh, ticket)
	wait.Poke(w.wake)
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
		w.mu.Lock()
		tickets, upTo, isAnyWaiting := w.fresh, w.count, len(w.byTicket) > 0
		if w.fresh = nil; isPoll || !w.since.isTaken() && !w.store.dialect.OneWriter {
			tickets = slices.Collect(maps.Keys(w.byTicket))
		}
		tickets = slices.DeleteFunc(tickets, func(ticket string) bool { return w.byTicket[ticket] == nil })
		w.mu.Unlock()
		if !isAnyWaiting {
			w.since = snapshot{} // or its next read would be of all that has been stored meanwhile
		} else if err := w.look(tickets, upTo); err != nil { // the next poll will try again
			w.since = snapshot{}
		}
	}
}

// look tells the waiters up to a number what has become of some tickets, and of any whose results are new.
func (w *waiters) look(tickets []string, upTo uint64) error {
	ctx, cancel := context.WithTimeout(w.store.ctx, writeLimit)
	defer cancel()
	found := progressByTicket{}
	lookUp := func(ask func(query, func(scanner))) {
		for chunk := range slices.Chunk(tickets, maxLookup) {
			ask(selectProgress(chunk), found.collect)
		}
	}
	var err error
	if w.store.dialect.OneWriter {
		lookUp(func(q query, each func(scanner)) { err = cmp.Or(err, w.store.read(ctx, q.text, q.args, each)) })
	} else {
		err = w.lookAtNews(ctx, upTo, lookUp)
	}
	for i := 0; i < len(tickets) && err == nil; i++ {
		if p, isKnown := found[tickets[i]]; !isKnown || p.ending != nil {
			w.tell([]byte(tickets[i]), p.ending, upTo)
		}
	}
	return err
}

// lookAtNews reads the results that have been stored since it last did, and makes some more queries in the same round trip.
func (w *waiters) lookAtNews(ctx context.Context, upTo uint64, more func(ask func(query, func(scanner)))) error {
	reader := writer{store: w.store}
	defer reader.release()
	var last *txn
	err := reader.transact(ctx, func(t *txn) {
		last = t
		if more(t.send); !w.since.isTaken() {
			return
		}
		// Most are for other nodes, so a long one is left to a look at its ticket.
		t.send(writtenSince(w.since, `id, length(ending) <= 512 AS is_short, CASE WHEN length(ending) <= 512 THEN ending END AS ending`, `@results`, sqlf(`1 = 1`)), func(scan scanner) {
			var ticket, ending []byte
			var isShort bool
			if scan(&ticket, &isShort, &ending); !w.has(ticket) {
				return
			} else if isShort {
				w.tell(ticket, decodeEnding(ending), upTo)
			} else {
				w.recheck(ticket)
			}
		})
	})
	if err == nil {
		w.since = last.snapshot
	}
	return err
}

func (w *waiters) has(ticket []byte) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.byTicket[string(ticket)] != nil
}

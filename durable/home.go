package durable

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
)

// home is one node's claim to be the one that runs an Entities. An entity keeps its state between
// messages, which is right only if it has had them all.
//
// The owner has a lease on a row of homes for the Entities' name, and on one for each queue that it takes. It keeps
// them until its entities have stopped: as it stops, or because a node that takes another queue has asked for a turn.
type home struct {
	store    *Store
	name     string // of its first row
	holder   int64
	entities transport.Consumer
	wake     chan struct{}

	// Guarded by the keeper's lock:
	queues   []string
	stay     *transport.Lease // nil while it has no rows
	isClosed bool

	// Its goroutine's own:
	term      *transport.Term
	renewedAt time.Time
	held      int // how many of the queues it has the rows of
}

func newHome(s *Store, name string, entities transport.Consumer) *home {
	return &home{store: s, name: "entities:" + name, holder: 1 + rand.Int64N(1<<62), entities: entities, wake: make(chan struct{}, 1)}
}

// turnRow names the row with which a node asks for a turn.
func (h *home) turnRow() string { return "wants:" + h.name }

// isHere reports whether its messages may be claimed. It needs the keeper's lock.
func (h *home) isHere() bool { return h.stay != nil && h.stay.IsHeld() }

func (h *home) renewEvery() time.Duration { return min(h.store.lease/4, time.Second) }

// setQueues is called before their sources start.
func (h *home) setQueues(queues []string) {
	k := &h.store.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	if h.queues == nil && queues != nil && !h.isClosed {
		k.homes[h] = struct{}{}
		h.store.tasks.Go(h.run)
	}
	h.queues = slices.Compact(slices.Sorted(slices.Values(slices.Concat(h.queues, queues))))
	wait.Poke(h.wake)
}

// close is called once the Entities has stopped. It needs the keeper's lock.
func (h *home) close() {
	h.isClosed = true
	wait.Poke(h.wake)
}

func (h *home) run() {
	k, ticker := &h.store.keeper, time.NewTicker(min(pollEvery, h.renewEvery()))
	defer ticker.Stop()
	for h.store.ctx.Err() == nil {
		k.mu.Lock()
		queues, stay, isClosed := h.queues, h.stay, h.isClosed
		k.mu.Unlock()
		if isClosed && stay != nil {
			stay.GiveUp()
		}
		switch {
		case stay != nil && stay.IsFree():
			h.leave(true)
		case isClosed || stay.HasLapsed(): // if a handler is stuck, the next owner waits out the lease
			h.leave(false)
		default:
			h.step(queues, stay)
		}
		if isClosed {
			k.mu.Lock()
			defer k.mu.Unlock()
			delete(k.homes, h)
			broadcast(&k.changed)
			return
		}
		select {
		case <-ticker.C:
		case <-h.wake:
		case <-h.store.ctx.Done():
		}
	}
	h.leave(false)
}

// leave ends the stay, if there is one, and stops any entities that are left.
func (h *home) leave(releasesRows bool) {
	if h.term == nil {
		return
	}
	h.term.End()
	h.term = nil
	h.setStay(nil)
	h.entities.Rebalance()
	if releasesRows { // if that fails, they lapse
		ctx, cancel := context.WithTimeout(h.store.ctx, h.store.lease)
		defer cancel()
		_ = h.store.do(ctx, func(t *txn) { t.run(`UPDATE @homes SET expires = 0 WHERE holder = ?`, h.holder) })
	}
}

func (h *home) setStay(stay *transport.Lease) {
	k := &h.store.keeper
	k.mu.Lock()
	h.stay = stay
	k.mu.Unlock()
	k.hear()
}

// step renews the lease, takes it, or asks for a turn, whichever is due. After a failure it is tried again.
func (h *home) step(queues []string, stay *transport.Lease) {
	asked, term := time.Now(), h.store.lease-h.store.lease/10
	limit := asked.Add(term)
	if stay != nil {
		if asked.Sub(h.renewedAt) < h.renewEvery() && h.held == len(queues) {
			return
		}
		limit = h.renewedAt.Add(term)
	}
	ctx, cancel := context.WithDeadline(h.store.ctx, limit)
	defer cancel()
	if stay == nil && !h.hasCauseToWrite(ctx, queues) {
		return
	}
	var seen sighting
	var epoch micros
	err := h.store.do(ctx, func(t *txn) {
		seen, epoch = h.look(queues, t.query), t.now
		switch {
		case seen.isWaiting:
			h.take(t, []string{h.turnRow()}, 4*h.renewEvery())
		case !seen.hasRival && (stay != nil || !seen.isWanted):
			seen.hasRival = !h.take(t, append([]string{h.name}, queues...), h.store.lease)
			t.run(`DELETE FROM @homes WHERE queue = ? AND holder = ?`, h.turnRow(), h.holder)
		}
	})
	switch {
	case err != nil || stay == nil && (seen.hasRival || seen.isWanted):
	case stay == nil:
		h.term, h.renewedAt, h.held = transport.NewTerm(asked.Add(term)), asked, len(queues)
		h.setStay(transport.NewLease(uint64(epoch), h.term, func() { wait.Poke(h.wake) })) //nolint:gosec // it is a time after 1970
	case seen.hasRival || !h.term.Renew(asked.Add(term)):
		h.leave(false)
	default:
		if h.renewedAt, h.held = asked, len(queues); seen.isWanted {
			stay.GiveUp()
			h.entities.Rebalance()
		}
	}
}

func (h *home) hasCauseToWrite(ctx context.Context, queues []string) bool {
	var err error
	seen := h.look(queues, func(query string, args []any, each func(scanner)) {
		if err == nil {
			err = h.store.read(ctx, query, args, each)
		}
	})
	return err == nil && (seen.isWaiting || !seen.hasRival && !seen.isWanted)
}

// sighting is what the other nodes have of a home.
type sighting struct {
	hasRival  bool // one has a row that this node needs
	isWaiting bool // and messages wait in a queue that it does not take
	isWanted  bool // one has asked for a turn
}

func (h *home) look(queues []string, query func(string, []any, func(scanner))) (seen sighting) {
	args := []any{h.holder, h.name, h.turnRow()}
	for _, queue := range queues {
		args = append(args, queue)
	}
	var taken []string
	query(`SELECT queue FROM @homes WHERE holder <> ? AND expires > {now} AND queue IN (?, ?`+strings.Repeat(", ?", len(queues))+`)`, args, collect(&taken))
	for _, row := range taken {
		seen.isWanted, seen.hasRival = seen.isWanted || row == h.turnRow(), seen.hasRival || row != h.turnRow()
	}
	for _, queue := range queues {
		if seen.hasRival && !seen.isWaiting && !slices.Contains(taken, queue) {
			query(`SELECT `+anySuspect+` OR EXISTS (SELECT 1 FROM @messages WHERE queue = ? AND state = 4)`, []any{queue, queue}, func(scan scanner) { scan(&seen.isWaiting) })
		}
	}
	return seen
}

// take reports whether it has all the rows.
func (h *home) take(t *txn, names []string, d time.Duration) bool {
	rows, taken := make([][]any, len(names)), 0
	for i, name := range names {
		rows[i] = []any{name}
	}
	t.forRows([]column{{"queue", text}}, rows, `INSERT INTO @homes AS old (queue, holder, expires) SELECT queue, CAST(? AS BIGINT), {now} + ? FROM {rows} WHERE 1 = 1
		ON CONFLICT (queue) DO UPDATE SET holder = excluded.holder, expires = excluded.expires WHERE old.holder = excluded.holder OR old.expires <= {now} RETURNING 1`,
		[]any{h.holder, d.Microseconds()}, func(scanner) { taken++ })
	t.flush()
	return taken == len(names)
}

// Lease implements transport.LeasedReceipt.
func (h *hold) Lease(string) *transport.Lease { return h.stay }

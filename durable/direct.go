package durable

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// A request dies with its asker, so one for a durable entity of the asker's own node needs no row, and one commit in place of two.
// It is direct: a hold like any other, but that the node's session stands for its lease, and that its ID is recorded with its effect.
//
// It runs only if nothing of its key is ahead of it in the store; see [checker]. At any doubt before its commit it is dropped,
// and its asker stores it after all. A cell has either direct holds or rows, so no row builds on a state that is then dropped.

// asker is the sender of a direct request. The keeper's lock guards it until done is closed.
type asker struct {
	isChecked  bool
	hasGivenUp bool
	done       chan struct{}
	result     *wire.Ending // nil if it has had no effect, unless isInDoubt
	isInDoubt  bool         // its commit was cut short
	letterErr  error        // why its dead letter is not known to be stored
}

// fence is that of the direct holds which begin under the pass. See ifHeld.
func (p pass) fence() fence { return fence{-p.id, p.generation} }

// takeDirect returns nil if the parcel must be stored. If an earlier direct request has its ID, it first waits for that.
func (k *keeper) takeDirect(ctx context.Context, p *parcel, ticket []byte) *hold {
	if p.want() != transport.Reply || !p.keyed() || p.isForLater() || p.hasOwnID != p.dedup {
		return nil
	}
	queue := handlerPrefix + p.stored.GetEnvelope().GetType()
	h := &hold{queue: queue, priority: p.priority(), key: p.keyHash(), flow: p.flowHash(), ticket: ticket, stored: p.stored, body: p.body}
	k.mu.Lock()
	first := k.direct[string(ticket)]
	for s := range k.sources {
		if first == nil && s.takesDirect(h) && !k.store.waiters.has(ticket) {
			s.addDirect(h)
			break
		}
	}
	k.mu.Unlock()
	if first != nil {
		select {
		case <-first.done:
		case <-ctx.Done():
		case <-k.store.ctx.Done():
		}
	}
	if h.asker == nil {
		return nil
	}
	wait.Poke(k.checker.wake)
	return h
}

// takesDirect needs the keeper's lock.
func (s *source) takesDirect(h *hold) bool {
	k := s.keeper
	if s.set == nil || !s.serves(h.queue, h.key) || s.hasSuspects || !s.hasRoomFor(h) || k.session.doubtful != nil || k.hasLapsed() || len(k.checker.waiting) >= maxBatch {
		return false
	}
	c := s.cells[h.key]
	hasRoom := c == nil || len(c.holds) == 0 || c.holds[0].isDirect() && !c.isCut && len(c.holds) < s.mayRun()
	return hasRoom && !s.lines.hasRows(h.key) && s.tenure.shards[shardOf(h.key)].lease != nil
}

// addDirect needs the keeper's lock.
func (s *source) addDirect(h *hold) {
	k, c := s.keeper, s.cells[h.key]
	if c == nil || len(c.holds) == 0 {
		c, h.fence = &cell{isUnread: true}, k.session.fence()
		s.cells[h.key] = c
	} else {
		h.fence = c.holds[0].fence // so that all of them commit, or none
	}
	h.source, h.id, h.asker, h.stay = s, -randomID(), &asker{done: make(chan struct{})}, s.tenure.shards[shardOf(h.key)].lease
	h.cell, c.holds, h.isInLine, h.claimedAt = c, append(c.holds, h), true, time.Now()
	h.accepted = h.claimedAt
	s.lines.startAlone(h.key)
	s.keep(h)
	k.direct[string(h.ticket)], k.checker.waiting = h.asker, append(k.checker.waiting, h)
}

// awaitDirect returns nil and no error if the request must be stored after all.
func (k *keeper) awaitDirect(ctx context.Context, h *hold) (*wire.Ending, error) {
	a, why := h.asker, errClosed
	select {
	case <-a.done:
		// A repeat would find a success by its ID, but not a letter.
		if a.isInDoubt && !h.stored.GetHasOwnId() || errors.Is(a.letterErr, actors.ErrOutcomeUnknown) {
			return nil, fmt.Errorf("%w: %w: the request's commit was cut short", actors.ErrOutcomeUnknown, ErrUnavailable)
		}
		return a.result, nil
	case <-ctx.Done():
		why = ctx.Err()
	case <-k.store.ctx.Done():
	}
	k.mu.Lock()
	held := h.held
	if a.hasGivenUp = true; !a.isChecked {
		h.drop()
		broadcast(&k.changed)
	}
	k.mu.Unlock()
	if held != nil {
		held.Abandon()
	}
	return nil, errGaveUp(why)
}

// retryDirect leaves the next attempt to the mailbox, unless the request's letter could not be stored. It reports whether it has taken the request back.
func (h *hold) retryDirect() (isTaken bool) {
	k := h.source.keeper
	k.mu.Lock()
	h.effect, isTaken = nil, h.asker.letterErr != nil
	k.mu.Unlock()
	if isTaken {
		h.report(outcome{})
	}
	return isTaken
}

var errStaleRequest = fmt.Errorf("%w: the request failed on a state that is not the entity's, so it will run again", ErrUnavailable)

// writeLetter fails where the letter of a row would be passed over, since no row would bring the request again.
func (h *hold) writeLetter(ctx context.Context, w *write) error {
	k, store := h.source.keeper, w.work
	var valid map[fence]bool
	w.isFenced, w.work = true, func(t *txn) {
		k.mu.Lock()
		isVoid := h.cell.isVoid
		k.mu.Unlock()
		if valid = map[fence]bool{}; !isVoid {
			t.findSessionFence(valid)
			store(t)
		}
	}
	err := k.store.write(ctx, w)
	if err == nil && !valid[h.fence] {
		err = errStaleRequest
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	h.asker.letterErr = err
	return err
}

// dropDirect ends a direct hold whose outcome is not to be committed, with any that build on it. It needs the keeper's lock.
func (o outcome) dropDirect() {
	if o.hold.cell.void(); o.isDeadLetter { // it has had no effect, and must not fail again
		o.hold.asker.result = o.ending.result
	}
	o.hold.drop()
}

// recordDirect writes the IDs of the direct requests that have succeeded. The transaction fails if another has
// recorded one since it was checked. Once it has run, their fence is among the valid, unless it is stale.
func (t *txn) recordDirect(outcomes []outcome, valid map[fence]bool) {
	var ids [][]any
	hasAny := false
	for _, o := range outcomes {
		if h := o.hold; h.isDirect() {
			if hasAny = true; o.ending.ticket != nil {
				ids = append(ids, []any{h.seq, h.lease, h.ticket, t.store.dedupWindow.Microseconds()})
			}
		}
	}
	if ids != nil {
		t.beImpatient()
		t.forRows([]column{{"seq", number}, {"lease", number}, {"id", blob}, {"keep", number}}, ids,
			`INSERT INTO @seen (id, expires) SELECT id, {now} + keep`+ifHeld+` ORDER BY id`, nil, nil)
	}
	if hasAny {
		t.findSessionFence(valid)
	}
}

func (t *txn) findSessionFence(into map[fence]bool) {
	t.ask(`SELECT -id, generation FROM @sessions WHERE id = ?`, []any{t.claims.id}, noteFences(into))
}

// parkDirect gives a direct request the row that holds its key, and returns its seq, or 0 if its fence is stale.
func (t *txn) parkDirect(h *hold, ticket []byte) (seq int64) {
	t.forRows([]column{{"seq", number}, {"lease", number}}, [][]any{{h.seq, h.lease}},
		insertRows+`SELECT ?, 7, CAST(? AS INTEGER), CAST(? AS BIGINT), CAST(? AS BIGINT), CAST(? AS {bytes}), {now}, 0, 0, CAST(? AS {bytes}), CAST(? AS {bytes})`+ifHeld+` RETURNING seq`,
		[]any{h.queue, h.priority, h.key, h.flow, ticket, encode(h.stored), orNull(h.body)}, func(scan scanner) { scan(&seq) })
	t.flush()
	return seq
}

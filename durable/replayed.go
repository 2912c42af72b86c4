package durable

import (
	"context"

	"github.com/mailroom/mailroom/internal/wire"
)

// A command's failure frees its ID, so its sender may have sent it again by the time that its dead letter is replayed.
// A replay is therefore stored with no regard to its ID, and takes that back when it reaches its entity. Its row then gets a ticket.

// lacksItsID reports whether the hold is such a replay, and has yet to do that. It needs the keeper's lock.
func (h *hold) lacksItsID() bool { return h.isReplayedCommand() && len(h.ticket) == 0 }

func (h *hold) isReplayedCommand() bool {
	return h.isPipelined() && h.stored.GetHasOwnId() && h.stored.GetEnvelope().GetRedelivered()
}

// idToFree returns the identity of a row that has failed, or nil if it is a replay and that may be another's.
func idToFree(queue string, e *wire.Envelope, ticket []byte) []byte {
	if e.GetRedelivered() && len(ticket) == 0 {
		return nil
	}
	return identity(queue, e)
}

// takeIDBack reports false if another command has it, or the row is no longer held.
func (h *hold) takeIDBack(ctx context.Context) (isOwn bool, _ error) {
	k, id := h.source.keeper, identity(h.queue, h.stored.GetEnvelope())
	var isNew bool
	err := k.store.do(ctx, func(t *txn) {
		isNew = false
		t.beImpatient()
		t.forRows([]column{{"id", blob}, {"keep", number}, {"seq", number}, {"lease", number}}, [][]any{{id, k.store.dedupWindow.Microseconds(), h.seq, h.lease}},
			recordIDs(`(SELECT *`+ifHeld+`) AS v`, `1 = 1`), nil, func(scanner) { isNew = true })
		if t.flush(); isNew {
			t.run(`UPDATE @messages SET ticket = ? WHERE seq = ?`, id, h.seq)
			t.run(`DELETE FROM @results WHERE id = ?`, id) // that of its failure
		}
	})
	if err != nil || !isNew {
		return false, err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	h.ticket = id
	return true, nil
}

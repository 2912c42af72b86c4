package durable

import (
	"cmp"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// The source of a set of durable entities leases several rows of a key at once, so that a command need not wait for the commit
// of the one before. Each builds on the state that the last has left. That is safe because their outcomes are recorded in order,
// and their leases end only together, with the session: nothing cancels a row that such a source has leased.
//
// Only the first row of a key may leave its line, as for a retry. Those behind it are taken back, and go back into the line.

// maxRun is the most rows of one key that are leased at once.
const maxRun = 128

// entitySet is a set of durable entities. It never changes.
type entitySet struct {
	name     string
	revision int
}

// cell is the state of a key that has rows here. It is read with the first, and goes with the last. The keeper's lock guards it.
type cell struct {
	record      *wire.Entity // nil if it has no state
	damaged     error
	holds       []*hold
	putOffUntil time.Time // its outcomes are
	isCut       bool      // a row has been given back, so none may follow
	isVoid      bool      // its state may never be committed, so no direct hold's outcome may be
	isUnread    bool      // its first hold is direct, and has yet to be checked
}

func (c *cell) void() { c.isCut, c.isVoid = true, true }

// isPipelined reports whether its row was leased for a durable entity. Such a row has a negative due, which stands for its source.
func (h *hold) isPipelined() bool { return h.source.set != nil && h.key != 0 }

// joinCell reports whether the hold can run after those that its key has. One that a dead node has had runs by itself.
func (h *hold) joinCell() bool {
	// If it has neither, the row with which its state was to be read has gone.
	c := cmp.Or(h.source.cells[h.key], h.loaded, &cell{isCut: true})
	h.source.cells[h.key], h.loaded = c, nil
	if n := len(c.holds); c.isUnread || n > 0 && (h.crashes+c.holds[n-1].crashes > 0 || c.holds[0].isDirect()) {
		c.void()
	}
	h.cell, c.holds = c, append(c.holds, h)
	return !c.isCut
}

func (h *hold) leaveCell() {
	if c := h.cell; c != nil {
		if c.holds = slices.DeleteFunc(c.holds, func(other *hold) bool { return other == h }); len(c.holds) == 0 {
			h.source.emptied = append(h.source.emptied, h.key)
		}
	}
}

// dropEmptyCells comes between rounds, since a claim counts on the cells that there were when it was planned.
func (s *source) dropEmptyCells() {
	for _, key := range s.emptied {
		if c := s.cells[key]; c != nil && len(c.holds) == 0 {
			delete(s.cells, key)
		}
	}
	s.emptied = s.emptied[:0]
}

// pinnedShards returns those whose entities' states may have yet to be committed, and so must not be read by another owner.
func (s *source) pinnedShards() (pinned shardSet) {
	for key, c := range s.cells {
		if len(c.holds) > 0 {
			pinned |= oneShard(shardOf(key))
		}
	}
	return pinned
}

// alreadyLoaded returns the rows that need not bring their entities' states.
func (s *source) alreadyLoaded(firsts []lineRow) (seqs []int64) {
	isComing := map[int64]bool{}
	for _, row := range firsts {
		if s.cells[row.key] != nil || isComing[row.key] {
			seqs = append(seqs, row.seq)
		}
		isComing[row.key] = true
	}
	slices.Sort(seqs)
	return seqs
}

func loadCell(data []byte) *cell {
	c := new(cell)
	c.load(data)
	return c
}

func (c *cell) load(data []byte) {
	if c.isUnread = false; len(data) > 0 {
		c.record = new(wire.Entity)
		c.damaged = decodeBlob(data, c.record)
	}
}

// cutLine gives back the rows behind a hold, and returns what must be revoked once the keeper's lock is released.
func (h *hold) cutLine() (behind []transport.Held) {
	if h.cell == nil {
		return nil
	}
	k := h.source.keeper
	h.cell.isCut = true
	for _, later := range h.cell.holds[slices.Index(h.cell.holds, h)+1:] {
		if !later.reported {
			k.outcomes, later.reported, later.revoked = append(k.outcomes, outcome{hold: later}), true, true
			if later.held != nil {
				behind = append(behind, later.held)
			}
		}
	}
	return behind
}

// cutAtPark is cutLine for the message of a key that is about to be parked.
func (k *keeper) cutAtPark(key int64, id string) {
	var behind []transport.Held
	k.mu.Lock()
	for s := range k.sources {
		if c := s.cells[key]; c != nil {
			if i := slices.IndexFunc(c.holds, func(h *hold) bool { return !h.reported }); i >= 0 && string(c.holds[i].stored.GetEnvelope().GetId()) == id {
				behind = append(behind, c.holds[i].cutLine()...)
			}
		}
	}
	k.mu.Unlock()
	revokeAll(behind)
}

func revokeAll(all []transport.Held) {
	for _, held := range all {
		held.Revoke()
	}
}

// returnToLine ends the leases of the rows that meet a condition, and their blocks. They count so many deaths.
func (t *txn) returnToLine(condition query, deaths int) {
	condition, t.unblocks = sqlf(`? AND state + 0 = 2`, condition), true
	t.send(sqlf(`UPDATE @blocks SET state = 2, written = {txid} WHERE seq ?`, t.store.among(sqlf(`SELECT seq FROM @messages WHERE ?`, condition))), nil)
	t.send(sqlf(`UPDATE @messages SET state = 6, crashes = crashes + ?, lease = 0, holder = 0, written = {txid} WHERE ?`, deaths, condition), nil)
}

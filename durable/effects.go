package durable

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/wire"
)

// effect is what a durable entity's command has done. It is written in the transaction that deletes the command's row, and only if that does.
type effect struct {
	isChanged bool
	record    *wire.Entity // nil if it is deleted
	encoded   []byte
	sends     []*parcel
	reminders map[string]*parcel // by ticket; nil for one that is cancelled
}

// reminderTicket is one byte longer than the ticket of a message whose result is kept.
func reminderTicket(set, key, name string) []byte {
	return append(digest("reminder", slices.Concat(digest(set, []byte(key)), []byte(name))), 'r')
}

const resultTicketSize = 20

func (e *effect) size() (bytes int) {
	for _, p := range e.sends {
		bytes += len(p.body)
	}
	return bytes + len(e.encoded)
}

// isDue is false for the outcomes of a key that has been put off. It needs the keeper's lock.
func (o outcome) isDue() bool {
	return o.hold.cell == nil || !time.Now().Before(o.hold.cell.putOffUntil)
}

// putOffBlocked follows a round that has waited for a handler's transaction. Each key that sent
// with an ID tries again at a time of its own, so that only the one at fault goes on waiting.
func putOffBlocked(outcomes []outcome) {
	for _, o := range outcomes {
		if o.effect != nil && slices.ContainsFunc(o.effect.sends, func(p *parcel) bool { return p.dedup }) {
			o.hold.cell.putOffUntil = time.Now().Add(rand.N(4 * blockedPause))
		}
	}
}

// sendsOf returns the messages that the outcomes' commands have sent.
func sendsOf(outcomes []outcome) (parcels []*parcel) {
	for _, o := range outcomes {
		if o.effect != nil {
			parcels = append(parcels, o.effect.sends...)
		}
	}
	return parcels
}

// applyEffects writes only the last state of each entity, and the last of each of its reminders.
func (t *txn) applyEffects(outcomes []outcome) {
	type entityID struct {
		set *entitySet
		key int64
	}
	var saved, deleted, replaced [][]any
	var rows []row
	isWritten, isReplaced := map[entityID]bool{}, map[string]bool{}
	for _, o := range slices.Backward(outcomes) {
		e, h := o.effect, o.hold
		if e == nil {
			continue
		}
		if id := (entityID{h.source.set, h.key}); e.isChanged && !isWritten[id] {
			if isWritten[id] = true; e.record == nil {
				deleted = append(deleted, []any{h.seq, h.lease, id.set.name, h.key})
			} else {
				saved = append(saved, []any{h.seq, h.lease, id.set.name, h.key, e.record.GetKey(), e.encoded})
			}
		}
		for ticket, p := range e.reminders {
			if !isReplaced[ticket] {
				isReplaced[ticket], replaced = true, append(replaced, []any{h.seq, h.lease, []byte(ticket)})
				if p != nil {
					rows = t.appendRows(rows, p, h.fence)
				}
			}
		}
	}
	for _, o := range outcomes {
		if o.effect != nil {
			for _, p := range o.effect.sends {
				rows = t.appendRows(rows, p, o.hold.fence)
			}
		}
	}
	columns := []column{{"seq", number}, {"lease", number}, {"name", text}, {"key_hash", number}, {"entity_key", blob}, {"entity", blob}}
	t.forRows(columns, saved, `INSERT INTO @entities (name, key_hash, entity_key, entity) SELECT name, key_hash, entity_key, entity`+ifHeld+`
		ON CONFLICT (key_hash, name) DO UPDATE SET entity = excluded.entity`, nil, nil)
	for _, entity := range deleted {
		t.forRows(columns[:2], [][]any{entity[:2]}, `DELETE FROM @entities WHERE name || '' = ? AND key_hash = ? AND EXISTS (SELECT 1`+ifHeld+`)`, entity[2:], nil)
	}
	// One that has fallen due stays, and is known by its token when its turn comes.
	t.forRows([]column{{"seq", number}, {"lease", number}, {"id", blob}}, replaced,
		`DELETE FROM @messages WHERE state + 0 = 0 AND ticket `+t.store.among(sqlf(`SELECT id`+ifHeld)).text, nil, nil)
	t.addRows(rows, false)
}

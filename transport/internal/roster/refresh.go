package roster

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"time"
)

const (
	// rollEvery is how many deadlines may pass with no roll call, and so with a death unnoticed.
	rollEvery = 10
	// maxEvictable is how many records are kept for the queues of nodes that are not running.
	maxEvictable = 256
	// maxTrials is how many are kept of those that nobody has ended.
	maxTrials = 100
)

// refresh reads the roster, writes what it lacks of this node, and deletes what is obsolete.
func (r *Roster) refresh(ctx context.Context) error {
	err := r.read(ctx)
	if err == nil {
		roles := r.Roles()
		recorded, recordErr := r.writeRecords(ctx, roles)
		joined, memberErr := r.writeMember(ctx, roles)
		if err = errors.Join(recordErr, memberErr); recorded || joined {
			err = errors.Join(err, r.read(ctx))
		}
		err = errors.Join(err, r.delete(ctx, append(r.Latest().obsolete(r.Deadline), r.endedTrials()...)))
	}
	if ctx.Err() == nil {
		r.Refreshed(err)
	}
	return err
}

// writeMember answers a roll call, calls one if that is due, and tells of new roles.
func (r *Roster) writeMember(ctx context.Context, roles map[Queue]Role) (wrote bool, err error) {
	v := r.Latest()
	m := &member{ID: r.id, Node: r.Node(), Round: v.round, Deadline: r.Deadline, Lease: r.Lease, Heard: v.othersRetirements()}
	isAside := false
	r.mu.Lock()
	m.Retiring = r.retirements
	for _, q := range slices.SortedFunc(maps.Keys(roles), compareQueues) {
		if takes := roles[q].Takes; len(takes) > 0 {
			m.Consumes = append(m.Consumes, consumed{q, takes, r.aside[q], r.obstacles[q]})
			isAside = isAside || r.aside[q] != 0
		}
	}
	r.mu.Unlock()

	if v.round != r.round {
		r.round, r.calledAt = v.round, time.Now()
	}
	// A node must soon learn of the death of one to which it has left a queue, or that is retiring a type.
	quiet := time.Since(r.calledAt)
	if v.self == nil || quiet > rollEvery*r.Deadline || (isAside || len(v.retirements) > 0) && quiet > r.Deadline/3 {
		m.Round++
	}
	if v.self != nil {
		if m.Revision = v.self.Revision; reflect.DeepEqual(v.self, m) {
			return false, nil
		}
	}
	return true, r.putMember(ctx, m)
}

// putMember remembers the entry, for Leave.
func (r *Roster) putMember(ctx context.Context, m *member) error {
	maps.DeleteFunc(r.written, func(serial string, _ struct{}) bool { return r.Latest().entries[serial] == nil })
	r.revision++
	m.Revision = r.revision
	serial, err := r.put(ctx, entry{Member: m})
	if serial != "" {
		r.written[serial] = struct{}{}
	}
	return err
}

// obsolete returns the entries that nobody needs.
//
// A read is not atomic, and could miss both an entry that is being deleted and the one
// that has just replaced it. So an entry stays until its successor is older than any read.
func (v *View) obsolete(ownDeadline time.Duration) (serials []string) {
	longestRead := callLimit(v.longestDeadline(ownDeadline))
	records, members := map[Queue][]*entry{}, map[string][]*entry{}
	var trials []string
	var returns, repeated []*entry
	for _, serial := range slices.Sorted(maps.Keys(v.entries)) {
		switch e := v.entries[serial]; {
		case e.Record != nil:
			records[e.Record.Queue] = append(records[e.Record.Queue], e)
		case e.Member != nil:
			members[e.Member.ID] = append(members[e.Member.ID], e)
		case e.Trial != "":
			trials = append(trials, serial)
		case e.Returned != nil:
			returns = append(returns, e)
		case e.Repeats != nil:
			repeated = append(repeated, e)
		case e.Diversion != nil && e.Diversion.Narrows != "":
			if of := e.Diversion.Narrows; v.entries[of] == nil || v.narrowed[of] != e {
				serials = append(serials, serial)
			}
		}
	}
	dropReplaced := func(entries []*entry, replaces func(next, old *entry) bool) {
		for _, old := range entries {
			if slices.ContainsFunc(entries, func(next *entry) bool { return v.began.Sub(next.seen) > longestRead && replaces(next, old) }) {
				serials = append(serials, old.serial)
			}
		}
	}
	for id, entries := range members {
		if _, isSilent := v.silent[id]; isSilent && v.others[id] == nil {
			serials = append(serials, serialsOf(entries)...)
		} else if v.self != nil && id == v.self.ID {
			dropReplaced(entries, func(next, old *entry) bool { return next.Member.Revision > old.Member.Revision })
		}
	}
	for _, entries := range records {
		dropReplaced(entries, func(next, old *entry) bool {
			return next != old && next.Record.covers(old.Record) && (next.serial > old.serial || !old.Record.covers(next.Record))
		})
	}
	return slices.Concat(serials, v.evicted(records), v.staleReturns(returns), v.staleRepeats(repeated), trials[:max(len(trials)-maxTrials, 0)])
}

// evicted returns the oldest records past maxEvictable. Each queue's are in order of serial.
func (v *View) evicted(records map[Queue][]*entry) (serials []string) {
	var unused [][]string
	for q, entries := range records {
		consumes := func(m *member) bool { return m != nil && m.partIn(q) != nil }
		if entries[0].Record.Evictable && !consumes(v.self) && !v.anyOther(consumes) {
			unused = append(unused, serialsOf(entries))
		}
	}
	slices.SortFunc(unused, slices.Compare)
	return slices.Concat(unused[:max(len(unused)-maxEvictable, 0)]...)
}

func serialsOf(entries []*entry) (serials []string) {
	for _, e := range entries {
		serials = append(serials, e.serial)
	}
	return serials
}

package roster

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
)

// Record returns once the roster has this node's roles in these queues, and no
// node can still pass over what it takes from them.
func (r *Roster) Record(ctx context.Context, queues []Queue) error {
	roles := r.Roles()
	isRecorded := func(v *View) bool {
		return !slices.ContainsFunc(queues, func(q Queue) bool { return v.amended(q, roles[q], nil) != nil })
	}
	v := r.Latest()
	if time.Since(v.began) < r.Lease && isRecorded(v) {
		r.Changed()
	} else {
		err := r.inTurn(ctx, r.refresh)
		if v = r.Latest(); !isRecorded(v) { // a broker that is full may refuse the rest, and must be drained
			return cmp.Or(err, errors.New("it does not show what was written to it"))
		}
	}
	for _, q := range queues {
		if left := time.Until(v.knownToAll(q, roles[q].Takes)); left > 0 {
			if err := wait.For(ctx, left); err != nil {
				return err
			}
		}
	}
	return nil
}

// Amend records more of q than this node's role in it says.
func (r *Roster) Amend(ctx context.Context, q Queue, more Role) error {
	return r.inTurn(ctx, func(ctx context.Context) error {
		if _, err := r.writeRecord(ctx, q, more, nil); err != nil {
			return err
		}
		return r.read(ctx)
	})
}

// RetireSoon retires claims that were this node's alone, unless it takes them again.
func (r *Roster) RetireSoon(q Queue, claims []Claim) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if claims = slices.DeleteFunc(claims, func(c Claim) bool { return !r.Latest().Takes(q, c) || slices.Contains(r.retiring[q], c) }); len(claims) > 0 {
		r.retiring[q] = append(r.retiring[q], claims...)
		r.Changed()
	}
}

// Pick chooses some claims of a queue.
type Pick func(*View, Queue) []Claim

// CheckNoTaker fails if a running node takes one of the picked claims. It may wait a
// deadline to find that a node has died.
func (r *Roster) CheckNoTaker(ctx context.Context, pick Pick) error {
	return r.checkNoTaker(ctx, pick, func(*member) bool { return false })
}

// checkNoTaker also waits for as long as a running node is awaited.
func (r *Roster) checkNoTaker(ctx context.Context, pick Pick, isAwaited func(*member) bool) error {
	for round := 0; ; {
		isClear := false
		err := r.inTurn(ctx, func(ctx context.Context) (err error) {
			if err := r.refresh(ctx); err != nil {
				return err
			}
			switch taker := r.takerOf(pick); {
			case taker == nil && !r.Latest().anyOther(isAwaited):
				isClear = true
			case taker != nil && (taker.ID == r.id || round > 0 && taker.Round >= round):
				return sentinel.Invalidf("node %q still takes it; stop that first", taker.Node)
			case round == 0:
				round, err = r.callRoll(ctx)
			}
			return err
		})
		if isClear || err != nil {
			return err
		}
		if err := wait.For(ctx, r.Lease); err != nil {
			return err
		}
	}
}

func (r *Roster) callRoll(ctx context.Context) (round int, err error) {
	v := r.Latest()
	m := member{ID: r.id, Node: r.Node(), Deadline: r.Deadline, Lease: r.Lease}
	if v.self != nil {
		m = *v.self
	}
	m.Round = v.round + 1
	return m.Round, r.putMember(ctx, &m)
}

// takerOf returns a member that takes one of the picked claims, the likeliest to be alive, or nil.
func (r *Roster) takerOf(pick Pick) (taker *member) {
	v := r.Latest()
	for _, q := range v.Queues() {
		claims := pick(v, q)
		if v.self != nil && v.self.takes(q, claims...) {
			return v.self
		}
		for _, m := range v.others {
			if m.takes(q, claims...) && (taker == nil || m.Round > taker.Round) {
				taker = m
			}
		}
	}
	return taker
}

// Retire records that the picked claims of the latest view are no longer taken.
func (r *Roster) Retire(ctx context.Context, pick Pick) error {
	return r.inTurn(ctx, func(ctx context.Context) error {
		v := r.Latest()
		for _, q := range v.Queues() {
			if _, err := r.writeRecord(ctx, q, Role{}, pick(v, q)); err != nil {
				return err
			}
		}
		return r.read(ctx)
	})
}

// Forget deletes the records and diversions of queues that have been deleted.
func (r *Roster) Forget(ctx context.Context, match func(Queue) bool) error {
	return r.inTurn(ctx, func(ctx context.Context) error {
		if err := r.read(ctx); err != nil {
			return err
		}
		var serials []string
		for serial, e := range r.Latest().entries {
			if e.Record != nil && match(e.Record.Queue) || e.Diversion != nil && match(e.Diversion.Queue) {
				serials = append(serials, serial)
			}
		}
		if err := r.delete(ctx, serials); err != nil {
			return err
		}
		return r.read(ctx)
	})
}

// Read returns the roster as it is now.
func (r *Roster) Read(ctx context.Context) (*View, error) {
	err := r.inTurn(ctx, r.read)
	return r.Latest(), err
}

// writeRecords also mends a roster that the broker has lost.
func (r *Roster) writeRecords(ctx context.Context, roles map[Queue]Role) (wrote bool, err error) {
	r.mu.Lock()
	retiring := r.retiring
	r.retiring = map[Queue][]Claim{}
	r.mu.Unlock()
	queues := slices.AppendSeq(slices.Collect(maps.Keys(roles)), maps.Keys(retiring))
	slices.SortFunc(queues, compareQueues)
	for _, q := range slices.Compact(queues) {
		one := false
		if err == nil {
			one, err = r.writeRecord(ctx, q, roles[q], retiring[q])
		}
		if err != nil {
			r.mu.Lock()
			r.retiring[q] = append(r.retiring[q], retiring[q]...)
			r.mu.Unlock()
		}
		wrote = wrote || one
	}
	return wrote, err
}

func (r *Roster) writeRecord(ctx context.Context, q Queue, role Role, retired []Claim) (wrote bool, err error) {
	next := r.Latest().amended(q, role, retired)
	if next != nil {
		_, err = r.put(ctx, entry{Record: next})
	}
	return next != nil, err
}

// amended returns q's record with a role added and some claims retired, or nil if that changes nothing.
func (v *View) amended(q Queue, role Role, retired []Claim) *record {
	changes := map[Claim]version{}
	for _, c := range role.Knows {
		if _, known := v.facts[q][c]; !known {
			changes[c] = 0
		}
	}
	for _, c := range retired {
		if v.facts[q][c].isTaken() && !slices.Contains(role.Takes, c) {
			changes[c] = v.facts[q][c].version + 1
		}
	}
	for _, c := range role.Takes {
		if !v.facts[q][c].isTaken() {
			changes[c] = v.facts[q][c].version + 1
		}
	}
	if len(changes) == 0 {
		return nil
	}
	for c, f := range v.facts[q] {
		changes[c] = max(changes[c], f.version)
	}
	next := &record{Queue: q, Evictable: role.Evictable || v.isEvictable(q)}
	for _, c := range slices.SortedFunc(maps.Keys(changes), CompareClaims) {
		next.Claims = append(next.Claims, versioned{c, changes[c]})
	}
	return next
}

func (v *View) isEvictable(q Queue) bool {
	for _, e := range v.entries {
		if e.Record != nil && e.Record.Queue == q {
			return e.Record.Evictable
		}
	}
	return false
}

package roster

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"sort"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/mailroom/mailroom/internal/wait"
)

const (
	// MaxDiversionKeys keeps a diversion within every broker's size for a letter.
	MaxDiversionKeys = 5000
	// maxDiverted limits the keys of one queue's diversions together, since every node reads them.
	maxDiverted = 1_000_000
	// leastDiverted is what a smaller diversion counts as, which limits their number.
	leastDiverted = 1000
	// MaxDiversions is how many one queue can have.
	MaxDiversions = maxDiverted / leastDiverted

	hashSize = 8
)

// Lane is the messages of one key for one actor. The Actor is as in a Claim.
type Lane struct{ Actor, Key string }

// Hash is how the roster knows the lane. Two that share one wait for each other.
func (l Lane) Hash() uint64 { return xxhash.Sum64String(l.Actor + "\x00" + l.Key) }

// diversion says that some lanes of a queue may have messages in its side queue.
type diversion struct {
	Queue
	Hashes []byte `json:"hashes"` // big-endian, in order
	// Lasts is how long its writer may go on acknowledging messages on the strength of it.
	Lasts time.Duration `json:"lasts"`
	// Lacks is what no running node took from the main queue when it was made.
	Lacks []Claim `json:"lacks,omitempty"`
	// Narrows, if set, makes it only a shorter list for the diversion with that serial. A reading that misses it is still safe.
	Narrows string `json:"narrows,omitempty"`
}

func (d *diversion) has(hash uint64) bool {
	at := func(i int) uint64 { return binary.BigEndian.Uint64(d.Hashes[i*hashSize:]) }
	count := len(d.Hashes) / hashSize
	i := sort.Search(count, func(i int) bool { return at(i) >= hash })
	return i < count && at(i) == hash
}

// Diversion is a writer's leave to move the messages of some lanes.
type Diversion struct {
	Serial string
	// StartBy is when to begin the last copy. One that is confirmed after ConfirmBy does not count.
	StartBy, ConfirmBy time.Time
}

// MayDivert reports whether every node has read of a side queue, and so looks for diversions to it.
func (r *Roster) MayDivert(side Queue) bool {
	v := r.Latest()
	for _, f := range v.facts[side] {
		if time.Since(f.since) > v.longestDeadline(r.Deadline) {
			return true
		}
	}
	return false
}

// Divert records that lanes of q are about to have messages in its side queue. It returns
// once no node can judge a message of q by a reading that lacks this. If q is itself a side queue, that takes a lease at least.
func (r *Roster) Divert(ctx context.Context, q Queue, isSide bool, lanes []Lane, lacks []Claim) (d Diversion, err error) {
	v := r.Latest()
	if v.diverted(q)+max(len(lanes), leastDiverted) > maxDiverted {
		return d, fmt.Errorf("the roster has no room for more of the queue's keys, after %d moves", len(v.diversions[q]))
	}
	hashes := make([]uint64, len(lanes))
	for i, l := range lanes {
		hashes[i] = l.Hash()
	}
	slices.Sort(hashes)
	call, began := callLimit(v.longestDeadline(r.Deadline)), time.Now()
	next := &diversion{Queue: q, Lasts: 3 * call, Lacks: lacks}
	for _, hash := range hashes {
		next.Hashes = binary.BigEndian.AppendUint64(next.Hashes, hash)
	}
	d.StartBy, d.ConfirmBy = began.Add(2*call), began.Add(next.Lasts)
	err = r.inTurn(ctx, func(ctx context.Context) (err error) {
		if d.Serial, err = r.put(ctx, entry{Diversion: next}); err != nil {
			return err
		}
		return r.read(ctx)
	})
	if err != nil {
		return d, err
	}
	var lease time.Duration
	if isSide {
		lease = r.Lease
	}
	for _, m := range r.Latest().others {
		if m.partIn(q) != nil {
			lease = max(lease, m.Lease)
		}
	}
	return d, wait.For(ctx, lease)
}

// EndDiversion says that the side queue has none of its messages any more.
func (r *Roster) EndDiversion(ctx context.Context, serial string) error {
	defer r.Changed()
	return r.inTurn(ctx, func(ctx context.Context) error { return r.delete(ctx, []string{serial}) })
}

// IsDiverted reports whether a message that came from q at that time may have earlier ones of
// its lane in the side queues that follow q. Until there is one, it needs no more readings than a node makes anyway.
func (r *Roster) IsDiverted(ctx context.Context, q Queue, sides []Queue, l Lane, received time.Time) (bool, error) {
	if v := r.Latest(); len(v.facts[sides[0]]) == 0 && received.Sub(v.began) < r.Deadline {
		return false, nil
	}
	v, err := r.For(ctx, q, received)
	if v.diverts(q, l) || slices.ContainsFunc(sides, func(side Queue) bool { return v.diverts(side, l) }) {
		return true, err
	}
	// A lane that moves on is in the lists of both queues for a lease. A longer reading could miss it in both.
	if len(sides) > 1 && len(v.facts[sides[1]]) > 0 && v.took > r.Lease && err == nil {
		err = fmt.Errorf("its last reading took more than %v", r.Lease)
	}
	return false, err
}

// HasDiversionForOther reports whether q has one that was made for something other than these claims, or when none was lacked.
func (v *View) HasDiversionForOther(q Queue, lacks []Claim) bool {
	return slices.ContainsFunc(v.diversions[q], func(e *entry) bool { return len(e.Diversion.Lacks) == 0 || HasOther(e.Diversion.Lacks, lacks) })
}

// HasOther reports whether one of the claims matches none of those.
func HasOther(claims, those []Claim) bool {
	return slices.ContainsFunc(claims, func(c Claim) bool { return !slices.ContainsFunc(those, c.Matches) })
}

func (v *View) diverts(q Queue, l Lane) bool {
	hash := l.Hash()
	return slices.ContainsFunc(v.diversions[q], func(e *entry) bool { return v.listOf(e).has(hash) })
}

// diverted returns how much of maxDiverted q has used.
func (v *View) diverted(q Queue) (sum int) {
	for _, e := range v.diversions[q] {
		sum += max(len(e.Diversion.Hashes)/hashSize, leastDiverted)
	}
	return sum
}

// OverdueDiversions returns the serials of those of q that their writers can no longer use, the oldest first.
func (v *View) OverdueDiversions(q Queue) (serials []string) {
	for _, e := range v.diversions[q] {
		if time.Since(e.seen) > e.Diversion.Lasts {
			serials = append(serials, e.serial)
		}
	}
	return serials
}

// listOf returns the shortest list that a diversion has.
func (v *View) listOf(e *entry) *diversion { return cmp.Or(v.narrowed[e.serial], e).Diversion }

// narrowing returns a diversion's list with only these lanes, or nil unless that is shorter.
func (v *View) narrowing(serial string, lanes map[uint64]bool) *diversion {
	e := v.entries[serial]
	if e == nil || e.Diversion == nil {
		return nil
	}
	list, next := v.listOf(e).Hashes, &diversion{Queue: e.Diversion.Queue, Narrows: serial}
	for hash := range slices.Chunk(list[:len(list)-len(list)%hashSize], hashSize) {
		if lanes[binary.BigEndian.Uint64(hash)] {
			next.Hashes = append(next.Hashes, hash...)
		}
	}
	if len(next.Hashes) == len(list) {
		return nil
	}
	return next
}

// CanNarrow reports whether a diversion lists a lane whose hash is not among these.
func (v *View) CanNarrow(serial string, lanes map[uint64]bool) bool {
	return v.narrowing(serial, lanes) != nil
}

// Narrow says that a diversion's messages are settled, but for those of the lanes with these hashes.
func (r *Roster) Narrow(ctx context.Context, serial string, lanes map[uint64]bool) error {
	defer r.Changed()
	return r.inTurn(ctx, func(ctx context.Context) (err error) {
		if next := r.Latest().narrowing(serial, lanes); next != nil {
			_, err = r.put(ctx, entry{Diversion: next})
		}
		return err
	})
}

// Untaken returns what some build takes from q, and no running node does.
func (v *View) Untaken(q Queue) []Claim {
	return slices.DeleteFunc(v.Taken(q), func(c Claim) bool { return v.IsServed(q, c) || v.self != nil && v.self.takes(q, c) })
}

// Crowded looks for a queue that an older build consumes, that has used half of its room for diversions,
// and in which a message for to would wait too. It returns that, and what no running node takes from it.
func (v *View) Crowded(to Queue, typ, key string) (q Queue, lacked Claim, found bool) {
	for q := range v.diversions {
		if q.Topic != to.Topic || to.Name != "" && q.Name != to.Name || v.diverted(q) < maxDiverted/2 {
			continue
		}
		untaken := v.Untaken(q)
		wouldWait := func(c Claim) bool {
			return c.Type == typ && (slices.Contains(untaken, c) || v.diverts(q, Lane{c.Actor, key}))
		}
		if len(untaken) > 0 && len(untaken) < len(v.Taken(q)) && slices.ContainsFunc(v.Taken(q), wouldWait) {
			return q, untaken[0], true
		}
	}
	return q, lacked, false
}

func (v *View) longestDeadline(own time.Duration) time.Duration {
	for _, m := range v.others {
		own = max(own, m.Deadline)
	}
	return own
}

package durable

import (
	"slices"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// firstPatience is how long a shard's other keys wait for an entity that is slow to stop, before the shard stays after all.
// It doubles each time, so that a shard whose handlers are all slow moves in the end.
const firstPatience = time.Second

// tenure is the leases under which one node runs an Entities. An entity keeps its state between
// messages, so its shard goes to another node only once it has stopped. The keeper's lock guards it.
type tenure struct {
	name     string
	entities transport.Consumer
	onFree   func()
	shards   [shardCount]shardTenure
	isClosed bool // the Entities has stopped
	asked    micros
}

type shardTenure struct {
	lease    *transport.Lease   // nil while no message may start
	earlier  []*transport.Lease // whose entities have yet to stop
	leavesBy time.Time          // set while it is on its way to another node
	failures int
}

// giveUp reports whether there was a lease.
func (s *shardTenure) giveUp() bool {
	lease := s.lease
	if lease != nil {
		lease.GiveUp()
		s.lease, s.earlier = nil, append(s.earlier, lease)
	}
	return lease != nil
}

// shed begins to give up the shards beyond a share, the slow ones last. A pinned one does not go yet. It returns those that the node must
// still own, those of them that it is to serve, and whether any entities must now be stopped.
func (t *tenure) shed(owned, slow, pinned shardSet, share int) (kept, staying shardSet, hasStrays bool) {
	var movable shardSet
	for i := range t.shards {
		s := &t.shards[i]
		if !owned.has(i) || s.lease.HasLapsed() {
			hasStrays = s.giveUp() || hasStrays
		}
		s.earlier = slices.DeleteFunc(s.earlier, (*transport.Lease).IsFree)
		switch isLeaving := !s.leavesBy.IsZero(); {
		case !owned.has(i) || isLeaving && len(s.earlier) == 0 && !pinned.has(i):
			*s = shardTenure{}
			continue
		case isLeaving && !t.isClosed && time.Now().After(s.leavesBy):
			s.leavesBy, staying = time.Time{}, staying|oneShard(i)
			s.failures++
		case !isLeaving:
			if staying |= oneShard(i); len(s.earlier) == 0 || t.isClosed {
				movable |= oneShard(i)
			}
		}
		kept |= oneShard(i)
	}
	excess := staying.count() - share
	leaving := (movable &^ slow).first(excess)
	leaving |= (movable & slow).first(excess - leaving.count())
	for i := range leaving.all() {
		s := &t.shards[i]
		hasStrays = s.giveUp() || hasStrays
		s.leavesBy = time.Now().Add(firstPatience << min(s.failures, 20))
		t.onFree() // in case it had no lease to say so
	}
	return kept, staying &^ leaving, hasStrays
}

// leased returns the shards whose messages may start.
func (t *tenure) leased() (leased shardSet) {
	for i := range t.shards {
		if t.shards[i].lease != nil {
			leased |= oneShard(i)
		}
	}
	return leased
}

// serve gives leases to the shards that lack them.
func (t *tenure) serve(shards shardSet, epoch micros, term *transport.Term) {
	for i := range (shards &^ t.leased()).all() {
		t.shards[i].lease = transport.NewLease(uint64(epoch), term, t.onFree) //nolint:gosec // it is a time after 1970
	}
}

// Lease implements transport.LeasedReceipt. A row that is not in the line of its entity's key has none, and is moved there.
func (h *hold) Lease(key string) *transport.Lease {
	if h.key != hashKey([]byte(key)) {
		return nil
	}
	return h.stay
}

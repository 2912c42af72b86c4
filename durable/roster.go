package durable

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/internal/wire"
)

// member is one consumer of one node, as the store records it. It lasts no longer than its session.
type member struct {
	*wire.Member
	id, session int64
	shards      shardSet
}

// roster is the members of all the nodes. It is what a node knows of the others.
type roster []member

const selectMembers = `SELECT m.id, m.session, m.shards, m.member FROM @members AS m`

func (r *roster) collect(scan scanner) {
	m := member{Member: new(wire.Member)}
	var shards int64
	var data []byte
	scan(&m.id, &m.session, &shards, &data)
	m.shards = shardSet(shards)         //nolint:gosec // the bits are kept
	_ = proto.Unmarshal(data, m.Member) // one that is damaged takes nothing
	*r = append(*r, m)
}

// liveMembers selects those whose sessions have not run out.
const liveMembers = selectMembers + ` JOIN @sessions AS s ON s.id = m.session WHERE s.expires > {now}`

func (s *Store) liveMembers(ctx context.Context) (r roster, err error) {
	return r, s.read(ctx, liveMembers, nil, r.collect)
}

func (t *txn) liveMembers() (r roster) {
	t.query(liveMembers, nil, r.collect)
	return r
}

// runs reports whether a member consumes a queue and, if a type is given, takes that from it.
func (r roster) runs(queue string, typ ...string) bool {
	return slices.ContainsFunc(r, func(m member) bool {
		return !m.GetLeaving() && slices.Contains(m.GetQueues(), queue) && (typ == nil || slices.Contains(m.GetTypes(), typ[0]))
	})
}

// queues returns those that are consumed.
func (r roster) queues() (queues []string) {
	for _, m := range r {
		if !m.GetLeaving() {
			queues = append(queues, m.GetQueues()...)
		}
	}
	slices.Sort(queues)
	return slices.Compact(queues)
}

func (r roster) find(id int64) (member, bool) {
	if i := slices.IndexFunc(r, func(m member) bool { return m.id == id }); i >= 0 {
		return r[i], true
	}
	return member{}, false
}

// rivalsOf returns the others that must not own a shard together with m.
func (r roster) rivalsOf(m member) (rivals roster) {
	for _, other := range r {
		sharesQueue := slices.ContainsFunc(other.GetQueues(), func(queue string) bool { return slices.Contains(m.GetQueues(), queue) })
		if other.id != m.id && (sharesQueue || m.GetEntities() != "" && m.GetEntities() == other.GetEntities()) {
			rivals = append(rivals, other)
		}
	}
	return rivals
}

func (r roster) shards() (owned shardSet) {
	for _, m := range r {
		owned |= m.shards
	}
	return owned
}

// takesAllOf reports whether m takes every message that another does.
func (m member) takesAllOf(other member) bool {
	hasAll := func(have, want []string) bool {
		return !slices.ContainsFunc(want, func(name string) bool { return !slices.Contains(have, name) })
	}
	return hasAll(m.GetQueues(), other.GetQueues()) && hasAll(m.GetTypes(), other.GetTypes())
}

// leader returns a member whose build owns the keys: one that takes the most or, if each
// of several takes something that the others do not, the one that has last asked for a turn.
func (r roster) leader() (leader member, exists bool) {
	for _, m := range r {
		if m.GetLeaving() || r.surpasses(m) {
			continue
		}
		if !exists || cmp.Or(cmp.Compare(m.GetAskedMicros(), leader.GetAskedMicros()), cmp.Compare(leader.id, m.id)) > 0 {
			leader, exists = m, true
		}
	}
	return leader, exists
}

// surpasses reports whether one of them takes all that m does, and more.
func (r roster) surpasses(m member) bool {
	return slices.ContainsFunc(r, func(other member) bool { return !other.GetLeaving() && other.takesAllOf(m) && !m.takesAllOf(other) })
}

// shareOf returns how many shards a member should own, given its rivals. The members that are like their leader share them evenly.
func (r roster) shareOf(m member) int {
	leader, _ := append(slices.Clip(r), m).leader()
	if m.GetLeaving() || !m.takesAllOf(leader) {
		return 0
	}
	count, rank := 1, 0
	for _, other := range r {
		if !other.GetLeaving() && other.takesAllOf(leader) {
			if count++; other.id < m.id {
				rank++
			}
		}
	}
	return (shardCount + count - 1 - rank) / count
}

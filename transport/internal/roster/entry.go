// Package roster lets the nodes on a broker tell each other what they take, so that
// none passes over a message that another build wants.
//
// The roster is a box of small entries, which are only ever added and deleted:
//
//   - A record says which types a queue is for. It outlives the nodes.
//   - A member says which of them one running node takes.
//   - A trial says that a node is running a message which may kill it.
//   - A return says which messages a consumer gave back, so that they are not taken for killers.
//   - A list of repeats says which messages a consumer has that came before, where the broker does not count them.
//   - A diversion says which keys of a queue have messages in its side queue.
//
// No entry holds a time, so the nodes' clocks need not agree.
package roster

import (
	"slices"
	"time"
)

// Queue names a queue of a topic.
type Queue struct {
	Topic string `json:"topic"`
	Name  string `json:"name"`
}

// Claim is a type that a queue may be for.
type Claim struct {
	Type string `json:"type"`
	// Actor is the subscription that takes it from a node's inbox. It is empty for a
	// handler, and in any other queue.
	Actor string `json:"actor,omitempty"`
	// AliasOf is the wire name of the type, if Type is only one of its aliases.
	AliasOf string `json:"aliasOf,omitempty"`
	// Unreadable makes it a note that messages of the type have become dead letters.
	Unreadable bool `json:"unreadable,omitempty"`
	// Despite narrows a search for a taker to the nodes that have not met this obstacle. It is never stored.
	Despite string `json:"-"`
}

// Matches reports whether two claims are for the same messages, whether by an alias or not.
func (c Claim) Matches(other Claim) bool {
	c.AliasOf = other.AliasOf
	return c == other
}

// entry is stored as JSON, with one field set. Add fields, and never change one.
// An entry of a kind that this build does not know is left alone.
type entry struct {
	Record    *record    `json:"record,omitempty"`
	Member    *member    `json:"member,omitempty"`
	Trial     string     `json:"trial,omitempty"` // identifies the message
	Returned  *returned  `json:"returned,omitempty"`
	Repeats   *repeats   `json:"repeats,omitempty"`
	Diversion *diversion `json:"diversion,omitempty"`

	serial string
	seen   time.Time // when this node first read it
}

// record is all that its writer knew of one queue. Records are merged by taking
// each claim's highest version, so writers need no lock.
type record struct {
	Queue
	Claims []versioned `json:"claims"`
	// Evictable marks a queue of one node, of which there may be any number in time.
	Evictable bool `json:"evictable,omitempty"`
}

type versioned struct {
	Claim
	Version version `json:"version"`
}

// version is 0 for a type that is only known. It rises each time that the type is
// taken or retired, so it is odd while the type is taken.
type version int

func (v version) isTaken() bool { return v%2 == 1 }

// covers reports whether r says all that other does.
func (r *record) covers(other *record) bool {
	versions := make(map[Claim]version, len(r.Claims))
	for _, c := range r.Claims {
		versions[c.Claim] = c.Version
	}
	return !slices.ContainsFunc(other.Claims, func(c versioned) bool {
		v, has := versions[c.Claim]
		return !has || v < c.Version
	})
}

// member is a running node. It writes a new entry for each change.
//
// Members find each other's deaths by a roll call. One calls it by writing a Round above
// all others, and each answers by writing that Round too. One that has not answered
// within its Deadline has died, and its entries are deleted.
type member struct {
	ID       string        `json:"id"`
	Node     string        `json:"node"`
	Revision int           `json:"revision"`
	Round    int           `json:"round"`
	Deadline time.Duration `json:"deadline"`
	Lease    time.Duration `json:"lease"`
	Consumes []consumed    `json:"consumes"`
	// Retiring and Heard are explained in retirement.go.
	Retiring []retirement `json:"retiring,omitempty"`
	Heard    []string     `json:"heard,omitempty"` // the IDs of the others' retirements that it had read of
}

// consumed is a member's part in one queue.
type consumed struct {
	Queue
	Takes []Claim `json:"takes"`
	// Aside is 0 unless it has left the queue to others. A later leaver has a higher one.
	Aside int `json:"aside,omitempty"`
	// Obstacles are the reasons for which its handlers have left messages to another build.
	Obstacles []string `json:"obstacles,omitempty"`
}

func (m *member) partIn(q Queue) *consumed {
	if i := slices.IndexFunc(m.Consumes, func(c consumed) bool { return c.Queue == q }); i >= 0 {
		return &m.Consumes[i]
	}
	return nil
}

func (m *member) takes(q Queue, claims ...Claim) bool {
	part := m.partIn(q)
	return part != nil && slices.ContainsFunc(claims, part.takes)
}

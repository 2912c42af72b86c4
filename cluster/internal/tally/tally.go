// Package tally is what one node knows of the limits that a cluster shares: every node's claims, and the
// permits that have been spent. It decides nothing and does no input or output, and its caller's lock guards it.
//
// A node numbers its posts and feeds them to every other. An acknowledgement comes behind all that its sender
// has posted, so of two nodes that post at once, each has seen the other's by the time that it is acknowledged.
//
// What a node has used of a rate must outlast it. So a feed begins with all that its sender knows, of any node,
// and news can come twice or by several ways. Of two copies of a claim the later post counts, and of two
// counts of spent permits the higher. Times travel as time left, which can only make them later.
package tally

import (
	"slices"
	"weak"

	"github.com/cespare/xxhash/v2"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/permits"
)

// maxIDs is how many may have permits. More are kept only while some mailbox waits for them, or a peer with room has used them.
const maxIDs = 1 << 20

// Roster says whose claims are in force.
type Roster interface {
	IsMember(node string) bool
	HasEnded(node string, term uint64) bool
}

// Tally is one node's.
type Tally struct {
	roster Roster
	clock  *clock.Clock
	self   *node
	nodes  map[string]*node // by ID, with self
	term   uint64           // 0 while this node has no lease

	entries  map[permits.ID]*entry
	limit    int
	surplus  int // of the entries
	expiries expiries
	changes  uint64 // counts the news from peers

	boards    []weak.Pointer[Board] // since a mailbox does not say when it has ended
	lastBoard uint64
}

// node is one start of a node.
type node struct {
	id         string
	holder     uint64
	version    uint64 // the tally has all its posts up to this one
	dumps      uint64 // that it has begun
	claims     int
	oldestTerm uint64 // no claim of its that is in force has an earlier one; 0 if it has none

	feed *feed  // to it, while there is a session
	seen uint64 // the version of this node's posts that it has acknowledged
}

// New returns that of the node with this ID.
func New(self string, roster Roster) *Tally {
	t := &Tally{roster: roster, clock: clock.New(), nodes: map[string]*node{}, entries: map[permits.ID]*entry{}, limit: maxIDs}
	t.self = t.node(self)
	t.self.version = 1
	return t
}

// HolderOf returns the number by which a node's claims are known.
func HolderOf(node string) uint64 { return xxhash.Sum64String(node) }

func (t *Tally) node(id string) *node {
	if t.nodes[id] == nil {
		t.nodes[id] = &node{id: id, holder: HolderOf(id)}
	}
	return t.nodes[id]
}

// Version returns that of this node's last post.
func (t *Tally) Version() uint64 { return t.self.version }

// SeenBy returns the last version that a node has acknowledged.
func (t *Tally) SeenBy(id string) uint64 {
	if n := t.nodes[id]; n != nil {
		return n.seen
	}
	return 0
}

// Step ends the claims whose terms the roster has ended. It is given this node's own term, or 0 if that has no lease.
func (t *Tally) Step(term uint64) {
	for _, n := range t.nodes {
		if n.oldestTerm != 0 && t.hasEnded(n, n.oldestTerm) {
			t.endClaims(n)
		}
	}
	if term == t.term {
		return
	}
	if t.term = term; term != 0 {
		t.self.version++
		t.publish(nil) // which has the peers catch this node up
	}
	for _, pointer := range t.boards {
		if b := pointer.Value(); b != nil {
			b.wake()
		}
	}
}

func (t *Tally) hasEnded(n *node, term uint64) bool {
	return !t.roster.IsMember(n.id) || t.roster.HasEnded(n.id, term)
}

func (t *Tally) endClaims(n *node) {
	now := t.clock.Now()
	n.oldestTerm = 0
	for _, e := range t.entries {
		switch c := e.claimOf(n); {
		case c == nil || c.hasEnded():
		case t.hasEnded(n, c.term):
			e.tellBoard() // while it has one
			t.setClaim(e, *c, now)
			t.tidy(e)
		default:
			n.noteTerm(c.term)
		}
	}
}

func (n *node) noteTerm(term uint64) {
	if n.oldestTerm == 0 || term < n.oldestTerm {
		n.oldestTerm = term
	}
}

// NewBoard returns one mailbox's. wake must not block.
func (t *Tally) NewBoard(wake func()) *Board {
	t.lastBoard++
	b := &Board{tally: t, number: t.lastBoard, wake: wake}
	if len(t.boards) == cap(t.boards) {
		t.boards = slices.DeleteFunc(t.boards, func(pointer weak.Pointer[Board]) bool { return pointer.Value() == nil })
	}
	t.boards = append(t.boards, weak.Make(b))
	return b
}

// Package roster decides who the members of a cluster are, and whether this node may run entities.
// It does no input or output, and its caller's lock guards it.
//
// Each node pings every other once a second, and an answer grants it a lease from the time that it
// asked. The nodes never have to agree on anything, since each step needs its own evidence:
//
//   - A lease starts when every member grants it, and counts the same members. That list is then settled.
//   - It lasts while most members go on granting it: most of the settled list, and of each list that
//     this node has shown since, because another node may have settled on that.
//   - A member is removed when most have not granted it anything for longer than a lease, all at the same
//     moment. Its own clock has then ended its lease, and it can only start another with everybody's answer.
//
// A member whose process is known to have ended is not counted.
package roster

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

const (
	// LeaseLength is how long an answer to a ping lets a node run entities.
	LeaseLength = 7 * time.Second
	// PingEvery is the longest time between two pings.
	PingEvery = time.Second

	drift       = 500 * time.Millisecond // for clocks to differ over one lease, and for a lapse to be acted on
	isRecent    = 3 * time.Second        // an answer that is no older
	rememberFor = time.Hour              // a member that is out
	maxMembers  = 10_000
	maxLists    = 256
)

// member is one start of a node.
type member struct {
	id, addr, name string
	term           uint64
	status         wire.Standing_Status
	changed        uint64 // the roster's version then

	grantedAt time.Time // when this node last granted it a lease, or first heard of it
	heardAt   time.Time
	answer    answer
	shown     shown // by its last ping

	outAt time.Time
	// isDoubted says that it went while this node had no lease. It may first have helped to remove this node.
	isDoubted bool
}

type shown struct {
	digest   uint64
	hasLease bool
}

// answer is a member's latest to this node's pings.
type answer struct {
	*wire.Pong
	sent, received time.Time
	grantEnd       time.Time
}

// list is the members that a node counted at some time, oldest first.
type list struct {
	members []*member
	digest  uint64
	madeAt  time.Time
	isShown bool // to another node
}

// Roster is one node's view of the members.
type Roster struct {
	allSides bool
	start    time.Time
	self     *member
	members  map[string]*member
	version  uint64 // counts changes to their standing

	lists     []*list // that may be in force: the settled one if there is one, and last the present one
	listCount uint64
	settledAt time.Time // zero until a list is

	term        *transport.Term // nil while it has no lease
	seededAt    time.Time       // when the last search for other nodes began; see Seeded
	newUntil    time.Time       // see AwaitCallers
	hasSearched bool
	doubtAt     time.Time
	hasNews     bool
	clock       clock
}

// New returns that of a node which knows no other. With allSides, it needs no majority.
func New(id, addr, name string, allSides bool) *Roster {
	now := time.Now()
	r := &Roster{allSides: allSides, start: now, version: 1, clock: clock{start: now}}
	r.self = &member{id: id, addr: addr, name: name, term: 1, changed: 1}
	r.members = map[string]*member{id: r.self}
	r.relist(now)
	return r
}

// Meet counts a node that has answered at an address, before it has said anything of itself.
func (r *Roster) Meet(id, addr string) {
	r.merge(&wire.Standing{Id: id, Addr: addr}, id, time.Now())
}

// merge takes in what the node from says of a member.
func (r *Roster) merge(s *wire.Standing, from string, now time.Time) {
	m := r.members[s.GetId()]
	switch {
	case m == nil && (s.GetStatus() != wire.Standing_IN || len(r.present().members) >= maxMembers): // or no record would ever be forgotten
		return
	case m == nil:
		m = &member{id: s.GetId(), grantedAt: now, heardAt: now}
		r.members[m.id] = m
	case cmp.Or(cmp.Compare(s.GetTerm(), m.term), cmp.Compare(s.GetStatus(), m.status)) <= 0:
		return
	case m == r.self:
		r.lapse(s.GetTerm())
		return
	case m.status != wire.Standing_IN && s.GetStatus() == wire.Standing_IN && from != m.id:
		return // one that only some can reach would otherwise come and go for ever
	}
	if m.status != wire.Standing_IN {
		m.heardAt = now
	}
	m.addr, m.name, m.term = s.GetAddr(), s.GetName(), s.GetTerm()
	r.setStatus(m, s.GetStatus(), now)
}

func (r *Roster) setStatus(m *member, status wire.Standing_Status, now time.Time) {
	r.version++
	m.status, m.changed, m.outAt, r.hasNews = status, r.version, now, true
	m.isDoubted = status == wire.Standing_GONE && !r.hasLease() && r.isListed(m)
	if m.isDoubted {
		r.doubtAt = now
	}
}

func (r *Roster) isListed(m *member) bool {
	return slices.ContainsFunc(r.lists, func(l *list) bool { return slices.Contains(l.members, m) })
}

// MarkGone notes that a member's process has ended.
func (r *Roster) MarkGone(id string) {
	if m := r.members[id]; m != nil && m.status != wire.Standing_GONE {
		r.setStatus(m, wire.Standing_GONE, time.Now())
	}
}

// Leave ends this node's lease for good, and has its next pings say so.
func (r *Roster) Leave() {
	r.endLease()
	r.MarkGone(r.self.id)
}

// relist makes a new present list if the members have changed.
func (r *Roster) relist(now time.Time) {
	present := &list{madeAt: now}
	for _, m := range r.members {
		if m.status == wire.Standing_IN {
			present.members, present.digest = append(present.members, m), present.digest+xxhash.Sum64String(m.id)
		}
	}
	if len(r.lists) > 0 && r.present().digest == present.digest {
		return
	}
	slices.SortFunc(present.members, func(a, b *member) int { return strings.Compare(a.id, b.id) })
	first := 0
	if !r.settledAt.IsZero() {
		first = 1
	}
	later := slices.DeleteFunc(r.lists[first:], func(l *list) bool {
		if l.digest == present.digest {
			present.madeAt, present.isShown = l.madeAt, l.isShown
		}
		return l.digest == present.digest || !l.isShown || len(l.members) == 1 // no other node can have settled on those
	})
	r.lists = slices.Concat(r.lists[:first], later[max(len(later)-maxLists, 0):], []*list{present})
	r.listCount++
}

func (r *Roster) present() *list { return r.lists[len(r.lists)-1] }

// Step draws the conclusions from all that has been heard, and from the time. It
// reports whether there is news, which the other nodes should get in a ping now.
func (r *Roster) Step() (hasNews bool) {
	now := time.Now()
	if r.term != nil && r.term.IsOver() {
		r.lapse(r.self.term)
	}
	if r.hasNews {
		r.relist(now)
	}
	for _, m := range r.members {
		r.judge(m, now)
	}
	if r.hasNews {
		r.relist(now)
	}
	if r.self.status == wire.Standing_IN {
		r.keepLease(now)
	}
	hasNews, r.hasNews = r.hasNews, false
	return hasNews
}

// judge removes or forgets a member that has been silent for long enough.
func (r *Roster) judge(m *member, now time.Time) {
	switch {
	case m == r.self:
	case m.status != wire.Standing_IN:
		if now.Sub(m.outAt) > rememberFor && !r.isListed(m) {
			delete(r.members, m.id)
		}
	case now.Sub(m.grantedAt) <= LeaseLength+drift:
	case r.isReplaced(m) && now.Sub(m.heardAt) > LeaseLength:
		r.setStatus(m, wire.Standing_GONE, now)
	case r.isOutvoted(m, now):
		r.setStatus(m, wire.Standing_REMOVED, now)
	}
}

// isReplaced reports whether a later start has a member's name.
func (r *Roster) isReplaced(old *member) bool {
	return old.name != "" && slices.ContainsFunc(r.present().members, func(m *member) bool { return m.name == old.name && m.id > old.id })
}

// Others yields the ID and address of each other member.
func (r *Roster) Others(yield func(id, addr string) bool) {
	for _, m := range r.present().members {
		if m != r.self && m.status == wire.Standing_IN && !yield(m.id, m.addr) {
			return
		}
	}
}

// IsMember reports whether a node is counted.
func (r *Roster) IsMember(id string) bool {
	return r.members[id] != nil && r.members[id].status == wire.Standing_IN
}

// IsGone reports whether a node's process is known to have ended.
func (r *Roster) IsGone(id string) bool {
	return r.members[id] != nil && r.members[id].status == wire.Standing_GONE
}

// HasEnded reports whether a member's term is known to be over, and with it all that it had claimed.
func (r *Roster) HasEnded(id string, term uint64) bool {
	m := r.members[id]
	return m != nil && (m.term > term || m.term == term && m.status != wire.Standing_IN)
}

// NameOf returns a member's name or, until that is known, its address.
func (r *Roster) NameOf(id string) string { return cmp.Or(r.members[id].name, r.members[id].addr) }

// Silent returns, by their IDs, the names of the members that have not answered lately.
func (r *Roster) Silent() map[string]string {
	silent, now := map[string]string{}, time.Now()
	for _, m := range r.members {
		if m.status == wire.Standing_IN && !r.isInTouch(m, now) {
			silent[m.id] = r.NameOf(m.id)
		}
	}
	return silent
}

func (r *Roster) isInTouch(m *member, now time.Time) bool {
	return m == r.self || now.Sub(m.heardAt) <= isRecent
}

// HasCutLink reports whether a member has been silent for long after it would have been removed, had the others lost it too.
func (r *Roster) HasCutLink() bool {
	now := time.Now()
	return r.hasLease() && slices.ContainsFunc(r.present().members, func(m *member) bool { return m != r.self && now.Sub(m.heardAt) > LeaseLength+2*isRecent })
}

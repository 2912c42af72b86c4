package roster

import (
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// forever is the length of the lease of a node that has no other to fear.
const forever = 100 * 365 * 24 * time.Hour

// Term returns this node's lease, or nil, and the number by which the others know it.
func (r *Roster) Term() (*transport.Term, uint64) { return r.term, r.self.term }

func (r *Roster) hasLease() bool { return r.term != nil && !r.term.IsOver() }

func (r *Roster) endLease() {
	if r.term != nil {
		r.term.End()
		r.term = nil
	}
}

// lapse begins the term after one that has ended.
func (r *Roster) lapse(ended uint64) {
	if r.self.status == wire.Standing_IN {
		r.endLease()
		r.self.term = ended + 1
		r.setStatus(r.self, wire.Standing_IN, time.Now())
	}
}

// Seeded says that a search for other nodes, which began then, has met all that answered. A node starts the
// first lease of a cluster only after one in which no address was silent, since that could be a cluster of one.
func (r *Roster) Seeded(began time.Time, silent int) {
	r.hasSearched = true
	if silent == 0 || r.allSides || !r.settledAt.IsZero() {
		r.seededAt = began
	}
}

// AwaitCallers keeps the node from starting a new cluster for a time. If it is the only seed of a running one, and
// has been restarted, nothing tells it so until the others dial it again.
func (r *Roster) AwaitCallers(d time.Duration) { r.newUntil = r.start.Add(d) }

// isNew reports whether this node may yet hear of a running cluster, from a seed or a caller.
// Until it cannot, neither it nor the nodes that it meets start one.
func (r *Roster) isNew() bool {
	return r.settledAt.IsZero() && !r.allSides && (r.seededAt.IsZero() || time.Now().Before(r.newUntil))
}

func (r *Roster) keepLease(now time.Time) {
	isUnsettled := r.term == nil || len(r.lists) > 1
	if isUnsettled && r.isAgreed(now) && (r.term != nil || r.mayStart()) {
		r.lists, r.settledAt = []*list{r.present()}, now
		r.present().isShown = true
		if r.term == nil {
			r.term, r.hasNews = transport.NewTerm(now.Add(drift)), true
		}
	}
	if r.term != nil && !r.term.Renew(r.leaseEnd(now)) {
		r.lapse(r.self.term)
	}
}

// isAgreed reports whether every member has granted a lease since the list last changed, and has the same list.
func (r *Roster) isAgreed(now time.Time) bool {
	present := r.present()
	return !slices.ContainsFunc(present.members, func(m *member) bool {
		a, round := m.answer, m.answer.GetRound()
		return m != r.self && (!a.grantEnd.After(now) || round.GetTerm() != r.self.term || round.GetList() != r.listCount || a.GetDigest() != present.digest)
	})
}

// mayStart reports whether these members are the cluster, and not a few nodes that know nothing of the rest.
func (r *Roster) mayStart() bool {
	members := r.present().members
	return slices.ContainsFunc(members, func(m *member) bool { return m.answer.GetHasLease() }) ||
		r.isSeeded() && (!r.settledAt.IsZero() || !r.isNew() && !slices.ContainsFunc(members, func(m *member) bool { return m.answer.GetIsNew() }))
}

func (r *Roster) isSeeded() bool { return !r.seededAt.IsZero() && !r.seededAt.Before(r.doubtAt) }

// leaseEnd returns the time until which no majority can be without a grant to this node.
func (r *Roster) leaseEnd(now time.Time) time.Time {
	if len(r.lists) == 1 && len(r.present().members) == 1 {
		return now.Add(forever)
	}
	end := now.Add(LeaseLength)
	for _, l := range r.lists {
		// No node acts on a new list for a lease, which gives its new members time to answer.
		if until := slices.MaxFunc([]time.Time{r.grantedUntil(l, end), l.madeAt.Add(LeaseLength)}, time.Time.Compare); until.Before(end) {
			end = until
		}
	}
	return end
}

// grantedUntil returns the latest time, up to limit, until which most of a list have granted a lease.
func (r *Roster) grantedUntil(l *list, limit time.Time) time.Time {
	times := []time.Time{limit}
	for _, m := range l.members {
		times = append(times, m.answer.grantEnd)
	}
	slices.SortFunc(times, time.Time.Compare)
	tooLate, _ := slices.BinarySearchFunc(times, true, func(t time.Time, _ bool) int {
		if r.isMajority(l, isLiving, func(m *member) bool { return m == r.self || !m.answer.grantEnd.Before(t) }) {
			return -1
		}
		return 1
	})
	return times[max(tooLate-1, 0)]
}

func isLiving(m *member) bool { return m.status != wire.Standing_GONE }

// isMajority reports whether most of a list's members that count are on this side. A tie goes to the side with the oldest.
func (r *Roster) isMajority(l *list, counts, isOnThisSide func(*member) bool) bool {
	lead, hasOldest, isFirst := 0, false, true
	for _, m := range l.members {
		if !counts(m) {
			continue
		}
		isHere := isOnThisSide(m)
		if isFirst {
			hasOldest, isFirst = isHere, false
		}
		if isHere {
			lead++
		} else {
			lead--
		}
	}
	return r.allSides || lead > 0 || lead == 0 && hasOldest
}

// isOutvoted reports whether there was a moment at which most members, this one included, had no grant out to a member.
func (r *Roster) isOutvoted(silent *member, now time.Time) bool {
	if r.settledAt.IsZero() && !r.allSides {
		return false // it does not know whom the others count
	}
	hasVoted := func(m *member) bool {
		return m.status == wire.Standing_IN && m.answer.GetVotes() && m.answer.GetLapsed()[silent.id] > 0 && now.Sub(m.answer.sent) <= isRecent
	}
	moment := now // which is before each voter answered
	for _, m := range r.present().members {
		if hasVoted(m) && m.answer.sent.Before(moment) {
			moment = m.answer.sent
		}
	}
	isVoter := func(m *member) bool {
		return m == r.self || hasVoted(m) && m.answer.received.Sub(moment)+drift <= time.Duration(m.answer.GetLapsed()[silent.id])
	}
	counts := func(m *member) bool { // the grants of one that has gone outlast it
		return isLiving(m) || m.isDoubted || moment.Sub(m.outAt) <= LeaseLength+drift && m != silent
	}
	if moment.Sub(silent.grantedAt) <= LeaseLength+drift || moment.Sub(r.settledAt) <= LeaseLength+drift {
		return false
	}
	return !slices.ContainsFunc(r.lists, func(l *list) bool { return !r.isMajority(l, counts, isVoter) })
}

// LacksSeeds reports whether a silent seed keeps the node from starting a cluster, and it has found none.
func (r *Roster) LacksSeeds() bool {
	return r.hasSearched && r.settledAt.IsZero() && r.seededAt.IsZero() && !r.mayStart()
}

// IsOutnumbered reports whether the node has no lease, and cannot get one with the nodes that it reaches.
func (r *Roster) IsOutnumbered() bool {
	now := time.Now()
	if r.hasLease() || r.allSides {
		return false
	} else if r.LacksSeeds() {
		return true
	}
	isHere := func(m *member) bool { return isLiving(m) && r.isInTouch(m, now) }
	if !slices.ContainsFunc(r.present().members, func(m *member) bool { return !isHere(m) }) {
		return false // they will all answer
	}
	return slices.ContainsFunc(r.lists, func(l *list) bool {
		return !r.isMajority(l, func(m *member) bool { return isLiving(m) || m.isDoubted }, isHere)
	})
}

package roster

import (
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/wire"
)

// Ping returns one for a node that has been told of the changes up to a version, and the version that it is told now.
func (r *Roster) Ping(told uint64) (_ *wire.Ping, version uint64) {
	ping := &wire.Ping{
		Round:  &wire.Round{Sent: int64(time.Since(r.start)), Term: r.self.term, List: r.listCount},
		Digest: r.show(), Clock: r.Epoch(), HasLease: r.hasLease(),
	}
	for _, m := range r.members {
		if m.changed > told && m.term > 0 {
			ping.Changes = append(ping.Changes, &wire.Standing{Id: m.id, Addr: m.addr, Name: m.name, Term: m.term, Status: m.status})
		}
	}
	return ping, r.version
}

func (r *Roster) show() (digest uint64) {
	r.present().isShown = true
	return r.present().digest
}

// Answer takes in a node's ping, and grants it a lease if it is a member. It reports
// whether that node has changed since its last ping, so that asking it again could settle the list.
func (r *Roster) Answer(from string, ping *wire.Ping) (pong *wire.Pong, isWorthAsking bool) {
	now := time.Now()
	r.SeeEpoch(ping.GetClock())
	for _, s := range ping.GetChanges() {
		r.merge(s, from, now)
	}
	if r.hasNews {
		r.relist(now)
	}
	pong = &wire.Pong{Round: ping.GetRound(), Digest: r.show(), Clock: r.Epoch(), HasLease: r.hasLease(), IsNew: r.isNew()}
	asker := r.members[from]
	if asker == nil || asker == r.self || r.HasEnded(from, ping.GetRound().GetTerm()) || asker.status != wire.Standing_IN {
		return pong, false
	}
	asker.grantedAt, pong.Granted = now, true
	pong.Votes = !slices.ContainsFunc(r.lists, func(l *list) bool { return !slices.Contains(l.members, asker) })
	for _, m := range r.members { // the asker may count one that this node has removed
		if lapsed := now.Sub(m.grantedAt) - LeaseLength; m != r.self && isLiving(m) && lapsed > 0 {
			if pong.Lapsed == nil {
				pong.Lapsed = map[string]int64{}
			}
			pong.Lapsed[m.id] = int64(lapsed)
		}
	}
	before := asker.shown
	asker.shown = shown{ping.GetDigest(), ping.GetHasLease()}
	return pong, asker.shown != before && ping.GetDigest() == pong.GetDigest() && (r.term == nil || len(r.lists) > 1)
}

// Answered takes in a node's answer to a ping.
func (r *Roster) Answered(from string, pong *wire.Pong) {
	now, m := time.Now(), r.members[from]
	r.SeeEpoch(pong.GetClock())
	sent := r.start.Add(time.Duration(pong.GetRound().GetSent()))
	if m == nil || m == r.self || sent.After(now) || sent.Before(m.answer.sent) {
		return
	}
	m.heardAt, m.answer = now, answer{Pong: pong, sent: sent, received: now, grantEnd: m.answer.grantEnd}
	if pong.GetGranted() {
		m.answer.grantEnd = sent.Add(LeaseLength)
	} else {
		pong.Digest = 0 // it agrees to nothing
	}
}

// clock counts microseconds. It starts at the calendar time, runs at the rate of the monotonic
// clock, and jumps ahead to any reading of another node's. So a cluster's clocks stay within
// a ping's delay of each other, which is far less than it takes to find that a node has died.
type clock struct {
	start time.Time
	ahead uint64
}

func (c *clock) now() uint64 {
	return uint64(max(c.start.UnixMicro(), 0)+time.Since(c.start).Microseconds()) + c.ahead
}

// Epoch returns a number above every one that this node has used or seen.
func (r *Roster) Epoch() uint64 {
	r.clock.ahead++
	return r.clock.now()
}

// Now returns the time in microseconds, on which the members roughly agree.
func (r *Roster) Now() int64 { return int64(r.clock.now()) }

// SeeEpoch takes in one of another node.
func (r *Roster) SeeEpoch(epoch uint64) {
	if now := r.clock.now(); epoch > now {
		r.clock.ahead += epoch - now
	}
}

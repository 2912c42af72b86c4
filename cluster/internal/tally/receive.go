package tally

import (
	"errors"
	"math"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/internal/wire"
)

// maxCount is more permits than any limit has, and so few that sums of it do not overflow.
const maxCount = min(1<<48, math.MaxInt/4)

// Honest peers stay far below these. A session that passes them is dropped, so nothing that was not kept is acknowledged.
const (
	maxOverLimit = 8 // times the limit on IDs
	maxNodes     = 100_000
	maxSpent     = 1 << 20 // counts for one ID
)

// Receive takes in the next news of a peer's feed.
func (t *Tally) Receive(from string, news *wire.Permits) error {
	peer, now := t.node(from), t.clock.Now()
	if news.GetBeginsDump() {
		peer.dumps++
	}
	t.changes++
	for _, limit := range news.GetLimits() {
		if err := t.merge(peer, limit, now); err != nil {
			return err
		}
	}
	if news.GetEndsDump() {
		t.dropUndumped(peer, news.GetVersion())
	}
	peer.seen = max(peer.seen, news.GetSeen())
	if news.GetVersion() == 0 {
		return nil
	}
	peer.version = max(peer.version, news.GetVersion())
	if f := peer.feed; f != nil && news.GetTerm() > f.term {
		f.term, f.isBehind = news.GetTerm(), true
	}
	t.push(peer.feed, &wire.Permits{Seen: peer.version})
	return nil
}

func (t *Tally) merge(peer *node, limit *wire.Limit, now clock.Time) error {
	if len(limit.GetId()) != len(permits.ID{}) {
		return errors.New("the ID of a shared limit is malformed")
	}
	e := t.entry(permits.ID(limit.GetId()))
	defer t.tidy(e)
	e.prune(now)
	if len(t.entries) > maxOverLimit*t.limit || len(t.nodes)+len(limit.GetClaims()) > maxNodes || len(e.spent)+len(limit.GetSpent()) > maxSpent {
		return errors.New("it says more of shared limits than any node keeps")
	}
	for _, w := range limit.GetClaims() {
		t.mergeClaim(e, peer, w, now)
	}
	for _, w := range limit.GetSpent() {
		if w.GetNanosLeft() > 0 {
			freeAt := now.Add(time.Duration(w.GetNanosLeft()))
			s := t.spentAt(e, spent{holder: w.GetHolder(), step: w.GetStep(), freeAt: freeAt})
			s.count, s.freeAt = max(s.count, countOf(w.GetCount())), min(s.freeAt, freeAt)
		}
	}
	e.changed = t.changes
	e.tellBoard()
	return nil
}

func countOf(n uint64) int { return int(min(n, maxCount)) }

// mergeClaim lets a node's own word replace a relayed copy of the same post.
func (t *Tally) mergeClaim(e *entry, peer *node, w *wire.PermitClaim, now clock.Time) {
	c := claim{
		node: peer, version: w.GetVersion(), term: w.GetTerm(), dump: peer.dumps, per: time.Duration(max(w.GetPerNanos(), 0)),
		held: countOf(w.GetHeld()), needs: countOf(w.GetNeeds()), isContested: w.GetContested(),
	}
	if w.GetNanosLeft() > 0 {
		c.freeAt = now.Add(time.Duration(w.GetNanosLeft()))
	}
	isRelayed := w.GetNode() != ""
	if isRelayed {
		c.node, c.dump = t.node(w.GetNode()), 0
	}
	switch old := e.claimOf(c.node); {
	case c.node == t.self, old != nil && old.version > c.version:
	case isRelayed && (c.version <= c.node.version || old != nil && old.version == c.version):
	default:
		t.setClaim(e, c, now)
	}
}

// dropUndumped drops the claims that a peer had withdrawn before its dump. What it had spent of them was in that.
func (t *Tally) dropUndumped(peer *node, version uint64) {
	if peer.claims == 0 {
		return
	}
	isWithdrawn := func(c claim) bool { return c.node == peer && c.dump != peer.dumps && c.version <= version }
	for _, e := range t.entries {
		if c := e.claimOf(peer); c != nil && isWithdrawn(*c) {
			e.dropClaims(isWithdrawn)
			e.tellBoard()
			t.tidy(e)
		}
	}
}

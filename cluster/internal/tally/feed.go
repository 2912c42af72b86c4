package tally

import (
	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/internal/wire"
)

// chunkSize is about how many claims and counts go in one part of a dump or a catch-up.
const chunkSize = 1000

// feed is what has yet to be sent to one peer in one session: a dump, and then this node's posts and acknowledgements.
//
// A node that does not count the peer as a member does not wait for it, so it can use permits after the dump has
// passed, and die unheard. Every member counts the peer once that has a term. So for each of its terms it is
// caught up with what the other nodes have said since, ahead of the next acknowledgement.
type feed struct {
	notify   func()
	hasBegun bool // until then it queues nothing, since the dump will have it all

	walk      []permits.ID  // the rest of the dump or catch-up; each is read as it is sent
	dumpEnd   *wire.Permits // set during the dump
	walkedAt  uint64        // the tally's count of changes as the last of those began
	term      uint64        // the peer's last
	isBehind  bool          // it is owed a catch-up
	queue     []*wire.Permits
	queueSize int
}

// OpenFeed begins one to a peer, in place of any other. notify is called when Next has something.
func (t *Tally) OpenFeed(id string, notify func()) {
	n := t.node(id)
	n.feed, n.seen = &feed{notify: notify}, 0
}

// CloseFeed ends that to a peer.
func (t *Tally) CloseFeed(id string) {
	n := t.node(id)
	n.feed, n.seen = nil, 0
}

// publish gives every feed the post with the present version.
func (t *Tally) publish(limits []*wire.Limit) {
	post := &wire.Permits{Limits: limits, Version: t.self.version, Term: t.term}
	for _, n := range t.nodes {
		t.push(n.feed, post)
	}
}

// push starts a feed again from the dump if it has fallen too far behind. The feed may be nil.
func (t *Tally) push(f *feed, news *wire.Permits) {
	if f == nil || !f.hasBegun {
		return
	}
	f.queue, f.queueSize = append(f.queue, news), f.queueSize+sizeOf(news)
	if f.queueSize > t.limit {
		*f = feed{notify: f.notify}
	}
	f.notify()
}

func sizeOf(news *wire.Permits) int { return 1 + len(news.GetLimits()) }

// Next returns what to send to a peer, or nil, and whether more of a dump is to come. The caller must not change it.
func (t *Tally) Next(id string) (news *wire.Permits, isDumping bool) {
	peer := t.nodes[id]
	if peer == nil || peer.feed == nil {
		return nil, false
	}
	f, begins := peer.feed, !peer.feed.hasBegun
	if begins {
		f.hasBegun, f.dumpEnd = true, &wire.Permits{EndsDump: true, Version: t.self.version, Term: t.term, Seen: peer.version}
		t.beginWalk(f, func(*entry) bool { return true })
	} else if f.isBehind && len(f.walk) == 0 {
		since := f.walkedAt
		t.beginWalk(f, func(e *entry) bool { return e.changed > since })
	}
	switch {
	case len(f.walk) > 0 || f.dumpEnd != nil:
		limits := t.nextChunk(peer)
		if news = new(wire.Permits); len(f.walk) == 0 && f.dumpEnd != nil {
			news, f.dumpEnd = f.dumpEnd, nil
		}
		news.Limits, news.BeginsDump = limits, begins
	case len(f.queue) > 0:
		news = f.queue[0]
		f.queue[0], f.queue, f.queueSize = nil, f.queue[1:], f.queueSize-sizeOf(news)
	}
	return news, f.dumpEnd != nil
}

func (t *Tally) beginWalk(f *feed, which func(*entry) bool) {
	f.walkedAt, f.isBehind = t.changes, false
	for id, e := range t.entries {
		if which(e) {
			f.walk = append(f.walk, id)
		}
	}
}

// nextChunk leaves out other nodes' claims to run at once, which end with those nodes.
func (t *Tally) nextChunk(peer *node) (limits []*wire.Limit) {
	f, now := peer.feed, t.clock.Now()
	for size := 0; size < chunkSize && len(f.walk) > 0; f.walk = f.walk[1:] {
		e := t.entries[f.walk[0]]
		if e == nil {
			continue
		}
		limit := &wire.Limit{Id: e.id[:]}
		for _, c := range e.claims {
			switch {
			case c.hasEnded() && c.freeAt <= now:
			case c.node == t.self:
				limit.Claims = append(limit.Claims, c.toWire(now))
			case c.node != peer && c.per > 0 && c.held > 0:
				relayed := c.toWire(now)
				relayed.Node = c.node.id
				limit.Claims = append(limit.Claims, relayed)
			}
		}
		for _, s := range e.spent {
			if s.freeAt > now {
				limit.Spent = append(limit.Spent, s.toWire(now))
			}
		}
		if count := len(limit.GetClaims()) + len(limit.GetSpent()); count > 0 {
			limits, size = append(limits, limit), size+count
		}
	}
	if len(f.walk) == 0 {
		f.walk = nil
	}
	return limits
}

func (c *claim) toWire(now clock.Time) *wire.PermitClaim {
	w := &wire.PermitClaim{Version: c.version, Term: c.term, PerNanos: int64(c.per), Held: uint64(c.held), Needs: uint64(c.needs), Contested: c.isContested}
	if c.hasEnded() {
		w.NanosLeft = int64(c.freeAt - now)
	}
	return w
}

func (s *spent) toWire(now clock.Time) *wire.SpentPermits {
	return &wire.SpentPermits{Holder: s.holder, Step: s.step, Count: uint64(s.count), NanosLeft: int64(s.freeAt - now)}
}

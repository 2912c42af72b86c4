package cluster

import (
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/mailroom/mailroom/cluster/internal/roster"
	"github.com/mailroom/mailroom/cluster/internal/shards"
	"github.com/mailroom/mailroom/internal/wire"
)

const (
	tickEvery = 250 * time.Millisecond
	// A peer answers a ping every second. If it has not for so long, its connection is broken and dialled again.
	breakAfter = 3 * time.Second
	// After so long it is given up, whatever gossip says.
	loseAfter         = 10 * time.Second
	goneAfter         = 2 * time.Second // nothing listens at its address
	loseReplacedAfter = 3 * time.Second // a newer start wants its name, or it is no member
)

// peer is one start of another node, or this node itself.
type peer struct {
	id, addr string
	gossiped bool // memberlist has it

	out *sender   // this node's messages to it
	in  *receiver // its messages to this node

	// From its table:
	known     bool
	knownAt   time.Time
	name      string
	labels    map[string]string
	leaving   bool
	version   uint64
	endpoints map[uint64]*wire.Endpoint
	instances map[uint64]*instance // of the endpoints, while its name is its own
	finders   map[uint64][]func(error)
	needs     map[string]*shards.Bits // by the name of an Entities
	seen      uint64                  // the version of this node's table that it has
	topics    peerTopics

	keepsNoPermits bool // its build has no shared limits

	isDown     bool      // the last dial failed
	refusedAt  time.Time // since when nothing has listened at its address
	isGranting bool      // its last answer counted this node as a member
	progress   uint64    // of its session, at the last look
	alive      time.Time // its last sign of life
}

// meet returns the peer with this ID, and greets it if it is new.
func (n *Node) meet(id, addr string) *peer {
	p := n.peers[id]
	if p == nil && id != n.self.id && len(n.peers) < maxPeers && n.net.ctx.Err() == nil {
		p = &peer{id: id, addr: addr, alive: time.Now(), needs: map[string]*shards.Bits{}}
		n.peers[id] = p
		n.openSession(p)
	}
	return p
}

// forget ends all dealings with a peer.
func (n *Node) forget(p *peer) {
	delete(n.peers, p.id)
	if p.known && !p.leaving && len(n.lost) < maxPeers {
		n.lost[p.addr] = time.Now()
	}
	n.dropTable(p)
	n.dropTopics(p)
	n.sharing.tally.CloseFeed(p.id)
	p.out.close()
	if p.in != nil {
		p.in.close()
	}
	n.signal()
}

// markGone forgets a peer whose process has ended.
func (n *Node) markGone(p *peer) {
	n.roster.MarkGone(p.id)
	n.forget(p)
	delete(n.topics.gaps.since, p.id)
	delete(n.topics.informed, p.id)
	n.reconcile()
}

// lose gives up on a peer, but goes on dialling it while it is a member, or gossip says that it lives.
func (n *Node) lose(p *peer) {
	n.forget(p)
	if p.gossiped || n.roster.IsMember(p.id) {
		if again := n.meet(p.id, p.addr); again != nil {
			again.gossiped, again.isDown, again.refusedAt = p.gossiped, true, p.refusedAt
		}
	}
}

// restartSession is for a peer that has forgotten this node's session.
func (n *Node) restartSession(p *peer) {
	old := p.out
	n.openSession(p)
	if p.version > 0 && n.byName[p.name] == p {
		p.out.Tell(&wire.Control{Seen: p.version})
	}
	old.close()
}

// inStep reports whether every peer that can be reached has this version of
// this node's table and, if mutual, has sent its own.
func (n *Node) inStep(version uint64, mutual bool) bool {
	for _, p := range n.peers {
		if !p.isOutOfReach() && !p.leaving && (p.seen < version || mutual && !p.known) {
			return false
		}
	}
	return true
}

func (p *peer) isOutOfReach() bool { return p.isDown && (!p.known || !p.refusedAt.IsZero()) }

// watch is the node's one periodic task.
func (n *Node) watch() {
	var pingedAt time.Time
	for last := time.Now(); n.net.pause(tickEvery); {
		now := time.Now()
		n.mu.Lock()
		if now.Sub(last) > roster.PingEvery { // this process was asleep, so its peers are not to blame
			n.wokeAt = now
		}
		n.lookedAt, last = now, now
		for _, p := range slices.Collect(maps.Values(n.peers)) {
			n.checkOn(p, now)
		}
		if now.Sub(pingedAt) > roster.PingEvery-tickEvery/2 {
			pingedAt = now
			n.pingAll()
		}
		n.reconcile()
		n.checkCutOff(now)
		n.expire(now)
		n.sharing.tally.Expire()
		n.giveWay()
		n.unlockAndMove()
	}
}

func (n *Node) pingAll() {
	for _, p := range n.peers {
		p.out.Ping()
	}
}

func (n *Node) checkOn(p *peer, now time.Time) {
	s := p.out
	if progress := s.Progress(); progress != p.progress && progress > 0 || n.wokeAt.Equal(now) {
		p.progress, p.alive = progress, now
	}
	switch silent := now.Sub(p.alive); {
	case n.peers[p.id] != p:
	case !p.refusedAt.IsZero() && now.Sub(p.refusedAt) > goneAfter && now.Sub(n.wokeAt) > goneAfter:
		n.markGone(p)
	case silent > loseAfter, p.known && silent > loseReplacedAfter && (n.isContested(p) || !n.roster.IsMember(p.id)):
		n.lose(p)
	case silent > breakAfter && s.conn != nil && now.Sub(s.connectedAt) > breakAfter:
		_ = s.conn.Close()
	}
}

// isContested reports whether another start of a node has the same name as p.
func (n *Node) isContested(p *peer) bool {
	for _, other := range n.peers {
		if other != p && other.known && !other.leaving && other.name == p.name {
			return !p.leaving
		}
	}
	return !p.leaving && p.name == n.self.name
}

// giveWay leaves the cluster if an older node has this one's name. A newcomer does so in Join; one that is still here did not know of it.
func (n *Node) giveWay() {
	if twin := n.namesake(); twin != nil && !n.joining && n.err == nil && twin.id < n.self.id && twin.alive.Sub(twin.knownAt) > 2*syncLimit {
		err := n.errNamesake(twin)
		n.err = err
		n.log(slog.LevelError, "leaving the cluster", "error", err)
		go n.quit(err) // it waits for the watch, and Shutdown waits for it
	}
}

func (n *Node) logProtocolError(p *peer, err error) {
	n.log(slog.LevelError, "dropping a session", "node", p.name, "addr", p.addr, "error", err)
}

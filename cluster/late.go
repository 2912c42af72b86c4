package cluster

import (
	"fmt"
	"maps"
	"time"

	"github.com/mailroom/mailroom/internal/router"
)

// This is how listeners learn of the gaps that a publisher cannot see by itself. A topic is late for a peer if its
// listeners began before that peer was known to have it. The peer is told so, and answers with word of a gap if it has
// published there. A peer that went while this node was cut off can answer nothing, so every listener has a gap.

// informed is how far a peer has had this node's topics in time. It outlasts the peer's sessions, and its loss.
type informed struct {
	version uint64 // later topics are late, once their listeners have begun
	toldBy  uint64 // the version with which the peer has been told of all that are late; until it has that, version stays
}

// inform records how far a peer has got. At the limit it forgets another, for which every topic is then late.
func (all *topics) inform(id string, to informed) {
	if _, has := all.informed[id]; !has && len(all.informed) >= maxPeers {
		for other := range all.informed {
			delete(all.informed, other)
			break
		}
	}
	all.informed[id] = to
}

func (n *Node) isLate(p *peer, own ownTopic) bool {
	return !n.joining && !p.leaving && own.begun > n.topics.informed[p.id].version
}

// beginTopic notes that a topic's listeners now count on every message, whichever peers have the version that they waited for.
func (n *Node) beginTopic(t router.Topic, version uint64) {
	all := &n.topics
	own, has := all.own[t]
	if !has {
		return
	} else if own.begun == 0 {
		own.begun = version
		all.own[t] = own
	}
	for _, p := range n.peers {
		feed := &p.out.topics
		if feed.acknowledged >= own.begun || !n.isLate(p, own) {
			continue
		}
		all.version++
		all.inform(p.id, informed{all.informed[p.id].version, all.version})
		if feed.hasBegun {
			feed.note(t, true, true)
			p.out.Notify()
		}
	}
}

// beginTopics is for the end of Join, which has waited for the peers to have the topics up to a version.
func (n *Node) beginTopics(version uint64) {
	n.topics.gaps.joined = time.Now()
	for t, own := range n.topics.own {
		if own.begun > 0 || own.version <= version {
			n.beginTopic(t, own.version)
		}
	}
}

// checkCutOff follows the members that were silent while this node was cut off or asleep, until each is back or has gone.
func (n *Node) checkCutOff(now time.Time) {
	cutFrom, isCutOff := n.topics.cutFrom, n.isOutnumbered || n.wokeAt.Equal(now)
	if !isCutOff && len(cutFrom) == 0 {
		return
	}
	silent := n.roster.Silent()
	for id, name := range cutFrom {
		if _, isSilent := silent[id]; isSilent {
			continue
		}
		if delete(cutFrom, id); !n.roster.IsMember(id) {
			why := fmt.Errorf("node %q went while this node was cut off from its cluster; listen again, and fetch what was missed", name)
			n.enqueue(&n.rebalances, func() { n.conn.MissAll(why) })
		}
	}
	if isCutOff && len(n.topics.own) > 0 {
		maps.Copy(cutFrom, silent) // so it has no more than the roster does
	}
}

package cluster

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mailroom/mailroom/cluster/internal/session"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// This is how each node learns on which topics the others listen. The news goes as
// a session's notices, so all that changes during one write is sent, and acknowledged, together.

// topics is a node's part in listeners' topics.
type topics struct {
	own     map[router.Topic]ownTopic
	version uint64 // rises with each change that Listen waits for

	informed map[string]informed // by a peer's ID
	cutFrom  map[string]string   // the names, by ID, of the members that this node has not heard since it was cut off

	routes  map[router.Topic][]transport.Queue // each a *remoteTopic; a slice is replaced, never changed
	kinds   topicKinds
	owing   []*remoteTopic // to be told of a gap, as soon as their sessions can take a message
	blocked int            // publishers that wait for room
	gaps    gaps
}

func newTopics() topics {
	return topics{
		own: map[router.Topic]ownTopic{}, routes: map[router.Topic][]transport.Queue{},
		informed: map[string]informed{}, cutFrom: map[string]string{},
		kinds: topicKinds{all: map[session.Kind]*session.Kind{}}, gaps: gaps{since: map[string]uint32{}},
	}
}

type ownTopic struct {
	interest router.Interest
	begun    uint64 // its version when the first Listen on it returned, or 0
	version  uint64
}

// peerTopics is what this node knows of one peer's topics.
type peerTopics struct {
	count   int
	dump    uint32    // numbers those that it has begun
	version uint64    // of its topics, that this node has
	joined  time.Time // its Join returned no earlier

	// The bytes on their way to it, for the topics whose publishers never wait and for the others:
	hearing, waiting int
}

// topicFeed is what one session has yet to tell its peer of this node's topics.
type topicFeed struct {
	hasBegun, hasDumped bool
	changed             map[router.Topic]bool // and whether the peer has the topic. So one that comes and goes untold leaves nothing
	version, seen       uint64                // the last of each that were sent
	acknowledged        uint64                // the version of this node's topics that the peer has
}

// topicsChunk is about the most bytes of names in one notice.
const topicsChunk = 16 << 10

var _ router.TopicCarrier = (*carrier)(nil)

func (c *carrier) SetInterest(t router.Topic, interest router.Interest) {
	n := (*Node)(c)
	n.mu.Lock()
	defer n.mu.Unlock()
	all := &n.topics
	own, had := all.own[t]
	switch {
	case own.interest == interest:
		return
	case interest == router.NoInterest:
		delete(all.own, t)
	case interest < own.interest:
		all.own[t] = ownTopic{interest, own.begun, own.version}
	default:
		all.version++
		all.own[t] = ownTopic{interest, own.begun, all.version}
	}
	for _, p := range n.peers {
		if feed := &p.out.topics; feed.hasBegun {
			feed.note(t, had, interest != router.NoInterest)
			p.out.Notify()
		}
	}
}

func (f *topicFeed) note(t router.Topic, had, has bool) {
	switch peerHas, isNoted := f.changed[t]; {
	case isNoted && !peerHas && !has:
		delete(f.changed, t)
	case isNoted:
	case f.changed == nil:
		f.changed = map[router.Topic]bool{t: had}
	default:
		f.changed[t] = had
	}
}

func (c *carrier) AwaitInterest(ctx context.Context, t router.Topic) {
	n := (*Node)(c)
	n.mu.Lock()
	defer n.unlockAndMove()
	version := n.topics.own[t].version
	n.await(ctx, syncLimit, func() bool { return n.areTopicsKnown(version) })
	if ctx.Err() == nil {
		n.beginTopic(t, version)
	}
}

// areTopicsKnown reports whether every peer that is in touch has this node's topics up to a version.
func (n *Node) areTopicsKnown(version uint64) bool {
	for _, p := range n.peers {
		hasNoTopics := p.known && p.topics.dump == 0 // its build sent its table with no dump before it
		if p.out.topics.acknowledged < version && !p.isOutOfReach() && !p.leaving && !hasNoTopics {
			return false
		}
	}
	return true
}

// nextTopics returns the next notice for a peer, or nil. The first ones are a dump of all the topics.
func (s *sender) nextTopics() *wire.Topics {
	all, f, seen := &s.node.topics, &s.topics, s.peer.topics.version
	if f.hasDumped && len(f.changed) == 0 && f.version == all.version && f.seen == seen {
		return nil
	}
	news := &wire.Topics{BeginsDump: !f.hasBegun, Seen: seen}
	if !f.hasBegun {
		if joined := all.gaps.joined; !joined.IsZero() {
			news.JoinedMillis = uint64(time.Since(joined).Milliseconds()) + 1
		}
		for t := range all.own {
			f.note(t, false, true)
		}
	}
	f.hasBegun, f.seen = true, seen
	size := 0
	for t := range f.changed {
		if size >= topicsChunk {
			return news
		}
		interest, isLate := uint32(all.own[t].interest), s.node.isLate(s.peer, all.own[t])
		i := slices.IndexFunc(news.Lists, func(l *wire.TopicList) bool {
			return l.GetType() == t.Type && l.GetInterest() == interest && l.GetIsLate() == isLate
		})
		if i < 0 {
			i, size = len(news.Lists), size+len(t.Type)
			news.Lists = append(news.Lists, &wire.TopicList{Type: t.Type, Interest: interest, IsLate: isLate})
		}
		news.Lists[i].Names, size = append(news.Lists[i].Names, t.Name), size+len(t.Name)+2
		delete(f.changed, t)
	}
	news.Version, news.EndsDump = all.version, !f.hasDumped
	f.changed, f.version, f.hasDumped = nil, all.version, true
	return news
}

// applyTopics takes in a peer's notice.
func (n *Node) applyTopics(p *peer, news *wire.Topics) error {
	theirs := &p.topics
	if news.GetBeginsDump() {
		theirs.dump++
		theirs.joined = p.in.began.Add(-time.Duration(news.GetJoinedMillis()) * time.Millisecond) // the notice may have been long on its way
		p.out.topics.seen = 0                                                                     // its new session has had no acknowledgement
		p.out.Notify()
	}
	for _, list := range news.GetLists() {
		interest := router.Interest(min(list.GetInterest(), uint32(router.Waits)))
		for _, name := range list.GetNames() {
			n.setRoute(p, router.Topic{Type: list.GetType(), Name: name}, interest, list.GetIsLate())
		}
	}
	if theirs.count > 3*router.MaxTopics { // those of an earlier session count until the dump ends
		return errors.New("it listens on too many topics")
	}
	if news.GetEndsDump() {
		n.dropRoutes(p, func(r *remoteTopic) bool { return r.dump != theirs.dump })
		delete(n.topics.gaps.since, p.id)
	}
	if news.GetVersion() > theirs.version {
		theirs.version = news.GetVersion()
		p.out.Notify()
	}
	if feed := &p.out.topics; news.GetSeen() > feed.acknowledged {
		lacked := feed.acknowledged + 1
		feed.acknowledged = news.GetSeen()
		if was := n.topics.informed[p.id]; feed.acknowledged >= max(was.version, was.toldBy) {
			n.topics.inform(p.id, informed{version: feed.acknowledged})
		}
		if n.areTopicsKnown(lacked) { // or all who waited for this peer must still wait for another
			n.signal()
		}
	}
	n.tellGaps()
	return nil
}

func (n *Node) setRoute(p *peer, t router.Topic, interest router.Interest, isLate bool) {
	routes := n.topics.routes
	list := routes[t]
	i := slices.IndexFunc(list, func(q transport.Queue) bool { return asRemoteTopic(q).peer == p })
	switch {
	case i >= 0:
	case interest == router.NoInterest:
		return
	default:
		r := &remoteTopic{Topic: t, node: n, peer: p, wasUnrouted: n.topics.gaps.hasPublished(t, p.topics.joined)}
		i, list = len(list), append(slices.Clip(list), r)
		routes[t] = list
		p.topics.count++
		if n.topics.gaps.has(p.id, t) {
			r.miss()
		}
	}
	r := asRemoteTopic(list[i])
	r.interest, r.dump = interest, p.topics.dump
	if isLate && r.wasUnrouted {
		r.wasUnrouted = false
		r.miss()
	}
	if interest == router.NoInterest {
		p.topics.count--
		if len(list) == 1 {
			delete(routes, t)
		} else {
			routes[t] = slices.Concat(list[:i], list[i+1:])
		}
	}
	n.wakePublishers()
}

func asRemoteTopic(q transport.Queue) *remoteTopic { return q.(*remoteTopic) } //nolint:forcetypeassert // see routes

// dropRoutes forgets some of a peer's topics.
func (n *Node) dropRoutes(p *peer, which func(*remoteTopic) bool) {
	if p.topics.count == 0 {
		return
	}
	for t, list := range n.topics.routes {
		for _, q := range list {
			if r := asRemoteTopic(q); r.peer == p && which(r) {
				n.setRoute(p, t, router.NoInterest, false)
			}
		}
	}
}

// dropTopics is for a peer that has left or been lost.
func (n *Node) dropTopics(p *peer) {
	if p.topics.dump > 0 && !p.leaving {
		n.topics.gaps.begin(p.id)
	}
	n.dropRoutes(p, func(*remoteTopic) bool { return true })
}

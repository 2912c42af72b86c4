package cluster

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster/internal/session"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/transport"
)

// This is how a message on a topic crosses to a node that listens. It goes in the session like any other, but is
// never held, sent again or made a dead letter. In place of messages that are dropped, the node gets word of the gap.

// The endpoints that every node with topics has. Those of a table count from 1.
const (
	topicsEndpoint = math.MaxUint64 - iota
	gapsEndpoint
)

// topicOverhead is about what a session keeps for a message beside its bytes.
const topicOverhead = 128

// remoteTopic is the way to the listeners of one peer on one topic.
type remoteTopic struct {
	router.Topic
	node     *Node
	peer     *peer
	bytes    int             // that it has in the window of those that wait
	dump     uint32          // in or after which the peer last named it
	untold   int32           // words of a gap that are on their way
	interest router.Interest // none once it is on no route
	hasGap   bool            // since the last of those

	wasUnrouted bool // this node may have published on the topic after the peer joined, and before it had this route
}

// topicUse says what a message with a topic is.
type topicUse uint8

const (
	forHearing topicUse = iota
	forWaiting
	wordOfGap
)

func (c *carrier) RouteTopic(t router.Topic) []transport.Queue {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.topics.gaps.note(t)
	return c.topics.routes[t]
}

func (c *carrier) HasListeners(t router.Topic) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.topics.routes[t]) > 0
}

// Put implements transport.Queue.
func (r *remoteTopic) Put(m transport.Message) (transport.Sending, error) {
	r.node.mu.Lock()
	defer r.node.mu.Unlock()
	if r.offer(&m) {
		return nil, nil
	}
	b := &blockedPublish{r, m}
	b.message.Body = bytes.Clone(m.Body)
	return b, nil
}

// offer sends or drops a message. It reports false if its publisher must wait for room.
func (r *remoteTopic) offer(m *transport.Message) bool {
	n, theirs := r.node, &r.peer.topics
	if r.interest == router.NoInterest || r.peer.leaving || n.isClosed {
		n.topics.gaps.note(r.Topic) // the peer may have been lost since the message was routed
		return true
	}
	record := session.RecordOf(m, &n.scratch)
	size, use := record.Size()+topicOverhead, forHearing
	switch {
	case r.interest == router.Waits && theirs.waiting > 0 && r.bytes+theirs.waiting+size > n.cfg.WindowBytes:
		return false // one topic may take no more than it leaves free
	case r.interest == router.Waits:
		use = forWaiting
	case theirs.hearing > 0 && theirs.hearing+size > n.cfg.WindowBytes:
		n.ledger.Accepted++
		n.ledger.Dropped++
		r.miss()
		n.tellGaps()
		return true
	}
	if r.hasGap {
		r.tellGap()
	}
	n.ledger.Accepted++
	r.occupy(use, load{1, record.Size()}, 1)
	kind := n.topics.kinds.of(session.KindOf(m))
	r.peer.out.Send(&message{topic: r, topicUse: use}, &session.Label{Endpoint: topicsEndpoint, Kind: kind, Key: m.Key}, record)
	return true
}

func (r *remoteTopic) occupy(use topicUse, l load, sign int) {
	size := sign * (l.bytes + l.count*topicOverhead)
	r.node.inWindows += sign * l.count
	if use == forWaiting {
		r.bytes += size
		r.peer.topics.waiting += size
	} else {
		r.peer.topics.hearing += size
	}
}

// ended is told of messages that the peer has had, or else that have gone with their session. Call tellGaps afterwards.
func (r *remoteTopic) ended(use topicUse, l load, hasArrived bool) {
	n := r.node
	switch {
	case use == wordOfGap:
		r.untold -= int32(l.count)
		if r.untold == 0 && r.hasGap {
			n.topics.owing = append(n.topics.owing, r)
		}
	case hasArrived:
		n.ledger.Handled += int64(l.count)
	default:
		n.ledger.Dropped += int64(l.count)
	}
	if use != wordOfGap {
		r.occupy(use, l, -1)
	}
	if !hasArrived {
		r.miss()
	}
	if n.self.leaving {
		n.signal()
	} else if use == forWaiting {
		n.wakePublishers()
	}
}

// miss notes a gap. While word of an earlier one is on its way, no more is sent, so a node that does not read gets only one.
func (r *remoteTopic) miss() {
	all := &r.node.topics
	all.gaps.note(r.Topic)
	if !r.hasGap && r.untold == 0 {
		all.owing = append(all.owing, r)
	}
	r.hasGap = true
}

func (n *Node) tellGaps() {
	for _, r := range n.topics.owing {
		if r.hasGap && r.interest != router.NoInterest && !n.isClosed {
			r.tellGap()
		}
	}
	n.topics.owing = nil
}

func (r *remoteTopic) tellGap() {
	r.hasGap = false
	r.untold++
	var scratch []byte // the node's may have the message that is to follow
	label := &session.Label{Endpoint: gapsEndpoint, Kind: r.node.topics.kinds.of(session.Kind{Type: r.Type})}
	r.peer.out.Send(&message{topic: r, topicUse: wordOfGap}, label, session.RecordOf(&transport.Message{Topic: r.Name}, &scratch))
}

// topicKinds gives each Kind one address, by which a session knows it. A program has only so many types.
type topicKinds struct {
	all  map[session.Kind]*session.Kind
	last *session.Kind
}

func (k *topicKinds) of(kind session.Kind) *session.Kind {
	if k.last != nil && *k.last == kind {
		return k.last
	}
	if k.last = k.all[kind]; k.last == nil {
		k.last = new(kind)
		k.all[kind] = k.last
	}
	return k.last
}

// blockedPublish is a message that waits for room, because a listener has asked for that.
type blockedPublish struct {
	to      *remoteTopic
	message transport.Message
}

func (b *blockedPublish) Accepted(ctx context.Context, stall time.Duration) error {
	r, n := b.to, b.to.node
	n.mu.Lock()
	defer n.unlockAndMove()
	isTaken := false
	n.topics.blocked++
	n.await(ctx, stall, func() bool {
		isTaken = isTaken || r.offer(&b.message)
		return isTaken
	})
	n.topics.blocked--
	if isTaken {
		return nil
	}
	r.miss()
	n.tellGaps()
	err := fmt.Errorf("%w: the listeners on %q of node %q missed the message, since one that makes publishers wait is behind", actors.ErrMailboxFull, r.Name, r.peer.name)
	if ctx.Err() != nil {
		return fmt.Errorf("%w: %w", err, ctx.Err())
	}
	return err
}

// Outcome has nothing to wait for, since a message on a topic wants none.
func (*blockedPublish) Outcome(context.Context) (transport.Result, error) {
	return transport.Result{}, nil
}

func (n *Node) wakePublishers() {
	if n.topics.blocked > 0 {
		n.signal()
	}
}

// topicInbox is the session.Endpoint, and its consumer, at which one peer's messages on topics arrive, or its words of gaps.
type topicInbox struct {
	node      *Node
	peer      *peer
	isForGaps bool
}

func (in *topicInbox) Deliver(ctx context.Context, m *transport.Message, receipt transport.Receipt, _ transport.Wait) (transport.Held, error) {
	n := in.node
	if !in.isForGaps {
		n.conn.Hear(m, receipt)
		return nil, nil
	}
	n.mu.Lock()
	from := in.peer.name
	n.mu.Unlock()
	n.conn.Miss(router.Topic{Type: m.Type, Name: m.Topic}, from)
	return nil, receipt.Settle(ctx, transport.Result{})
}

func (in *topicInbox) Consumer() transport.Consumer       { return in }
func (*topicInbox) Lease(string, uint64) *transport.Lease { return nil }
func (*topicInbox) Load() int                             { return 0 }
func (*topicInbox) Rebalance()                            {}

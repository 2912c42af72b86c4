package cluster

import (
	"cmp"
	"fmt"
	"io"
	"log"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/hashicorp/memberlist"

	"github.com/mailroom/mailroom/actors"
)

// Member is one node of the cluster.
type Member struct {
	Name   string
	ID     string // different for each start
	Addr   string
	Labels map[string]string
}

// Event is a change of the members.
type Event struct {
	Kind   EventKind
	Member Member
}

// EventKind says what happened to a member.
type EventKind string

// The kinds of event.
const (
	Joined EventKind = "joined"
	Left   EventKind = "left" // gracefully
	Lost   EventKind = "lost" // it crashed, or cannot be reached; it may join again
)

const (
	maxEvents   = 10_000
	maxPeers    = 10_000
	rememberFor = time.Hour // a lost member, or an absent subscription
)

// newID returns a per-start ID. A later one sorts after an earlier one.
func newID() string { return uuid.Must(uuid.NewV7()).String() }

// Members returns the nodes that this one can send to, itself included, in order of name.
func (n *Node) Members() []Member {
	n.mu.Lock()
	defer n.mu.Unlock()
	var members []Member
	for _, p := range n.byName {
		members = append(members, p.member())
	}
	slices.SortFunc(members, func(a, b Member) int { return cmp.Compare(a.Name, b.Name) })
	return members
}

// Remove tells the cluster that a member or seed which does not answer has stopped for good, so that it is no longer counted.
// Use it when a machine has died, and left the others with [ErrNoMajority]. If that node is in fact
// running on the other side of a partition, both sides may then run its entities.
func (n *Node) Remove(name string) error {
	n.mu.Lock()
	defer n.unlockAndMove()
	err := fmt.Errorf("%w %q: only a member or seed that does not answer can be removed; Health names those", actors.ErrUnknownNode, name)
	if slices.Contains(n.silentSeeds, name) && !slices.Contains(n.removedSeeds, name) {
		n.removedSeeds, err = append(n.removedSeeds, name), nil
	}
	for id, silent := range n.roster.Silent() {
		if silent == name {
			n.roster.MarkGone(id)
			err = nil
		}
	}
	n.reconcile()
	return err
}

func (p *peer) member() Member { return Member{p.name, p.id, p.addr, maps.Clone(p.labels)} }

func (n *Node) emit(kind EventKind, p *peer) {
	if kind == Lost && !n.self.leaving {
		n.log(slog.LevelWarn, "lost a node", "node", p.name, "addr", p.addr)
	}
	switch event := (Event{kind, p.member()}); {
	case n.cfg.OnEvent == nil || n.self.leaving:
	case len(n.events.queue) >= maxEvents:
		n.log(slog.LevelWarn, "OnEvent is too far behind, and missed an event", "node", p.name)
	default:
		n.enqueue(&n.events, func() { n.cfg.OnEvent(event) })
	}
}

// gossipConfig names the node by its per-start ID, since memberlist would refuse
// an old name at a new address for a minute, and not notice a quick restart.
func (n *Node) gossipConfig() *memberlist.Config {
	c := memberlist.DefaultLANConfig()
	c.Name, c.Transport, c.Events = n.net.id, n.net, (*gossip)(n)
	c.Logger = log.New(io.Discard, "", 0)
	c.TCPTimeout = handshakeLimit
	c.GossipInterval = 100 * time.Millisecond
	c.SuspicionMaxTimeoutMult, c.AwarenessMaxMultiplier = 2, 4 // a crash must be noticed within a request's time limit
	c.UDPBufferSize -= 40                                      // for the nonce and tag
	c.EnableCompression = false                                // its messages are a few dozen bytes
	return c
}

// gossip hears from memberlist, which holds its own lock meanwhile.
type gossip Node

func (g *gossip) NotifyJoin(m *memberlist.Node) {
	n := (*Node)(g)
	n.mu.Lock()
	defer n.mu.Unlock()
	if p := n.meet(m.Name, m.Address()); p != nil {
		p.gossiped = true
	}
}

func (g *gossip) NotifyLeave(m *memberlist.Node) {
	n := (*Node)(g)
	n.mu.Lock()
	defer n.unlockAndMove()
	if p := n.peers[m.Name]; p != nil {
		p.gossiped = false
		if !n.roster.IsMember(p.id) || time.Since(p.alive) > breakAfter { // or its own answers say otherwise
			n.lose(p)
		}
	}
}

func (*gossip) NotifyUpdate(*memberlist.Node) {}

// namesake returns a live peer that has this node's name.
func (n *Node) namesake() *peer {
	for _, p := range n.peers {
		if p.known && !p.leaving && p.name == n.self.name {
			return p
		}
	}
	return nil
}

func (n *Node) errNamesake(twin *peer) error {
	return fmt.Errorf("%w: the live node at %s is also named %q; give each node its own actors.NodeName",
		actors.ErrNameTaken, twin.addr, twin.name)
}

package cluster

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster/internal/session"
	"github.com/mailroom/mailroom/internal/keyset"
	"github.com/mailroom/mailroom/internal/room"
	"github.com/mailroom/mailroom/transport"
)

// group is this node's window to one handler or named subscription, whichever nodes run it, or to one
// instance alone. It has each message from its acceptance to its result. Senders wait for
// room in it just as they do for a mailbox, and one key or flow key can take only a share.
type group struct {
	groupName
	node          *Node
	name          string
	types         []string // on whose routes it lies
	isEntities    bool
	instances     []*instance
	pinned        *instance
	expectedUntil time.Time                // while it has no instance
	self          [1]transport.Destination // itself
	kinds         []*session.Kind

	load    load
	settled uint64 // ever
	senders room.Line[*entry]

	keys        keyset.Map[*keyState]
	keyless     keyState
	flows       flows
	waiting     map[*keyState]struct{} // those that have held messages
	held        int
	turn        int // breaks ties; it moves with each message that is placed
	undelivered int // placed on this node, and not yet in its mailbox
	isStirred   bool
}

// load is how much of a window some messages take.
type load struct{ count, bytes int }

func (l *load) add(other load, sign int) {
	l.count += sign * other.count
	l.bytes += sign * other.bytes
}

func newGroup(n *Node, name groupName, actor string) *group {
	g := &group{groupName: name, node: n, name: actor, isEntities: name.entities != "", keys: keyset.NewMap[*keyState](), waiting: map[*keyState]struct{}{}}
	g.self[0], g.keyless.group = transport.Destination{Queue: g, CopiesBody: true}, g
	return g
}

func (g *group) String() string {
	if g.pinned != nil {
		return fmt.Sprintf("%q on node %q", g.name, g.pinned.peer.name)
	}
	return fmt.Sprintf("%q", cmp.Or(g.name, g.typ))
}

// Put implements transport.Queue.
func (g *group) Put(m transport.Message) (transport.Sending, error) {
	n := g.node
	n.mu.Lock()
	defer n.unlockAndMove()
	if err := g.refusal(&m); err != nil {
		return nil, err
	}
	e := new(entry)
	e.read(g, &m)
	w := e.waiter
	switch lack := g.shortage(e); {
	case !m.Due.IsZero():
		if err := n.schedule(e.keep(scheduled), m.Due); err != nil {
			return nil, err
		}
	case lack == room.None || m.IsAccepted:
		n.accept(e)
		g.enter(e)
	case g.isStranded():
		return nil, g.errStranded(e)
	default:
		w = e.keep(blocked).await(lack)
	}
	if w == nil {
		return nil, nil
	}
	return w, nil
}

func (g *group) refusal(m *transport.Message) error {
	switch n := g.node; {
	case n.isClosed:
		return fmt.Errorf("%w: %w", actors.ErrStopped, errLeft)
	case g.pinned != nil && g.pinned.gone && g.pinned.kind == transport.Actor:
		return fmt.Errorf("%w: %s has stopped, or its node was lost", actors.ErrStopped, g)
	case g.isEntities && n.isOutnumbered && m.Want != transport.Nothing && m.Due.IsZero():
		return n.errNoMajority()
	}
	return nil
}

// isStranded reports whether no room will come until another node does.
func (g *group) isStranded() bool {
	return g.pinned == nil && len(g.instances) == 0 || g.isEntities && g.node.isOutnumbered
}

func (g *group) errStranded(e *entry) error {
	return fmt.Errorf("%w: %s missed the message, since %d wait for it already: %w", actors.ErrMailboxFull, g, g.load.count, g.whyHeld(e))
}

// kindOf returns one of a few, since a program has only so many types.
func (g *group) kindOf(m *transport.Message) *session.Kind {
	for _, kind := range g.kinds {
		if kind.Type == m.Type && kind.ContentType == m.ContentType && kind.ReplyType == m.ReplyType && kind.Origin == m.Origin {
			return kind
		}
	}
	g.kinds = append(g.kinds, new(session.KindOf(m)))
	return g.kinds[len(g.kinds)-1]
}

// shortage returns what a message lacks, and finds the states of its key and its flow key if those have them.
func (g *group) shortage(e *entry) room.Shortage {
	cfg := &g.node.cfg
	e.keyState, e.flow = g.find(e.key), g.flows.find(e.flowKey)
	switch {
	case g.senders.IsAhead() || g.load.count > 0 && (g.load.count >= cfg.WindowMessages || g.load.bytes+e.record.Size() > cfg.WindowBytes):
		return room.OfRoom
	case e.flow != nil && g.lacksFlowShare(e.flow):
		e.waitsForFlow = true
		return room.OfShare
	case e.keyState != nil && e.keyState != &g.keyless && e.keyState.load.count > 0 && g.senders.LacksShare(e.key, g.weighKey(e.keyState), g.FreeRoom()):
		e.waitsForFlow = false
		return room.OfShare
	}
	return room.None
}

// weigh returns the larger or the smaller of the parts of the window that a count and its bytes are.
func (g *group) weigh(l load, isSmaller bool) int {
	const whole = 1 << 30
	byCount, byBytes := l.count*(whole/g.node.cfg.WindowMessages), l.bytes*(whole/g.node.cfg.WindowBytes)
	if isSmaller {
		return min(byCount, byBytes)
	}
	return max(byCount, byBytes)
}

// FreeRoom implements room.Space.
func (g *group) FreeRoom() int {
	return g.weigh(load{g.node.cfg.WindowMessages - g.load.count, g.node.cfg.WindowBytes - g.load.bytes}, true)
}

// LoadOf implements room.Space.
func (g *group) LoadOf(line string) int {
	if flowKey, isFlow := strings.CutPrefix(line, g.flowLinePrefix()); isFlow {
		return g.weighFlow(g.flows.find(flowKey))
	} else if ks := g.keys.Find(line); ks != nil && ks.load.count > 0 {
		return g.weighKey(ks)
	}
	return 0
}

// weighKey adds the load of the key's flow, so that a key which is stuck leaves some of that share to the flow's other keys.
func (g *group) weighKey(ks *keyState) int { return g.weigh(ks.load, false) + g.weighFlow(ks.flow) }

// block puts a message in the line for room. Its sender waits, unless it was accepted for later.
func (g *group) block(e *entry, lack room.Shortage) {
	e.phase, e.inLine = blocked, &room.Sender[*entry]{Who: e, Key: g.lineOf(e)}
	e.inLine.Admit = func() (room.Shortage, error) {
		lack := g.shortage(e)
		if lack == room.OfShare {
			e.inLine.Key = g.lineOf(e)
		}
		return lack, nil
	}
	g.senders.Add(e.inLine, lack, g)
	g.node.routes.waiting[g] = struct{}{}
}

// admitSenders lets blocked messages into the room that there is, and refuses their senders if none will come.
func (g *group) admitSenders() {
	n := g.node
	g.senders.Admit(g, func(e *entry, _ error) {
		if w := e.waiter; e.isLater {
			e.isLater = false
			n.later.count--
			g.flows.forgetDue(e)
		} else {
			n.accept(e)
			close(w.admitted)
		}
		g.enter(e)
	})
	if !g.senders.IsEmpty() && g.isStranded() {
		for _, s := range g.senders.All() {
			if !s.Who.isLater {
				g.turnAway(s.Who, g.errStranded(s.Who))
			}
		}
	}
}

// turnAway ends a blocked message.
func (g *group) turnAway(e *entry, err error) {
	g.senders.Remove(e.inLine)
	if e.isLater {
		g.node.fail(e, err)
		return
	}
	e.phase, e.waiter.refusal, e.waiter.entry = finished, err, nil
	close(e.waiter.admitted)
}

// enter puts an accepted message in the window, and sends it if it can. shortage has just been called for it.
func (g *group) enter(e *entry) {
	g.node.order++
	e.record.Order = g.node.order
	g.occupy(e)
	if ks := e.keyState; len(ks.held) > 0 || !ks.place(e) {
		ks.hold(e)
	}
}

func (g *group) occupy(e *entry) {
	if e.keyState == nil {
		e.keyState = g.newKey(e.key)
	}
	e.keyState.load.add(e.load(), 1)
	if e.flowKey != "" {
		g.occupyFlow(e)
	}
	g.load.add(e.load(), 1)
	g.node.inWindows++
}

// vacate takes out messages that are equal to m, and have this load together.
func (g *group) vacate(m *message, l load) {
	n, ks := g.node, m.keyState
	ks.load.add(l, -1)
	g.load.add(l, -1)
	g.settled++
	n.inWindows -= l.count
	if m.flow != nil {
		g.vacateFlow(m.flow, l)
	}
	if !g.senders.IsEmpty() {
		g.senders.MessageEnded(ks.key, g)
		n.stir(g)
	}
	ks.tidy()
	if n.self.leaving {
		n.signal()
	}
}

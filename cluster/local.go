package cluster

import (
	"context"
	"time"

	"github.com/mailroom/mailroom/cluster/internal/session"
	"github.com/mailroom/mailroom/transport"
)

// A message for this node usually goes straight to its mailbox, as a stay. One that
// has had to wait in the window is delivered from there, as if it came from another node.

// stay is a keyed message of this node in its own mailbox. It counts as placed, so that its key's order holds if the key moves.
type stay struct {
	self     [1]transport.Destination
	keyState *keyState // nil once it has ended
	node     *Node
	lease    *transport.Lease
	order    uint64
}

// stayAt returns nil if the message is not for this node's instance, or must wait for others.
func (g *group) stayAt(local *instance, to *transport.Address) *stay {
	inst, claim := g.pick(to.Key, to.FlowKey, to.Type)
	ks := g.find(to.Key)
	if inst != local || ks != nil && len(ks.held) > 0 {
		return nil
	} else if ks == nil {
		ks = g.newKey(to.Key)
	}
	if !ks.goTo(inst, claim) {
		return nil
	}
	s := &stay{keyState: ks, node: g.node, lease: local.listener.Lease(to.Key, ks.claim)}
	if g.isEntities && s.lease == nil { // the key has been away since its earlier messages went there
		ks.leave(1)
		return nil
	}
	g.node.order++
	s.order, s.self[0] = g.node.order, transport.Destination{Here: local.listener.consumer, Stay: s}
	return s
}

func (s *stay) Lease() *transport.Lease { return s.lease }

func (s *stay) Move(m transport.Message) (transport.Sending, error) {
	n := s.node
	n.mu.Lock()
	defer n.unlockAndMove()
	g := s.keyState.group
	if err := g.refusal(&m); err != nil {
		return nil, err
	}
	e := new(entry)
	e.read(g, &m)
	e.keyState, e.record.Order, s.keyState.isReturning = s.keyState, s.order, true
	e.flow, s.keyState.at.returnedAt = g.flows.find(e.flowKey), time.Now()
	n.accept(e)
	g.occupy(e)
	e.keyState.hold(e)
	if e.waiter == nil {
		return nil, nil
	}
	return e.waiter, nil
}

func (s *stay) End() {
	s.node.mu.Lock()
	defer s.node.unlockAndMove()
	if ks := s.keyState; ks != nil {
		s.keyState = nil
		ks.leave(1)
		ks.tidy()
	}
}

// localDeliveries is the messages that have been placed on this node's own instances.
type localDeliveries struct {
	queue     []*localDelivery
	unsettled map[*localDelivery]struct{}
	isRunning bool
}

// localDelivery is the transport.Receipt of one.
type localDelivery struct {
	entry    *entry
	listener *listener
	label    session.Label
}

func (n *Node) deliverHere(e *entry, label session.Label) {
	l, d := &n.local, &localDelivery{entry: e, listener: e.instance.listener, label: label}
	l.queue, l.unsettled[d] = append(l.queue, d), struct{}{}
	e.group.undelivered++
	if !l.isRunning {
		l.isRunning = true
		n.net.tasks.Go(n.deliverAll)
	}
}

func (n *Node) deliverAll() {
	n.mu.Lock()
	defer n.unlockAndMove()
	l := &n.local
	for len(l.queue) > 0 {
		d := l.queue[0]
		l.queue[0], l.queue = nil, l.queue[1:]
		g, w, m := d.entry.group, d.entry.waiter, d.entry.decode()
		m.Want, m.Deadline, m.Redelivered, m.KeyIsFinal = d.label.Want, d.label.Deadline, d.label.Redelivered, d.label.KeyIsFinal
		n.unlockAndMove()
		held, refusal := session.Deliver(d.listener, m, d)
		if refusal != nil {
			d.end(*refusal)
		}
		n.mu.Lock()
		g.undelivered--
		if held != nil && w != nil && w.hasGivenUp {
			n.enqueue(&n.chores, held.Abandon)
		} else if w != nil {
			w.held = held
		}
	}
	l.queue, l.isRunning = nil, false
	n.signal()
}

func (d *localDelivery) end(result session.Result) {
	n := d.listener.node
	n.mu.Lock()
	defer n.unlockAndMove()
	if _, isUnsettled := n.local.unsettled[d]; isUnsettled {
		delete(n.local.unsettled, d)
		n.apply(&d.entry.message, d.entry.record, &result)
	}
}

func (*localDelivery) Instant() {}

func (d *localDelivery) Lease(key string) *transport.Lease {
	return d.listener.Lease(key, d.label.Claim)
}

func (d *localDelivery) Settle(_ context.Context, r transport.Result) error {
	d.end(session.Result{Result: r})
	return nil
}

func (*localDelivery) Defer(context.Context, time.Time, int) (bool, error) { return false, nil }

func (d *localDelivery) Release(context.Context) error {
	d.end(session.Result{Ending: session.Released})
	return nil
}

// takeAll returns the messages that have no result. Their results are passed over if they come.
func (l *localDeliveries) takeAll() (all []*entry) {
	for d := range l.unsettled {
		all = append(all, d.entry)
	}
	clear(l.unsettled)
	l.queue = nil
	return all
}

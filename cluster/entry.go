package cluster

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster/internal/session"
	"github.com/mailroom/mailroom/internal/room"
	"github.com/mailroom/mailroom/transport"
)

// message is one for one group. While it is placed, its session has it by value, and its record in a frame.
// Those that follow one another and are equal share one value, and can end together.
type message struct {
	kind     *session.Kind
	key      string
	keyState *keyState    // once it is in the window
	flow     *flow        // the same, if it has a flow key
	instance *instance    // where it was last placed
	waiter   *waiter      // nil unless its sender waits
	topic    *remoteTopic // if it is for listeners; it then has no other field but topicUse

	topicUse   topicUse
	want       transport.Want
	isRekeyed  bool
	mayHaveRun bool
}

// entry is a message that no session has. It is on the stack, and only borrows its record, unless it must wait; see keep.
type entry struct {
	message
	record  session.Record
	group   *group
	flowKey string

	phase        phase
	isLater      bool // it was accepted for later, and is not yet in the window
	index        int  // in the schedule
	inLine       *room.Sender[*entry]
	waitsForFlow bool // the share that it last lacked was that of its flow key
}

type phase uint8

const (
	passing   phase = iota
	scheduled       // not yet due
	blocked         // waiting for room in the window
	held            // in the window, with nowhere to go yet
	finished        // but for its dead letter
)

// read makes e a new message. It needs the lock.
func (e *entry) read(g *group, m *transport.Message) {
	e.group, e.kind, e.key, e.want, e.mayHaveRun = g, g.kindOf(m), m.Key, m.Want, m.Redelivered
	e.record, e.flowKey = session.RecordOf(m, &g.node.scratch), m.FlowKey
	if m.Want != transport.Nothing {
		e.waiter = &waiter{group: g, deadline: m.Deadline, timeLimit: m.TimeLimit}
	}
}

// returned makes e a message that has been placed, and now is not.
func (e *entry) returned(m *message, record session.Record) {
	e.message, e.record, e.group = *m, record, m.keyState.group
	if m.flow != nil {
		e.flowKey = m.flow.key
	}
	e.instance.unsettled--
	e.keyState.leave(1)
}

func (e *entry) load() load { return load{1, e.record.Size()} }

// keep returns a copy that can wait.
func (e *entry) keep(p phase) *entry {
	kept := new(*e)
	if kept.phase = p; e.phase == passing {
		kept.record = e.record.Clone()
	}
	if e.waiter != nil {
		e.waiter.entry, e.waiter.placedAt = kept, nil
	}
	return kept
}

func (e *entry) isAwaited() bool { return e.want != transport.Nothing && !e.waiter.hasGivenUp }

func (e *entry) isRequest() bool { return e.want == transport.Reply }

func (e *entry) mayBeUnknown(err error) error {
	if e.mayHaveRun {
		return fmt.Errorf("%w: %w", actors.ErrOutcomeUnknown, err)
	}
	return err
}

func (e *entry) decode() *transport.Message {
	m := &transport.Message{Payload: transport.Payload{Type: e.kind.Type, ContentType: e.kind.ContentType}, ReplyType: e.kind.ReplyType, Origin: e.kind.Origin, Key: e.key}
	e.record.Read(m)
	return m
}

func (n *Node) accept(e *entry) {
	n.ledger.Accepted++
	if w := e.waiter; w != nil && w.timeLimit > 0 {
		w.deadline = time.Now().Add(w.timeLimit)
	}
}

// handled ends placed messages that have succeeded.
func (n *Node) handled(m *message, l load) {
	g := m.keyState.group
	m.instance.unsettled -= l.count
	m.keyState.leave(l.count)
	n.ledger.Handled += int64(l.count)
	g.vacate(m, l)
	m.conclude(transport.Result{}, nil)
}

// apply takes in what the instance of a placed message has answered.
func (n *Node) apply(m *message, record session.Record, r *session.Result) {
	e := new(entry)
	e.returned(m, record)
	g, ks := e.group, e.keyState
	wasAsking := ks.claim == 0 && e.key == ""
	switch {
	case r.Ending == session.Settled:
		n.settle(e, r.Result)
		return
	case r.Ending == session.Moved && r.Key != e.key && (wasAsking || e.key != "") && !e.isRekeyed && g.isEntities:
		g.vacate(&e.message, e.load())
		e.key, e.keyState, e.flow, e.isRekeyed = r.Key, g.find(r.Key), g.flows.find(e.flowKey), true
		g.occupy(e)
	default:
		e.instance.returnedAt = time.Now()
		ks.isReturning, e.mayHaveRun = true, e.mayHaveRun || r.Ending != session.Moved
		if ks.claim == 0 && (e.isAwaited() || !e.isRequest()) {
			e.instance.shunned = time.Now().Add(shunFor)
		}
	}
	n.retry(e)
}

// failOver deals with a placed message whose session has ended.
func (n *Node) failOver(m *message, record session.Record, hasLeft bool, cause error) {
	e := new(entry)
	e.returned(m, record)
	e.mayHaveRun = e.mayHaveRun || hasLeft || n.isClosed // a node that is leaving still writes its frames
	if pinned := e.group.pinned; !n.isClosed && (hasLeft && (e.isAwaited() || pinned != nil) || pinned != nil && pinned.gone) {
		n.fail(e, cause)
	} else {
		n.retry(e)
	}
}

// retry takes back a message that its instance will not settle.
func (n *Node) retry(e *entry) {
	if e.isRequest() && !e.isAwaited() {
		n.fail(e, context.Canceled)
		return
	}
	n.stirKey(e.keyState)
	e.keyState.hold(e)
}

// settle ends a message with its consumer's result.
func (n *Node) settle(e *entry, result transport.Result) {
	switch {
	case result.Err == nil:
		n.ledger.Handled++
	case result.DeadLettered:
		n.ledger.Dead++
	case e.isAwaited() || e.isRequest():
		n.ledger.Failed++
	default: // its sender gave up as the error was on its way
		n.deadLetter(e, result.Err)
		return
	}
	n.finish(e, result, nil)
}

// fail ends a message that no consumer has settled.
func (n *Node) fail(e *entry, err error) {
	if e.isAwaited() || e.isRequest() {
		n.ledger.Failed++
		n.finish(e, transport.Result{}, err)
	} else {
		n.deadLetter(e, err)
	}
}

// deadLetter keeps the message's room until its letter is recorded, which bounds how many wait for that.
func (n *Node) deadLetter(failed *entry, cause error) {
	e := failed.keep(finished)
	to := e.group.address(e.kind.Type)
	n.enqueue(&n.chores, func() {
		n.conn.DeadLetter(to, e.decode(), cause)
		n.mu.Lock()
		defer n.unlockAndMove()
		n.ledger.Dead++
		n.finish(e, transport.Result{}, cause)
	})
}

func (g *group) address(typ string) transport.Address {
	switch {
	case g.pinned != nil && g.pinned.kind == transport.Broadcast:
		return transport.Address{Kind: transport.Subscription, Name: g.name, Node: g.pinned.peer.name}
	case g.pinned != nil:
		return transport.Address{Kind: g.pinned.kind, Name: g.name, Node: g.pinned.peer.name}
	case g.subscription == "":
		return transport.Address{Kind: transport.Handler, Name: cmp.Or(g.name, typ)}
	}
	return transport.Address{Kind: transport.Subscription, Name: g.name}
}

func (n *Node) finish(e *entry, result transport.Result, err error) {
	if e.isLater {
		n.later.count--
		e.group.flows.forgetDue(e)
		n.signal()
	} else {
		e.group.vacate(&e.message, e.load())
	}
	e.conclude(result, err)
}

// conclude is the last step for a message, or several equal ones. One that has a waiter is equal to no other.
func (m *message) conclude(result transport.Result, err error) {
	if m.want != transport.Nothing {
		m.waiter.finish(result, err)
	}
	if m.waiter != nil {
		m.waiter.entry, m.waiter.placedAt = nil, nil
	}
}

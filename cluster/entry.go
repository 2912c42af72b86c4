package cluster

import (
	"cmp"
	"context"
	"fmt"
	"math/bits"
	"sync"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster/internal/session"
	"github.com/mailroom/mailroom/internal/room"
	"github.com/mailroom/mailroom/transport"
)

type phase uint8

const (
	loose     phase = iota // between two of the others
	scheduled              // not yet due
	blocked                // waiting for room in the window
	held                   // in the window, with nowhere to go yet
	placed                 // with a session
	finished
)

// entry is one message for one group.
type entry struct {
	record   []byte
	kind     *session.Kind
	key      string
	group    *group
	keyState *keyState
	instance *instance // where it was last placed
	waiter   *waiter   // nil unless its sender waits
	inLine   *room.Sender[*entry]
	order    uint64
	tag      uint64 // its name in its session

	want       transport.Want
	phase      phase
	isLater    bool // it was accepted for later, and is not yet in the window
	isRekeyed  bool
	mayHaveRun bool
}

// spareEntries recycles entries with their records, by powers of two from 128 bytes.
type spareEntries [10]sync.Pool

func (s *spareEntries) class(size int) (pool *sync.Pool, capacity int) {
	if i := max(bits.Len(uint(size-1))-7, 0); i < len(s) {
		return &s[i], 128 << i
	}
	return nil, size
}

// newEntry needs no lock.
func (n *Node) newEntry(g *group, m *transport.Message) (e *entry) {
	pool, capacity := n.spareEntries.class(session.RecordSize(m))
	if pool != nil {
		e, _ = pool.Get().(*entry)
	}
	if e == nil {
		e = &entry{record: make([]byte, 0, capacity)}
	}
	e.record, e.key, e.group, e.want, e.mayHaveRun = session.AppendRecord(e.record, m), m.Key, g, m.Want, m.Redelivered
	if m.Want != transport.Nothing {
		e.waiter = &waiter{group: g, entry: e, done: make(chan struct{}), deadline: m.Deadline, timeLimit: m.TimeLimit}
	}
	return e
}

func (n *Node) recycle(e *entry) {
	if e.waiter != nil {
		e.waiter.entry = nil
	}
	if pool, capacity := n.spareEntries.class(cap(e.record)); pool != nil && capacity == cap(e.record) {
		*e = entry{record: e.record[:0]}
		pool.Put(e)
	}
}

func (e *entry) size() int { return len(e.record) }

func (e *entry) isAwaited() bool { return e.want != transport.Nothing && !e.waiter.hasGivenUp }

func (e *entry) isRequest() bool { return e.want == transport.Reply }

func (e *entry) mayBeUnknown(err error) error {
	if e.mayHaveRun {
		return fmt.Errorf("%w: %w", actors.ErrOutcomeUnknown, err)
	}
	return err
}

// message decodes the entry. It needs no lock if nothing can end the entry meanwhile.
func (e *entry) message() *transport.Message {
	m := &transport.Message{Payload: transport.Payload{Type: e.kind.Type, ContentType: e.kind.ContentType}, ReplyType: e.kind.ReplyType, Origin: e.kind.Origin, Key: e.key}
	session.ReadRecord(e.record, m)
	return m
}

func (n *Node) accept(e *entry) {
	n.ledger.Accepted++
	if w := e.waiter; w != nil && w.timeLimit > 0 {
		w.deadline = time.Now().Add(w.timeLimit)
	}
}

// apply takes in what the instance of a placed message has answered.
func (n *Node) apply(e *entry, r session.Result) {
	g, ks := e.group, e.keyState
	wasAsking := ks.claim == 0 && e.key == ""
	e.unplace()
	switch {
	case r.Ending == session.Settled:
		n.settle(e, r.Result)
		return
	case r.Ending == session.Moved && r.Key != e.key && (wasAsking || e.key != "") && !e.isRekeyed && g.isEntities:
		g.vacate(e)
		e.key, e.keyState, e.isRekeyed = r.Key, g.find(r.Key), true
		g.rekeyed++
		g.occupy(e)
	default:
		ks.isReturning, e.mayHaveRun = true, e.mayHaveRun || r.Ending != session.Moved
		if ks.claim == 0 && (e.isAwaited() || !e.isRequest()) {
			e.instance.shunned = time.Now().Add(shunFor)
		}
	}
	n.retry(e)
}

// failOver deals with a placed message whose session has ended.
func (n *Node) failOver(e *entry, hasLeft bool, cause error) {
	e.unplace()
	e.mayHaveRun = e.mayHaveRun || hasLeft
	if pinned := e.group.pinned; hasLeft && (e.isAwaited() || pinned != nil) || pinned != nil && pinned.gone {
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
func (n *Node) deadLetter(e *entry, cause error) {
	e.phase = finished
	to := e.group.address(e.kind.Type)
	n.enqueue(&n.chores, func() {
		n.conn.DeadLetter(to, e.message(), cause)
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
		n.signal()
	} else {
		e.group.vacate(e)
	}
	if e.isRekeyed {
		e.group.rekeyed--
	}
	if w := e.waiter; e.want != transport.Nothing {
		w.result, w.err = result, err
		close(w.done)
	}
	n.recycle(e)
}

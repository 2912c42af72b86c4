package cluster

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster/internal/session"
	"github.com/mailroom/mailroom/internal/keyset"
	"github.com/mailroom/mailroom/transport"
)

// keyState exists while a key has messages that are not settled. It keeps their order: those that
// have been sent are all in one place, and the next goes there too, or is held until they have ended.
type keyState struct {
	group *group
	key   string
	hash  keyset.Key
	load  load
	flow  *flow // of its last message that had one; it may have ended since

	placed      int // with a session, or in a mailbox of this node
	at          *instance
	claim       uint64 // by which they went there
	isReturning bool   // one has been given back, so the rest will be

	held      []*entry
	isMixed   bool // those are out of order
	isStirred bool

	nextSpare *keyState // once no key has it
}

// find returns nil if the key has no state.
func (g *group) find(key string) *keyState {
	if key == "" || g.pinned != nil {
		return &g.keyless
	}
	return g.keys.Find(key)
}

func (g *group) newKey(key string) *keyState {
	var ks *keyState
	if n := g.node; n.spareKeys != nil {
		ks, n.spareKeys = n.spareKeys, n.spareKeys.nextSpare
	} else {
		ks = new(keyState)
	}
	ks.group, ks.key, ks.hash, ks.nextSpare = g, key, g.keys.KeyOf(key), nil
	g.keys.Put(ks.hash, ks)
	return ks
}

// tidy forgets the state if nothing needs it.
func (ks *keyState) tidy() {
	if g := ks.group; ks.load.count == 0 && ks.placed == 0 && !ks.isStirred && ks != &g.keyless {
		g.keys.Remove(ks.hash)
		*ks = keyState{nextSpare: g.node.spareKeys}
		g.node.spareKeys = ks
	}
}

// goTo counts one more message as placed on an instance, if that keeps the order.
func (ks *keyState) goTo(inst *instance, claim uint64) bool {
	switch {
	case ks.key == "" && !ks.group.isEntities: // which have no order between instances
	case ks.placed > 0:
		// They go on by the same claim, so that the instance gives back all of them or none.
		if ks.at != inst || ks.isReturning || (claim == 0) != (ks.claim == 0) {
			return false
		}
	case ks.isReturning && ks.at == inst && ks.claim == claim && claim != 0 && time.Since(inst.returnedAt) < shunFor:
		return false // the news that it has given the key up is on its way
	default:
		ks.at, ks.claim, ks.isReturning = inst, claim, false
	}
	ks.placed++
	return true
}

// leave undoes goTo for so many messages.
func (ks *keyState) leave(count int) {
	ks.placed -= count
	if ks.placed == 0 && len(ks.held) > 0 {
		ks.group.node.stirKey(ks)
	}
}

// place gives a message to a session. It reports false if the message must be held.
func (ks *keyState) place(e *entry) bool {
	g := ks.group
	inst, claim := g.pick(e.key, e.flowKey, e.kind.Type)
	if inst == nil || !ks.goTo(inst, claim) {
		return false
	}
	e.instance = inst
	inst.unsettled++
	g.turn++
	label := session.Label{Endpoint: inst.id, Kind: e.kind, Key: e.key, Claim: ks.claim, Redelivered: e.mayHaveRun, KeyIsFinal: e.isRekeyed}
	if e.isAwaited() && e.want != transport.Settlement {
		label.Want, label.Deadline = e.want, e.waiter.deadline
	}
	var tag uint64
	if inst.listener != nil {
		g.node.deliverHere(e.keep(held), label)
	} else {
		tag = inst.peer.out.Send(&e.message, &label, e.record)
	}
	if w := e.waiter; w != nil {
		w.entry, w.placedAt, w.tag = nil, inst, tag
	}
	return true
}

func (ks *keyState) hold(e *entry) {
	g := ks.group
	if len(ks.held) == 0 {
		g.waiting[ks], g.node.routes.waiting[g] = struct{}{}, struct{}{}
		g.node.stirKey(ks) // to see whether it is hopeless
	} else if e.record.Order < ks.held[len(ks.held)-1].record.Order {
		ks.isMixed = true
	}
	ks.held = append(ks.held, e.keep(held))
	g.held++
}

func (ks *keyState) unhold(e *entry) {
	if ks.held[0] == e {
		ks.held[0], ks.held = nil, ks.held[1:]
	} else {
		ks.held = without(ks.held, e)
	}
	ks.group.held--
	if len(ks.held) == 0 {
		ks.held = nil
		delete(ks.group.waiting, ks)
	}
}

// A change stirs the keys and groups that it may let move. They do so as the lock is released.

func (n *Node) stirKey(ks *keyState) {
	if !ks.isStirred {
		ks.isStirred, n.stirredKeys = true, append(n.stirredKeys, ks)
	}
}

func (n *Node) stir(g *group) {
	if !g.isStirred {
		g.isStirred, n.stirred = true, append(n.stirred, g)
	}
}

func (n *Node) unlockAndMove() {
	if len(n.stirredKeys)+len(n.stirred) > 0 {
		n.move()
	}
	n.mu.Unlock()
}

// move sends the held messages that can go, fails those that never will, and lets blocked senders in.
func (n *Node) move() {
	for len(n.stirredKeys)+len(n.stirred) > 0 {
		keys := n.stirredKeys
		n.stirredKeys = nil
		for _, ks := range keys {
			ks.moveHeld()
			n.stir(ks.group)
			ks.isStirred = false
			ks.tidy()
		}
		groups := n.stirred
		n.stirred = nil
		for _, g := range groups {
			g.isStirred = false
			g.admitSenders()
			if g.held == 0 && g.senders.IsEmpty() {
				delete(n.routes.waiting, g)
			}
		}
	}
}

func (ks *keyState) moveHeld() {
	g := ks.group
	if ks.isMixed {
		ks.isMixed = false
		slices.SortFunc(ks.held, func(a, b *entry) int { return cmp.Compare(a.record.Order, b.record.Order) })
	}
	for len(ks.held) > 0 && ks.place(ks.held[0]) {
		ks.unhold(ks.held[0])
	}
	if err := g.hopeless(); err != nil {
		ks.failHeld(err, func(*entry) bool { return true })
	} else if g.isEntities && g.node.isOutnumbered && slices.ContainsFunc(ks.held, (*entry).isAwaited) {
		ks.failHeld(g.node.errNoMajority(), (*entry).isAwaited)
	}
}

// failHeld is called for a key that is stirred, and so is not forgotten meanwhile.
func (ks *keyState) failHeld(err error, which func(*entry) bool) {
	for _, e := range slices.Clone(ks.held) {
		if which(e) {
			ks.unhold(e)
			ks.group.node.fail(e, e.mayBeUnknown(err))
		}
	}
}

// hopeless returns why held messages should wait no longer, if they should not.
func (g *group) hopeless() error {
	switch {
	case g.node.isClosed:
		return fmt.Errorf("%w: %w before the message was settled", actors.ErrStopped, errLeft)
	case g.pinned != nil && g.pinned.gone:
		return fmt.Errorf("%w: %s has gone", actors.ErrStopped, g)
	case g.pinned == nil && len(g.instances) == 0 && g.expectedUntil.IsZero():
		return fmt.Errorf("%w: %s was unsubscribed, or no node has run it for %v", actors.ErrNoHandler, g, rememberFor)
	}
	return nil
}

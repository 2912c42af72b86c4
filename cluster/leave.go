package cluster

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
)

// A node leaves in three steps, between which its actors drain and stop.

// absenceLimit is how long a leaving node waits for another to take the messages that have nowhere to go.
const absenceLimit = 10 * time.Second

// drain tells peers to send no more, and waits for what they have sent.
func (n *Node) drain(ctx context.Context) error {
	n.mu.Lock()
	defer n.unlockAndMove()
	n.self.leaving, n.events.queue = true, nil
	n.withdraw(ctx, false, slices.Collect(maps.Values(n.table.listeners)))
	n.serveOwnDelayed(ctx)
	return nil
}

// serveOwnDelayed gives this node's actors the messages that fall due in the drain
// and that no other node can take, and waits for them.
func (n *Node) serveOwnDelayed(ctx context.Context) {
	deadline, limited := ctx.Deadline()
	var last time.Time
	own := map[*group]bool{}
	for _, e := range n.later.entries {
		n.regroup(e.entry)
		if list := e.group.instances; len(list) == 1 && list[0].listener != nil && (!limited || e.due.Before(deadline)) {
			if !e.group.isEntities { // which keep their keys until another node wants them
				e.group = list[0].ownGroup(n)
			}
			if own[e.group] = true; e.due.After(last) {
				last = e.due
			}
		}
	}
	n.await(ctx, 0, func() bool {
		for g := range own {
			if (g.load.count > 0 || !g.senders.IsEmpty()) && !g.isStranded() {
				return false
			}
		}
		return len(n.later.entries) == 0 || n.later.entries[0].due.After(last)
	})
}

// flush waits until this node's own messages are settled. Those that are not by
// the deadline become dead letters.
func (n *Node) flush(ctx context.Context) error {
	n.mu.Lock()
	defer n.unlockAndMove()
	deadline, limited := ctx.Deadline()
	isDone := func(stranded int) bool {
		return n.inWindows == stranded && (n.later.count == 0 || limited && n.later.dueAfter(deadline))
	}
	n.await(ctx, absenceLimit, func() bool { return isDone(0) })
	n.await(ctx, 0, func() bool { return isDone(n.countStranded()) })
	n.abandonAll()
	return nil
}

func (n *Node) countStranded() (count int) {
	for g := range n.routes.waiting {
		if g.isStranded() || g.isEntities && !slices.ContainsFunc(g.instances, (*instance).open) {
			count += g.held
		}
	}
	return count
}

// abandonAll refuses new messages, and ends every one that this node still has.
func (n *Node) abandonAll() {
	n.isClosed = true
	err := fmt.Errorf("%w: %w before the message was settled", actors.ErrStopped, errLeft)
	for _, p := range n.peers {
		p.out.takeBack()
		for id := range p.finders {
			n.tellFinders(p, id, fmt.Errorf("%w: %w", actors.ErrStopped, errLeft))
		}
	}
	for _, e := range n.local.takeAll() {
		n.failOver(&e.message, e.record, true, err)
	}
	var blocked []*entry
	for g := range n.routes.waiting {
		for _, s := range g.senders.All() {
			blocked = append(blocked, s.Who)
		}
	}
	for _, e := range blocked {
		e.group.turnAway(e, err)
	}
	n.routesChanged()
	n.move() // which finds them all hopeless
	for _, e := range n.later.takeAll() {
		n.fail(e.entry, err)
	}
	n.await(context.Background(), 0, func() bool { return !n.chores.running })
}

// leave makes sure that peers have every result before it says goodbye, since
// they would take a missing one for a loss, and send that message again. They must
// have its last posts too, or all the permits that it held would count as spent.
func (n *Node) leave() {
	n.leaveOnce.Do(func() {
		const limit = 2 * time.Second
		n.mu.Lock()
		n.await(context.Background(), limit, func() bool {
			done := true
			for _, p := range n.peers {
				if p.in != nil && !p.in.HasDelivered() || p.isGranting && !p.isDown && n.lacksPosts(p.id, n.sharing.tally.Version()) {
					done = false
				}
			}
			return done
		})
		n.roster.Leave()
		n.reconcile()
		n.await(context.Background(), time.Second, func() bool { // those that miss it find that its port refuses
			return !slices.ContainsFunc(slices.Collect(maps.Values(n.peers)), func(p *peer) bool { return p.isGranting && !p.isDown })
		})
		alone := len(n.peers) == 0
		n.unlockAndMove()
		if n.list != nil {
			if !alone {
				_ = n.list.Leave(time.Second) // peers that miss it notice the silence
			}
			_ = n.list.Shutdown()
		}
		_ = n.net.Shutdown()
		n.net.tasks.Wait()
	})
}

// once is a sync.Once whose other callers wait on a channel, which lets a synctest clock move.
type once struct {
	hasBegun atomic.Bool
	done     chan struct{}
}

func (o *once) Do(f func()) {
	if o.hasBegun.Swap(true) {
		<-o.done
		return
	}
	defer close(o.done)
	f()
}

// quit takes the node out of the cluster while its system goes on.
func (n *Node) quit(cause error) {
	n.mu.Lock()
	n.err = cause
	if n.joining { // it has run no entity as a member, so it may go on with its own
		cause = nil
	}
	n.mu.Unlock()
	if n.conn != nil {
		ctx, cancel := context.WithTimeout(context.Background(), syncLimit)
		defer cancel()
		_ = n.drain(ctx)
		n.conn.Disconnect((*carrier)(n), cause)
		_ = n.flush(ctx)
	}
	n.leave()
}

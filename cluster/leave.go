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

// drain tells peers to send no more, and waits for what they have sent.
func (n *Node) drain(ctx context.Context) error {
	n.mu.Lock()
	defer n.mu.Unlock()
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
		n.regroup(e)
		if list := e.group.instances; len(list) == 1 && list[0].listener != nil && (!limited || e.message.Due.Before(deadline)) {
			e.group = list[0].ownGroup(n)
			if own[e.group] = true; e.message.Due.After(last) {
				last = e.message.Due
			}
		}
	}
	n.await(ctx, 0, func() bool {
		for g := range own {
			if g.count > 0 || g.blocked.Len() > 0 {
				return false
			}
		}
		return len(n.later.entries) == 0 || n.later.entries[0].message.Due.After(last)
	})
}

// flush waits until this node's own messages are settled. Those that are not by
// the deadline become dead letters.
func (n *Node) flush(ctx context.Context) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	deadline, limited := ctx.Deadline()
	n.await(ctx, 0, func() bool {
		return n.routes.inWindows == 0 && (n.later.count == 0 || limited && n.later.dueAfter(deadline))
	})
	n.abandonAll()
	return nil
}

// abandonAll refuses new messages, and ends every one that this node still has.
func (n *Node) abandonAll() {
	n.routes.closed = true
	err := fmt.Errorf("%w: %w before the message was settled", actors.ErrStopped, errLeft)
	for _, p := range n.everyPeer() {
		for _, e := range p.out.takeAll() {
			if n.routes.unplace(e); e.sent {
				n.fail(e, fmt.Errorf("%w: %w", actors.ErrOutcomeUnknown, err))
			} else {
				n.fail(e, err)
			}
		}
	}
	for g := range n.routes.busy {
		n.failWaiting(g, err)
	}
	for _, e := range n.later.takeAll() {
		n.fail(e, err)
	}
	for _, p := range n.peers {
		for id := range p.finders {
			n.tellFinders(p, id, fmt.Errorf("%w: %w", actors.ErrStopped, errLeft))
		}
	}
	n.await(context.Background(), 0, func() bool { return !n.chores.running })
}

// leave makes sure that peers have every result before it says goodbye, since
// they would take a missing one for a loss, and send that message again.
func (n *Node) leave() {
	n.leaveOnce.Do(func() {
		const limit = 2 * time.Second
		n.mu.Lock()
		n.await(context.Background(), limit, func() bool {
			done := true
			for _, p := range n.peers {
				if p.in != nil && !p.in.finish() {
					done = false
				}
			}
			return done
		})
		alone := len(n.peers) == 0
		n.mu.Unlock()
		if n.list != nil {
			if !alone {
				_ = n.list.Leave(time.Second) // peers that miss it notice the silence
			}
			_ = n.list.Shutdown()
		}
		_ = n.net.Shutdown()
		n.mu.Lock()
		for _, p := range n.everyPeer() {
			p.out.cancel()
		}
		n.mu.Unlock()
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
	n.mu.Unlock()
	if n.conn != nil {
		ctx, cancel := context.WithTimeout(context.Background(), syncLimit)
		defer cancel()
		_ = n.drain(ctx)
		n.conn.Disconnect((*carrier)(n))
		_ = n.flush(ctx)
	}
	n.leave()
}

package cluster

import (
	"errors"
	"net"
	"time"

	"github.com/mailroom/mailroom/cluster/internal/session"
	"github.com/mailroom/mailroom/internal/wire"
)

// receiver is a peer's session with this node: its messages and pings come in,
// and their answers go back. The node's lock guards it.
type receiver struct {
	*session.Inbound
	node   *Node
	peer   *peer
	number uint64
	began  time.Time
	turn   chan struct{} // one connection at a time
	conn   net.Conn
}

// acceptSession serves a connection on which a peer has asked for a session. It
// takes over from the session's earlier connection, if that still seems alive.
func (n *Node) acceptSession(c *conn, hello *wire.Hello) {
	r, refusal := n.findSession(c, hello)
	if r == nil {
		_ = c.answer(&wire.Hello{Refusal: refusal})
		return
	}
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
	case <-n.net.ctx.Done():
		return
	}
	if c.answer(&wire.Hello{Received: r.Received()}) != nil {
		return
	}
	err := r.Run(c, hello.GetReceived())
	n.mu.Lock()
	defer n.mu.Unlock()
	if errors.Is(err, session.ErrProtocol) && r.isCurrent() {
		n.logProtocolError(r.peer, err)
		r.close()
	}
}

func (n *Node) findSession(c *conn, hello *wire.Hello) (*receiver, wire.Hello_Refusal) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if hello.GetTo() != n.self.id {
		return nil, wire.Hello_WRONG_NODE
	}
	switch p := n.meet(hello.GetFrom(), hello.GetFromAddr()); {
	case p == nil:
	case p.in != nil && p.in.number == hello.GetSession():
		_ = p.in.conn.Close()
		p.in.conn = c
		return p.in, 0
	case !hello.GetResume() && (p.in == nil || p.in.number < hello.GetSession()):
		if p.in != nil {
			p.in.close()
		}
		p.in = &receiver{node: n, peer: p, number: hello.GetSession(), began: time.Now(), turn: make(chan struct{}, 1), conn: c}
		p.in.Inbound = session.NewInbound((*arrivals)(p.in), &n.buffers)
		return p.in, 0
	}
	return nil, wire.Hello_UNKNOWN_SESSION
}

func (r *receiver) isCurrent() bool { return r.peer.in == r }

func (r *receiver) close() {
	r.peer.in = nil
	_ = r.conn.Close()
	for _, held := range r.Close() {
		r.node.enqueue(&r.node.chores, held.Abandon)
	}
}

// arrivals is a receiver as its session sees it.
type arrivals receiver

func (a *arrivals) Endpoint(id uint64) session.Endpoint {
	if id == topicsEndpoint || id == gapsEndpoint {
		return &topicInbox{a.node, a.peer, id == gapsEndpoint}
	}
	a.node.mu.Lock()
	defer a.node.mu.Unlock()
	if l := a.node.table.listeners[id]; l != nil {
		return l
	}
	return nil
}

func (a *arrivals) Told(c *wire.Control) (answer *wire.Control, err error) {
	n, p := a.node, a.peer
	n.mu.Lock()
	defer n.unlockAndMove()
	switch {
	case !(*receiver)(a).isCurrent():
		return nil, nil
	case c.GetPing() != nil:
		pong, isWorthAsking := n.roster.Answer(p.id, c.GetPing())
		if answer = (&wire.Control{Pong: pong}); isWorthAsking {
			p.out.Ping()
		}
	case c.GetTable() != nil:
		err = n.applyTable(p, c.GetTable())
	case c.GetPermits() != nil: // which changes nothing that reconcile looks at
		n.signal()
		return nil, n.sharing.tally.Receive(p.id, c.GetPermits())
	case c.GetTopics() != nil: // nor does this
		return nil, n.applyTopics(p, c.GetTopics())
	default:
		p.seen = max(p.seen, c.GetSeen())
	}
	n.reconcile()
	return answer, err
}

func (a *arrivals) Counted() {
	a.node.mu.Lock()
	defer a.node.mu.Unlock()
	a.node.signal()
}

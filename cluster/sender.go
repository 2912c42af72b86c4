package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/mailroom/mailroom/cluster/internal/session"
	"github.com/mailroom/mailroom/internal/wire"
)

// sender is this node's session with a peer: its messages and pings go out, and their
// answers come back. A goroutine keeps it connected. The node's lock guards it.
type sender struct {
	*session.Outbound[message]
	node   *Node
	peer   *peer
	number uint64
	ctx    context.Context
	cancel context.CancelFunc
	told   uint64 // the version of the roster that its pings have carried
	topics topicFeed

	conn        net.Conn
	connectedAt time.Time
	resumes     bool // it has had a connection
}

// openSession begins a new one with a peer, which gets all that this node knows of shared limits, its topics, and then its whole table.
func (n *Node) openSession(p *peer) {
	n.sessions++
	s := &sender{node: n, peer: p, number: n.sessions}
	s.Outbound = session.NewOutbound(&n.mu, (*answers)(s), &n.buffers)
	s.ctx, s.cancel = context.WithCancel(n.net.ctx)
	p.out, p.seen = s, 0
	n.sharing.tally.OpenFeed(p.id, s.Notify)
	s.Tell(n.wholeTable())
	n.net.tasks.Go(s.keepConnected)
}

// close deals with the messages that have no result.
func (s *sender) close() {
	s.cancel()
	s.Close()
	s.takeBack()
}

func (s *sender) takeBack() {
	lost := errLost(s.peer)
	s.TakeAll(func(m *message, record session.Record, hasLeft bool) {
		if m.topic != nil {
			m.topic.ended(m.topicUse, load{1, record.Size()}, false)
		} else {
			s.node.failOver(m, record, hasLeft, lost)
		}
	})
	s.node.tellGaps()
}

func (s *sender) keepConnected() {
	for wait := time.Duration(0); s.ctx.Err() == nil; {
		began := time.Now()
		s.noteEnd(s.dialAndRun())
		wait = min(2*wait+5*time.Millisecond, time.Second)
		if time.Since(began) > time.Second {
			wait = 0
		}
		select {
		case <-time.After(wait):
		case <-s.ctx.Done():
		}
	}
}

var (
	errWrongNode      = errors.New("another node has the address")
	errUnknownSession = errors.New("the peer has forgotten the session")
)

func (s *sender) noteEnd(err error) {
	n, p := s.node, s.peer
	n.mu.Lock()
	defer n.unlockAndMove()
	s.conn = nil
	switch {
	case s.ctx.Err() != nil:
	case errors.Is(err, errWrongNode), errors.Is(err, syscall.ECONNREFUSED) && n.roster.IsGone(p.id):
		n.markGone(p)
	case errors.Is(err, session.ErrProtocol):
		n.logProtocolError(p, err)
		n.restartSession(p)
	case errors.Is(err, errUnknownSession):
		n.restartSession(p)
	case !errors.Is(err, syscall.ECONNREFUSED):
		p.refusedAt = time.Time{}
	case p.refusedAt.IsZero():
		p.refusedAt = time.Now()
	}
	n.signal()
}

func (s *sender) dialAndRun() error {
	n := s.node
	c, theirs, err := s.dial()
	n.mu.Lock()
	if s.ctx.Err() == nil {
		s.peer.isDown = err != nil
	}
	if err == nil {
		s.conn, s.connectedAt, s.resumes, s.peer.refusedAt = c, time.Now(), true, time.Time{}
	}
	n.mu.Unlock()
	if err != nil {
		return err
	}
	defer context.AfterFunc(s.ctx, func() { _ = c.Close() })()
	return s.Run(c, theirs)
}

func (s *sender) dial() (net.Conn, uint64, error) {
	c, answer, err := s.node.net.dial(s.ctx, s.peer.addr, &wire.Hello{
		Purpose: wire.Hello_SESSION, To: s.peer.id, Session: s.number, Resume: s.resumes, Received: s.Received(),
	})
	switch {
	case err != nil:
		return nil, 0, err
	case answer.GetRefusal() == wire.Hello_NONE:
		return c, answer.GetReceived(), nil
	case answer.GetRefusal() == wire.Hello_WRONG_NODE:
		err = errWrongNode
	case answer.GetRefusal() == wire.Hello_UNKNOWN_SESSION:
		err = errUnknownSession
	default:
		err = fmt.Errorf("refused: %v", answer.GetRefusal())
	}
	_ = c.Close()
	return nil, 0, err
}

// answers is a sender as its session sees it.
type answers sender

func (a *answers) Ping() (ping *wire.Ping) {
	ping, a.told = a.node.roster.Ping(a.told)
	return ping
}

func (a *answers) Answered(pong *wire.Pong) {
	a.peer.isGranting = pong.GetGranted()
	a.node.roster.Answered(a.peer.id, pong)
	a.node.reconcile()
}

func (a *answers) Notice() (*wire.Control, bool) {
	news, isDumping := a.node.sharing.tally.Next(a.peer.id)
	if news != nil {
		return &wire.Control{Permits: news}, isDumping || !a.topics.hasDumped
	} else if topics := (*sender)(a).nextTopics(); topics != nil {
		return &wire.Control{Topics: topics}, !a.topics.hasDumped
	}
	return nil, false
}

func (a *answers) Handled(m *message, count, bytes int) {
	if m.topic != nil {
		m.topic.ended(m.topicUse, load{count, bytes}, true)
	} else {
		a.node.handled(m, load{count, bytes})
	}
}

func (a *answers) Ended(m *message, record session.Record, result *session.Result) {
	if m.topic != nil {
		m.topic.ended(m.topicUse, load{1, record.Size()}, result.Ending == session.Settled)
		return
	}
	if result.Err != nil {
		result.Err.Node = a.peer.name
	}
	a.node.apply(m, record, result)
}

func (a *answers) Loaded(endpoint uint64, pending int) {
	if inst := a.peer.instances[endpoint]; inst != nil {
		inst.others, inst.othersAt = pending, time.Now()
	}
}

func (a *answers) Caught() {
	a.node.tellGaps()
	a.node.move()
}

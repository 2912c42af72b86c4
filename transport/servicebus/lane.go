package servicebus

import (
	"context"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/internal/locks"
)

const (
	firstWait = 5 * time.Second        // for a lane's first message, which may have expired
	linger    = 500 * time.Millisecond // for another, once all are acknowledged
	turn      = 2 * time.Second        // after which a busy lane makes way, if every place is taken
	stall     = time.Second            // with messages held and none coming, after which a lane gives up its place
)

// lane is one session, for as long as this consumer holds it. Once it has ended, none
// of its messages is delivered or completed.
type lane struct {
	locks.Lock // of the session
	receiver   sessionReceiver
	ctx        context.Context
	end        context.CancelFunc
	acked      chan struct{}
	leavePlace func() // may be called again

	mu   sync.Mutex
	held int // received, and not completed
	idle *time.Timer
}

func (l *lane) hasEnded() bool { return l.ctx.Err() != nil }

// endAt ends the lane if it holds just so many messages.
func (l *lane) endAt(held int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.held == held {
		l.end()
	}
}

// hold counts a message, and reports whether it came in time.
func (l *lane) hold() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.hasEnded() {
		return false
	}
	l.held++
	return true
}

func (l *lane) release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.held--; l.held == 0 && !l.hasEnded() {
		l.idle.Reset(linger)
	}
	wait.Poke(l.acked)
}

// failed ends the lane, unless err is nil or the service is only busy. No failure of one
// lane ends another: the probe finds out if the connection has gone.
func (l *lane) failed(err error) error {
	if err == nil || l.hasEnded() { // so its receiver may have been closed
		return nil
	}
	if !isBusy(err) {
		l.end()
	}
	if isLockLost(err) {
		return nil
	}
	return passing(err)
}

// runLane takes back what is unacknowledged before it lets go of the session.
func (s *ordered) runLane(r sessionReceiver) {
	l := &lane{receiver: r, acked: make(chan struct{}, 1), leavePlace: sync.OnceFunc(func() { <-s.places })}
	l.Begin()
	l.ctx, l.end = context.WithCancel(s.ctx)
	l.idle = time.AfterFunc(firstWait, func() { l.endAt(0) })
	s.mu.Lock()
	s.lanes[l] = struct{}{}
	s.mu.Unlock()

	s.pump(l)
	l.mu.Lock()
	l.end()
	l.idle.Stop()
	held := l.held
	l.mu.Unlock()
	if held > 0 {
		s.Lose(func(token any) bool { return inLaneOf(token).lane == l })
	}

	s.mu.Lock()
	delete(s.lanes, l)
	s.mu.Unlock()
	_ = shut(r) // or its lock expires
	l.leavePlace()
	<-s.slots
}

// pump asks for one message at a time, and never gives up a call but to end the lane.
// Otherwise credit would be left over. The SDK releases the message which that brings
// between two calls, and the service may then deliver the next one first.
//
// A lane whose messages wait, as for a retry, keeps its session but gives its place to another.
func (s *ordered) pump(l *lane) {
	for began := time.Now(); !l.hasEnded(); {
		stalled := time.AfterFunc(stall, l.leavePlace)
		messages, _ := l.receiver.ReceiveMessages(l.ctx, 1, nil)
		stalled.Stop()
		if len(messages) == 0 || !l.hold() { // a receive fails only with its link, which has the lock
			return
		}
		s.offer(&inLane{lane: l, message: messages[0]})
		if time.Since(began) > turn && s.isCrowded() {
			s.makeWay(l)
			began = time.Now()
		}
	}
}

// offer waits for Receive. If that is long, and the lane holds nothing else, another consumer may do better.
func (s *ordered) offer(next *inLane) {
	for l := next.lane; !l.hasEnded(); {
		select {
		case s.ready <- next:
			return
		case <-time.After(s.Deadline):
			l.endAt(1)
		case <-l.ctx.Done():
		}
	}
}

func (s *ordered) isCrowded() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.lanes) >= cap(s.places)
}

// makeWay ends the lane once its messages are acknowledged. It gives up if they stall,
// since a parked key waits for a replay that is further on in the same session.
func (s *ordered) makeWay(l *lane) {
	defer time.AfterFunc(stall, l.leavePlace).Stop()
	for l.endAt(0); !l.hasEnded(); l.endAt(0) {
		select {
		case <-l.acked:
		case <-l.ctx.Done():
		case <-time.After(s.Deadline):
			return
		}
	}
}

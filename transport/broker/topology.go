package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
)

// The names of queues. A subscription's has its own name.
const (
	handlerPrefix   = "handle." // and the type's wire name
	broadcastPrefix = "node."   // and the node's name, a dot and the subscription's
	repliesQueue    = "replies"
	inboxQueue      = "inbox"
)

func (q Queue) String() string {
	if q.Name == "" {
		return fmt.Sprintf("topic %q", q.Topic)
	}
	return fmt.Sprintf("queue %q of topic %q", q.Name, q.Topic)
}

func (q Queue) unordered() Queue { return Queue{Topic: q.Topic, Name: q.Name} }

func (b *Broker) letterBox() Queue { return Queue{Topic: b.LetterBox()} }

func (b *Broker) rosterBox() Queue { return Queue{Topic: b.RosterBox()} }

func (b *Broker) inboxOf(node string) Queue {
	return Queue{Topic: b.prefix + ".node." + node, Name: inboxQueue, Ordered: b.profile.Features.Order, Sole: true}
}

func (b *Broker) replyQueue() Queue {
	return Queue{Topic: b.prefix + ".reply." + b.host.Load().Node, Name: repliesQueue, Temporary: true, Sole: true}
}

// queueOf returns the queue in which an endpoint gets a type.
func (b *Broker) queueOf(kind transport.Kind, name string, t *transport.Type, topic string) Queue {
	q := Queue{Topic: cmp.Or(topic, t.Topic), Name: name, Ordered: t.Keyed}
	switch kind {
	case transport.Handler:
		q.Name = handlerPrefix + t.Name
	case transport.Broadcast:
		q.Name, q.Temporary = broadcastPrefix+b.host.Load().Node+"."+name, true
	}
	return q
}

func isReserved(subscription string) bool {
	return strings.HasPrefix(subscription, handlerPrefix) || strings.HasPrefix(subscription, broadcastPrefix)
}

// checkTopics refuses those of the inboxes, the replies, the seats, the side queues, the dead letters and the roster.
func (b *Broker) checkTopics(topics ...string) error {
	for _, topic := range topics {
		if rest, ok := strings.CutPrefix(topic, b.prefix); ok && (strings.HasPrefix(rest, ".node.") || strings.HasPrefix(rest, ".reply.") || strings.HasPrefix(rest, seatInfix) || b.isSide(topic) || topic == b.LetterBox() || topic == b.RosterBox()) {
			return b.invalidf("topic %q is kept for the system's own use; choose another, or another Prefix", topic)
		}
	}
	return nil
}

// maxRemembered limits a queueSet. Topics can come from each send.
const maxRemembered = 10_000

// queueSet starts afresh when it is full.
type queueSet struct {
	mu     sync.RWMutex
	queues map[Queue]struct{}
}

func (s *queueSet) has(q Queue) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	_, has := s.queues[q]
	return has
}

func (s *queueSet) add(q Queue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.queues == nil || len(s.queues) >= maxRemembered {
		s.queues = map[Queue]struct{}{}
	}
	s.queues[q] = struct{}{}
}

func (s *queueSet) forget() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queues = nil
}

// topology remembers what has been declared since the last failure, after which the broker may come back without it.
type topology struct {
	queueSet
	turn wait.Turn // to declare
}

// ensure declares a queue, a topic or the letter box, unless that has been done.
func (b *Broker) ensure(ctx context.Context, q Queue) error {
	t := &b.topology
	if b.manual || t.has(q) {
		return nil
	}
	if err := t.turn.Take(ctx); err != nil {
		return err
	}
	defer t.turn.Release()
	var err error
	switch {
	case t.has(q):
	case q == b.letterBox() || q == b.rosterBox():
		err = b.driver.DeclareLetters(ctx, q.Topic)
	default:
		err = b.driver.Declare(ctx, q)
		// A consumer may still be backing off, and would miss what is sent before it makes its queue again.
		for _, f := range b.running() {
			if err == nil && q.Name == "" && f.queue.Topic == q.Topic && f.intake.Err() == nil {
				err = b.driver.Declare(ctx, f.queue)
			}
		}
	}
	if err == nil {
		t.add(q)
	}
	return err
}

// declareNow is ensure for a call that registers something, which gets one try.
func (b *Broker) declareNow(ctx context.Context, q Queue) error {
	if b.ctx.Err() != nil {
		return b.errClosed()
	}
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	return b.explain("making", q, b.ensure(ctx, q))
}

// explain says what a driver's error was about.
func (b *Broker) explain(doing string, q Queue, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrNotFound) && b.manual:
		return b.invalidf("%s %s: %w; make it, or leave out ManualTopology", doing, q, err)
	case isFinal(err):
		return fmt.Errorf("%s: %s %s: %w", b.Name(), doing, q, err)
	}
	return fmt.Errorf("%w: %s: %s %s: %w", ErrUnavailable, b.Name(), doing, q, err)
}

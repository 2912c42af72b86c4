package router

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// This is how a message on a topic reaches listeners, from this process or from another node.

// publishOnTopic is dispatch for listeners. It waits only for those that have asked for that.
func publishOnTopic[T any](ctx context.Context, s *sending, msg T) error {
	if to := &s.address; s.want != transport.Nothing || s.Due != 0 || to.node != "" || to.only != "" {
		return sentinel.Unsupportedf("OnTopic(%q): a message for listeners is neither kept nor answered, so it takes none of Confirm, After, At, To and OnlyFor", to.topic)
	}
	var few [4]leg
	legs := few[:0]
	if carrier := s.route.topicCarrier(); carrier != nil {
		for _, queue := range carrier.RouteTopic(Topic{s.route.Wire().Name, s.address.topic}) {
			legs = append(legs, leg{queue: queue})
		}
	}
	local := s.route.listeners.Load().on(s.address.topic)
	if len(legs)+len(local) == 0 {
		return s.noListener()
	} else if len(legs) > 0 {
		s.key = s.Meta.Key()
		if err := s.encode(msg, legs, true); err != nil {
			return err
		}
		var m transport.Message
		s.fill(ctx, &m, false)
		m.Topic = s.address.topic
		for i := range legs {
			legs[i].sending, legs[i].err = legs[i].queue.Put(m)
		}
		s.recycle()
	}
	for _, to := range local {
		l := leg{to: to}
		if start(ctx, s, &l, msg); l.err != nil {
			to.listener.refused(l.err)
		} else if l.room != nil {
			legs = append(legs, l)
		}
	}
	var errs []error
	for i := range legs {
		l := &legs[i]
		if s.awaitRoom(ctx, l); l.err != nil && (l.to == nil || !errors.Is(l.err, sentinel.ErrStopped)) {
			errs = append(errs, l.err)
			if l.to != nil {
				l.to.listener.missed(fmt.Errorf("a publisher gave up waiting for room: %w", l.err))
			}
		}
	}
	return errors.Join(errs...)
}

// noListener returns nil, unless the topic's listeners take a T and the message is a *T, or the reverse.
func (s *sending) noListener() error {
	twin, topic := s.route.twin(), s.address.topic
	carrier := twin.topicCarrier()
	if len(twin.listeners.Load().on(topic)) > 0 || carrier != nil && carrier.HasListeners(Topic{twin.Wire().Name, topic}) {
		return sentinel.Invalidf("nothing listens for %v on %q, though something does for %v; publish that", s.route.Go, topic, twin.Go)
	}
	return nil
}

// refused ends a listener whose mailbox has not taken a message, so that it never goes on past a gap.
func (l *listener) refused(err error) {
	switch {
	case errors.Is(err, sentinel.ErrStopped) || errors.Is(err, mailbox.ErrRemembered):
	case errors.Is(err, sentinel.ErrMailboxFull):
		l.missed(fmt.Errorf("it was too slow, and %d messages were waiting; see mailbox.Capacity and mailbox.WhenFull", l.actor.spec.Mailbox.Capacity))
	default:
		l.missed(err)
	}
}

func (l *listener) missed(why error) {
	l.actor.process.Dismiss(fmt.Errorf("%w: a listener on %q was ended: %w", sentinel.ErrMissed, l.topic.name, why))
}

// listenersOn returns those on a topic that another node has named, and their type. Some may be Local.
func (s *System) listenersOn(t Topic) ([]*Actor, *Route) {
	found, _ := s.listening.byWireName.Load(t.Type)
	if set, ok := found.(*ListenerSet); ok {
		return set.on(t.Name), set.route
	}
	return nil, nil
}

// Hear gives a message from another node to the listeners on its Topic, and does not block. They share one
// decoded value. The receipt is settled at once, or else when those that make publishers wait are done with the message.
func (s *System) Hear(m *transport.Message, receipt transport.Receipt) {
	var awaited *hearing
	if listeners, rt := s.listenersOn(Topic{m.Type, m.Topic}); len(listeners) > 0 {
		msg, unreadable := rt.Wire().Decode(&m.Payload)
		arrival := mailbox.Arrival{Meta: s.withEnvelope(nil, m.GivenID, m).WithKey(m.Key), Priority: m.Priority, IsInside: true}
		for _, to := range listeners {
			var err error
			switch {
			case to.spec.IsLocal:
			case unreadable != nil:
				to.listener.missed(unreadable)
			case to.spec.Mailbox.Overflow != mailbox.Wait:
				_, err = to.Mailbox().PostAny(msg, arrival)
			default:
				if awaited == nil {
					awaited = &hearing{receipt: receipt}
					awaited.left.Store(1)
				}
				err = awaited.post(to, msg, arrival)
			}
			if err != nil {
				to.listener.refused(err)
			}
		}
	}
	if awaited != nil {
		awaited.leave()
	} else {
		settleHeard(receipt)
	}
}

func settleHeard(receipt transport.Receipt) {
	_ = receipt.Settle(context.Background(), transport.Result{}) // a cluster's does not fail
}

// Miss says that a node has not sent some of its messages on a topic. It ends
// the listeners there, but for those whose options say that messages may be dropped.
func (s *System) Miss(t Topic, node string) {
	listeners, _ := s.listenersOn(t)
	why := fmt.Errorf("this node was too far behind node %q, or out of its reach; listen again, and fetch what was missed", node)
	for _, to := range listeners {
		to.listener.missedFromAfar(why)
	}
}

// MissAll is Miss for every topic.
func (s *System) MissAll(why error) {
	for set := range s.ListenerSets {
		listeners, _ := set.All()
		for _, to := range listeners {
			to.listener.missedFromAfar(why)
		}
	}
}

func (l *listener) missedFromAfar(why error) {
	sp := l.actor.spec
	if rule := sp.Mailbox.Overflow; !sp.IsLocal && rule != mailbox.DropOldest && rule != mailbox.DropNewest {
		l.missed(why)
	}
}

// endExposedListeners is for a node that has quit its cluster. Even those that may drop messages end, since they would hear no other node again.
func (s *System) endExposedListeners(cause error) {
	for set := range s.ListenerSets {
		listeners, _ := set.All()
		for _, to := range listeners {
			if !to.spec.IsLocal {
				to.listener.missed(cause)
			}
		}
	}
}

// hearing is the message.Sink of a message from another node, in the mailboxes of listeners that make publishers wait.
type hearing struct {
	receipt transport.Receipt
	left    atomic.Int32
}

func (h *hearing) post(to *Actor, msg any, a mailbox.Arrival) error {
	h.left.Add(1)
	a.Ticket, a.Queues = &mailbox.Ticket{Sink: h}, true
	_, err := to.Mailbox().PostAny(msg, a)
	if err != nil {
		h.leave()
	}
	return err
}

func (h *hearing) leave() {
	if h.left.Add(-1) == 0 {
		settleHeard(h.receipt)
	}
}

func (*hearing) IsInstant() bool                                     { return true }
func (h *hearing) Settle(context.Context, message.Outcome) error     { h.leave(); return nil }
func (h *hearing) Release(context.Context) error                     { h.leave(); return nil }
func (*hearing) Defer(context.Context, time.Time, int) (bool, error) { return false, nil }

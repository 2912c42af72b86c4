package mqtt

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho"
)

// A shared subscription cannot be the queue itself. Mosquitto forgets it at a restart,
// and gives a member that is down its share all the same. So the leader feeds it from
// the queue's own session, and puts back what members leave behind.

// lead returns when the session is leaving, or has failed.
func (s *session) lead() error {
	if !s.roster.awaitLead(s.staying) {
		return nil
	}
	window := usualWindow
	if s.declared.Ordered {
		window = s.window
	}
	held, err := s.driver.hold(s.ctx, s.declared, window)
	if err != nil {
		return err
	}
	if err := held.restore(s.ctx); err != nil {
		return err
	}
	if s.declared.Ordered {
		s.consume(held)
	} else {
		s.duty(func() error { return s.relay(held) })
	}
	for {
		member, ok := s.roster.awaitLeaver(s.staying)
		if !ok {
			return nil
		} else if err := s.sweep(member); err != nil {
			return err
		}
	}
}

func (s *session) relay(held *conn) error {
	defer held.leave(s.ctx) //nolint:errcheck // at worst, messages come again
	for s.staying.Err() == nil {
		batch, err := held.take(s.staying, batchSize)
		if err == nil {
			err = s.distribute(batch)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// surplusAge is how long a message waits in a share before it is offered to the others.
const surplusAge = time.Second

// shareSurplus distributes again what waits in this member's share while another is idle.
// The server gives out the shares in turn, whatever each member's load.
func (s *session) shareSurplus() error {
	for {
		select {
		case <-s.roster.idlers:
		case <-s.staying.Done():
			return nil
		}
		before := time.Now().Add(-surplusAge)
		for s.staying.Err() == nil {
			batch := s.source.arrivals.remove(batchSize, func(a *arrival) bool { return a.at.Before(before) })
			if len(batch) == 0 {
				break
			}
			if err := s.distribute(batch); err != nil {
				return err
			}
		}
	}
}

// distribute passes messages to the shares, and keeps for this member any that a longer topic would
// make too large. It uses the roster's connection, which always reads its answers, and which
// is older than this member's subscription, so the server cannot have forgotten that.
func (s *session) distribute(batch []*arrival) error {
	var passed []*arrival
	for _, a := range batch {
		if s.roster.conn.canPass(a.Publish) {
			passed = append(passed, a)
			continue
		}
		a.at = time.Now() // so that it is no surplus
		s.source.arrivals.add(a)
	}
	return pass(s.ctx, passed, s.roster.conn, s.queue.work())
}

// canPass reports whether a message fits in a packet with any of the driver's topics.
func (c *conn) canPass(p *paho.Publish) bool {
	limit := c.server.MaximumPacketSize
	if limit == nil {
		return true
	}
	properties, err := p.Packet().Properties.Pack(packets.PUBLISH)
	return err == nil && len(p.Payload)+len(properties)+topicRoom <= int(*limit)
}

// pass publishes messages to another topic, and only then acknowledges them.
func pass(ctx context.Context, batch []*arrival, to *conn, topic string) error {
	var copies []*paho.Publish
	for _, a := range batch {
		if strings.HasPrefix(a.Topic, endTopics) {
			continue
		}
		copies = append(copies, a.copyTo(topic, a.Duplicate()))
	}
	if err := to.publish(ctx, copies...); err != nil {
		return err
	}
	return ack(ctx, tokensOf(batch))
}

// copyTo returns the message for another topic, with the time that it has waited taken off its expiry.
func (a *arrival) copyTo(topic string, isRepeat bool) *paho.Publish {
	properties := *a.Properties
	properties.User = slices.DeleteFunc(slices.Clone(properties.User), func(p paho.UserProperty) bool { return p.Key == emptyProperty })
	if isRepeat && properties.User.Get(repeatProperty) == "" {
		properties.User.Add(repeatProperty, "1")
	}
	if left := properties.MessageExpiry; countsAge(left) {
		properties.MessageExpiry = new(*left - uint32(min(time.Since(a.at)/time.Second, year))) //nolint:gosec // it is positive
	}
	return &paho.Publish{Topic: topic, Payload: a.Payload, Properties: &properties}
}

// sweep moves the messages of a member that has left back to the queue, and forgets it.
func (s *session) sweep(member string) error {
	c, err := s.driver.connect(s.ctx, login{id: memberID(member), expiry: forever, window: smallWindow})
	if err != nil {
		return err
	}
	if c.resumed {
		err = s.empty(c)
	}
	if err = errors.Join(err, c.leave(s.ctx)); err != nil {
		return err
	}
	return s.driver.forget(s.ctx, s.queue, member)
}

// empty returns nil once the session has no messages, and will get no more. It sends
// itself a mark, which comes behind the rest. In case a server lets one overtake until it
// next gets an acknowledgement, two must come with nothing before either.
func (s *session) empty(c *conn) error {
	end := endTopics + newID()
	if err := c.unsubscribe(s.ctx, s.queue.share()); err != nil {
		return err
	} else if err := c.collect(s.ctx, end); err != nil {
		return err
	}
	saved, err := c.savedMessages(s.ctx)
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(saved, batchSize) {
		if err := pass(s.ctx, batch, s.roster.conn, s.queue.direct); err != nil {
			return err
		}
	}
	for alone := 0; alone < 2; alone++ {
		if err := c.publish(s.ctx, &paho.Publish{Topic: end}); err != nil {
			return err
		}
		for arrived := false; !arrived; {
			batch, err := c.takeDue(s.staying)
			if errors.Is(err, errNoMark) && alone < 0 {
				break // the session may have been too full for the mark
			} else if err != nil {
				return err
			} else if err := pass(s.ctx, batch, c, s.queue.direct); err != nil {
				return err
			}
			for _, p := range batch {
				if arrived = arrived || p.Topic == end; p.Topic != end {
					alone = -1
				}
			}
		}
	}
	return nil
}

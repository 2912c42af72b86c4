package mqtt

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/eclipse/paho.golang/paho"

	"github.com/mailroom/mailroom/internal/wait"
)

// Mosquitto gives a packet ID out again after 65,535 others even if it is in use, and takes an
// acknowledgement for the oldest message that has it. So a stuck message keeps every later one
// with its ID in the window, and a new connection gets them with the same IDs.
//
// When a stuck message's ID comes again, the consumer saves a retained copy of it and acknowledges
// the original. The copy is deleted when the message is settled. The copies of a session are
// always its oldest messages, and whoever next has the session takes them first.

// stuckTopics begins the topics of a session's copies. Each ends with a number and a random part.
func stuckTopics(clientID string) string { return ownTopics + "stuck/" + clientID + "/" }

// saveStuck returns when the session is leaving, or has failed.
func (s *session) saveStuck(c *conn) error {
	for {
		select {
		case <-c.reused:
		case <-s.staying.Done():
			return nil
		}
		for batch := range slices.Chunk(c.stuck(), batchSize) {
			if s.staying.Err() != nil {
				return nil
			}
			if err := s.save(c, batch); err != nil {
				return err
			}
		}
	}
}

// stuck returns the unacknowledged messages in order, up to the last whose ID has come again.
func (c *conn) stuck() (list []*arrival) {
	c.mu.Lock()
	for _, sharing := range c.unacked {
		for _, t := range sharing {
			if !t.done && t.serial <= c.lastReused {
				list = append(list, t.message)
			}
		}
	}
	c.mu.Unlock()
	slices.SortFunc(list, func(a, b *arrival) int { return cmp.Compare(a.token.serial, b.token.serial) })
	if i := slices.IndexFunc(list, func(a *arrival) bool { return !c.canPass(a.Publish) }); i >= 0 {
		return list[:i] // the copies of later ones would overtake it
	}
	return list
}

// save puts retained copies in the place of messages.
func (s *session) save(c *conn, batch []*arrival) error {
	copies := make([]*paho.Publish, len(batch))
	for i, a := range batch {
		c.copies++
		p := a.copyTo(fmt.Sprintf("%s%016x-%s", stuckTopics(c.id), c.copies, newID()), true)
		if s.declared.Temporary && p.Properties.MessageExpiry == nil { // nobody deletes it if this node dies
			p.Properties.MessageExpiry = new(uint32(year))
		}
		copies[i] = retain(p)
	}
	if err := s.driver.publish(s.ctx, copies...); err != nil {
		return err
	}
	var needless []string
	c.mu.Lock()
	for i, a := range batch {
		if a.token.settled {
			needless = append(needless, copies[i].Topic)
		} else {
			a.token.copy = copies[i].Topic
		}
	}
	c.mu.Unlock()
	if err := s.driver.deleteRetained(s.ctx, needless); err != nil {
		return err
	}
	return release(s.ctx, tokensOf(batch))
}

// savedMessages returns the copies that a session's earlier connections have left, in order.
func (c *conn) savedMessages(ctx context.Context) (list []*arrival, err error) {
	if !c.resumed {
		return nil, nil
	}
	err = c.driver.scan(ctx, stuckTopics(c.id)+"+", func(p *paho.Publish) {
		hex, _, _ := strings.Cut(lastLevel(p.Topic), "-")
		number, _ := strconv.ParseUint(hex, 16, 64)
		c.copies = max(c.copies, number)
		if p.Properties.User.Get(emptyProperty) != "" {
			p.Payload = nil
		}
		list = append(list, &arrival{Publish: p, token: &token{conn: c, copy: p.Topic}, at: time.Now()})
	})
	slices.SortFunc(list, func(a, b *arrival) int { return cmp.Compare(a.Topic, b.Topic) })
	return list, err
}

// restore puts the session's copies ahead of what the connection reads. It closes the connection if it fails.
func (c *conn) restore(ctx context.Context) error {
	list, err := c.savedMessages(ctx)
	if err != nil {
		c.close()
		return err
	}
	a := &c.arrivals
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, m := range list {
		a.bytes += len(m.Payload) + overhead
	}
	a.list = append(list, a.list...)
	wait.Poke(a.added)
	return nil
}

// deleteSaved deletes the copies of a session that is removed.
func (d *driver) deleteSaved(ctx context.Context, clientID string) error {
	var topics []string
	if err := d.scan(ctx, stuckTopics(clientID)+"+", func(p *paho.Publish) { topics = append(topics, p.Topic) }); err != nil {
		return err
	}
	return d.deleteRetained(ctx, topics)
}

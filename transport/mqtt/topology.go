package mqtt

import (
	"context"
	"errors"
	"time"

	"github.com/eclipse/paho.golang/paho"

	"github.com/mailroom/mailroom/transport/broker"
)

// Declare has nothing to do for a topic. A queue's entry lets it tell that the
// queue is there without connecting as it, which would put its holder out.
func (d *driver) Declare(ctx context.Context, bq broker.Queue) error {
	if bq.Name == "" {
		return nil
	} else if bq.Temporary {
		return d.declareTemporary(ctx, bq)
	}
	q := queueOf(bq)
	if err := d.find(ctx, q); !errors.Is(err, broker.ErrNotFound) {
		return err
	}
	c, err := d.hold(ctx, bq, 1)
	if err != nil {
		return err
	}
	c.close()
	return d.publish(ctx, retained(q.entry(made), made))
}

// find returns broker.ErrNotFound unless the queue is made.
func (d *driver) find(ctx context.Context, q queue) error {
	found := false
	err := d.scan(ctx, q.entry(made), func(*paho.Publish) { found = true })
	if err == nil && !found {
		return broker.ErrNotFound
	}
	if err == nil {
		d.setFound(q, true)
	}
	return err
}

// maxFound limits how many queues are remembered.
const maxFound = 10_000

func (d *driver) setFound(q queue, found bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.found) >= maxFound {
		clear(d.found)
	}
	d.found[q] = found
}

func (d *driver) wasFound(q queue) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.found[q]
}

// findOnce is find for a sender. The server's own word that nothing matched a
// message will not do, since any subscriber to a wildcard silences it.
func (d *driver) findOnce(ctx context.Context, q queue) error {
	if d.wasFound(q) {
		return nil
	}
	if err := d.finding.Take(ctx); err != nil {
		return err
	}
	defer d.finding.Release()
	if d.wasFound(q) {
		return nil
	}
	return d.find(ctx, q)
}

// hold connects as the queue, and puts out whoever else has.
func (d *driver) hold(ctx context.Context, bq broker.Queue, window int) (*conn, error) {
	q := queueOf(bq)
	l := login{id: q.clientID(), expiry: forever, window: window}
	if bq.Temporary {
		l.expiry = uint32(broker.Expiry / time.Second)
	}
	c, err := d.connect(ctx, l)
	if err != nil {
		return nil, err
	}
	collect := c.collect
	if c.resumed && window > smallWindow {
		collect = c.collectLater
	}
	if err := collect(ctx, q.topic, q.direct); err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (d *driver) Remove(ctx context.Context, bq broker.Queue) error {
	q := queueOf(bq)
	if bq.Temporary {
		return errors.Join(d.erase(ctx, q.clientID()), d.deleteSaved(ctx, q.clientID()))
	}
	defer d.setFound(q, false)
	var members []string
	err := d.scan(ctx, q.entry("+"), func(p *paho.Publish) {
		if name := lastLevel(p.Topic); name != made {
			members = append(members, name)
		}
	})
	if err != nil {
		return err
	} else if err := d.publish(ctx, retained(q.entry(made), "")); err != nil {
		return err
	}
	for _, member := range members {
		if err := errors.Join(d.deleteSaved(ctx, memberID(member)), d.forget(ctx, q, member)); err != nil {
			return err
		}
	}
	return errors.Join(d.erase(ctx, q.clientID()), d.deleteSaved(ctx, q.clientID()))
}

// forget deletes a member's session, and then its entry.
func (d *driver) forget(ctx context.Context, q queue, member string) error {
	if err := d.erase(ctx, memberID(member)); err != nil {
		return err
	}
	return d.publish(ctx, retained(q.entry(member), ""))
}

// erase deletes a session and its messages.
func (d *driver) erase(ctx context.Context, id string) error {
	c, err := d.connect(ctx, login{id: id, window: 1})
	if err == nil {
		c.close()
	}
	return err
}

// scan gives use the retained messages that match. MQTT does not say when they have
// all come, so it sends itself a message behind them.
func (d *driver) scan(ctx context.Context, filter string, use func(*paho.Publish)) error {
	c, err := d.connect(ctx, login{})
	if err != nil {
		return err
	}
	defer c.close()
	end := &paho.Publish{Topic: endTopics + newID()}
	if err := c.watch(ctx, end.Topic, filter); err != nil {
		return err
	} else if err := c.write(ctx, end.Packet()); err != nil {
		return err
	}
	for {
		batch, err := c.takeDue(ctx)
		if err != nil {
			return err
		}
		for _, p := range batch {
			if p.Topic == end.Topic {
				return nil
			} else if len(p.Payload) > 0 { // or it is being deleted
				use(p.Publish)
			}
		}
	}
}

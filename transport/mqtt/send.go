package mqtt

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/eclipse/paho.golang/paho"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
)

// The driver's own user properties.
const (
	repeatProperty = "mailroom-repeat" // it may have been delivered before it was passed on
	emptyProperty  = "mailroom-empty"  // the payload stands for none, which would delete a retained message
)

func isOwnProperty(name string) bool { return name == repeatProperty || name == emptyProperty }

// ageless is the expiry of a message whose age matters. The server counts it down,
// which tells the age by one clock. It never runs out, so the server has no
// gaps to make in a session, whose order the marks of a sweep rely on.
const (
	year    = 365 * 24 * 60 * 60
	ageless = 10 * year
)

func messageOf(topic string, r broker.Record) *paho.Publish {
	p := &paho.Publish{Topic: topic, Payload: r.Body, Properties: &paho.PublishProperties{ContentType: r.ContentType}}
	for name, value := range r.Headers {
		p.Properties.User.Add(name, value)
	}
	return p
}

func recordOf(p *paho.Publish) broker.Record {
	r := broker.Record{Headers: make(map[string]string, len(p.Properties.User)), ContentType: p.Properties.ContentType, Body: p.Payload}
	for _, property := range p.Properties.User {
		if !isOwnProperty(property.Key) {
			r.Headers[property.Key] = property.Value
		}
	}
	return r
}

func deliveryOf(a *arrival) broker.Delivery {
	d := broker.Delivery{Record: recordOf(a.Publish), Token: a.token}
	if a.Duplicate() || a.Properties.User.Get(repeatProperty) != "" {
		d.Count = 2
	}
	if left := a.Properties.MessageExpiry; countsAge(left) {
		d.Age = time.Since(a.at) + time.Duration(max(ageless-*left, 1)-1)*time.Second // the first second may only have begun
	}
	return d
}

// countsAge reports whether an expiry began as ageless.
func countsAge(left *uint32) bool { return left != nil && *left <= ageless && *left > ageless-year }

func retained(topic, payload string) *paho.Publish {
	return &paho.Publish{Topic: topic, Retain: true, Payload: []byte(payload)}
}

// retain makes a message one that the server keeps, even if it is empty.
func retain(p *paho.Publish) *paho.Publish {
	p.Retain = true
	if len(p.Payload) == 0 {
		p.Payload = []byte("-")
		p.Properties.User.Add(emptyProperty, "1")
	}
	return p
}

func (d *driver) deleteRetained(ctx context.Context, topics []string) error {
	if len(topics) == 0 {
		return nil
	}
	blanks := make([]*paho.Publish, len(topics))
	for i, topic := range topics {
		blanks[i] = retained(topic, "")
	}
	return d.publish(ctx, blanks...)
}

func (d *driver) Send(ctx context.Context, m broker.Outgoing) error {
	p := messageOf(topicOf(m.To.Topic), m.Record)
	if m.To.Name != "" {
		p.Topic += directTo(m.To.Name)
	}
	if m.To.Name != "" && !m.To.Temporary {
		if err := d.findOnce(ctx, queueOf(m.To)); err != nil {
			return err
		}
	}
	if m.TTL > 0 {
		p.Properties.MessageExpiry = new(uint32(ageless))
	}
	err := d.publish(ctx, p)
	if m.To.Name == "" && errors.Is(err, broker.ErrNotFound) {
		return transport.ErrNoSubscriber
	}
	return err
}

func (d *driver) publish(ctx context.Context, messages ...*paho.Publish) error {
	c, err := d.sender(ctx)
	if err != nil {
		return err
	}
	if d.config.SkipSave {
		return c.publish(ctx, messages...)
	}
	// Mosquitto does not count a message for a connected client as a change, but does
	// count a retained one. It saves after it has answered, and before it reads again.
	if err := c.publish(ctx, append(messages, retained(ownTopics+"save", ""))...); err != nil {
		return err
	}
	return c.sync(ctx)
}

// sender returns the connection that all sends share.
func (d *driver) sender(ctx context.Context) (*conn, error) {
	if err := d.turn.Take(ctx); err != nil {
		return nil, err
	}
	defer d.turn.Release()
	if d.life.Err() != nil {
		return nil, errLost
	} else if d.sending != nil && d.sending.ctx.Err() == nil {
		return d.sending, nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(d.life, cancel)() // Close waits for the turn
	c, err := d.connect(ctx, login{window: 1, hear: d.noteDrops})
	if err != nil {
		return nil, err
	}
	_ = c.watch(ctx, "$SYS/broker/publish/messages/dropped") // not every server has it, or allows it
	if d.sending != nil {
		d.sending.close()
		d.mu.Lock()
		clear(d.found) // the server may have come back without its queues
		d.mu.Unlock()
	}
	d.sending = c
	return c, nil
}

// noteDrops passes on the only sign that Mosquitto gives of a full session.
func (d *driver) noteDrops(p *paho.Publish) {
	count, err := strconv.ParseInt(string(p.Payload), 10, 64)
	if err != nil {
		return
	}
	if before := d.dropped.Swap(count); before >= 0 && count > before {
		_ = guard.Isolate(func() error { // there is nowhere to report a failing logger
			d.config.Logger.Error("mailroom: the server has dropped messages that it accepted; set its max_queued_messages to 0", "broker", "mqtt", "count", count-before)
			return nil
		})
	}
}

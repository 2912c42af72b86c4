package rabbitmq

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/clock"
)

// readingLimit ends a reading of the server's clock, which a memory or disk alarm holds up.
const readingLimit = 2 * time.Second

// followClock reads the server's clock, and keeps d.clock in step with it. Until a reading
// succeeds, requests go unstamped and are taken to be new, which drops none that is live.
func (d *driver) followClock(ctx context.Context, b *broker.Broker) {
	queue := nameOf(b.RosterBox()) + "::" + rand.Text()[:12]
	source := func(ctx context.Context) (time.Time, error) {
		ctx, cancel := context.WithTimeout(ctx, readingLimit)
		defer cancel()
		stamps := make(chan time.Time, 1) // the call may be left behind
		err := d.sending.call(ctx, func(ch *channel) error {
			stamp, err := ch.serverTime(ctx, queue)
			stamps <- stamp
			return err
		})
		if err != nil {
			return time.Time{}, err
		}
		return <-stamps, nil
	}
	_ = d.clock.Read(ctx, source) // the upkeep tries again, and logs a failure
	b.Upkeep("reading the server's clock", clock.Interval, func(ctx context.Context) error { return d.clock.Set(ctx, source) })
}

// serverTime rejects a message into the queue that it came from. With no plugin or
// setting, a dead-lettered message is the only one on which the server writes its time.
func (ch *channel) serverTime(ctx context.Context, queue string) (time.Time, error) {
	args := amqp.Table{"x-queue-type": "classic", "x-dead-letter-exchange": direct, "x-expires": time.Minute.Milliseconds()}
	_, err := ch.QueueDeclare(queue, false, false, true, false, args)
	if err == nil {
		_, err = ch.QueuePurge(queue, false) // of what a failed reading left
	}
	if err == nil {
		err = ch.PublishWithContext(ctx, direct, queue, false, false, amqp.Publishing{})
	}
	for err == nil {
		var m amqp.Delivery
		var found bool
		m, found, err = ch.Get(queue, false)
		switch deaths, _ := m.Headers["x-death"].([]any); {
		case err != nil:
		case !found:
			err = wait.For(ctx, time.Millisecond)
		case len(deaths) == 0:
			err = m.Reject(false)
		default:
			death, _ := deaths[0].(amqp.Table)
			if stamp, ok := death["time"].(time.Time); ok {
				return stamp, m.Ack(false)
			}
			err = errors.New("the server put no time on a dead-lettered message")
		}
	}
	return time.Time{}, err
}

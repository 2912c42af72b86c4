package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
)

// direct is the default exchange, which routes to the queue that a key names.
const direct = ""

func (d *driver) Send(ctx context.Context, m broker.Outgoing) error {
	p := publishingOf(m.Record)
	if m.Delay > 0 { // with no TTL, which would cut its waits short
		return d.sendLater(ctx, m.To, m.Delay, p)
	}
	if m.TTL > 0 && m.TTL < maxDelay {
		p.Expiration = strconv.FormatInt((m.TTL + time.Millisecond).Milliseconds(), 10)
		if now, isKnown := d.clock.Now(); isKnown {
			p.Headers[sentHeader] = now.UnixMilli()
		}
	}
	if m.To.Name != "" {
		return d.publish(ctx, direct, queueOf(m.To), p, broker.ErrNotFound)
	}
	return d.publish(ctx, nameOf(m.To.Topic), publishedKey, p, transport.ErrNoSubscriber)
}

// publish returns unrouted for a message that reached no queue, which the server confirms like any other.
func (d *driver) publish(ctx context.Context, exchange, key string, p amqp.Publishing, unrouted error) error {
	var returned bool
	var hasChannel atomic.Bool // the call may be left behind
	began := time.Now()
	err := d.sending.call(ctx, func(ch *channel) error {
		hasChannel.Store(true)
		err := ch.publish(ctx, exchange, key, p)
		select {
		case _, returned = <-ch.returned: // it comes before the confirmation
		default:
		}
		return err
	})
	if err == nil && returned {
		return unrouted
	}
	if hasChannel.Load() {
		return explainSilence(err, began, "a queue")
	}
	return err
}

func (ch *channel) publish(ctx context.Context, exchange, key string, p amqp.Publishing) error {
	if err := checkFrame(p, ch.conn.Config.FrameSize); err != nil {
		return err
	}
	if ch.returned == nil {
		ch.returned = ch.NotifyReturn(make(chan amqp.Return, 1))
		if err := ch.Confirm(false); err != nil {
			return err
		}
	}
	confirmation, err := ch.PublishWithDeferredConfirmWithContext(ctx, exchange, key, true, false, p)
	if err != nil {
		return err
	}
	if confirmed, err := confirmation.WaitContext(ctx); confirmed || err != nil {
		return err
	}
	select {
	case reason := <-ch.closed:
		return closure(reason)
	default:
		return errors.New("a queue did not take the message; it may be full, or have no quorum")
	}
}

// checkFrame refuses properties that would break the connection, for every sender.
func checkFrame(p amqp.Publishing, limit int) error {
	if len(p.ContentType) > maxShort {
		return sentinel.Invalidf("its content type is over %d bytes", maxShort)
	}
	size := 4 * maxShort // for all but the headers
	for name, value := range p.Headers {
		size += len(name) + len(textOf(value)) + 6
	}
	if limit > 0 && size > limit {
		return fmt.Errorf("%w: its headers do not fit in a frame of %d bytes", sentinel.ErrTooLarge, limit)
	}
	return nil
}

// closure returns why a channel has closed.
func closure(reason *amqp.Error) error {
	if reason == nil {
		return amqp.ErrClosed
	}
	return reason
}

package rabbitmq

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/clock"
)

const (
	prefix      = "cloudEvents_"
	countHeader = "x-delivery-count" // of earlier deliveries
	maxShort    = 255                // bytes in a property
	// sentHeader has the Unix milliseconds at which a message with a time limit was sent, by the server's clock.
	sentHeader = rungHeader + "since"
)

// isReserved reports the headers that the server routes by or adds, and those of the delay ladder.
func isReserved(name string) bool {
	return slices.Contains([]string{"CC", "BCC", countHeader, "x-acquired-count", "x-death"}, name) ||
		strings.HasPrefix(name, "x-first-death-") || strings.HasPrefix(name, "x-last-death-") || strings.HasPrefix(name, rungHeader)
}

func publishingOf(r broker.Record) amqp.Publishing {
	p := amqp.Publishing{DeliveryMode: amqp.Persistent, ContentType: r.ContentType, Body: r.Body, Headers: make(amqp.Table, len(r.Headers))}
	for name, value := range r.Headers {
		p.Headers[name] = value
	}
	if id := r.Headers[prefix+"id"]; len(id) <= maxShort {
		p.MessageId = id
	}
	return p
}

func recordOf(m *amqp.Delivery) broker.Record {
	r := broker.Record{ContentType: m.ContentType, Body: m.Body, Headers: make(map[string]string, len(m.Headers))}
	for name, value := range m.Headers {
		if value != nil && !isReserved(name) {
			r.Headers[name] = textOf(value)
		}
	}
	return r
}

// textOf reads a header, to which another program may have given any of AMQP's types.
func textOf(value any) string {
	switch value := value.(type) {
	case string:
		return value
	case []byte:
		return string(value)
	case time.Time:
		return value.UTC().Format(time.RFC3339)
	}
	return fmt.Sprint(value)
}

func deliveryOf(m *amqp.Delivery, server *clock.Clock) broker.Delivery {
	return broker.Delivery{Record: recordOf(m), Token: m.DeliveryTag, ID: m.MessageId, Count: countOf(m), Age: ageOf(m, server)}
}

// countOf returns how often a message has been delivered, this time included.
func countOf(m *amqp.Delivery) int {
	if !m.Redelivered { // any header is its sender's
		return 1
	}
	earlier, _ := m.Headers[countHeader].(int64)
	return 1 + max(int(earlier), 1)
}

// ageOf goes by the sender's stamp, since the server gives no age. The server
// drops what has outlived its limit, so an age beyond that only shows that a clock has moved.
func ageOf(m *amqp.Delivery, server *clock.Clock) time.Duration {
	sent, stamped := m.Headers[sentHeader].(int64)
	if !stamped {
		return 0
	}
	now, isKnown := server.Now()
	limit, _ := strconv.ParseInt(m.Expiration, 10, 64)
	age := now.Sub(time.UnixMilli(sent))
	if !isKnown || age < 0 || age.Milliseconds() > limit {
		return 0
	}
	return age
}

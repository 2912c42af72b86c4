package servicebus

import (
	"bytes"
	"fmt"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/names"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/clock"
)

func isReserved(name string) bool {
	return strings.EqualFold(name, "DeadLetterReason") || strings.EqualFold(name, "DeadLetterErrorDescription")
}

// messageOf gives each try a new MessageID, so that duplicate detection drops nothing.
func messageOf(r broker.Record) *azservicebus.Message {
	m := &azservicebus.Message{MessageID: new(uuid.NewString()), Body: r.Body, ApplicationProperties: make(map[string]any, len(r.Headers))}
	for name, value := range r.Headers {
		m.ApplicationProperties[name] = value
	}
	if r.ContentType != "" {
		m.ContentType = &r.ContentType
	}
	return m
}

// maxTTL is about the most that AMQP's 32 bits of milliseconds hold.
const maxTTL = 49 * 24 * time.Hour

// outgoing gives every message a session, since any subscription of its topic may need one.
func outgoing(out broker.Outgoing, now time.Time) *azservicebus.Message {
	m := messageOf(out.Record)
	if m.SessionID = m.MessageID; out.Key != "" {
		m.SessionID = new(names.Rule{Extra: "._:/@", Max: 128}.Join(out.Key))
	} else if out.TTL > 0 && out.TTL < maxTTL { // one that expires takes its whole session with it
		m.TimeToLive = new(max(out.TTL, time.Second))
	}
	if out.Delay > 0 {
		m.ScheduledEnqueueTime = new(now.Add(out.Delay).Add(time.Millisecond)) // AMQP rounds it down
	}
	return m
}

func textOf(value any) string {
	switch value := value.(type) {
	case []byte:
		return string(value)
	case time.Time: // as CloudEvents writes a timestamp
		return value.UTC().Format(time.RFC3339Nano)
	}
	return fmt.Sprint(value)
}

func recordOf(m *azservicebus.ReceivedMessage) broker.Record {
	r := broker.Record{Headers: make(map[string]string, len(m.ApplicationProperties)), ContentType: valueOf(m.ContentType), Body: m.Body}
	for name, value := range m.ApplicationProperties {
		if value != nil && !isReserved(name) {
			r.Headers[name] = textOf(value)
		}
	}
	if raw := m.RawAMQPMessage; r.Body == nil && raw != nil { // the SDK reads only a body of one data section
		switch {
		case raw.Body.Value != nil:
			r.Body = []byte(textOf(raw.Body.Value))
		case raw.Body.Sequence != nil:
			r.Body = []byte(textOf(raw.Body.Sequence))
		default:
			r.Body = bytes.Join(raw.Body.Data, nil)
		}
	}
	return r
}

func deliveryOf(m *azservicebus.ReceivedMessage, token any, service *clock.Clock) broker.Delivery {
	d := broker.Delivery{Record: recordOf(m), Token: token, ID: m.MessageID, Count: int(m.DeliveryCount)}
	if session := valueOf(m.SessionID); session != m.MessageID {
		d.Key = session
	}
	if m.EnqueuedTime != nil {
		now, _ := service.Now()
		d.Age = now.Sub(*m.EnqueuedTime)
	}
	return d
}

//go:build unix

package broker_test

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
)

// seater is a tap that gives a queue to the next consumer as soon as a connection ends, as RabbitMQ does.
type seater struct {
	sharer
	term    time.Duration
	seat    tap
	ballots check.Log[broker.Record]
}

func (d *seater) Send(_ context.Context, m broker.Outgoing) error {
	d.ballots.Add(m.Record)
	d.seat.messages <- broker.Delivery{Record: m.Record}
	return nil
}

func (d *seater) Consume(_ context.Context, q broker.Queue, _ broker.Consumption) (broker.Session, error) {
	if strings.Contains(q.Topic, ".owner.") {
		return seaterSession{tapSession{&d.seat}, d.term}, nil
	}
	return tapSession{&d.tap}, nil
}

type seaterSession struct {
	tapSession
	term time.Duration
}

func (s seaterSession) Assure(context.Context) (broker.Assurance, error) {
	return broker.Assurance{Lasts: s.term, EndsWithConnection: true}, nil
}

// takeSeat starts a node that finds these ballots, and returns how long its first command waited.
func (d *seater) takeSeat(t *testing.T, ballots []broker.Record) time.Duration {
	sys, events, key, start := newSystem(t), new(check.Log[string]), func(order) string { return "k" }, time.Now()
	d.messages, d.seat.messages = make(chan broker.Delivery, 1), make(chan broker.Delivery, 100)
	for _, r := range ballots {
		d.seat.messages <- broker.Delivery{Record: r}
	}
	d.messages <- broker.Delivery{Record: broker.Record{Headers: map[string]string{"type": "order"}, Body: []byte("{}")}, Key: "k", Count: 1}
	bus := check.Must(broker.New(d, broker.Profile{Name: "tap", MaxSize: 1 << 20, Features: transport.Features{Order: true, Entities: true}}))
	check.OK(t, actors.Register[order](sys, "order", actors.Via(bus), actors.Key(key)))
	check.Must(actors.Entities(sys, "orders", key, func(context.Context, string) (slowStopper, error) { return slowStopper{events}, nil }))
	check.Await(t, "the command", func() bool { return events.Len() > 0 })
	return time.Since(start).Truncate(time.Second)
}

func TestAnOwnerWaitsOutTheLongerTermOfTheOneBefore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		before, after := &seater{term: 8 * time.Second}, &seater{term: 2 * time.Second}
		check.Equal(t, before.takeSeat(t, nil), 0)
		check.Equal(t, after.takeSeat(t, before.ballots.All()), before.term)
	})
}

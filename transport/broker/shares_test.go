//go:build unix

package broker_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
)

// sharer is a tap that shares out its keys, as Kafka does.
type sharer struct {
	tap
	sessions  check.Log[broker.Consumption]
	isFailing bool // its sessions fail while they are being assured
}

func (*sharer) PutLetter(context.Context, string, broker.Record) error     { return nil }
func (*sharer) Letters(context.Context, string, func(broker.Record)) error { return nil }
func (*sharer) DeleteLetters(context.Context, string, []string) error      { return nil }

func (d *sharer) Consume(_ context.Context, _ broker.Queue, c broker.Consumption) (broker.Session, error) {
	d.sessions.Add(c)
	return sharerSession{tapSession{&d.tap}, d.isFailing}, nil
}

type sharerSession struct {
	tapSession
	isFailing bool
}

func (s sharerSession) Keep(context.Context, []any) error {
	if s.isFailing {
		return errors.New("the connection has gone")
	}
	return nil
}

func (s sharerSession) Assure(ctx context.Context) (broker.Assurance, error) {
	if s.isFailing {
		<-ctx.Done()
	}
	return broker.Assurance{Lasts: time.Minute, Epoch: 1}, nil
}

// slowStopper is an entity whose stop hook takes ten seconds.
type slowStopper struct{ events *check.Log[string] }

func (s slowStopper) Receive(context.Context, order) error { s.events.Add("handled"); return nil }

func (s slowStopper) OnStop(context.Context) error {
	time.Sleep(10 * time.Second)
	s.events.Add("stopped")
	return nil
}

// start runs Entities, and delivers one command.
func (d *sharer) start(t *testing.T) (*actors.System, *check.Log[string]) {
	sys, events, key := newSystem(t), new(check.Log[string]), func(order) string { return "k" }
	d.messages = make(chan broker.Delivery)
	bus := check.Must(broker.New(d, broker.Profile{Name: "tap", MaxSize: 1 << 20, SharesKeys: true, Features: transport.Features{Order: true, AnyKey: true, Entities: true}},
		broker.AckDeadline(3*time.Second)))
	check.OK(t, actors.Register[order](sys, "order", actors.Via(bus), actors.Key(key)))
	check.Must(actors.Entities(sys, "orders", key, func(context.Context, string) (slowStopper, error) { return slowStopper{events}, nil }))
	d.messages <- broker.Delivery{Record: broker.Record{Headers: map[string]string{"type": "order"}, Body: []byte("{}")}, Key: "k", Share: 1, Count: 1}
	return sys, events
}

func TestASessionThatFailsAsItGetsAShareAcknowledgesNothing(t *testing.T) {
	t.Parallel()
	d := &sharer{isFailing: true}
	sys, events := d.start(t)
	check.Await(t, "the next session", func() bool { return d.sessions.Len() > 1 })
	check.OK(t, sys.Close())
	check.Equal(t, events.Len(), 0)
	check.Equal(t, d.acks.Len(), 0)
}

func TestAShareOfANodeThatIsStoppingMovesOnceItsEntitiesHaveStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := new(sharer)
		sys, events := d.start(t)
		synctest.Wait()
		closed := make(chan error)
		go func() { closed <- sys.Close() }()
		time.Sleep(time.Second)
		d.sessions.All()[0].Cede(func(any) bool { return true })
		events.Add("moved")
		check.OK(t, <-closed)
		check.Equal(t, events.All(), []string{"handled", "stopped", "moved"})
	})
}

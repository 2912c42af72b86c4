//go:build unix

package servicebus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport/broker"
)

// bubble runs a test on a virtual clock, which the fake allows since it has no socket.
func bubble(t *testing.T, name string, test func(t *testing.T, s *service)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { test(t, newService()) })
	})
}

// defaults is like system, with the default AckDeadline. It ends without waiting for its handlers.
func (p *process) defaults(t *testing.T, keyed bool, opts ...broker.Option) *actors.System {
	sys := check.Must(actors.NewSystem(actors.WithLogger(slog.New(slog.DiscardHandler)), actors.DefaultTimeLimit(time.Hour)))
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = sys.Shutdown(ctx) // it may name the handlers that it cancelled
		time.Sleep(time.Minute)
	})
	options := []actors.TypeOption{actors.Via(check.Must(p.open(t, opts...)))}
	if keyed {
		options = append(options, actors.Key(keyOf))
	}
	check.OK(t, actors.Register[step](sys, "steps", options...))
	return sys
}

func ignore(context.Context, step) error { return nil }

// holdFirst subscribes a handler that notes each step, and keeps step 0 until it is cancelled.
func holdFirst(t *testing.T, sys *actors.System) *check.Log[string] {
	events := new(check.Log[string])
	check.Must(actors.Subscribe(sys, "log", func(ctx context.Context, s step) error {
		events.Add(fmt.Sprint(s.N))
		if s.N == 0 {
			<-ctx.Done()
			events.Add("cancelled")
		}
		return ctx.Err()
	}, actors.WithMailbox(mailbox.Concurrent(8))))
	check.OK(t, actors.Publish(t.Context(), sys, step{"first", 0}))
	time.Sleep(time.Second)
	return events
}

func TestBusyServerCancelsNoHandler(t *testing.T) {
	for keyed, calls := range map[bool][]string{false: {"receive", "complete", "renew", "peek"}, true: {"accept", "complete", "renew", "peek"}} {
		for _, call := range calls {
			bubble(t, fmt.Sprint(call, "/keyed=", keyed), func(t *testing.T, s *service) {
				p := s.user()
				sys := p.defaults(t, keyed)
				events := holdFirst(t, sys)
				s.do(func() { p.busyFor = call })
				check.OK(t, actors.Publish(t.Context(), sys, step{"second", 1}))
				time.Sleep(20 * time.Second)
				s.do(func() { check.True(t, p.refused > 1, "%d calls were refused", p.refused) })
				check.Is(t, sys.Health(t.Context()), broker.ErrUnavailable)
				s.do(func() { p.busyFor = "" })
				time.Sleep(2 * time.Minute)
				check.OK(t, sys.Health(t.Context()))
				check.OK(t, actors.Publish(t.Context(), sys, step{"third", 2}))
				time.Sleep(time.Second)
				check.Equal(t, events.All(), []string{"0", "1", "2"})
			})
		}
	}
}

func TestHandlerEndsBeforeItsLockDoes(t *testing.T) {
	for _, keyed := range []bool{false, true} {
		bubble(t, fmt.Sprint("keyed=", keyed), func(t *testing.T, s *service) {
			p := s.user()
			events := holdFirst(t, p.defaults(t, keyed))
			s.do(func() { p.busyFor = "renew" })
			time.Sleep(25 * time.Second)
			check.Equal(t, events.All(), []string{"0"})
			time.Sleep(3900 * time.Millisecond)
			check.True(t, slices.Contains(events.All(), "cancelled"), "it still runs")
			s.do(func() { p.busyFor = "" })
			time.Sleep(time.Minute)
			check.Equal(t, events.All(), []string{"0", "cancelled", "0"})
		})
	}
}

func TestFailingKeysHoldUpNoOther(t *testing.T) {
	for _, failingKeys := range []int{1, 200} {
		bubble(t, fmt.Sprint(failingKeys), func(t *testing.T, s *service) {
			sys := s.user().defaults(t, true)
			var got check.Log[int]
			check.Must(actors.Subscribe(sys, "log", func(_ context.Context, s step) error {
				if s.N < 0 {
					return supervisor.RetryAfter(errors.New("boom"), time.Hour)
				}
				got.Add(s.N)
				return nil
			}, actors.WithMailbox(mailbox.OrderedBy(keyOf), mailbox.Concurrent(8))))
			for i := range 300 {
				check.OK(t, actors.Publish(t.Context(), sys, step{fmt.Sprint("failing", i%failingKeys), -1}))
			}
			for i := range 100 {
				check.OK(t, actors.Publish(t.Context(), sys, step{fmt.Sprint(i), i}))
			}
			check.Await(t, "the other keys", func() bool { return got.Len() == 100 })
		})
	}
}

func TestServicesOwnDeadLettersAreHandled(t *testing.T) {
	bubble(t, "no session", func(t *testing.T, s *service) {
		events := holdFirst(t, s.user().defaults(t, true))
		s.publish(t, "steps", broker.Record{Body: []byte(`{"Key":"k","N":1}`)})
		time.Sleep(2 * time.Minute)
		check.Equal(t, events.All(), []string{"0", "1"})
		s.do(func() { check.Equal(t, len(s.find(entity{"steps", "log"}).deadQueue.entries), 0) })
	})
}

func TestSettingsThatLoseMessagesAreRefused(t *testing.T) {
	for setting, change := range map[string]func(s *service, log *store){
		"subscription's DefaultMessageTimeToLive": func(_ *service, log *store) { log.DefaultMessageTimeToLive = new("P14D") },
		"subscription's AutoDeleteOnIdle":         func(_ *service, log *store) { log.AutoDeleteOnIdle = new("P1DT2H") },
		"ForwardTo":                               func(_ *service, log *store) { log.ForwardTo = new("elsewhere") },
		"MaxDeliveryCount":                        func(_ *service, log *store) { log.MaxDeliveryCount = new(int32(10)) },
		"topic's DefaultMessageTimeToLive":        func(s *service, _ *store) { s.topics["steps"].DefaultMessageTimeToLive = new("PT1H") },
		"topic's AutoDeleteOnIdle":                func(s *service, _ *store) { s.topics["steps"].AutoDeleteOnIdle = new("P30D") },
	} {
		bubble(t, setting, func(t *testing.T, s *service) {
			maker, usual, manual := s.user().defaults(t, false), s.user().defaults(t, false), s.user().defaults(t, false, broker.ManualTopology())
			check.Must(actors.Subscribe(maker, "log", ignore))
			s.do(func() { change(s, s.find(entity{"steps", "log"})) })
			for _, sys := range []*actors.System{usual, manual} {
				_, err := actors.Subscribe(sys, "log", ignore)
				check.Is(t, err, actors.ErrInvalid)
				check.Says(t, err, setting)
			}
		})
	}
	bubble(t, "EnablePartitioning", func(t *testing.T, s *service) {
		check.Must(s.user().CreateQueue(t.Context(), "mailroom.dead", &admin.CreateQueueOptions{}))
		s.do(func() { s.find(entity{name: "mailroom.dead"}).partitioned = new(true) })
		check.Says(t, check.Err(actors.Subscribe(s.user().defaults(t, false), "log", ignore)), "EnablePartitioning")
	})
}

func TestSendWithoutManageNeedsItsQueue(t *testing.T) {
	for _, keyed := range []bool{false, true} {
		bubble(t, fmt.Sprint("keyed=", keyed), func(t *testing.T, s *service) {
			maker, lowly := s.user().defaults(t, keyed), (&process{service: s, noManage: true}).defaults(t, keyed, broker.ManualTopology())
			check.Is(t, actors.Send(t.Context(), lowly, step{Key: "k"}), broker.ErrNotFound)
			ref := check.Must(actors.Handle(maker, "handler", ignore))
			check.OK(t, actors.Send(t.Context(), lowly, step{Key: "k"}))
			check.Await(t, "the message", func() bool { return ref.Stats().Handled == 1 })

			check.OK(t, maker.Close())
			check.Must(s.user().DeleteSubscription(t.Context(), "steps", "handle.steps", nil))
			time.Sleep(2 * time.Minute)
			check.Is(t, actors.Send(t.Context(), lowly, step{Key: "k"}), broker.ErrNotFound)
		})
	}
}

func (p *process) driver(t *testing.T) *driver {
	d := &driver{manager: p, newClient: p.newClient, lock: minLock}
	t.Cleanup(func() { _ = d.Close() })
	return d
}

func fill(t *testing.T, d *driver, box string, from, to int) (serials []string) {
	check.OK(t, d.DeclareLetters(t.Context(), box))
	for i := from; i < to; i++ {
		serials = append(serials, fmt.Sprintf("%05d", i))
		check.OK(t, d.PutLetter(t.Context(), box, broker.Record{Headers: map[string]string{broker.SerialHeader: serials[i-from]}}))
	}
	return serials
}

func serialsIn(t *testing.T, d *driver, box string) (serials []string) {
	check.OK(t, d.Letters(t.Context(), box, func(r broker.Record) { serials = append(serials, r.Headers[broker.SerialHeader]) }))
	slices.Sort(serials)
	return serials
}

func TestDeletingLettersIsLinear(t *testing.T) {
	bubble(t, "in 20 pages", func(t *testing.T, s *service) {
		const count = 600
		p := s.user()
		d := p.driver(t)
		serials := fill(t, d, "dead", 0, count)
		fill(t, d, "dead", 0, 1) // a write that was repeated
		check.Equal(t, len(serialsIn(t, d, "dead")), count+1)
		for page := range slices.Chunk(serials, count/20) {
			check.OK(t, d.DeleteLetters(t.Context(), "dead", page))
		}
		check.Equal(t, serialsIn(t, d, "dead"), nil)
		t.Logf("%d messages were read for %d letters", p.peeked, count)
		check.True(t, p.peeked < 5*count, "that is too many")
	})
}

func TestUnchangedRosterIsNotReadAgain(t *testing.T) {
	bubble(t, "two nodes", func(t *testing.T, s *service) {
		const box = "mailroom.roster"
		p := s.user()
		reader, writer := p.driver(t), s.user().driver(t)
		serials := fill(t, writer, box, 0, 100)
		for range 20 {
			check.Equal(t, serialsIn(t, reader, box), serials)
		}
		check.Equal(t, p.peeked, 100)
		for i := range 5 {
			serials = append(serials, fill(t, writer, box, 100+i, 101+i)...)
			check.Equal(t, serialsIn(t, reader, box), serials)
			check.OK(t, writer.DeleteLetters(t.Context(), box, serials[:3]))
			serials = serials[3:]
			check.Equal(t, serialsIn(t, reader, box), serials)
		}
		time.Sleep(time.Second)
		s.do(func() { check.Equal(t, len(s.find(entity{name: box}).entries), len(serials)+1) })
	})
}

// The fake is too slow for maxLanes sessions, so this consumer asks to hold fewer.
func TestAConsumerSaysWhenItCanTakeNoMoreSessions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const most = 1 + acceptors
		defer time.Sleep(time.Minute)
		d, q := newService().driver(t), broker.Queue{Topic: "steps", Name: "log", Ordered: true}
		check.OK(t, d.Declare(t.Context(), q))
		for i := range most {
			check.OK(t, d.Send(t.Context(), broker.Outgoing{To: q, Key: fmt.Sprint(i)}))
		}
		s := check.Must(d.Consume(t.Context(), q, broker.Consumption{Prefetch: 1, MaxHeld: 1, Deadline: time.Minute, Lose: func(func(any) bool) {}}))
		defer s.Close(t.Context(), nil)
		var tokens []any
		for range most {
			tokens = append(tokens, check.Must(s.Receive(t.Context(), 1))[0].Token)
		}
		check.True(t, s.(broker.Limited).IsAtLimit(), "it holds all that it can, and does not say so")
		check.OK(t, s.Ack(t.Context(), tokens))
		check.Await(t, "room", func() bool { return !s.(broker.Limited).IsAtLimit() })
	})
}

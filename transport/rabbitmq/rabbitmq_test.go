//go:build unix

package rabbitmq_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/rabbitmq"
	"github.com/mailroom/mailroom/transport/transporttest"
)

// TestServer shares one server, which is slow to start.
func TestServer(t *testing.T) {
	s := start(t)
	t.Run("Restarts", s.restarts) // first, while it has few queues to recover
	t.Run("Conformance", func(t *testing.T) { transporttest.Run(t, s.subject()) })
	t.Run("Particular", func(t *testing.T) {
		var cases sync.WaitGroup // they mostly wait, so not by the number of cores
		for name, run := range map[string]func(*testing.T){
			"WrongPassword": s.wrongPassword, "Refusals": s.refusals, "MissingExchange": s.missingExchange, "DeletedQueue": s.deletedQueue,
			"OrderWithUnequalPrefetch": s.orderWithUnequalPrefetch, "ShutdownRepeatsNothing": s.shutdownRepeatsNothing,
			"DelaysHoldUpNothing": s.delaysHoldUpNothing, "ReadersOfLetters": s.readersOfLetters,
			"HoldsThousands": s.holdsThousands, "OrderAfterShortLivedConsumers": s.orderAfterShortLivedConsumers,
			"FetchesFewLargeMessages": s.fetchesFewLargeMessages, "RequestKeepsItsDeadline": s.requestKeepsItsDeadline,
			"HandlersQueueTakesNoPublishes": s.handlersQueueTakesNoPublishes, "DeletesInPages": s.deletesInPages,
			"RequestIgnoresTheNodesClocks": s.requestIgnoresTheNodesClocks,
			"ForgottenQueue":               s.forgottenQueue,
			"RosterEntryOfAWriterThatDied": s.rosterEntryOfAWriterThatDied,
			"RosterOfTwentyNodes":          s.rosterOfTwentyNodes, "RosterRenewsItsRecords": s.rosterRenewsItsRecords, "FixedWindowOnOlderServers": s.fixedWindowOnOlderServers,
		} {
			cases.Go(func() { t.Run(name, run) })
		}
		cases.Wait()
	})
	t.Run("MemoryAlarm", s.memoryAlarm) // last, since it leaves the server blocked
}

func TestDocs(t *testing.T) {
	servertest.CheckDocs(t, "RabbitMQ", check.Must(broker.New(nil, rabbitmq.Profile(rabbitmq.Config{}))).Features())
}

func refuses(t *testing.T, config rabbitmq.Config, want error, says ...string) {
	t.Helper()
	_, err := rabbitmq.Open(t.Context(), config)
	check.Is(t, err, want)
	check.True(t, !strings.Contains(fmt.Sprintf("%+v", err), "s3cret"), "the password is in %v", err)
	check.Says(t, err, says...)
}

func TestErrorsHoldNoPassword(t *testing.T) {
	address := servertest.Address(servertest.Port(t))
	refuses(t, rabbitmq.Config{URL: "amqp://tester:s3cret@" + address}, broker.ErrUnavailable)
	noDial := amqp.Config{Dial: func(string, string) (net.Conn, error) { return nil, errors.New("it dialled") }}
	for _, url := range []string{
		"", "amqp://", "amqp://tester:s3cret@", "tester:s3cret@" + address, "http://tester:s3cret@" + address, "amqp://tester:s3cret%zz@" + address,
		"amqp://tester:s3cret/x@" + address, "amqp://tester:1/s3cret@" + address, "amqp://tester:x@s3cret?y@" + address,
	} {
		refuses(t, rabbitmq.Config{URL: url, Client: noDial}, actors.ErrInvalid)
	}
}

func TestOpenHonoursItsContext(t *testing.T) {
	silent := check.Must(net.Listen("tcp", "127.0.0.1:0"))
	defer silent.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	check.Is(t, check.Err(rabbitmq.Open(ctx, rabbitmq.Config{URL: "amqp://" + silent.Addr().String()})), broker.ErrUnavailable, context.DeadlineExceeded)
}

// restarts kills the server with delayed messages on the ladder, just after it has made a queue.
func (s *server) restarts(t *testing.T) {
	var got, fresh check.Log[int]
	n := s.node(t, "outage")
	check.OK(t, check.Must(actors.Subscribe(n.System, "log", record(&got))).Stop(t.Context()))
	n.publish(t, 20, actors.After(7875*time.Millisecond))
	n.stop()
	useNewQueue := sync.OnceFunc(func() {
		n = s.node(t, "fresh")
		check.Must(actors.Subscribe(n.System, "log", record(nil), actors.Paused()))
		n.publish(t, 10)

		// The server is to forget one more queue, as it does if it is killed while it makes one.
		table := check.Must(filepath.Glob(s.data + "/*/quorum/*/names.dets"))[0]
		before := check.Must(os.ReadFile(table))
		check.OK(t, actors.Register[string](n.System, "forgotten", actors.Via(n.bus)))
		check.Must(actors.Subscribe(n.System, "forgotten-log", func(context.Context, string) error { return nil }))
		n.wire.Cut()
		s.Kill()
		check.OK(t, os.WriteFile(table, before, 0o600))
	})
	transporttest.RunRestarts(t, s.subject(), func() { useNewQueue(); s.Kill(); n.stop() }, s.Resume)
	check.Must(actors.Subscribe(s.node(t, "outage").System, "log", record(&got)))
	check.Await(t, "the delayed messages", func() bool { return len(slices.Compact(slices.Sorted(slices.Values(got.All())))) == 20 })

	n = s.node(t, "fresh")
	check.Must(actors.Subscribe(n.System, "log", record(&fresh)))
	check.Await(t, "the new queue's messages", func() bool { return fresh.Len() == 10 })
	n.publish(t, 1)
	check.Await(t, "one more", func() bool { return fresh.Len() == 11 })
}

// forgottenQueue uses the queue that restarts has broken.
func (s *server) forgottenQueue(t *testing.T) {
	const name = "forgotten--forgotten-log"
	n, got := s.node(t, "forgotten"), new(check.Log[int])
	subscribed := make(chan error, 1)
	go func() { subscribed <- check.Err(actors.Subscribe(n.System, "forgotten-log", record(got))) }()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	err := actors.Publish(ctx, s.node(t, "forgotten").System, 1)
	check.Is(t, err, broker.ErrUnavailable, actors.ErrOutcomeUnknown)
	check.Says(t, err, "Starting member as a new one", "delete_queue")
	check.Says(t, <-subscribed, name, "Starting member as a new one", "delete_queue")

	check.Must(s.channel(t).QueueDelete(name, false, false, false))
	check.Must(actors.Subscribe(n.System, "forgotten-log", record(got)))
	n.publish(t, 1)
	check.Await(t, "a message", func() bool { return slices.Contains(got.All(), 0) })
}

func (s *server) wrongPassword(t *testing.T) {
	refuses(t, rabbitmq.Config{URL: "amqp://tester:s3cret-guess@" + s.address}, broker.ErrUnavailable, "username or password")
}

func (s *server) refusals(t *testing.T) {
	ch, n := s.channel(t), s.node(t, "refusals")
	check.OK(t, ch.ExchangeDeclare("taken", amqp.ExchangeDirect, true, false, false, false, nil))
	err := actors.Register[string](n.System, "taken", actors.Via(n.bus))
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, `topic "taken"`, "'type'", "exists with other settings")
	check.Must(ch.QueueDeclare("refusals--lossy", true, false, false, false, amqp.Table{"x-queue-type": "quorum"}))
	err = check.Err(actors.Subscribe(n.System, "lossy", record(nil)))
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, "refusals--lossy", "exists with other settings", "delete it")
	check.Must(ch.QueueDelete("refusals--lossy", false, false, false))
	check.Must(actors.Subscribe(n.System, "lossy", record(nil)))
	check.Must(actors.Subscribe(n.System, "greedy", record(nil), actors.Prefetch(math.MaxUint16)))

	sys := check.Must(actors.NewSystem(actors.MaxMessageSize(32<<20), actors.WithLogger(slog.New(slog.DiscardHandler))))
	defer sys.Close()
	bus := check.Must(rabbitmq.Open(t.Context(), rabbitmq.Config{URL: s.url(), MaxSize: 32 << 20, Client: amqp.Config{FrameSize: 8192}}))
	check.OK(t, actors.Register[string](sys, "large", actors.Via(bus)))
	check.Is(t, actors.Publish(t.Context(), sys, strings.Repeat("x", 17<<20)), actors.ErrTooLarge)
	check.Is(t, actors.Publish(t.Context(), sys, "", actors.Header("long", strings.Repeat("x", 9000))), actors.ErrTooLarge)
	check.OK(t, actors.Publish(t.Context(), sys, "small"))
}

// missingExchange has the server close channels, which must make no other sender try again.
func (s *server) missingExchange(t *testing.T) {
	var got check.Log[int]
	n, ch := s.node(t, "missing"), s.channel(t)
	check.Must(actors.Subscribe(n.System, "log", record(&got)))
	var senders sync.WaitGroup
	for range 4 {
		senders.Go(func() { n.publish(t, 25) })
	}
	for range 10 {
		check.OK(t, actors.Publish(t.Context(), n.System, -1, actors.OnTopic("fleeting")))
		check.OK(t, ch.ExchangeDelete("fleeting", false, false))
	}
	senders.Wait()
	check.OK(t, actors.Publish(t.Context(), n.System, 1000))
	check.Await(t, "the last", func() bool { return slices.Contains(got.All(), 1000) })
	check.Equal(t, got.Len(), 101)
}

func (s *server) deletedQueue(t *testing.T) {
	var started, ended check.Log[int]
	n := s.node(t, "deleted")
	check.Must(actors.Handle(n.System, "handler", func(ctx context.Context, i int) error {
		if started.Add(i); i == 0 {
			<-ctx.Done()
		}
		ended.Add(i)
		return ctx.Err()
	}, actors.Prefetch(1)))
	check.OK(t, actors.Send(t.Context(), n.System, 0))
	check.Await(t, "the handler", func() bool { return started.Len() == 1 })
	check.Must(s.channel(t).QueueDelete("deleted--handle.deleted", false, false, false))
	check.OK(t, actors.Send(t.Context(), n.System, 1))
	check.Await(t, "both to end", func() bool { return ended.Len() == 2 })
}

func oneKey() actors.TypeOption { return actors.Key(func(int) string { return "k" }) }

func (s *server) orderWithUnequalPrefetch(t *testing.T) {
	var got check.Log[int]
	for _, prefetch := range []int{10, 3} {
		n := s.node(t, "unequal", oneKey())
		ref := check.Must(actors.Subscribe(n.System, "log", record(&got), actors.Prefetch(prefetch), actors.Paused()))
		if prefetch == 10 {
			n.publish(t, 10)
		}
		check.Await(t, "its share", func() bool { return ref.Stats().Pending > 0 && (prefetch == 3 || ref.Stats().Pending == 10) })
		n.wire.Cut()
		n.stop()
	}
	check.Must(actors.Subscribe(s.node(t, "unequal", oneKey()).System, "log", record(&got)))
	check.Await(t, "all", func() bool { return got.Len() == 10 })
	check.Equal(t, got.All(), []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9})
}

// shutdownRepeatsNothing closes a consumer straight after a burst of acknowledgements.
func (s *server) shutdownRepeatsNothing(t *testing.T) {
	const count = 200
	for topic, opts := range map[string][]actors.TypeOption{"burst": nil, "keyed-burst": {oneKey()}} {
		n := s.node(t, topic, opts...)
		ref := check.Must(actors.SubscribeBatch(n.System, "log", count, time.Hour, func(context.Context, []int) error { return nil }))
		n.publish(t, count-1)
		check.Await(t, "the batch", func() bool { return ref.Stats().Accepted == count-1 })
		check.OK(t, n.Shutdown(t.Context()))
		check.Equal(t, ref.Stats().Handled, count-1)

		var got check.Log[int]
		n = s.node(t, topic, opts...)
		check.Await(t, "its consumer to go", func() bool {
			return check.Must(s.channel(t).QueueDeclarePassive(topic+"--log", true, false, false, false, nil)).Consumers == 0
		})
		check.Must(actors.Subscribe(n.System, "log", record(&got)))
		check.OK(t, actors.Publish(t.Context(), n.System, -1))
		check.Await(t, "the last", func() bool { return slices.Contains(got.All(), -1) })
		check.Equal(t, got.Len(), 1)
	}
}

func (s *server) delaysHoldUpNothing(t *testing.T) {
	n := s.node(t, "delays")
	var got check.Log[actors.Message]
	check.Must(actors.Subscribe(n.System, "log", func(ctx context.Context, _ int) error { got.Add(actors.MessageOf(ctx)); return nil }))
	n.publish(t, 1, actors.After(125*time.Millisecond<<31)) // the top rung
	check.Is(t, actors.Publish(t.Context(), n.System, 0, actors.After(n.bus.Features().MaxDelay+time.Hour)), errors.ErrUnsupported)
	n.publish(t, 40, actors.After(time.Second), actors.OnTopic("unheard")) // more than a rung passes on at once
	n.publish(t, 1, actors.After(time.Second), actors.ID("heard"))
	check.Await(t, "the message", func() bool { return got.Len() > 0 })
	check.Equal(t, got.All(), []actors.Message{{ID: "heard", Attempt: 1}})
}

func (s *server) readersOfLetters(t *testing.T) {
	const kept, count = 260, 340 // more than a page
	n := s.node(t, "readers")
	ref := check.Must(actors.Subscribe(n.System, "log", func(context.Context, int) error { return supervisor.Permanent(errors.New("no")) }))
	n.publish(t, count)
	check.Await(t, "the letters", func() bool { return ref.Stats().Dead == count })
	list := func(n node) (serials []string) {
		check.OK(t, n.bus.Letters(t.Context(), func(l transport.Letter) { serials = append(serials, l.Serial) }))
		return slices.Sorted(slices.Values(serials))
	}
	all := list(n)
	check.Equal(t, len(all), count)
	var readers sync.WaitGroup
	for part := range slices.Chunk(all[kept:], 40) {
		reader := s.node(t, "readers")
		readers.Go(func() {
			for i := range 12 { // together, more than the default delivery limit
				if i == 5 {
					check.OK(t, reader.bus.DeleteLetters(t.Context(), part))
				}
				serials := list(reader)
				check.True(t, len(serials) >= kept && slices.Equal(serials[:kept], all[:kept]), "a reader missed some, and saw %d", len(serials))
			}
		})
	}
	readers.Wait()
	check.Equal(t, list(n), all[:kept])
}

// memoryAlarm checks that sends end with their contexts, and that all else goes on.
func (s *server) memoryAlarm(t *testing.T) {
	var got check.Log[int]
	n := s.node(t, "alarm")
	ref := check.Must(actors.Subscribe(n.System, "log", record(&got), actors.Prefetch(1), actors.Paused()))
	check.OK(t, actors.Register[string](n.System, "alarm-text", actors.Via(n.bus)))
	n.publish(t, 10)
	s.control(t, "set_vm_memory_high_watermark", "absolute", "1")
	send := func(size int) error {
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		defer cancel()
		return actors.Publish(ctx, n.System, strings.Repeat("x", size))
	}
	check.Await(t, "the alarm", func() bool { return send(1) != nil })
	for range 4 { // enough to fill the socket
		check.Is(t, send(3<<20), context.DeadlineExceeded)
	}
	ref.Resume()
	check.Await(t, "the backlog", func() bool { return got.Len() == 10 })
	check.Equal(t, len(check.Must(n.DeadLetters().List(t.Context(), actors.Filter{}))), 0)
	check.OK(t, n.Shutdown(t.Context()))
}

//go:build unix

package rabbitmq_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/rabbitmq"
	"github.com/mailroom/mailroom/transport/transporttest"
)

const password = "s3cret-word"

type server struct {
	*servertest.Process
	address string
	env     []string
	data    string // its folder
}

// start runs a server whose consumer_timeout is shorter than the suite's longest handlers.
func start(t *testing.T) *server {
	program, dir := servertest.Find(t, "rabbitmq-server"), t.TempDir()
	mapperPort := servertest.Port(t)
	servertest.Start(t, mapperPort, nil, servertest.Find(t, "epmd"), "-address", "127.0.0.1", "-port", strconv.Itoa(mapperPort))
	port := servertest.Port(t)
	file := func(name, text string) string {
		check.OK(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
		return filepath.Join(dir, name)
	}
	s := &server{address: servertest.Address(port), data: filepath.Join(dir, "data")}
	s.env = []string{
		"PATH=" + filepath.Dir(program) + ":" + os.Getenv("PATH"), "HOME=" + dir,
		"ERL_EPMD_ADDRESS=127.0.0.1", fmt.Sprint("ERL_EPMD_PORT=", mapperPort), "ERL_CRASH_DUMP_SECONDS=0",
		"ERL_AFLAGS=-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none",
		"RABBITMQ_NODENAME=rabbit@localhost", fmt.Sprint("RABBITMQ_DIST_PORT=", servertest.Port(t)),
		"RABBITMQ_MNESIA_BASE=" + s.data, "RABBITMQ_LOG_BASE=" + dir, "RABBITMQ_LOGS=-",
		"RABBITMQ_ENABLED_PLUGINS_FILE=" + file("plugins", "[]."),
		"RABBITMQ_ADVANCED_CONFIG_FILE=" + file("advanced.config", "[{rabbit, [{channel_tick_interval, 1000}]}]."),
		"RABBITMQ_CONFIG_FILE=" + file("rabbitmq.conf",
			"listeners.tcp.1 = "+s.address+"\ndefault_user = tester\ndefault_pass = "+password+"\nconsumer_timeout = 3000\n"),
	}
	s.Process = servertest.Start(t, port, s.env, program)
	return s
}

func (s *server) url() string { return "amqp://tester:" + password + "@" + s.address }

func (s *server) control(t *testing.T, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), servertest.Find(t, "rabbitmqctl"), args...)
	cmd.Env = append(os.Environ(), s.env...)
	output, err := cmd.CombinedOutput()
	check.True(t, err == nil, "rabbitmqctl: %v\n%s", err, output)
}

func (s *server) channel(t *testing.T) *amqp.Channel {
	conn := check.Must(amqp.Dial(s.url()))
	t.Cleanup(func() { _ = conn.Close() })
	return check.Must(conn.Channel())
}

func (s *server) open(t *testing.T, opts ...broker.Option) (*broker.Broker, *servertest.Wire) {
	wire := new(servertest.Wire)
	bus, err := rabbitmq.Open(t.Context(), rabbitmq.Config{URL: s.url(), Client: amqp.Config{Dial: wire.Dial}}, opts...)
	check.OK(t, err)
	return bus, wire
}

func (s *server) subject() transporttest.Subject {
	return transporttest.Subject{
		AckDeadline: 3 * time.Second,
		Connect: func(t *testing.T, _ string, opts ...broker.Option) transporttest.Link {
			bus, wire := s.open(t, opts...)
			return transporttest.Link{Carrier: bus, Crash: wire.Cut}
		},
		Plain: &transporttest.Plain{HeaderPrefix: "cloudEvents_", Publish: s.publish, Subscribe: s.subscribe},
	}
}

func (s *server) publish(t *testing.T, topic string, r broker.Record) {
	ch, headers := s.channel(t), amqp.Table{}
	for name, value := range r.Headers {
		headers[name] = value
	}
	check.OK(t, ch.Confirm(false))
	sent := check.Must(ch.PublishWithDeferredConfirm(topic, "", false, false, amqp.Publishing{Headers: headers, ContentType: r.ContentType, Body: r.Body}))
	check.True(t, sent.Wait(), "the message was not confirmed")
}

func (s *server) subscribe(t *testing.T, topic string) func() broker.Record {
	ch := s.channel(t)
	q := check.Must(ch.QueueDeclare("", false, false, true, false, nil))
	check.OK(t, ch.QueueBind(q.Name, "", topic, false, nil))
	deliveries := check.Must(ch.Consume(q.Name, "", true, false, false, false, nil))
	return func() broker.Record {
		r := broker.Record{Headers: map[string]string{}}
		select {
		case m := <-deliveries:
			r.ContentType, r.Body = m.ContentType, m.Body
			for name, value := range m.Headers {
				r.Headers[name] = fmt.Sprint(value)
			}
		case <-time.After(time.Minute):
			t.Fatal("no message came")
		}
		return r
	}
}

// node is a system whose numbers go through the server, on the topic and under the prefix that it is given.
type node struct {
	*actors.System
	bus  *broker.Broker
	wire *servertest.Wire
}

func (s *server) node(t *testing.T, topic string, opts ...actors.TypeOption) node {
	n := node{System: check.Must(actors.NewSystem(actors.WithLogger(slog.New(slog.DiscardHandler))))}
	n.bus, n.wire = s.open(t, broker.Prefix(topic))
	t.Cleanup(n.stop)
	check.OK(t, actors.Register[int](n.System, topic, append(opts, actors.Via(n.bus))...))
	return n
}

// stop gives its handlers no time.
func (n node) stop() {
	ctx, cancel := context.WithTimeout(context.Background(), 0)
	defer cancel()
	_ = n.Shutdown(ctx) // it names those that it cancelled
	_ = n.bus.Close()
}

func (n node) publish(t *testing.T, count int, opts ...actors.SendOption) {
	t.Helper()
	for i := range count {
		check.OK(t, actors.Publish(t.Context(), n.System, i, opts...))
	}
}

func record(log *check.Log[int]) func(context.Context, int) error {
	return func(_ context.Context, i int) error { log.Add(i); return nil }
}

// meter counts the bytes that its connections read.
type meter struct{ atomic.Int64 }

func (m *meter) dial(network, address string) (net.Conn, error) {
	conn, err := net.DialTimeout(network, address, time.Minute)
	return metered{conn, m}, err
}

type metered struct {
	net.Conn
	meter *meter
}

func (m metered) Read(p []byte) (int, error) {
	n, err := m.Conn.Read(p)
	m.meter.Add(int64(n))
	return n, err
}

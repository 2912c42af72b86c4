//go:build unix

package nats_test

import (
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	natsd "github.com/nats-io/nats-server/v2/server"
	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/nats"
	"github.com/mailroom/mailroom/transport/transporttest"
)

const (
	password = "s3cret-word"

	portVariable = "MAILROOM_NATS_PORT" // makes the test binary a server
)

func TestMain(m *testing.M) {
	if port, err := strconv.Atoi(os.Getenv(portVariable)); err == nil {
		check.Must(natsd.NewServer(serverOptions(port, "store"))).Start()
	} else if dir := os.Getenv(frozenDir); dir != "" {
		runCounters(countingNode(server(os.Getenv(frozenServer))), dir)
	} else {
		m.Run()
		return
	}
	for parent := os.Getppid(); os.Getppid() == parent; { // a test that times out kills nothing
		time.Sleep(time.Second)
	}
}

func serverOptions(port int, dir string) *natsd.Options {
	return &natsd.Options{Host: "127.0.0.1", Port: port, JetStream: true, StoreDir: dir, NoSigs: true, NoLog: true, Username: "app", Password: password}
}

// server is the address of one.
type server string

func start(t *testing.T) server { return embed(t, serverOptions(natsd.RANDOM_PORT, t.TempDir())) }

func embed(t *testing.T, options *natsd.Options) server {
	s := check.Must(natsd.NewServer(options))
	s.Start()
	t.Cleanup(func() { s.Shutdown(); s.WaitForShutdown() })
	check.True(t, s.ReadyForConnections(time.Minute), "the server did not start")
	return server(s.Addr().String())
}

// spawn runs a server in a process of its own.
func spawn(t *testing.T) (server, *servertest.Process) {
	port := servertest.Port(t)
	return server(servertest.Address(port)), servertest.Start(t, port, []string{fmt.Sprint(portVariable, "=", port)}, check.Must(os.Executable()))
}

func (s server) config(options ...natsgo.Option) nats.Config {
	return nats.Config{URL: "nats://app:" + password + "@" + string(s), Options: append(options, natsgo.Timeout(time.Minute)), SyncsAlways: true} // no test cuts the power
}

func (s server) client(t *testing.T) jetstream.JetStream {
	conn := check.Must(natsgo.Connect(s.config().URL, s.config().Options...))
	t.Cleanup(conn.Close)
	return check.Must(jetstream.New(conn, jetstream.WithDefaultTimeout(time.Minute)))
}

func (s server) subject() transporttest.Subject {
	return transporttest.Subject{
		AckDeadline: 3 * time.Second,
		Connect: func(t *testing.T, _ string, opts ...broker.Option) transporttest.Link {
			wire := new(servertest.Wire)
			bus, err := nats.Open(t.Context(), s.config(natsgo.SetCustomDialer(wire)), opts...)
			check.OK(t, err)
			return transporttest.Link{Carrier: bus, Crash: wire.Cut}
		},
		Plain: &transporttest.Plain{HeaderPrefix: "ce-", PercentEncoded: true, Publish: s.publish, Subscribe: s.subscribe},
	}
}

func (s server) publish(t *testing.T, topic string, r broker.Record) {
	m := &natsgo.Msg{Subject: topic, Data: r.Body, Header: natsgo.Header{}}
	for name, value := range r.Headers {
		m.Header.Set(name, value)
	}
	if r.ContentType != "" {
		m.Header.Set("Content-Type", r.ContentType)
	}
	check.Must(s.client(t).PublishMsg(t.Context(), m))
}

func (s server) subscribe(t *testing.T, topic string) func() broker.Record {
	consumer := check.Must(s.client(t).CreateConsumer(t.Context(), topic, jetstream.ConsumerConfig{Durable: "plain", FilterSubject: topic}))
	return func() broker.Record {
		m, headers := check.Must(consumer.Next(jetstream.FetchMaxWait(time.Minute))), map[string]string{}
		for name := range m.Headers() {
			headers[name] = m.Headers().Get(name)
		}
		return broker.Record{Headers: headers, ContentType: headers["content-type"], Body: m.Data()}
	}
}

func TestConformance(t *testing.T) {
	t.Parallel()
	transporttest.Run(t, start(t).subject())
}

func TestRestarts(t *testing.T) {
	s, process := spawn(t)
	transporttest.RunRestarts(t, s.subject(), process.Kill, process.Resume)
}

func TestDocs(t *testing.T) {
	bus := check.Must(nats.Open(t.Context(), start(t).config()))
	defer bus.Close()
	servertest.CheckDocs(t, "NATS", bus.Features())
}

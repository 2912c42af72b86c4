//go:build unix

package mqtt_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/paho"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/mqtt"
	"github.com/mailroom/mailroom/transport/transporttest"
)

const (
	username = "app"
	password = "s3cret-word"

	saving = "persistence true\nautosave_on_changes true\nautosave_interval 1"
)

type server struct {
	*servertest.Process
	address string
	config  mqtt.Config
}

// start runs a server that has no limit on its queues, unless a setting gives one.
func start(t *testing.T, settings ...string) *server {
	return startWith(t, append([]string{"max_queued_messages 0"}, settings...)...)
}

// startWith leaves all other settings as they are installed.
func startWith(t *testing.T, settings ...string) *server {
	port, dir := servertest.Port(t), t.TempDir()
	passwords, file := filepath.Join(dir, "passwords"), filepath.Join(dir, "mosquitto.conf")
	check.OK(t, exec.CommandContext(t.Context(), servertest.Find(t, "mosquitto_passwd"), "-c", "-b", passwords, username, password).Run())
	check.OK(t, os.WriteFile(file, fmt.Appendf(nil, "listener %d 127.0.0.1\nuser %s\npassword_file %s\npersistence_location %s/\nset_tcp_nodelay true\nlog_type error\n%s\n",
		port, check.Must(user.Current()).Username, passwords, dir, strings.Join(settings, "\n")), 0o600))
	address := servertest.Address(port)
	return &server{
		servertest.Start(t, port, nil, servertest.Find(t, "mosquitto"), "-c", file),
		address, mqtt.Config{URL: "mqtt://" + address, Username: username, Password: password, SavesAlways: true}, // so that Open goes on to its checks
	}
}

func (s *server) subject() transporttest.Subject {
	return transporttest.Subject{
		AckDeadline: 3 * time.Second, ImplicitTopics: true, Uncounted: true,
		Connect: func(t *testing.T, _ string, opts ...broker.Option) transporttest.Link {
			wire, config := new(servertest.Wire), s.config
			config.Dial, config.AcceptLoss = wire.DialContext, true // to check the limits for each node would only take time
			bus, err := mqtt.Open(t.Context(), config, opts...)
			check.OK(t, err)
			return transporttest.Link{Carrier: bus, Crash: wire.Cut}
		},
		Plain: &transporttest.Plain{Publish: s.publish, Subscribe: s.subscribe},
	}
}

type system struct {
	*actors.System
	bus *broker.Broker
}

// node returns a system that has int on the topic "numbers".
func node(t *testing.T, config mqtt.Config, opts ...actors.TypeOption) *system {
	config.AcceptLoss = true // to check the limits for each node would only take time
	s := &system{
		check.Must(actors.NewSystem(actors.WithLogger(slog.New(slog.DiscardHandler)))),
		check.Must(mqtt.Open(t.Context(), config, broker.AckDeadline(3*time.Second))),
	}
	t.Cleanup(s.abandon)
	check.OK(t, actors.Register[int](s.System, "numbers", append(opts, actors.Via(s.bus))...))
	return s
}

func (s *system) stop()    { s.stopWithin(time.Minute) }
func (s *system) abandon() { s.stopWithin(0) }

func (s *system) stopWithin(limit time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	_ = s.Shutdown(ctx)
	_ = s.bus.Close()
}

func record(t *testing.T, s *system) *check.Log[int] {
	got := new(check.Log[int])
	check.OK(t, check.Err(actors.Subscribe(s.System, "log", func(_ context.Context, n int) error { got.Add(n); return nil })))
	return got
}

func publish(t *testing.T, s *system, from, to int) {
	for n := from; n < to; n++ {
		check.OK(t, actors.Publish(t.Context(), s.System, n))
	}
}

// gets waits for so many different numbers, and returns all that have come.
func gets(t *testing.T, got *check.Log[int], count int) []int {
	t.Helper()
	check.Await(t, fmt.Sprint(count, " numbers"), func() bool { return len(slices.Compact(slices.Sorted(slices.Values(got.All())))) == count })
	return got.All()
}

func upTo(count int) (list []int) {
	for n := range count {
		list = append(list, n)
	}
	return list
}

func (s *server) client(t *testing.T, hear func(*paho.Publish)) *paho.Client {
	client := paho.NewClient(paho.ClientConfig{
		Conn: check.Must(new(net.Dialer).DialContext(t.Context(), "tcp", s.address)),
		OnPublishReceived: []func(paho.PublishReceived) (bool, error){func(r paho.PublishReceived) (bool, error) {
			hear(r.Packet)
			return true, nil
		}},
	})
	check.Must(client.Connect(t.Context(), &paho.Connect{CleanStart: true, KeepAlive: 60, Username: username, UsernameFlag: true, Password: []byte(password), PasswordFlag: true}))
	t.Cleanup(func() { _ = client.Disconnect(new(paho.Disconnect)) })
	return client
}

func (s *server) publish(t *testing.T, topic string, r broker.Record) {
	properties := &paho.PublishProperties{ContentType: r.ContentType}
	for name, value := range r.Headers {
		properties.User.Add(name, value)
	}
	check.Must(s.client(t, nil).Publish(t.Context(), &paho.Publish{Topic: topic, QoS: 1, Payload: r.Body, Properties: properties}))
}

func (s *server) listen(t *testing.T, filter string) *check.Log[*paho.Publish] {
	heard := new(check.Log[*paho.Publish])
	client := s.client(t, func(p *paho.Publish) { heard.Add(p) })
	check.Must(client.Subscribe(t.Context(), &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: filter, QoS: 1}}}))
	return heard
}

func (s *server) subscribe(t *testing.T, topic string) func() broker.Record {
	heard, read := s.listen(t, topic), 0
	return func() broker.Record {
		check.Await(t, "a message", func() bool { return heard.Len() > read })
		p, headers := heard.All()[read], map[string]string{}
		read++
		for _, property := range p.Properties.User {
			headers[property.Key] = property.Value
		}
		return broker.Record{Headers: headers, ContentType: p.Properties.ContentType, Body: p.Payload}
	}
}

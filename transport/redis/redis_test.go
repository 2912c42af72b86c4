//go:build unix

package redis_test

import (
	"context"
	"strconv"
	"strings"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/redis"
	"github.com/mailroom/mailroom/transport/transporttest"
)

const password = "s3cret-word"

type server struct {
	*servertest.Process
	options goredis.UniversalOptions
}

func start(t *testing.T, args ...string) *server { return startProgram(t, "redis-server", args...) }

func startProgram(t *testing.T, program string, args ...string) *server {
	port := servertest.Port(t)
	args = append([]string{"--bind", "127.0.0.1", "--port", strconv.Itoa(port), "--dir", t.TempDir(),
		"--appendonly", "yes", "--appendfsync", "always", "--requirepass", password}, args...)
	return &server{
		servertest.Start(t, port, nil, servertest.Find(t, program), args...),
		goredis.UniversalOptions{Addrs: []string{servertest.Address(port)}, Password: password},
	}
}

func (s *server) client(t *testing.T) goredis.UniversalClient {
	client := goredis.NewUniversalClient(&s.options)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func (s *server) subject() transporttest.Subject {
	return transporttest.Subject{
		AckDeadline: 3 * time.Second,
		Connect: func(t *testing.T, _ string, opts ...broker.Option) transporttest.Link {
			wire, options := new(servertest.Wire), s.options
			options.Dialer = wire.DialContext
			bus, err := redis.Open(t.Context(), &options, opts...)
			check.OK(t, err)
			return transporttest.Link{Carrier: bus, Crash: wire.Cut}
		},
		Plain: &transporttest.Plain{HeaderPrefix: "ce_", Publish: s.publish, Subscribe: s.subscribe},
	}
}

func (s *server) publish(t *testing.T, topic string, r broker.Record) {
	fields := map[string]any{"data": r.Body}
	for name, value := range r.Headers {
		fields[name] = value
	}
	if r.ContentType != "" {
		fields["content-type"] = r.ContentType
	}
	check.OK(t, s.client(t).XAdd(t.Context(), &goredis.XAddArgs{Stream: topic, Values: fields}).Err())
}

func (s *server) subscribe(t *testing.T, topic string) func() broker.Record {
	client := s.client(t)
	check.OK(t, client.XGroupCreate(t.Context(), topic, "plain", "$").Err())
	return func() broker.Record {
		read, err := client.XReadGroup(t.Context(), &goredis.XReadGroupArgs{Group: "plain", Consumer: "c", Streams: []string{topic, ">"}, Count: 1, Block: time.Minute}).Result()
		check.OK(t, err)
		headers := map[string]string{}
		for name, value := range read[0].Messages[0].Values {
			headers[name] = value.(string)
		}
		return broker.Record{Headers: headers, ContentType: headers["content-type"], Body: []byte(headers["data"])}
	}
}

func TestConformance(t *testing.T) {
	t.Parallel()
	transporttest.Run(t, start(t).subject())
}

func TestConformanceOnValkey(t *testing.T) {
	t.Parallel()
	transporttest.Run(t, startProgram(t, "valkey-server").subject())
}

func TestRestarts(t *testing.T) {
	s := start(t)
	transporttest.RunRestarts(t, s.subject(), s.Kill, s.Resume)
}

func TestDocs(t *testing.T) {
	bus := check.Must(redis.Open(t.Context(), &start(t).options))
	defer bus.Close()
	servertest.CheckDocs(t, "Redis", bus.Features())
}

func TestTrimsOnlyWhatAllGroupsHaveSettled(t *testing.T) {
	t.Parallel()
	s := start(t)
	client, sys := s.client(t), check.Must(actors.NewSystem())
	defer sys.Close()
	bus := check.Must(redis.Open(t.Context(), &s.options, broker.AckDeadline(time.Second)))
	check.OK(t, actors.Register[int](sys, "numbers", actors.Via(bus)))
	check.Must(actors.Subscribe(sys, "quick", func(context.Context, int) error { return nil }))
	check.OK(t, client.XGroupCreate(t.Context(), "numbers", "other", "$").Err())
	for i := range 10 {
		check.OK(t, actors.Publish(t.Context(), sys, i))
	}
	settlesAt := func(want int64) {
		t.Helper()
		for limit := time.Now().Add(time.Minute); client.XLen(t.Context(), "numbers").Val() > want && time.Now().Before(limit); {
			time.Sleep(20 * time.Millisecond)
		}
		time.Sleep(time.Second) // three more trims
		check.Equal(t, client.XLen(t.Context(), "numbers").Val(), want)
	}
	settlesAt(10)
	read := check.Must(client.XReadGroup(t.Context(), &goredis.XReadGroupArgs{Group: "other", Consumer: "c", Streams: []string{"numbers", ">"}, Count: 6}).Result())[0].Messages
	check.OK(t, client.XAck(t.Context(), "numbers", "other", read[0].ID, read[1].ID, read[3].ID, read[4].ID, read[5].ID).Err())
	settlesAt(8)
	check.OK(t, client.XAck(t.Context(), "numbers", "other", read[2].ID).Err())
	settlesAt(4)

	// The group of a node that has died holds the rest back only until it expires.
	check.OK(t, client.ZAdd(t.Context(), "{numbers}:temporary", goredis.Z{Score: 1, Member: "other"}).Err())
	settlesAt(0)
}

func TestRefusals(t *testing.T) {
	s := start(t)
	check.Is(t, check.Err(redis.Open(t.Context(), nil)), actors.ErrInvalid)
	wrong := s.options
	wrong.Password = "wrong-" + password
	_, err := redis.Open(t.Context(), &wrong)
	check.Says(t, err, "WRONGPASS")
	check.True(t, !strings.Contains(err.Error(), password), "the password is in %v", err)

	sys, bus := check.Must(actors.NewSystem()), check.Must(redis.Open(t.Context(), &s.options))
	defer sys.Close()
	check.OK(t, s.client(t).Set(t.Context(), "taken", "text", 0).Err())
	err = actors.Register[int](sys, "taken", actors.Via(bus))
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, `topic "taken"`, "holds a string")
	check.OK(t, actors.Register[int](sys, "free", actors.Via(bus)))
}

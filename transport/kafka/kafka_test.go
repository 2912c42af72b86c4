//go:build unix

package kafka_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/kafkatest"
	"github.com/mailroom/mailroom/transport/kafka"
	"github.com/mailroom/mailroom/transport/transporttest"
)

func subject(s *kafkatest.Clients) transporttest.Subject {
	return transporttest.Subject{
		AckDeadline: kafkatest.AckDeadline, Plain: s.Plain(), Uncounted: true,
		Connect: func(t *testing.T, _ string, opts ...broker.Option) transporttest.Link {
			wire := new(servertest.Wire)
			bus, err := kafka.Open(t.Context(), kafka.Config{Options: append(slices.Clip(s.Options), kgo.Dialer(wire.DialContext))}, opts...)
			check.OK(t, err)
			return transporttest.Link{Carrier: bus, Crash: wire.Cut}
		},
	}
}

func TestConformance(t *testing.T) {
	t.Parallel()
	transporttest.Run(t, subject(&kafkatest.Start(t).Clients))
}

func TestBehaviours(t *testing.T) {
	t.Parallel()
	runBehaviours(t, &kafkatest.Start(t).Clients)
}

func TestRestarts(t *testing.T) {
	s := kafkatest.Start(t, kfake.Ports(servertest.Port(t)), kfake.DataDir(t.TempDir()))
	transporttest.RunRestarts(t, subject(&s.Clients), s.Stop, s.Resume)
}

func TestDocs(t *testing.T) {
	bus := check.Must(kafka.Open(t.Context(), kafka.Config{Options: kafkatest.Start(t).Options}))
	defer bus.Close()
	servertest.CheckDocs(t, "Kafka", bus.Features())
}

func TestNoErrorHasThePassword(t *testing.T) {
	const password = "s3cret-word"
	s := kafkatest.Start(t, kfake.NumBrokers(1), kfake.EnableSASL(), kfake.Superuser("PLAIN", "user", "right"))
	address, closed := s.ListenAddrs()[0], servertest.Address(servertest.Port(t))
	for seed, want := range map[string]error{
		address: broker.ErrUnavailable, closed: broker.ErrUnavailable,
		"kafka://user:" + password + "@" + address: actors.ErrInvalid, password + "@" + address: actors.ErrInvalid, "127.0.0.1:" + password: actors.ErrInvalid,
	} {
		_, err := kafka.Open(t.Context(), kafka.Config{Options: []kgo.Opt{kgo.SeedBrokers(seed), kgo.SASL(plain.Auth{User: "user", Pass: password}.AsMechanism())}})
		check.Is(t, err, want)
		check.True(t, !strings.Contains(err.Error(), password), "the password is in %v", err)
	}
}

func TestRefusedConfigs(t *testing.T) {
	s := kafkatest.Start(t, kfake.NumBrokers(1))
	with := func(opt kgo.Opt) kafka.Config { return kafka.Config{Options: append(slices.Clip(s.Options), opt)} }
	for says, c := range map[string]kafka.Config{
		"SeedBrokers": {}, "nil": with(nil), "consumer group": with(kgo.ConsumerGroup("mine")), "ConsumeTopics": with(kgo.ConsumeTopics("mine")),
		"AllowAutoTopicCreation": with(kgo.AllowAutoTopicCreation()), "ManualFlushing": with(kgo.ManualFlushing()), "transaction": with(kgo.TransactionalID("mine")),
		"Partitions": {Options: s.Options, Partitions: -1}, "Retention": {Options: s.Options, Retention: 7}, "MaxSize": {Options: s.Options, MaxSize: 1},
	} {
		_, err := kafka.Open(t.Context(), c)
		check.Is(t, err, actors.ErrInvalid)
		check.Says(t, err, says)
	}
}

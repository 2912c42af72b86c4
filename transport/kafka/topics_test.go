//go:build unix

package kafka_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport/internal/kafkatest"
	"github.com/mailroom/mailroom/transport/kafka"
)

func TestSettingsOfNewTopics(t *testing.T) {
	t.Parallel()
	for retention, want := range map[time.Duration]string{0: "-1", time.Hour: "3600000"} {
		s := kafkatest.Start(t)
		check.Must(actors.Subscribe(start(t, siteOf(s), kafka.Config{Retention: retention}), "log", record(new(check.Log[int]))))
		admin := kadm.NewClient(s.Client(t))
		settings := func(topic string) []any {
			configs := map[string]string{}
			for _, c := range check.Must(admin.DescribeTopicConfigs(t.Context(), topic))[0].Configs {
				configs[c.Key] = c.MaybeValue()
			}
			partitions := check.Must(admin.ListTopics(t.Context(), topic))[topic].Partitions
			return []any{len(partitions), partitions.NumReplicas(), configs["min.insync.replicas"], configs["cleanup.policy"], configs["retention.ms"]}
		}
		check.Equal(t, settings("numbers"), []any{6, 3, "2", "delete", want})
		check.Equal(t, settings("mailroom.dead"), []any{1, 3, "2", "compact", "-1"})
	}
}

// Kafka confirms a message before it is on disk, which is safe only if another broker has it too.
func TestATopicWithFewReplicasSyncsEachWrite(t *testing.T) {
	t.Parallel()
	for replicas, syncs := range map[int16]bool{1: true, 2: true, 3: false} {
		s := kafkatest.Start(t)
		check.Must(actors.Subscribe(start(t, siteOf(s), kafka.Config{Replicas: replicas}), "log", record(new(check.Log[int]))))
		for _, topic := range check.Must(kadm.NewClient(s.Client(t)).DescribeTopicConfigs(t.Context(), "numbers", "mailroom.dead", "mailroom.roster")) {
			check.Equal(t, slices.ContainsFunc(topic.Configs, func(c kadm.Config) bool { return c.Key == "flush.messages" && c.MaybeValue() == "1" }), syncs)
		}
	}
}

func aTopicThatDoesNotSyncIsRefused(t *testing.T, all site) {
	for _, kind := range []string{"queue", "dead", "roster"} {
		s := all
		s.prefix, s.topic = s.prefix+kind, s.topic+kind
		topic, configs := s.prefix+"."+kind, map[string]string{"cleanup.policy": "compact"}
		if kind == "queue" {
			topic, configs = s.topic, map[string]string{"retention.ms": "-1"}
		}
		s.createWith(t, topic, 1, configs)
		subscribe := func(c kafka.Config) error { return check.Err(actors.Subscribe(start(t, s, c), "log", refuse)) }
		err := subscribe(kafka.Config{})
		check.Is(t, err, actors.ErrInvalid)
		check.Says(t, err, topic, "flush.messages to 1", "AcceptLoss")
		if kind == "queue" {
			check.Says(t, actors.Send(t.Context(), start(t, s, kafka.Config{}), 1), "flush.messages")
		}
		check.OK(t, subscribe(kafka.Config{AcceptLoss: []string{topic}}))

		cure := []kadm.AlterConfig{{Name: "flush.messages", Value: new("1")}}
		check.OK(t, check.Must(s.admin.AlterTopicConfigs(t.Context(), cure, topic))[0].Err)
		check.Await(t, "the cure to work", func() bool { return subscribe(kafka.Config{}) == nil })
	}
}

func TestATopicIsJudgedByItsOwnReplicas(t *testing.T) {
	t.Parallel()
	server := kafkatest.Start(t)
	for i, c := range []struct {
		replicas  int16
		flush     string
		inSync    string
		config    kafka.Config
		isRefused bool
	}{
		{replicas: 3, flush: "1000", inSync: "2", config: kafka.Config{Replicas: 1}},
		{replicas: 3, flush: "1000", isRefused: true},
		{replicas: 3, flush: "1"},
		{replicas: 3, flush: "1000", config: kafka.Config{TopicConfigs: map[string]string{"min.insync.replicas": "1"}}},
		{replicas: 2, flush: "2", isRefused: true},
		{replicas: 2, flush: "1"},
		{replicas: 1, flush: "100", config: kafka.Config{TopicConfigs: map[string]string{"flush.messages": "100"}}},
	} {
		s := newSite(t, &server.Clients, fmt.Sprint("r", i))
		s.createWith(t, s.topic, c.replicas, map[string]string{"retention.ms": "-1", "flush.messages": c.flush, "min.insync.replicas": cmp.Or(c.inSync, "1")})
		err := check.Err(actors.Subscribe(start(t, s, c.config), "log", refuse))
		check.True(t, (err != nil) == c.isRefused, "%+v: %v", c, err)
	}
}

func aLetterBoxThatExpiresIsRefused(t *testing.T, s site) {
	s.create(t, s.prefix+".dead", nil)
	_, err := actors.Subscribe(start(t, s, kafka.Config{}), "log", record(new(check.Log[int])))
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, s.prefix+".dead", "cleanup.policy")
}

func TestLettersOutliveCompaction(t *testing.T) {
	t.Parallel()
	s := kafkatest.Start(t)
	check.OK(t, s.CreateTopic("mailroom.dead", 2, map[string]string{"cleanup.policy": "compact", "delete.retention.ms": "0", "min.insync.replicas": "2"}))
	sys := start(t, siteOf(s), kafka.Config{})
	check.Must(actors.Subscribe(sys, "log", func(context.Context, int) error { return supervisor.Permanent(errors.New("no")) }))
	for n := range 6 {
		check.OK(t, actors.Publish(t.Context(), sys, n))
	}
	list := func() (serials []string) {
		for _, l := range check.Must(sys.DeadLetters().List(t.Context(), actors.Filter{})) {
			serials = append(serials, l.Serial)
		}
		return serials
	}
	check.Await(t, "six letters", func() bool { return len(list()) == 6 })
	all := list()
	check.Equal(t, check.Must(sys.DeadLetters().Discard(t.Context(), actors.Filter{After: all[1]})), 4)
	for range 2 { // the second takes the tombstones
		s.Compact()
		check.Equal(t, list(), all[:2])
	}
}

func aTopicWithASmallerLimit(t *testing.T, s site) {
	sys := start(t, s, kafka.Config{TopicConfigs: map[string]string{"max.message.bytes": "100"}})
	check.Is(t, actors.Publish(t.Context(), sys, 1), actors.ErrTooLarge)
}

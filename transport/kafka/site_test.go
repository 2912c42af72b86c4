//go:build unix

package kafka_test

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/kafkatest"
	"github.com/mailroom/mailroom/transport/kafka"
)

// runBehaviours runs, all at once, the tests that need nothing that only the fake can do.
func runBehaviours(t *testing.T, server *kafkatest.Clients) {
	var cases sync.WaitGroup
	count := 0
	for name, run := range map[string]func(*testing.T, site){
		"AHandOverRepeatsOnlyWhatWasUnsettled":             aHandOverRepeatsOnlyWhatWasUnsettled,
		"ARebalanceCancelsOnlyWhatMoves":                   aRebalanceCancelsOnlyWhatMoves,
		"ANewPartitionIsReadFromItsStart":                  aNewPartitionIsReadFromItsStart,
		"ADeletedTopicIsMadeAgain":                         aDeletedTopicIsMadeAgain,
		"ALetterBoxThatExpiresIsRefused":                   aLetterBoxThatExpiresIsRefused,
		"ATopicWithASmallerLimit":                          aTopicWithASmallerLimit,
		"ATopicThatDropsMessagesIsRefused":                 aTopicThatDropsMessagesIsRefused,
		"ATopicThatDoesNotSyncIsRefused":                   aTopicThatDoesNotSyncIsRefused,
		"MessagesThatExpiredWhileDownAreReported":          messagesThatExpiredWhileDownAreReported,
		"MessagesThatExpiredBehindASlowHandlerAreReported": messagesThatExpiredBehindASlowHandlerAreReported,
		"AnExpiredTransactionMarkerIsNoLoss":               anExpiredTransactionMarkerIsNoLoss,
		"AQueueOutlivesItsOffsets":                         aQueueOutlivesItsOffsets,
		"AHandOverOfManyHeldMessagesRepeatsOnlyThose":      aHandOverOfManyHeldMessagesRepeatsOnlyThose,
	} {
		count++
		s := newSite(t, server, fmt.Sprint("b", count))
		cases.Go(func() { t.Run(name, func(t *testing.T) { run(t, s) }) })
	}
	cases.Wait()
}

// site is one test's part of a server.
type site struct {
	*kafkatest.Clients
	prefix, topic string
	client        *kgo.Client
	admin         *kadm.Client
}

func newSite(t *testing.T, server *kafkatest.Clients, name string) site {
	client := server.Client(t)
	return site{Clients: server, prefix: name, topic: name + "-numbers", client: client, admin: kadm.NewClient(client)}
}

// siteOf is for a test that has a fake to itself.
func siteOf(s *kafkatest.Server) site {
	return site{Clients: &s.Clients, prefix: "mailroom", topic: "numbers"}
}

// create makes a topic of one partition, which syncs each write, as an operator would.
func (s site) create(t *testing.T, topic string, configs map[string]string) {
	t.Helper()
	all := map[string]string{"flush.messages": "1"}
	maps.Copy(all, configs)
	s.createWith(t, topic, -1, all)
}

func (s site) createWith(t *testing.T, topic string, replicas int16, configs map[string]string) {
	t.Helper()
	settings := map[string]*string{}
	for name, value := range configs {
		settings[name] = &value
	}
	check.OK(t, check.Err(s.admin.CreateTopic(t.Context(), 1, replicas, settings, topic)))
	check.Await(t, "the topic", func() bool { return s.describe(t, topic).ErrorCode == 0 })
}

func (s site) describe(t *testing.T, topic string) kmsg.MetadataResponseTopic {
	req := kmsg.NewPtrMetadataRequest()
	req.Topics = []kmsg.MetadataRequestTopic{{Topic: &topic}}
	return check.Must(req.RequestWith(t.Context(), s.client)).Topics[0]
}

// start returns a system that has ints on the site's topic.
func start(t *testing.T, s site, c kafka.Config, opts ...broker.Option) *actors.System {
	t.Helper()
	sys, _ := connect(t, s, c, opts...)
	return sys
}

// connect is start, and returns the broker too.
func connect(t *testing.T, s site, c kafka.Config, opts ...broker.Option) (*actors.System, *broker.Broker) {
	t.Helper()
	c.Options = slices.Concat(s.Options, c.Options)
	sys := check.Must(actors.NewSystem(actors.WithLogger(slog.New(slog.DiscardHandler))))
	t.Cleanup(func() { halt(sys) })
	bus, err := kafka.Open(t.Context(), c, append(opts, broker.Prefix(s.prefix), broker.AckDeadline(kafkatest.AckDeadline))...)
	check.OK(t, err)
	check.OK(t, actors.Register[int](sys, s.topic, actors.Via(bus)))
	return sys, bus
}

func halt(sys *actors.System) {
	ctx, cancel := context.WithTimeout(context.Background(), 500*time.Millisecond)
	defer cancel()
	_ = sys.Shutdown(ctx) // it names the handlers that it cancels
}

func record(log *check.Log[int]) func(context.Context, int) error {
	return func(_ context.Context, n int) error { log.Add(n); return nil }
}

func sendTo(t *testing.T, s site, partition int32, body string) {
	t.Helper()
	client := s.Client(t, kgo.RecordPartitioner(kgo.ManualPartitioner()))
	check.OK(t, client.ProduceSync(t.Context(), &kgo.Record{Topic: s.topic, Partition: partition, Value: []byte(body)}).FirstErr())
}

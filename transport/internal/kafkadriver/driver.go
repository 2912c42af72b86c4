// Package kafkadriver is the driver for all that speak Kafka's protocol. A topic is
// a topic, and a queue is a consumer group that has committed offsets on it.
package kafkadriver

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
)

// Service is what differs between those that speak the protocol.
type Service struct {
	Name    string
	Options []kgo.Opt
	// Spell returns the name of a topic, or of a topic's group.
	Spell func(parts ...string) string

	Partitions int32 // of a topic that queues share
	Replicas   int16 // 0 for three, or for as many as there are brokers
	// Configs returns the settings of a new topic.
	Configs func(use Use, replicas int16) map[string]string
	// AcceptLoss names the topics whose settings are not checked.
	AcceptLoss []string
	// ToDescribe says, in an error, how to get the right to read a topic's settings.
	ToDescribe string
	// Header, if set, reads a header that another protocol may have written.
	Header func(kgo.RecordHeader) kgo.RecordHeader

	MaxSize   int // of a message
	MaxLetter int // of a batch of dead letters

	MaxSession  time.Duration // the longest session timeout
	CommitEvery time.Duration // at the most
	// KeepOffsets, unless it is 0, is how long a lasting queue's offsets should outlive their commit.
	KeepOffsets time.Duration
}

// Use is what a topic is for.
type Use int

// The uses.
const (
	Messages Use = iota
	Replies
	Letters
	Roster
)

func useOf(q broker.Queue) Use {
	if q.Sole && q.Temporary {
		return Replies
	}
	return Messages
}

// Framing is the most that a batch adds to the size of its one message.
const Framing = 1 << 10

type driver struct {
	Service
	options []kgo.Opt // of every client
	client  *kgo.Client
	admin   *kadm.Client
	topics  recentTopics
	checked checkedTopics

	bus         *broker.Broker
	deadTopic   string
	rosterTopic string
	roster      rosterCopy
	clock       clock

	life        context.Context // ends at Close
	stop        context.CancelFunc
	maintained  sync.Once
	maintenance sync.WaitGroup
}

// Open connects, and checks that a broker answers.
func Open(ctx context.Context, s Service, opts ...broker.Option) (*broker.Broker, error) {
	d, err := open(ctx, s, opts...)
	if err != nil {
		return nil, err
	}
	return d.bus, nil
}

func open(ctx context.Context, s Service, opts ...broker.Option) (*driver, error) {
	d := &driver{Service: s, roster: rosterCopy{turn: wait.NewTurn()}, clock: clock{turn: wait.NewTurn()}}
	d.AcceptLoss = slices.Clone(s.AcceptLoss)
	if err := d.configure(); err != nil {
		return nil, sentinel.Invalidf("%s: %w", s.Name, err)
	}
	d.life, d.stop = context.WithCancel(context.Background())
	if err := d.client.Ping(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("%w: %s: %w", broker.ErrUnavailable, s.Name, err), d.Close())
	}
	bus, err := broker.New(d, broker.Profile{
		Name: s.Name, HeaderPrefix: prefix, MaxSize: s.MaxSize, SharesKeys: true, Uncounted: true,
		MinDeadline: 6 * time.Second, // the least session timeout that a broker takes by default
		Features:    transport.Features{Order: true, AnyKey: true, Entities: true, CountsCrashes: true},
	}, opts...)
	if err != nil {
		return nil, err
	}
	d.bus, d.deadTopic, d.rosterTopic = bus, d.Spell(bus.LetterBox()), d.Spell(bus.RosterBox())
	return d, nil
}

func (d *driver) Close() error {
	d.stop()
	d.maintained.Do(func() {}) // so that no later call starts it
	d.maintenance.Wait()
	d.client.Close()
	return nil
}

// configure makes the client that sends and administers.
func (d *driver) configure() error {
	for _, opt := range d.Options {
		if _, isGroup := opt.(kgo.GroupOpt); isGroup || opt == nil {
			return errors.New("one of the Options is nil, or is for a consumer group; each queue has its own")
		}
	}
	d.options = slices.Concat([]kgo.Opt{
		kgo.SeedBrokers(), kgo.ClientID("mailroom"), kgo.DisableClientMetrics(),
		kgo.MetadataMinAge(250 * time.Millisecond), kgo.UnknownTopicRetries(1),
		kgo.ProducerLinger(0), kgo.MaxBufferedBytes(max(64<<20, 2*d.MaxLetter)),
		kgo.FetchMaxWait(500 * time.Millisecond), kgo.FetchMaxBytes(4 << 20), kgo.FetchIsolationLevel(kgo.ReadCommitted()),
	}, d.Options, []kgo.Opt{
		// An idempotent write cannot be given up, nor its topic forgotten, without upsetting the
		// numbers by which the broker drops repeats. One request at a time keeps order without it.
		kgo.RequiredAcks(kgo.AllISRAcks()), kgo.DisableIdempotentWrite(), kgo.MaxProduceRequestsInflightPerBroker(1),
		kgo.RecordPartitioner(kgo.StickyKeyPartitioner(nil)), kgo.ProducerBatchMaxBytesFn(d.batchLimit),
		kgo.ConsumeStartOffset(kgo.NewOffset().AtStart()), kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()),
	})
	versions, err := inspect(d.options)
	if err != nil {
		return err
	}
	d.options = append(d.options, kgo.MaxVersions(versions))
	if d.client, err = kgo.NewClient(d.options...); err != nil {
		return err
	}
	d.admin = kadm.NewClient(d.client)
	return nil
}

func (d *driver) batchLimit(topic string) int32 {
	if topic == d.rosterTopic || topic == d.deadTopic {
		return int32(d.MaxLetter)
	}
	return int32(d.MaxSize + Framing)
}

// inspect refuses the options that would break the driver, and returns the versions of requests to use.
func inspect(options []kgo.Opt) (*kversion.Versions, error) {
	errAddress := errors.New("give kgo.SeedBrokers as host:port, and credentials with kgo.SASL")
	client, err := kgo.NewClient(options...)
	if err != nil {
		if text := err.Error(); strings.Contains(text, "@") || strings.Contains(text, "addr") || strings.Contains(text, "seed") {
			return nil, errAddress // since it would repeat the address, with any password in it
		}
		return nil, err
	}
	defer client.Close()
	if strings.Contains(fmt.Sprint(client.OptValue(kgo.SeedBrokers)), "@") {
		return nil, errAddress
	}
	for _, name := range []string{
		"AllowAutoTopicCreation", "ManualFlushing", "DefaultProduceTopicAlways", "ConsumeTopics", "ConsumePartitions", "ConsumeRegex", "KeepControlRecords",
	} {
		if v := reflect.ValueOf(client.OptValue(name)); v.Kind() == reflect.Bool && v.Bool() || (v.Kind() == reflect.Map || v.Kind() == reflect.Slice) && v.Len() > 0 {
			return nil, fmt.Errorf("leave kgo.%s out of the Options", name)
		}
	}
	given, _ := client.OptValue(kgo.MaxVersions).(*kversion.Versions)
	if given == nil {
		given = kversion.Stable()
	}
	versions := new(kversion.Versions)
	given.EachMaxKeyVersion(func(key, version int16) {
		if key == kmsg.OffsetCommit.Int16() {
			version = min(version, 4) // the last that can say how long to keep an offset
		}
		versions.SetMaxKeyVersion(key, version)
	})
	return versions, nil
}

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

func isUnknownTopic(err error) bool {
	return isAny(err, kerr.UnknownTopicOrPartition, kerr.UnknownTopicID)
}

// classify tells the errors that a repeat would not cure.
func classify(err error) error {
	switch {
	case isAny(err, kerr.MessageTooLarge, kerr.RecordListTooLarge):
		return fmt.Errorf("%w: %w", sentinel.ErrTooLarge, err)
	case isAny(err, kerr.TopicAuthorizationFailed, kerr.GroupAuthorizationFailed, kerr.ClusterAuthorizationFailed,
		kerr.InvalidTopicException, kerr.InvalidRecord, kerr.InvalidConfig, kerr.InvalidPartitions, kerr.InvalidReplicationFactor):
		return sentinel.Invalidf("%w", err)
	}
	return err
}

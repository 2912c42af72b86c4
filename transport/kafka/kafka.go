// Package kafka carries messages on Apache Kafka. A queue is a consumer group, and
// the messages of a key go to one partition.
package kafka

import (
	"cmp"
	"context"
	"maps"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mailroom/mailroom/internal/names"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/kafkadriver"
)

// Config says how to connect, and how to make a topic. One that exists is left as it is.
type Config struct {
	// Options are the client's own, and must have kgo.SeedBrokers. Those for a group
	// are refused. Those for acks, idempotence, partitioning, batch size and where
	// to start are overridden.
	Options []kgo.Opt

	// Partitions is the most nodes that can share a queue's work. The default is 6.
	Partitions int32
	// Replicas is 3 by default, or the number of brokers that are up if that is less.
	// A topic with fewer than 3 syncs each write to disk, so that a power cut loses nothing.
	Replicas int16
	// Retention is how long a topic keeps a message, handled or not. By default it
	// keeps it for ever, so that none is lost and the topic never stops growing.
	Retention time.Duration
	// TopicConfigs are further settings for every topic, such as "min.insync.replicas".
	// They override the driver's, except for how dead letters, the roster and replies expire.
	TopicConfigs map[string]string
	// AcceptLoss names topics, as Kafka spells them, that are used whatever their settings.
	// Any other is refused if it would drop dead letters, or drop a queue's messages
	// sooner or sync them less often than a topic made from this Config.
	AcceptLoss []string
	// MaxSize limits a message with its headers. The default is 1,000,000 bytes, which
	// a topic with Kafka's defaults takes.
	MaxSize int
}

// Open connects. Each queue that is consumed takes one more client.
func Open(ctx context.Context, c Config, opts ...broker.Option) (*broker.Broker, error) {
	c.MaxSize, c.TopicConfigs = cmp.Or(c.MaxSize, 1_000_000), maps.Clone(c.TopicConfigs)
	switch {
	case c.Partitions < 0 || c.Replicas < 0:
		return nil, sentinel.Invalidf("kafka: Partitions and Replicas cannot be negative")
	case c.Retention != 0 && c.Retention < time.Minute:
		return nil, sentinel.Invalidf("kafka: give a Retention of a minute or more, or 0 for no limit")
	case c.MaxSize < 64<<10 || c.MaxSize > 64<<20:
		return nil, sentinel.Invalidf("kafka: give a MaxSize from 64 KiB to 64 MiB")
	}
	return kafkadriver.Open(ctx, kafkadriver.Service{
		Name: "kafka", Options: c.Options, Spell: names.Rule{Extra: "._", Max: 249}.Join,
		Partitions: cmp.Or(c.Partitions, 6), Replicas: c.Replicas, Configs: c.configs,
		AcceptLoss: c.AcceptLoss, ToDescribe: "allow DescribeConfigs on it",
		MaxSize: c.MaxSize, MaxLetter: c.maxLetter(),
		MaxSession: 30 * time.Minute, CommitEvery: 100 * time.Millisecond, KeepOffsets: 100 * 365 * 24 * time.Hour,
	}, opts...)
}

// maxLetter has room for the largest message that another program can send to a topic with Kafka's defaults.
func (c Config) maxLetter() int { return c.MaxSize + 128<<10 }

func (c Config) configs(use kafkadriver.Use, replicas int16) map[string]string {
	configs := map[string]string{
		"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1",
		"max.message.bytes": strconv.Itoa(c.MaxSize + kafkadriver.Framing),
	}
	if c.Retention > 0 {
		configs["retention.ms"] = milliseconds(c.Retention)
	}
	if replicas >= 3 { // or the leader alone could confirm a message
		configs["min.insync.replicas"] = "2"
	} else if use != kafkadriver.Replies { // it does, so the message must be on its disk
		configs["flush.messages"] = "1"
	}
	if use == kafkadriver.Letters || use == kafkadriver.Roster {
		configs["max.message.bytes"] = strconv.Itoa(c.maxLetter())
	}
	maps.Copy(configs, c.TopicConfigs)
	const day = "86400000"
	switch use {
	case kafkadriver.Letters: // only segments that have been closed are compacted
		maps.Copy(configs, map[string]string{"cleanup.policy": "compact", "retention.ms": "-1", "retention.bytes": "-1", "segment.ms": day})
	case kafkadriver.Roster: // a node that starts reads all that is not compacted yet
		maps.Copy(configs, map[string]string{
			"cleanup.policy": "compact", "retention.ms": "-1", "retention.bytes": "-1", "message.timestamp.type": "LogAppendTime",
			"segment.ms": milliseconds(10 * time.Minute), "delete.retention.ms": milliseconds(kafkadriver.TombstoneLife),
		})
	case kafkadriver.Replies:
		maps.Copy(configs, map[string]string{"cleanup.policy": "delete", "retention.ms": day, "segment.ms": day})
	}
	return configs
}

func milliseconds(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }

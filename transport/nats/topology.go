package nats

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/mailroom/mailroom/internal/names"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
)

// No topic's subject begins with '_'.
const (
	duePrefix       = "_MAILROOM.due."       // and the stream and a UUID: a delayed message
	deadPrefix      = "_MAILROOM.dead."      // and the stream and a serial: a dead letter
	temporaryPrefix = "_MAILROOM.temporary." // and the stream: it marks one that sweep may delete
)

const (
	// dueConsumer is never read. Its interest makes the stream keep delayed messages.
	dueConsumer = "mailroom-due"
	// pinGroup is the priority group of an ordered queue.
	pinGroup = "ordered"
	// maxWaiting limits the pull requests of a queue. Each node has about three.
	maxWaiting = 8192
)

// nameOf returns a legal name for a stream, a consumer, or one token of a subject.
func nameOf(parts ...string) string { return names.Rule{Extra: "_", Max: 120}.Join(parts...) }

func subjectOf(topic string) string { return names.Rule{Extra: "._:/", Max: 250}.Join(topic) }

// consumerOf includes the topic, since another program's stream may hold several.
func consumerOf(q broker.Queue) string { return nameOf(q.Topic, q.Name) }

func dueSubjects(stream string) string { return duePrefix + stream + ".*" }

// streamOf returns the stream that holds a topic, whoever made it.
func (l *link) streamOf(ctx context.Context, topic string) (jetstream.Stream, error) {
	name, err := l.js.StreamNameBySubject(ctx, subjectOf(topic))
	if err != nil {
		return nil, err
	}
	return l.js.Stream(ctx, name)
}

func (d *driver) Declare(ctx context.Context, q broker.Queue) error {
	return d.call(ctx, func(ctx context.Context, l *link) error {
		stream, err := l.streamOf(ctx, q.Topic)
		if isAbsent(err) {
			if q.Temporary && q.Sole {
				l.sweep(ctx, broker.Expiry)
			}
			if stream, err = d.createStream(ctx, l, streamConfig(q)); errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
				if stream, err = l.streamOf(ctx, q.Topic); isAbsent(err) { // or another node has just made it
					return sentinel.Invalidf("stream %s exists, and lacks the subject %s", nameOf(q.Topic), subjectOf(q.Topic))
				}
			}
		}
		if err != nil {
			return err
		}
		config := &stream.CachedInfo().Config
		if err := d.checkStream(l, config, false); err != nil {
			return err
		}
		if due := dueSubjects(config.Name); slices.Contains(config.Subjects, due) {
			if !config.AllowMsgSchedules { // it was made on a server that has since been upgraded
				config.AllowMsgSchedules, config.AllowRollup = true, true
				if _, err := l.js.UpdateStream(ctx, *config); err != nil {
					return err
				}
			}
			if _, err := ensure(ctx, stream, jetstream.ConsumerConfig{Durable: dueConsumer, FilterSubject: due}); err != nil {
				return err
			}
		}
		if q.Name == "" {
			return nil
		}
		consumer, err := ensure(ctx, stream, consumerConfig(q, stream.CachedInfo()))
		if err != nil {
			return err
		}
		return checkConsumer(q, &consumer.CachedInfo().Config)
	})
}

// streamConfig has no limits, so a full server refuses new messages and drops none.
func streamConfig(q broker.Queue) jetstream.StreamConfig {
	name := nameOf(q.Topic)
	config := jetstream.StreamConfig{
		Name: name, Subjects: []string{subjectOf(q.Topic), dueSubjects(name)}, AllowMsgSchedules: true,
		Retention: jetstream.InterestPolicy, Storage: jetstream.FileStorage,
	}
	if q.Sole { // it keeps what is sent before its consumer is made
		config.Retention = jetstream.WorkQueuePolicy
	}
	if q.Sole && q.Temporary {
		config.Subjects[1], config.AllowMsgSchedules = temporaryPrefix+name, false
	}
	return config
}

// consumerConfig leaves AckWait and PinnedTTL to Consume, which knows the deadline.
func consumerConfig(q broker.Queue, stream *jetstream.StreamInfo) jetstream.ConsumerConfig {
	config := jetstream.ConsumerConfig{
		Durable: consumerOf(q), FilterSubject: subjectOf(q.Topic), AckPolicy: jetstream.AckExplicitPolicy,
		MaxDeliver: -1, MaxWaiting: maxWaiting,
		MaxAckPending: -1, // the default is 1,000 for all nodes together; each has its prefetch instead
	}
	if most := stream.Config.ConsumerLimits.MaxAckPending; most > 0 {
		config.MaxAckPending = most
	}
	if stream.Config.Retention != jetstream.WorkQueuePolicy {
		config.DeliverPolicy, config.OptStartSeq = jetstream.DeliverByStartSequencePolicy, stream.State.LastSeq+1
	}
	if q.Ordered {
		config.PriorityPolicy, config.PriorityGroups = jetstream.PriorityPolicyPinned, []string{pinGroup}
	}
	if q.Temporary {
		config.InactiveThreshold = broker.Expiry
	}
	return config
}

// ensure looks first, since making a consumer may also change one.
func ensure(ctx context.Context, stream jetstream.Stream, config jetstream.ConsumerConfig) (jetstream.Consumer, error) {
	consumer, err := stream.Consumer(ctx, config.Durable)
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		if consumer, err = stream.CreateConsumer(ctx, config); errors.Is(err, jetstream.ErrConsumerExists) {
			consumer, err = stream.Consumer(ctx, config.Durable)
		}
	}
	if errors.Is(err, jetstream.ErrNotPullConsumer) {
		return nil, sentinel.Invalidf("consumer %s is not a pull consumer", config.Durable)
	}
	return consumer, err
}

// sweep deletes the reply streams of nodes that have died. The server removes only
// their consumers. What it cannot do is left for the next node that makes one.
func (l *link) sweep(ctx context.Context, age time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, tryLimit/4)
	defer cancel()
	for s := range l.js.ListStreams(ctx, jetstream.WithStreamListSubject(temporaryPrefix+"*")).Info() {
		if s.State.Consumers == 0 && s.TimeStamp.Sub(s.Created) > age && slices.Contains(s.Config.Subjects, temporaryPrefix+s.Config.Name) {
			_ = l.js.DeleteStream(ctx, s.Config.Name)
		}
	}
}

func (d *driver) Remove(ctx context.Context, q broker.Queue) error {
	return d.call(ctx, func(ctx context.Context, l *link) error {
		stream, err := l.js.StreamNameBySubject(ctx, subjectOf(q.Topic))
		if err == nil && q.Sole && stream == nameOf(q.Topic) {
			err = l.js.DeleteStream(ctx, stream)
		} else if err == nil {
			err = l.js.DeleteConsumer(ctx, stream, consumerOf(q))
		}
		if isAbsent(err) {
			return nil
		}
		return err
	})
}

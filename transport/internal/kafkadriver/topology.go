package kafkadriver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

func (d *driver) groupOf(q broker.Queue) string { return d.Spell(q.Topic, q.Name) }

// describe asks about a topic, past the client's cache. It also returns the number of brokers.
// Brokers hear of a new topic one by one, so the word of one is not enough to say that it is missing.
func (d *driver) describe(ctx context.Context, topic string) (t kmsg.MetadataResponseTopic, brokers int, err error) {
	const maxOpinions = 3
	t, brokers, err = describeBy(ctx, d.client, topic)
	if brokers < 2 || !errors.Is(err, broker.ErrNotFound) {
		return t, brokers, err
	}
	known := d.client.DiscoveredBrokers()
	for _, b := range known[:min(len(known), maxOpinions)] {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		other, _, failure := describeBy(ctx, b, topic)
		cancel()
		if failure == nil {
			return other, brokers, nil
		}
	}
	return t, brokers, err
}

func describeBy(ctx context.Context, asked kmsg.Requestor, topic string) (t kmsg.MetadataResponseTopic, brokers int, err error) {
	req := kmsg.NewPtrMetadataRequest()
	req.Topics = []kmsg.MetadataRequestTopic{{Topic: &topic}}
	resp, err := req.RequestWith(ctx, asked)
	if err != nil {
		return t, 0, err
	} else if len(resp.Topics) != 1 {
		return t, 0, fmt.Errorf("the broker described %d topics in place of one", len(resp.Topics))
	}
	t = resp.Topics[0]
	if err = kerr.ErrorForCode(t.ErrorCode); isUnknownTopic(err) {
		err = broker.ErrNotFound
	}
	return t, len(resp.Brokers), classify(err)
}

// makeTopic needs no right to create a topic that exists.
func (d *driver) makeTopic(ctx context.Context, topic string, use Use, partitions int32) error {
	_, brokers, err := d.describe(ctx, topic)
	if !errors.Is(err, broker.ErrNotFound) {
		return err
	}
	replicas, configs := d.Replicas, map[string]*string{}
	if replicas == 0 {
		replicas = int16(min(brokers, 3))
	}
	for name, value := range d.Configs(use, replicas) {
		configs[name] = &value
	}
	made, err := d.admin.CreateTopic(ctx, partitions, replicas, configs, topic)
	if err != nil && !errors.Is(err, kerr.TopicAlreadyExists) {
		if made.ErrMessage != "" {
			err = fmt.Errorf("%w: %s", err, made.ErrMessage)
		}
		if errors.Is(err, kerr.PolicyViolation) { // which for a send may only mean throttling
			return sentinel.Invalidf("%w", err)
		}
		return classify(err)
	}
	_, err = bounds(ctx, d.admin.ListEndOffsets, topic)
	return err
}

// patiently repeats a request while the broker's answer is one that will change: a topic
// is too new to be known or to have leaders, or a group has no coordinator yet.
func patiently[T any](ctx context.Context, request func() (T, error)) (T, error) {
	for {
		result, err := request()
		if !kerr.IsRetriable(err) {
			return result, err
		}
		if ended := wait.For(ctx, 100*time.Millisecond); ended != nil {
			return result, errors.Join(err, ended)
		}
	}
}

// bounds lists one end of each partition.
func bounds(ctx context.Context, list func(context.Context, ...string) (kadm.ListedOffsets, error), topic string) (map[int32]kadm.ListedOffset, error) {
	listed, err := patiently(ctx, func() (kadm.ListedOffsets, error) {
		listed, err := list(ctx, topic)
		return listed, cmp.Or(err, listed.Error())
	})
	return listed[topic], classify(err)
}

// hasOffsets reports whether a queue exists.
func (d *driver) hasOffsets(ctx context.Context, q broker.Queue) (bool, error) {
	offsets, err := patiently(ctx, func() (kadm.OffsetResponses, error) { return d.admin.FetchOffsets(ctx, d.groupOf(q)) })
	if errors.Is(err, kerr.GroupIDNotFound) {
		return false, nil
	} else if err != nil {
		return false, classify(err)
	}
	for _, o := range offsets[d.Spell(q.Topic)] {
		if o.Err != nil || o.At >= 0 {
			return o.Err == nil, classify(o.Err)
		}
	}
	return false, nil
}

func (d *driver) Declare(ctx context.Context, q broker.Queue) error {
	topic, partitions := d.Spell(q.Topic), d.Partitions
	if q.Sole {
		partitions = 1
	}
	if q.Temporary {
		d.startMaintenance() // which may have to make room for it
		if err := d.enrol(ctx, q); err != nil {
			return err
		}
	}
	if err := d.makeTopic(ctx, topic, useOf(q), partitions); err != nil || q.Name == "" {
		return err
	}
	if err := d.checkQueue(ctx, q); err != nil {
		return err
	}
	if exists, err := d.hasOffsets(ctx, q); exists || err != nil {
		return err
	}
	return d.makeQueue(ctx, q)
}

// makeQueue gives a group its first offsets, or those that it has lost.
func (d *driver) makeQueue(ctx context.Context, q broker.Queue) error {
	t, _, err := d.describe(ctx, d.Spell(q.Topic))
	if err != nil {
		return err
	}
	starts, isNew, err := d.startsOf(ctx, q, t.TopicID)
	if err != nil {
		return err
	}
	// If there is still no queue, these starts are from before any node's Declare returned.
	// So of several commits that race, none can pass a message that the queue should have.
	if exists, err := d.hasOffsets(ctx, q); exists || err != nil {
		return err
	}
	if isNew && !q.Temporary {
		err = putEntries(ctx, d, map[string]checkpoint{d.firstCheckpointKey(q): {t.TopicID[:], starts}})
		if err != nil {
			return err
		}
	}
	if err = d.commitStarts(ctx, q, starts); err != nil {
		if exists, _ := d.hasOffsets(ctx, q); exists { // a group refuses outsiders once it has members
			return nil
		}
	}
	return classify(err)
}

func (d *driver) commitStarts(ctx context.Context, q broker.Queue, starts map[int32]mark) error {
	req := kmsg.NewPtrOffsetCommitRequest()
	req.Group, req.RetentionTimeMillis = d.groupOf(q), d.offsetRetention(q)
	req.Topics = []kmsg.OffsetCommitRequestTopic{{Topic: d.Spell(q.Topic)}}
	for partition, m := range starts {
		p := kmsg.NewOffsetCommitRequestTopicPartition()
		p.Partition, p.Offset, p.Metadata = partition, m.Offset, &m.Note
		req.Topics[0].Partitions = append(req.Topics[0].Partitions, p)
	}
	_, err := patiently(ctx, func() (*kmsg.OffsetCommitResponse, error) {
		resp, err := req.RequestWith(ctx, d.client)
		if err != nil {
			return nil, err
		}
		return resp, commitError(resp)
	})
	return err
}

// offsetRetention is in milliseconds, or -1 for the broker's own.
func (d *driver) offsetRetention(q broker.Queue) int64 {
	if q.Temporary || d.KeepOffsets == 0 {
		return -1
	}
	return d.KeepOffsets.Milliseconds()
}

func commitError(resp *kmsg.OffsetCommitResponse) error {
	for _, t := range resp.Topics {
		for _, p := range t.Partitions {
			if err := kerr.ErrorForCode(p.ErrorCode); err != nil {
				return err
			}
		}
	}
	return nil
}

func (d *driver) Remove(ctx context.Context, q broker.Queue) error {
	err := d.deleteGroup(ctx, d.groupOf(q))
	if q.Sole {
		err = errors.Join(err, d.deleteTopic(ctx, d.Spell(q.Topic)))
	}
	if err != nil {
		return err
	}
	if !q.Temporary {
		return d.deleteCheckpoints(ctx, q)
	}
	_ = d.deleteKeys(ctx, d.rosterTopic, []string{d.temporaryOf(q).key()}) // or a sweep does it
	return nil
}

func (d *driver) deleteGroup(ctx context.Context, group string) error {
	_, err := patiently(ctx, func() (kadm.DeleteGroupResponse, error) { return d.admin.DeleteGroup(ctx, group) })
	if errors.Is(err, kerr.GroupIDNotFound) {
		return nil
	}
	return classify(err)
}

func (d *driver) deleteTopic(ctx context.Context, topic string) error {
	_, err := d.admin.DeleteTopic(ctx, topic)
	if isUnknownTopic(err) {
		return nil
	}
	return classify(err)
}

package kafkadriver

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mailroom/mailroom/transport/broker"
)

// These are from the Kafka binding of CloudEvents.
const (
	prefix            = "ce_"
	contentTypeHeader = "content-type"
)

func toKafka(topic, key string, r broker.Record) *kgo.Record {
	out := &kgo.Record{Topic: topic, Value: r.Body, Headers: make([]kgo.RecordHeader, 0, len(r.Headers)+1)}
	if key != "" {
		out.Key = []byte(key)
	}
	if out.Value == nil { // which would be a tombstone
		out.Value = []byte{}
	}
	for name, value := range r.Headers {
		out.Headers = append(out.Headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
	}
	if r.ContentType != "" {
		out.Headers = append(out.Headers, kgo.RecordHeader{Key: contentTypeHeader, Value: []byte(r.ContentType)})
	}
	return out
}

// fromKafka copies the body, so that one message does not keep a whole fetch in memory.
func fromKafka(in *kgo.Record) broker.Record {
	r := broker.Record{Body: bytes.Clone(in.Value), Headers: make(map[string]string, len(in.Headers))}
	for _, h := range in.Headers {
		if strings.EqualFold(h.Key, contentTypeHeader) {
			r.ContentType = string(h.Value)
		} else {
			r.Headers[strings.Clone(h.Key)] = string(h.Value)
		}
	}
	return r
}

func (d *driver) deliveryOf(in *kgo.Record, from *ledger) broker.Delivery {
	if d.Header != nil {
		for i, h := range in.Headers {
			in.Headers[i] = d.Header(h)
		}
	}
	out := broker.Delivery{Record: fromKafka(in), Token: token{from, in.Offset}, Share: from, Count: 1}
	if in.Offset < from.seen {
		out.Count = 2
	}
	if out.Headers[prefix+"id"] == "" {
		out.ID = fmt.Sprintf("%s-%d-%d", in.Topic, in.Partition, in.Offset)
	}
	if out.Headers[prefix+"partitionkey"] == "" {
		out.Key = string(in.Key)
	}
	if out.Headers[prefix+"mailroom"] != "" { // another program's timestamp may be that of anything
		out.Age = d.clock.now().Sub(in.Timestamp) - time.Millisecond // it is rounded down, and a request must not expire early
	}
	return out
}

func (d *driver) Send(ctx context.Context, m broker.Outgoing) error {
	topic := d.Spell(m.To.Topic)
	r := toKafka(topic, m.Key, m.Record)
	r.Timestamp = d.clock.now()
	return d.produce(ctx, topic, r)
}

// produce returns once the records of a topic are confirmed. The client's own
// ProduceSync would outstay its context.
func (d *driver) produce(ctx context.Context, topic string, records ...*kgo.Record) error {
	if idle := d.topics.use(topic, time.Now()); idle != nil {
		d.client.PurgeTopicsFromProducing(idle...)
	}
	results := make(chan error, len(records))
	for _, r := range records {
		d.client.Produce(ctx, r, func(_ *kgo.Record, err error) { results <- err })
	}
	for range records {
		select {
		case err := <-results:
			if isUnknownTopic(err) {
				return d.recheck(ctx, topic, err)
			} else if err != nil {
				return classify(err)
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// recheck tells a topic that is missing from one that is new, or has been made again.
func (d *driver) recheck(ctx context.Context, topic string, cause error) error {
	d.client.PurgeTopicsFromProducing(topic)
	if _, _, err := d.describe(ctx, topic); errors.Is(err, broker.ErrNotFound) {
		return err
	}
	return cause
}

// recentTopics finds the topics that are no longer sent to, such as those for the
// replies to nodes that have gone. The client would go on asking about them.
type recentTopics struct {
	mu    sync.Mutex
	used  map[string]time.Time
	swept time.Time
}

func (r *recentTopics) use(topic string, now time.Time) (idle []string) {
	const limit = 10 * time.Minute
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.used == nil {
		r.used = map[string]time.Time{}
	}
	if r.used[topic] = now; now.Sub(r.swept) < limit {
		return nil
	}
	r.swept = now
	for name, at := range r.used {
		if now.Sub(at) > limit {
			idle = append(idle, name)
			delete(r.used, name)
		}
	}
	return idle
}

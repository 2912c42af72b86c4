package kafkadriver

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// The roster is a letter box that is read often. The driver keeps a copy of what is live
// in it, and fetches only what has been added since. It also keeps its own entries there,
// which have no serial, so that they need no further topic.

// TombstoneLife is how long the roster should keep a deletion. A copy that has not been
// brought up to date for a fraction of that may have missed one, and is read afresh.
const TombstoneLife = time.Hour

const entryHeader = "mailroom-entry" // a record with no headers is a deletion

type rosterCopy struct {
	turn    wait.Turn
	topicID [16]byte
	readAt  time.Time
	next    map[int32]int64          // by partition
	live    map[string]broker.Record // by key
}

// readRoster returns, by key, all that was in the roster when it was called. The records must not be changed.
func (d *driver) readRoster(ctx context.Context) (map[string]broker.Record, error) {
	c := &d.roster
	err := c.turn.Take(ctx)
	if err != nil {
		return nil, err
	}
	defer c.turn.Release()
	now := time.Now().Round(0) // by the wall clock, which also counts the time that a machine was suspended
	t, ends, err := d.extent(ctx, d.rosterTopic)
	if errors.Is(err, broker.ErrNotFound) {
		c.live = nil
	}
	if err != nil {
		return nil, err
	}
	stale := c.live == nil || c.topicID != t.TopicID || now.Sub(c.readAt).Abs() > TombstoneLife/6
	for partition, next := range c.next {
		stale = stale || ends[partition].Offset < next
	}
	if stale {
		starts, err := bounds(ctx, d.admin.ListStartOffsets, d.rosterTopic)
		if err != nil {
			return nil, err
		}
		c.topicID, c.readAt, c.next, c.live = t.TopicID, now, map[int32]int64{}, map[string]broker.Record{}
		for partition, start := range starts {
			c.next[partition] = start.Offset
		}
	}
	for _, p := range t.Partitions {
		end := ends[p.Partition].Offset
		err := d.scan(ctx, t, p, span{c.next[p.Partition], end}, c.apply)
		if err != nil {
			if isAny(err, kerr.OffsetOutOfRange) {
				c.live = nil
			}
			return nil, classify(err)
		}
		c.next[p.Partition] = max(c.next[p.Partition], end)
	}
	c.readAt = now
	return maps.Clone(c.live), nil
}

func (c *rosterCopy) apply(r *kgo.Record) {
	c.next[r.Partition] = r.Offset + 1
	if len(r.Headers) == 0 {
		delete(c.live, string(r.Key))
	} else {
		c.live[string(r.Key)] = fromKafka(r)
	}
}

// rosterLetters is Letters for the roster.
func (d *driver) rosterLetters(ctx context.Context, use func(broker.Record)) error {
	records, err := d.readRoster(ctx)
	for _, r := range records {
		if r.Headers[entryHeader] == "" {
			r.Headers, r.Body = maps.Clone(r.Headers), bytes.Clone(r.Body)
			use(r)
		}
	}
	return err
}

// entries returns the driver's own entries whose keys begin a certain way. It leaves out any that it cannot read.
func entries[T any](ctx context.Context, d *driver, keyPrefix string) (map[string]T, error) {
	records, err := d.readRoster(ctx)
	if err != nil && !errors.Is(err, broker.ErrNotFound) {
		return nil, d.aboutRoster(err)
	}
	found := map[string]T{}
	for key, r := range records {
		var entry T
		if strings.HasPrefix(key, keyPrefix) && json.Unmarshal(r.Body, &entry) == nil {
			found[key] = entry
		}
	}
	return found, nil
}

// putEntries writes entries by key, and makes the roster if need be.
func putEntries[T any](ctx context.Context, d *driver, byKey map[string]T) error {
	if len(byKey) == 0 {
		return nil
	}
	var records []*kgo.Record
	for key, entry := range byKey {
		body, err := json.Marshal(entry)
		if err != nil {
			return err
		}
		records = append(records, toKafka(d.rosterTopic, key, broker.Record{Headers: map[string]string{entryHeader: "1"}, Body: body}))
	}
	var err error
	if !d.bus.ManualTopology() && d.checked.when(d.rosterTopic).IsZero() { // only once, since a hand-over is short of time
		err = d.declareBox(ctx, d.rosterTopic)
	}
	if err == nil {
		err = d.produce(ctx, d.rosterTopic, records...)
	}
	if errors.Is(err, broker.ErrNotFound) {
		d.checked.forget(d.rosterTopic)
	}
	return d.aboutRoster(err)
}

func (d *driver) aboutRoster(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("topic %q: %w", d.rosterTopic, err)
}

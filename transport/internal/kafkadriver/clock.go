package kafkadriver

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mailroom/mailroom/internal/wait"
)

// clock tells the broker's time. Records are stamped and aged by it, so that a request
// does not expire early, or late, because its sender's clock differs from its receiver's.
type clock struct {
	ahead atomic.Int64 // how far the broker's is ahead of this machine's, as a time.Duration

	turn  wait.Turn
	setAt time.Time
}

func (c *clock) now() time.Time { return time.Now().Add(time.Duration(c.ahead.Load())) }

// isSet reports whether it was set in the last hour, and this machine's clock has not jumped since.
func (c *clock) isSet() bool {
	now := time.Now()
	elapsed, byTheWall := now.Sub(c.setAt), now.Round(0).Sub(c.setAt.Round(0))
	return elapsed < time.Hour && (elapsed-byTheWall).Abs() < 100*time.Millisecond
}

// setClock writes to the roster, whose records the broker stamps, and reads the stamp back.
// If that fails, the clock stays as it was, which at first is this machine's.
func (d *driver) setClock(ctx context.Context) {
	c := &d.clock
	if c.turn.Take(ctx) != nil {
		return
	}
	defer c.turn.Release()
	if c.isSet() {
		return
	}
	t, _, err := d.extent(ctx, d.rosterTopic)
	if err != nil {
		return
	}
	probe, before := &kgo.Record{Topic: d.rosterTopic, Key: []byte("clock")}, time.Now() // a deletion, so it is compacted away
	if d.produce(ctx, d.rosterTopic, probe) != nil {
		return
	}
	after := time.Now()
	for _, p := range t.Partitions {
		if p.Partition != probe.Partition {
			continue
		}
		_ = d.scan(ctx, t, p, span{probe.Offset, probe.Offset + 1}, func(r *kgo.Record) {
			if r.Offset == probe.Offset {
				c.ahead.Store(int64(lead(r.Timestamp, before, after)))
				c.setAt = after
			}
		})
	}
}

// lead is the least by which a clock must be ahead of this machine's, to have given a stamp between two of its times.
func lead(stamp, before, after time.Time) time.Duration {
	if stamp.After(after) {
		return stamp.Sub(after)
	}
	return min(stamp.Add(time.Millisecond).Sub(before), 0) // a stamp is rounded down
}

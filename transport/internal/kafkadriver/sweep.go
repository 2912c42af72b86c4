package kafkadriver

import (
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// temporary is the roster's entry for a Temporary queue. Kafka removes no topic by itself, so
// the nodes that live remove the queues of those that have crashed. It is part of the stored format.
type temporary struct {
	Group string `json:"group"`
	Topic string `json:"topic,omitempty"` // if it goes with the group
	// EmptySince is when a node first found that the group had no member, by the broker's clock.
	EmptySince time.Time `json:"emptySince,omitzero"`
}

const temporaryPrefix = "temporary/"

func (d *driver) temporaryOf(q broker.Queue) temporary {
	t := temporary{Group: d.groupOf(q)}
	if q.Sole {
		t.Topic = d.Spell(q.Topic)
	}
	return t
}

func (t temporary) key() string { return temporaryPrefix + t.Group }

// enrol comes before a Temporary queue is made, so that no crash leaves one that has no entry.
func (d *driver) enrol(ctx context.Context, q broker.Queue) error {
	t := d.temporaryOf(q)
	enrolled, err := entries[temporary](ctx, d, t.key())
	if err != nil || enrolled[t.key()] == t {
		return err
	}
	return putEntries(ctx, d, map[string]temporary{t.key(): t})
}

// sweep removes the Temporary queues that have had no consumer for broker.Expiry. Any number of nodes can do it at once.
func (d *driver) sweep(ctx context.Context) error {
	enrolled, err := entries[temporary](ctx, d, temporaryPrefix)
	if len(enrolled) == 0 {
		return err
	}
	var names []string
	for _, t := range enrolled {
		names = append(names, t.Group)
	}
	groups, err := d.admin.DescribeGroups(ctx, names...) // after an error it has those that it could ask about
	changed, now := map[string]temporary{}, d.clock.now()
	for key, t := range enrolled {
		group, described := groups[t.Group]
		if !described || group.Err != nil && !errors.Is(group.Err, kerr.GroupIDNotFound) {
			continue
		}
		empty, wasEmpty := len(group.Members) == 0, !t.EmptySince.IsZero()
		switch {
		case empty && !wasEmpty:
			t.EmptySince = now
			changed[key] = t
		case !empty && wasEmpty:
			t.EmptySince = time.Time{}
			changed[key] = t
		case empty && now.Sub(t.EmptySince) >= broker.Expiry:
			err = errors.Join(err, d.removeAbandoned(ctx, t))
		}
	}
	return errors.Join(err, putEntries(ctx, d, changed))
}

// removeAbandoned deletes the group first, which fails if its node has come back.
func (d *driver) removeAbandoned(ctx context.Context, t temporary) error {
	err := d.deleteGroup(ctx, t.Group)
	if err == nil && t.Topic != "" {
		err = d.deleteTopic(ctx, t.Topic)
	}
	if err != nil {
		return err
	}
	return d.deleteKeys(ctx, d.rosterTopic, []string{t.key()})
}

func (d *driver) startMaintenance() {
	d.maintained.Do(func() { d.maintenance.Go(func() { d.maintain(d.life) }) })
}

// maintain runs from the first use of a queue until the driver is closed. What fails is tried again in the next round.
func (d *driver) maintain(ctx context.Context) {
	const every = time.Minute
	for {
		round, cancel := context.WithTimeout(ctx, every)
		d.setClock(round)
		if !d.bus.ManualTopology() {
			_ = d.sweep(round)
		}
		cancel()
		if wait.For(ctx, every) != nil {
			return
		}
	}
}

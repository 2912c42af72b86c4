package sqs

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/mailroom/mailroom/transport/broker"
)

// Nothing expires on SQS or SNS. So a node records a lease on each of its Temporary
// queues, beside the roster, and renews it while it runs. Any node removes a queue
// whose lease has run out, with its subscription or its own topic.

const (
	sweepInterval = time.Minute
	renewLeaseAt  = 2 * time.Minute
	// leaseLength lets a queue stay for broker.Expiry, however late its lease was last renewed.
	leaseLength = broker.Expiry + renewLeaseAt + sweepInterval
)

// queueRecord has its names as bytes, since JSON would change those that are not UTF-8.
type queueRecord struct {
	Topic   []byte `json:"topic"`
	Name    []byte `json:"name"`
	Ordered bool   `json:"ordered"`
	Sole    bool   `json:"sole"`
}

func recordOf(q broker.Queue) queueRecord {
	return queueRecord{[]byte(q.Topic), []byte(q.Name), q.Ordered, q.Sole}
}

func (r queueRecord) queue() broker.Queue {
	return broker.Queue{Topic: string(r.Topic), Name: string(r.Name), Ordered: r.Ordered, Sole: r.Sole}
}

type lease struct {
	queueRecord
	Renewed int64 `json:"renewed"` // in Unix seconds, by the service's clock
}

func (l lease) queue() broker.Queue {
	q := l.queueRecord.queue()
	q.Temporary = true
	return q
}

func (l lease) age(now time.Time) time.Duration { return now.Sub(time.Unix(l.Renewed, 0)) }

// renewLeases is the edit that records this node's Temporary queues.
func (d *driver) renewLeases(s *snapshot, now time.Time) (changed bool) {
	d.mu.Lock()
	own := slices.Collect(maps.Keys(d.leased))
	d.mu.Unlock()
	isDue := func(q broker.Queue) bool { return s.Leases[queueName(q)].age(now) > renewLeaseAt }
	if !slices.ContainsFunc(own, isDue) {
		return false
	}
	for _, q := range own { // all of them, so that they share their writes
		s.Leases[queueName(q)] = lease{recordOf(q), now.Unix()}
	}
	return true
}

// takeLease comes before the queue is made, so that no crash can leave one unrecorded.
func (d *driver) takeLease(ctx context.Context, q broker.Queue) error {
	d.mu.Lock()
	d.leased[q] = struct{}{}
	d.mu.Unlock()
	return d.visitOrMake(ctx, d.renewLeases)
}

// removeLeased leaves the lease to run out if the queue cannot be removed now.
func (d *driver) removeLeased(ctx context.Context, q broker.Queue) error {
	d.mu.Lock()
	delete(d.leased, q)
	d.mu.Unlock()
	if err := d.removeKnown(ctx, q); err != nil {
		return err
	}
	_ = d.visit(ctx, d.roster, func(s *snapshot, _ time.Time) bool { // or a sweep finds nothing to remove
		_, has := s.Leases[queueName(q)]
		delete(s.Leases, queueName(q))
		return has
	})
	return nil
}

// sweep renews this node's leases, and removes the queues of those that have run out.
func (d *driver) sweep(ctx context.Context) error {
	var expired map[string]lease
	err := d.visit(ctx, d.roster, func(s *snapshot, now time.Time) bool {
		expired = maps.Clone(s.Leases)
		maps.DeleteFunc(expired, func(_ string, l lease) bool { return l.age(now) <= leaseLength })
		return d.renewLeases(s, now)
	})
	if err != nil {
		return unlessMissing(err)
	}
	for name, l := range expired {
		if failure := d.removeLeftovers(ctx, l.queue()); failure != nil {
			err = failure
			delete(expired, name)
		}
	}
	if len(expired) == 0 {
		return err
	}
	return errors.Join(err, d.visit(ctx, d.roster, func(s *snapshot, _ time.Time) bool {
		before := len(s.Leases)
		maps.DeleteFunc(s.Leases, func(name string, l lease) bool { return expired[name].Renewed == l.Renewed })
		return len(s.Leases) < before
	}))
}

// removeLeftovers removes another node's queue, whichever of its names it has.
func (d *driver) removeLeftovers(ctx context.Context, q broker.Queue) error {
	urls, err := d.findLeftovers(ctx, q)
	if err != nil {
		return err
	} else if len(urls) == 0 {
		return d.remove(ctx, q, "")
	}
	for _, url := range urls {
		err = errors.Join(err, d.remove(ctx, q, url))
	}
	return err
}

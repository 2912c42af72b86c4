package sqs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// A consumer saves what grows old in its queue, but a queue may have none. So each lasting queue
// has a watch beside the roster, which says when a consumer last polled it. If that is long
// ago, any node claims the watch, and rescues the queue's messages.

const (
	watchInterval = 10 * time.Minute
	notePollAfter = 3 * time.Hour
	// unpolledLimit is less than the day that a consumer's oldest message may have left.
	unpolledLimit = 12 * time.Hour
	// claimLength is how soon another node takes over a rescue that has failed, or whose node has died.
	claimLength = 2 * rescueLimit
)

// watch has its times in Unix seconds, by the service's clock.
type watch struct {
	queueRecord
	Polled int64  `json:"polled"`
	Next   int64  `json:"next,omitempty"`  // no rescue begins before this
	Claim  string `json:"claim,omitempty"` // of the rescue that is under way
}

func (w watch) isDue(now time.Time) bool {
	return now.Sub(time.Unix(w.Polled, 0)) > unpolledLimit && now.Unix() >= w.Next
}

// usedQueues is the lasting queues that this node has made, sent to or consumed.
type usedQueues struct {
	mu   sync.Mutex
	uses map[broker.Queue]use
}

type use struct {
	polled     time.Time // zero if it has not been
	isRecorded bool
}

// note returns the queue's use as change leaves it. change may be nil.
func (u *usedQueues) note(q broker.Queue, change func(*use)) use {
	if q.Temporary {
		return use{isRecorded: true} // it needs no watch
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	next, has := u.uses[q]
	if u.uses == nil || !has && len(u.uses) >= maxURLs {
		u.uses = map[broker.Queue]use{}
	}
	if change != nil {
		change(&next)
	}
	u.uses[q] = next
	return next
}

func (u *usedQueues) forget(q broker.Queue) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.uses, q)
}

// record is the edit that gives each of the queues a watch, and notes their polls.
func (u *usedQueues) record(s *snapshot, now time.Time) (changed bool) {
	u.mu.Lock()
	uses := maps.Clone(u.uses)
	u.mu.Unlock()
	for q, use := range uses {
		name := queueName(q)
		w, has := s.Watches[name]
		if !has || time.Since(use.polled) < 2*watchInterval && now.Sub(time.Unix(w.Polled, 0)) > notePollAfter {
			w.queueRecord, w.Polled = recordOf(q), now.Unix()
			s.Watches[name], changed = w, true
		}
	}
	return changed
}

// addWatch does not leave that to the next round, since the node may stop before it.
func (d *driver) addWatch(ctx context.Context, q broker.Queue) error {
	if d.used.note(q, nil).isRecorded {
		return nil
	}
	err := d.visitOrMake(ctx, d.used.record)
	if err == nil {
		d.used.note(q, func(u *use) { u.isRecorded = true })
	}
	return err
}

// keepWatch returns the task that rescues each queue which is due. Its first round waits,
// so that a node which starts after a long outage leaves its own queues to its consumers.
func (d *driver) keepWatch(delay time.Duration) func(context.Context) error {
	first := time.Now().Add(delay)
	return func(ctx context.Context) error {
		if err := wait.For(ctx, time.Until(first)); err != nil {
			return err
		}
		var failures error
		for {
			w, err := d.claimWatch(ctx)
			if err != nil || w.Claim == "" {
				return errors.Join(failures, unlessMissing(err))
			}
			failures = errors.Join(failures, d.serveWatch(ctx, w))
		}
	}
}

// claimWatch returns a watch with no Claim if none is due.
func (d *driver) claimWatch(ctx context.Context) (claimed watch, err error) {
	claim := uuid.NewString()
	err = d.visit(ctx, d.roster, func(s *snapshot, now time.Time) bool {
		claimed = watch{}
		if d.used.record(s, now) {
			return true
		}
		due := ""
		for name, w := range s.Watches {
			if w.Claim == claim {
				claimed = w
				return false
			} else if w.isDue(now) {
				due = name
			}
		}
		if due == "" {
			return false
		}
		w := s.Watches[due]
		w.Claim, w.Next = claim, now.Add(claimLength).Unix()
		s.Watches[due] = w
		return true
	})
	return claimed, err
}

// serveWatch rescues a queue and says when that is next due, or forgets a queue that has gone.
func (d *driver) serveWatch(ctx context.Context, claimed watch) error {
	q := claimed.queue()
	var rest time.Duration
	url, err := d.findQueue(ctx, queueName(q))
	hasGone := errors.Is(err, broker.ErrNotFound)
	if err == nil {
		rest, err = d.rescue(ctx, q, url)
	}
	if hasGone {
		d.used.forget(q)
	} else if err != nil {
		return fmt.Errorf("%s: %w", q, err)
	}
	return d.visit(ctx, d.roster, func(s *snapshot, now time.Time) bool {
		name := queueName(q)
		w := s.Watches[name]
		if w.Claim != claimed.Claim {
			return false
		}
		w.Claim, w.Next = "", now.Add(rest).Unix()
		if s.Watches[name] = w; hasGone {
			delete(s.Watches, name)
		}
		return true
	})
}

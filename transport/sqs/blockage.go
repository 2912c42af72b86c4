package sqs

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

// lookAhead is how far into a FIFO queue SQS looks for a group that no consumer has.
const lookAhead = 120_000

var errBlocked = errors.New("the first 120,000 messages of the queue are of keys that are busy or stuck, and SQS looks no further for other keys; " +
	"let those keys move, as by replaying or discarding a message that is parked")

// blockage says whether the keys at the head of a FIFO queue hold up all others.
type blockage struct {
	isBlocked atomic.Bool
	counted   time.Time // only Receive uses it
}

// noteBlockage counts the backlog now and then, if a poll has found nothing or the queue was blocked.
func (s *session) noteBlockage(ctx context.Context, foundNothing bool) {
	b := &s.blockage
	if !s.of.Ordered || !foundNothing && !b.isBlocked.Load() || time.Since(b.counted) < 2*s.Deadline {
		return
	}
	b.counted = time.Now()
	ctx, cancel := context.WithTimeout(ctx, s.Deadline/6) // the poll's messages are not being renewed yet
	defer cancel()
	if count, err := s.backlog(ctx); err == nil { // if SQS is failing, the polls say so
		b.isBlocked.Store(count >= lookAhead)
	}
}

func (b *blockage) err() error {
	if b.isBlocked.Load() {
		return errBlocked
	}
	return nil
}

package sqs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/sqs/types"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/locks"
)

const (
	maxPoll     = 2 * time.Second // see linger
	maxDeadline = time.Hour       // each renewal must end within 12 hours of the delivery
)

type session struct {
	broker.Consumption
	queue
	driver    *driver
	of        broker.Queue
	lossNoted time.Time // only Receive uses it
	blockage  blockage
}

// token is one delivery of a message.
type token struct {
	locks.Lock
	handle *string
	lot    *lot
	acking atomic.Bool
	aging  *aging // nil for most
}

// lot is the messages that are lost together: those of one group that came in one
// poll, since none may run if an earlier one has gone back.
type lot struct {
	lost  atomic.Bool
	moved atomic.Pointer[time.Time] // when it came, or one of it was last acknowledged
}

func tokenOf(t any) *token { return t.(*token) } //nolint:forcetypeassert // see Receive

func (d *driver) Consume(ctx context.Context, q broker.Queue, c broker.Consumption) (broker.Session, error) {
	if c.Deadline > maxDeadline {
		return nil, sentinel.Invalidf("AckDeadline(%v): give at most %v", c.Deadline, maxDeadline)
	}
	url, err := d.urlOf(ctx, q)
	if err != nil {
		return nil, err
	}
	if err := d.checkForConsumer(ctx, q, url); err != nil {
		return nil, err
	}
	return &session{Consumption: c, queue: queue{d.sqs, url}, driver: d, of: q}, nil
}

// passing marks any failure but the loss of the queue. No connection holds a message
// on SQS, so it stays hidden whatever becomes of a call.
func passing(err error) error {
	if err == nil || errors.Is(err, broker.ErrNotFound) {
		return err
	}
	return fmt.Errorf("%w: %w", broker.ErrPassing, err)
}

func (s *session) Receive(ctx context.Context, limit int) ([]broker.Delivery, error) {
	wait := min(max(s.Deadline/3, time.Second), maxPoll)
	lasting, cancel := linger(ctx, wait+time.Second)
	defer cancel()
	messages, now, err := s.receive(lasting, limit, wait, s.Deadline)
	arrived := time.Now()
	if err == nil {
		s.driver.used.note(s.of, func(u *use) { u.polled = arrived })
		s.noteBlockage(ctx, len(messages) == 0)
	}
	var deliveries []broker.Delivery
	var copies []types.SendMessageBatchRequestEntry
	var originals []*string
	lots := map[string]*lot{}
	for i := range messages {
		m := &messages[i]
		unwrap(m)
		d, age := deliveryOf(m, now), ageOf(m, now)
		// One that falls due as the consumer stops has not been delivered either.
		if _, delay := cutDelay(m); delay > 0 && !s.of.Ordered && (delay > d.Age || ctx.Err() != nil && d.Count <= 1) {
			copies, originals = append(copies, delayed(m, delay-d.Age)), append(originals, m.ReceiptHandle)
			continue
		}
		t := &token{handle: m.ReceiptHandle, lot: new(lot)}
		t.Begin()
		t.lot.moved.Store(&arrived)
		if s.of.Ordered {
			d.Key = m.Attributes["MessageGroupId"]
			lots[d.Key] = cmp.Or(lots[d.Key], t.lot)
			t.lot = lots[d.Key]
		}
		if age > copyAfter {
			t.aging = &aging{message: m, expires: arrived.Add(lifetime - age)}
		}
		d.Token = t
		deliveries = append(deliveries, d)
	}
	err = cmp.Or(err, s.noteLoss(lasting, messages, now))
	if !s.of.Ordered {
		var failure error
		deliveries, failure = s.replaceOld(lasting, deliveries)
		err = cmp.Or(err, failure)
	}
	return deliveries, passing(cmp.Or(err, s.postpone(lasting, copies, originals)))
}

// delayed returns a copy of a message that is due after so long.
func delayed(m *types.Message, left time.Duration) types.SendMessageBatchRequestEntry {
	contentType, _ := cutDelay(m)
	attributes := maps.Clone(m.MessageAttributes)
	attributes[contentTypeAttribute] = text(contentType + markOf(max(left, 0)))
	return types.SendMessageBatchRequestEntry{MessageBody: m.Body, MessageAttributes: attributes, DelaySeconds: seconds(min(left, maxDelay))}
}

// postpone swaps messages that have come early for delayed copies. Hiding them
// instead would count as a delivery, last 12 hours at most, and use up the queue's
// quota of messages in flight.
func (s *session) postpone(ctx context.Context, copies []types.SendMessageBatchRequestEntry, originals []*string) error {
	err := s.send(ctx, copies)
	if err == nil {
		err = firstFailure(s.delete(ctx, originals))
	}
	return err
}

// stillHeld leaves out the messages that have been deleted or lost.
func stillHeld(tokens []any) (held []*token) {
	for _, each := range tokens {
		if t := tokenOf(each); !t.HasEnded() && !t.lot.lost.Load() {
			held = append(held, t)
		}
	}
	return held
}

func handlesOf(tokens []*token) []*string {
	handles := make([]*string, len(tokens))
	for i, t := range tokens {
		handles[i] = t.handle
	}
	return handles
}

// Ack passes over a message that SQS refuses to delete, which comes again.
func (s *session) Ack(ctx context.Context, tokens []any) error {
	held := stillHeld(tokens)
	now := time.Now()
	for _, t := range held {
		t.acking.Store(true)
		t.lot.moved.Store(&now)
	}
	outcomes := s.delete(ctx, handlesOf(held))
	for i, err := range outcomes {
		if err == nil || errors.Is(err, errRefused) {
			held[i].End()
		}
	}
	return passing(firstFailure(outcomes))
}

// Keep makes no call if there is nothing to keep, since Receive is then watching the queue.
func (s *session) Keep(ctx context.Context, tokens []any) error {
	terms := locks.Terms{Length: s.Deadline, Rest: s.Deadline / 5}
	err := locks.Renew(ctx, terms, stillHeld(tokens), s.renew, s.lose)
	return passing(cmp.Or(err, s.buryStuck(ctx, stillHeld(tokens)), s.blockage.err()))
}

func (s *session) renew(ctx context.Context, due []*token) []error {
	outcomes := s.hide(ctx, handlesOf(due), s.Deadline)
	for i, err := range outcomes {
		switch {
		case !errors.Is(err, errRefused):
		case due[i].acking.Load(): // its deletion has overtaken the renewal
			due[i].End()
		case due[i].hasExpired(): // no other consumer can get it, and this one has its only bytes
			outcomes[i] = nil
		default:
			outcomes[i] = locks.ErrLost
		}
	}
	return outcomes
}

func (s *session) lose(tokens []*token) {
	for _, t := range tokens {
		t.lot.lost.Store(true)
	}
	s.Lose(func(t any) bool { return tokenOf(t).lot.lost.Load() })
}

// Close may give them back in any order: SQS holds a group back while any of it is hidden.
func (s *session) Close(ctx context.Context, tokens []any) error {
	return firstFailure(s.hide(ctx, handlesOf(stillHeld(tokens)), 0))
}

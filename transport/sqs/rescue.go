package sqs

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
	"golang.org/x/sync/errgroup"

	"github.com/mailroom/mailroom/transport/broker"
)

// A rescue saves the messages of a queue that no consumer polls. SQS shows a message's age only
// to one who receives it, which counts as a delivery, and a few of those pass for crashes.
//
// In a standard queue every message that comes is swapped for a copy, which does not count that
// delivery. In a FIFO queue an old one becomes a dead letter, and a young one is given back.
// Those rescues are so far apart that no message is given back more than twice.

const (
	copyInterval = 24 * time.Hour
	buryAfter    = lifetime / 2
	buryInterval = buryAfter / 2

	rescueLimit = 10 * time.Minute // then the node sees to the other queues
	rescueHold  = rescueLimit + time.Minute

	// youngPolls is how many in a row bring only new copies before a standard queue is taken
	// to have no others. It keeps no strict order, so a message that is missed waits for the next rescue.
	youngPolls = 10
	// maxYoung limits the young messages of a FIFO queue that are hidden to reach the other groups.
	maxYoung = 20_000
)

// rescuer has a session that no consumer uses.
type rescuer struct {
	*session
	toGiveBack []*string
}

// rescue returns how long the queue can then be left.
func (d *driver) rescue(ctx context.Context, q broker.Queue, url string) (rest time.Duration, err error) {
	r := &rescuer{session: &session{queue: queue{d.sqs, url}, driver: d, of: q}}
	rest, err = r.run(ctx)
	ctx, cancel := linger(ctx, maxPoll)
	defer cancel()
	r.hide(ctx, r.toGiveBack, 0) // or they come back by themselves
	return rest, err
}

func (r *rescuer) run(ctx context.Context) (rest time.Duration, err error) {
	rest, save := copyInterval, r.copyAll
	if r.of.Ordered {
		rest, save = buryInterval, r.buryOld
	}
	for began, young := time.Now(), 0; time.Since(began) < rescueLimit; {
		lasting, cancel := linger(ctx, maxPoll+time.Second)
		messages, now, err := r.receive(lasting, batchSize, maxPoll, rescueHold)
		for i := range messages {
			unwrap(&messages[i])
		}
		err = cmp.Or(err, errors.Join(save(lasting, messages, now), r.noteLoss(lasting, messages, now)), ctx.Err())
		cancel()
		young++
		if r.of.Ordered || slices.ContainsFunc(messages, func(m types.Message) bool { return ageOf(&m, now) > copyInterval/2 }) {
			young = 0
		}
		if err != nil || len(messages) == 0 || young >= youngPolls || len(r.toGiveBack) >= maxYoung {
			return rest, err
		}
	}
	return 0, nil
}

func (r *rescuer) copyAll(ctx context.Context, messages []types.Message, now time.Time) error {
	var calls errgroup.Group
	for i := range messages {
		calls.Go(func() error {
			m := &messages[i]
			d := deliveryOf(m, now)
			if _, delay := cutDelay(m); delay > d.Age {
				return r.postpone(ctx, []types.SendMessageBatchRequestEntry{delayed(m, delay-d.Age)}, []*string{m.ReceiptHandle})
			}
			return r.replace(ctx, m, d)
		})
	}
	err := calls.Wait()
	if err != nil {
		r.toGiveBack = receiptsOf(messages)
	}
	return err
}

// buryOld keeps the young ones hidden, so that the next poll brings other groups.
func (r *rescuer) buryOld(ctx context.Context, messages []types.Message, now time.Time) (err error) {
	const why = "it has waited for over 7 days in a queue that no node consumes, and SQS deletes a message after 14; replay it once a node does"
	var buried []*string
	for i := range messages {
		m := &messages[i]
		isOld := err == nil && ageOf(m, now) > buryAfter
		if isOld {
			err = r.takeOut(ctx, &aging{message: m}, why)
		}
		if isOld && err == nil {
			buried = append(buried, m.ReceiptHandle)
		} else {
			r.toGiveBack = append(r.toGiveBack, m.ReceiptHandle)
		}
	}
	return cmp.Or(err, firstFailure(r.delete(ctx, buried)))
}

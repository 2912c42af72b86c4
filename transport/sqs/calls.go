package sqs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/middleware"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
	"golang.org/x/sync/errgroup"

	"github.com/mailroom/mailroom/internal/wait"
)

const (
	batchSize  = 10
	batchBytes = 256 << 10 // SQS takes 1 MiB, but not every server of its protocol does
	batchCalls = 16        // at once

	callLimit = 15 * time.Second
)

// queue makes the calls on one queue's messages.
type queue struct {
	client *awssqs.Client
	url    string
}

// linger returns a context that ends so long after ctx does, or else after callLimit.
//
// SQS goes on with a poll whose caller has gone, and hides what it takes. That would
// hold up those messages and their keys, and count as a delivery. So polls are short,
// and are seen to their end.
func linger(ctx context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	lasting, cancel := context.WithTimeout(context.WithoutCancel(ctx), callLimit)
	timer := time.AfterFunc(callLimit, cancel)
	unhook := context.AfterFunc(ctx, func() { timer.Reset(grace) })
	return lasting, func() { unhook(); timer.Stop(); cancel() }
}

// receive polls once. It also returns the time, within a second of the service's clock.
func (q queue) receive(ctx context.Context, limit int, poll, hide time.Duration) ([]types.Message, time.Time, error) {
	out, err := q.client.ReceiveMessage(ctx, &awssqs.ReceiveMessageInput{
		QueueUrl: &q.url, MaxNumberOfMessages: int32(min(limit, batchSize)), WaitTimeSeconds: seconds(poll), VisibilityTimeout: seconds(hide),
		MessageAttributeNames:       []string{"All"},
		MessageSystemAttributeNames: []types.MessageSystemAttributeName{"ApproximateReceiveCount", "SentTimestamp", "MessageGroupId"},
	})
	now := time.Now()
	if err != nil {
		return nil, now, classify(err)
	}
	if date, ok := middleware.GetServerTime(out.ResultMetadata); ok && now.Before(date) {
		now = date
	} else if ok && now.Sub(date) > time.Second {
		now = date.Add(time.Second)
	}
	return out.Messages, now, nil
}

// backlog returns about how many messages are neither hidden nor delayed.
func (q queue) backlog(ctx context.Context) (int, error) {
	const count = types.QueueAttributeNameApproximateNumberOfMessages
	out, err := q.client.GetQueueAttributes(ctx, &awssqs.GetQueueAttributesInput{QueueUrl: &q.url, AttributeNames: []types.QueueAttributeName{count}})
	if err != nil {
		return 0, classify(err)
	}
	return strconv.Atoi(out.Attributes[string(count)])
}

// batchCall makes one call for some entries. That of index i has the ID idOf(i).
type batchCall func(ctx context.Context, indexes []int) ([]types.BatchResultErrorEntry, error)

func idOf(i int) *string { return aws.String(strconv.Itoa(i)) }

// errRefused is the outcome of an entry that SQS takes for the sender's fault.
var errRefused = errors.New("SQS refused an entry of a batch")

// inBatches makes the calls for count entries, and returns the outcome of each. What
// fails without being refused gets a second try, which spares the rest from a repeat.
func inBatches(ctx context.Context, count, size int, call batchCall) []error {
	outcomes, all := make([]error, count), make([]int, count)
	for i := range all {
		all[i] = i
	}
	try := func(indexes []int) (again []int) {
		failed, err := call(ctx, indexes)
		byID := map[string]types.BatchResultErrorEntry{}
		for _, entry := range failed {
			byID[aws.ToString(entry.Id)] = entry
		}
		for _, i := range indexes {
			entry, hasFailed := byID[*idOf(i)]
			switch {
			case hasFailed && entry.SenderFault:
				outcomes[i] = fmt.Errorf("%w: %s", errRefused, aws.ToString(entry.Code))
				continue
			case hasFailed:
				outcomes[i] = fmt.Errorf("an entry of a batch failed: %s", aws.ToString(entry.Code))
			default:
				outcomes[i] = classify(err)
			}
			if outcomes[i] != nil {
				again = append(again, i)
			}
		}
		return again
	}
	var calls errgroup.Group
	calls.SetLimit(batchCalls)
	for indexes := range slices.Chunk(all, size) {
		calls.Go(func() error {
			again := try(indexes)
			if len(again) > 0 && wait.For(ctx, 50*time.Millisecond) == nil {
				try(again)
			}
			return nil
		})
	}
	_ = calls.Wait() // none returns an error
	return outcomes
}

// firstFailure returns the first outcome that is neither a success nor a refusal.
func firstFailure(outcomes []error) error {
	for _, err := range outcomes {
		if err != nil && !errors.Is(err, errRefused) {
			return err
		}
	}
	return nil
}

func receiptsOf(messages []types.Message) []*string {
	handles := make([]*string, len(messages))
	for i := range messages {
		handles[i] = messages[i].ReceiptHandle
	}
	return handles
}

// ageOf returns how long a message has been in its queue, or 0 if that is not known.
func ageOf(m *types.Message, now time.Time) time.Duration {
	sent, err := strconv.ParseInt(m.Attributes["SentTimestamp"], 10, 64)
	if err != nil {
		return 0
	}
	return max(now.Sub(time.UnixMilli(sent)), 0)
}

// hide sets when messages can be received again. SQS refuses one that is no longer
// this consumer's, or that has been for 12 hours.
func (q queue) hide(ctx context.Context, handles []*string, d time.Duration) []error {
	return inBatches(ctx, len(handles), batchSize, func(ctx context.Context, indexes []int) ([]types.BatchResultErrorEntry, error) {
		in := &awssqs.ChangeMessageVisibilityBatchInput{QueueUrl: &q.url}
		for _, i := range indexes {
			in.Entries = append(in.Entries, types.ChangeMessageVisibilityBatchRequestEntry{Id: idOf(i), ReceiptHandle: handles[i], VisibilityTimeout: seconds(d)})
		}
		out, err := q.client.ChangeMessageVisibilityBatch(ctx, in)
		if err != nil {
			return nil, err
		}
		return out.Failed, nil
	})
}

// delete forgets messages. One that is refused comes again.
func (q queue) delete(ctx context.Context, handles []*string) []error {
	return inBatches(ctx, len(handles), batchSize, func(ctx context.Context, indexes []int) ([]types.BatchResultErrorEntry, error) {
		in := &awssqs.DeleteMessageBatchInput{QueueUrl: &q.url}
		for _, i := range indexes {
			in.Entries = append(in.Entries, types.DeleteMessageBatchRequestEntry{Id: idOf(i), ReceiptHandle: handles[i]})
		}
		out, err := q.client.DeleteMessageBatch(ctx, in)
		if err != nil {
			return nil, err
		}
		return out.Failed, nil
	})
}

// send adds messages, and fails unless all are confirmed.
func (q queue) send(ctx context.Context, entries []types.SendMessageBatchRequestEntry) error {
	largest := 1
	for i := range entries {
		e := &entries[i]
		size := len(aws.ToString(e.MessageBody))
		for name, value := range e.MessageAttributes {
			size += len(name) + len(aws.ToString(value.DataType)) + len(aws.ToString(value.StringValue)) + len(value.BinaryValue)
		}
		e.Id, largest = idOf(i), max(largest, size)
	}
	outcomes := inBatches(ctx, len(entries), min(max(batchBytes/largest, 1), batchSize), func(ctx context.Context, indexes []int) ([]types.BatchResultErrorEntry, error) {
		in := &awssqs.SendMessageBatchInput{QueueUrl: &q.url}
		for _, i := range indexes {
			in.Entries = append(in.Entries, entries[i])
		}
		out, err := q.client.SendMessageBatch(ctx, in)
		if err != nil {
			return nil, err
		}
		return out.Failed, nil
	})
	return cmp.Or(outcomes...)
}

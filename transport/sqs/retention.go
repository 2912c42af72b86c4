package sqs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
)

// SQS deletes a message at the end of its lifetime, even one that a consumer holds.
//
// In a standard queue an old message is swapped for a copy as it arrives, and one that is held
// arrives again every 12 hours. In a FIFO queue a copy would go behind the rest of its group. So
// an old message is delivered, and becomes a dead letter if it stands still on its last day.

const (
	lifetime  = retention * time.Second
	copyAfter = lifetime / 2
	lastDay   = 24 * time.Hour
	lastHour  = time.Hour

	// A lot may stand still for one part in so many of the time that it has left, which is 17 s
	// at most. The rest of its group may be as old, and can be reached only ten at a time.
	patience = 5000

	// pastMark ends the content type of a copy, and is followed by a query. It begins as a
	// delay does, so a build that does not know it takes it for a delay of nothing.
	pastMark = delayMark + "0;mailroom-past="
)

// deliveryOf reads a message, with the ID, age and deliveries of the one that it is a copy of.
func deliveryOf(m *types.Message, now time.Time) broker.Delivery {
	d := broker.Delivery{Record: decode(m), ID: aws.ToString(m.MessageId), Age: ageOf(m, now)}
	d.Count, _ = strconv.Atoi(m.Attributes["ApproximateReceiveCount"])
	if _, query, ok := strings.Cut(aws.ToString(m.MessageAttributes[contentTypeAttribute].StringValue), pastMark); ok {
		past, _ := url.ParseQuery(query)
		age, _ := strconv.ParseUint(past.Get("age"), 10, 31)
		count, _ := strconv.ParseUint(past.Get("count"), 10, 30)
		d.ID, d.Age, d.Count = cmp.Or(past.Get("id"), d.ID), d.Age+time.Duration(age)*time.Second, d.Count+int(count) //nolint:gosec // of 31 bits
	}
	return d
}

// replaceOld returns the deliveries that are young, or could not be replaced.
func (s *session) replaceOld(ctx context.Context, deliveries []broker.Delivery) (rest []broker.Delivery, err error) {
	rest = slices.DeleteFunc(deliveries, func(d broker.Delivery) bool {
		a := tokenOf(d.Token).aging
		if a == nil {
			return false
		}
		failure := s.replace(ctx, a.message, d)
		err = cmp.Or(err, failure)
		return failure == nil
	})
	return rest, err
}

// replace swaps a message that has just arrived for a copy at the back of the queue.
func (s *session) replace(ctx context.Context, m *types.Message, d broker.Delivery) error {
	past := url.Values{"id": {d.ID}, "age": {strconv.Itoa(int(d.Age / time.Second))}, "count": {strconv.Itoa(max(d.Count-1, 0))}}
	contentType, _ := cutDelay(m)
	attributes := map[string]types.MessageAttributeValue{}
	maps.Copy(attributes, m.MessageAttributes)
	attributes[contentTypeAttribute] = text(contentType + pastMark + past.Encode())
	err := errRefused
	if len(attributes) <= maxAttributes {
		err = s.sendCopy(ctx, m, attributes)
	}
	if isRefusal(err) { // another program has left no room for the mark
		err = s.sendCopy(ctx, m, m.MessageAttributes)
	}
	if err == nil {
		s.delete(ctx, []*string{m.ReceiptHandle}) // or it comes again, beside its copy
	}
	return err
}

func isRefusal(err error) bool {
	return errors.Is(err, errRefused) || errors.Is(err, sentinel.ErrInvalid) || codeOf(err) == "BatchRequestTooLong"
}

func (s *session) sendCopy(ctx context.Context, m *types.Message, attributes map[string]types.MessageAttributeValue) error {
	entry := types.SendMessageBatchRequestEntry{MessageBody: m.Body, MessageAttributes: attributes}
	if s.of.Ordered {
		entry.MessageGroupId, entry.MessageDeduplicationId = aws.String(m.Attributes["MessageGroupId"]), fresh()
	}
	return s.send(ctx, []types.SendMessageBatchRequestEntry{entry})
}

// noteLoss reports a queue that has reached the end of its retention. SQS does not say
// what it has deleted, so a message that only just survived is the only sign of that.
func (s *session) noteLoss(ctx context.Context, messages []types.Message, now time.Time) error {
	isLate := func(m types.Message) bool { return ageOf(&m, now) > lifetime-lastHour }
	if time.Since(s.lossNoted) < lastDay || !slices.ContainsFunc(messages, isLate) {
		return nil
	}
	err := s.driver.reportDropped(ctx, s.of, "a message came in the last hour of the 14 days that SQS keeps it, so any that were sent over an hour before it and not handled are gone")
	if err == nil {
		s.lossNoted = time.Now()
	}
	return err
}

// aging is what a token keeps of a message that may be held into its last day.
type aging struct {
	message *types.Message
	expires time.Time
	serial  string // of its dead letter, the same at each try
}

func (t *token) hasExpired() bool {
	return t.aging != nil && time.Until(t.aging.expires) < 2*time.Second // the service's time is known to a second
}

func (t *token) isOnLastDay() bool { return t.aging != nil && time.Until(t.aging.expires) < lastDay }

// buryStuck makes dead letters of the messages that stand still on their last day. It leaves
// to the next call what would hold up the renewals.
func (s *session) buryStuck(ctx context.Context, held []*token) error {
	if !slices.ContainsFunc(held, (*token).isOnLastDay) {
		return nil
	}
	lots := map[*lot][]*token{}
	for _, t := range held {
		lots[t.lot] = append(lots[t.lot], t)
	}
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, s.Deadline/2)
	defer cancel()
	for l, tokens := range lots {
		first := tokens[0]
		if time.Since(began) > s.Deadline/6 {
			break
		} else if !first.isOnLastDay() || first.acking.Load() || time.Since(*l.moved.Load()) < time.Until(first.aging.expires)/patience {
			continue
		}
		if err := s.buryLot(ctx, tokens); err != nil {
			return err
		}
	}
	return nil
}

// buryLot gives back those of a lot that have longer to live.
func (s *session) buryLot(ctx context.Context, tokens []*token) error {
	old := 0
	for ; old < len(tokens) && tokens[old].isOnLastDay(); old++ {
		err := s.takeOut(ctx, tokens[old].aging, "it has waited for 13 days, and SQS deletes a message after 14; replay it once its key can move")
		if err != nil {
			return err
		}
	}
	s.lose(tokens)
	err := firstFailure(s.delete(ctx, handlesOf(tokens[:old])))
	s.hide(ctx, handlesOf(tokens[old:]), 0) // or they come back by themselves
	return err
}

// takeOut keeps a message of a FIFO queue elsewhere, so that it can be deleted.
func (s *session) takeOut(ctx context.Context, a *aging, why string) error {
	err := s.bury(ctx, a, why)
	if isRefusal(err) { // it is too large for a letter, and to lose its place is better than to be lost
		err = s.sendCopy(ctx, a.message, a.message.MessageAttributes)
	}
	if err != nil {
		return fmt.Errorf("keeping a message that SQS is about to delete: %w", err)
	}
	return nil
}

// bury writes a message's dead letter. Serials are in the order of their making, and so is a replay.
func (s *session) bury(ctx context.Context, a *aging, why string) error {
	if a.serial == "" {
		a.serial = uuid.Must(uuid.NewV7()).String()
	}
	d := deliveryOf(a.message, time.Now())
	d.Key = a.message.Attributes["MessageGroupId"]
	r := broker.LetterFor(s.of, s.Node, d, a.serial, why)
	err := s.driver.PutLetter(ctx, s.driver.letters, r)
	if errors.Is(err, broker.ErrNotFound) && !s.driver.manual {
		if err = s.driver.DeclareLetters(ctx, s.driver.letters); err == nil {
			err = s.driver.PutLetter(ctx, s.driver.letters, r)
		}
	}
	if errors.Is(err, broker.ErrNotFound) { // which must not pass for the loss of the session's queue
		return fmt.Errorf("the SQS queue %s does not exist", queueName(boxOf(s.driver.letters)))
	}
	return err
}

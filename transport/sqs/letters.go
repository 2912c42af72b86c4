package sqs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// SQS cannot browse a queue, or say for certain that one is empty. So the letter box
// is a FIFO queue with one group, and a reader turns it over: it adds a marker, and
// moves letters from the front to the back until the marker comes.
//
// Readers take turns through a second FIFO queue with one group. Each adds a ticket,
// and has its turn while it holds any ticket, since SQS then gives out no other.
//
// To delete a few letters, a reader would have to move all the rest. So those of a large
// box are only noted, in a third FIFO queue, and the next reader drops them as it goes.

const (
	letterGroup     = "letters"
	markerAttribute = "mailroom-marker"

	turnLength = 30 * time.Second // unless it is renewed; a reader that dies holds up others for so long
	turnPoll   = time.Second

	// SQS deletes a message after 14 days, so one that must stay is replaced by a copy at this age.
	renewAfter    = 24 * time.Hour
	renewInterval = time.Hour // between looks at the oldest letter

	smallBox     = 200  // letters, among which some are deleted at once
	notedSerials = 2000 // in one message
)

func boxOf(box string) broker.Queue   { return broker.Queue{Topic: box, Ordered: true} }
func turnsOf(box string) broker.Queue { return broker.Queue{Topic: box, Name: "turns", Ordered: true} }

func deletionsOf(box string) broker.Queue {
	return broker.Queue{Topic: box, Name: "deleted", Ordered: true}
}

func (d *driver) DeclareLetters(ctx context.Context, box string) error {
	if broker.IsRoster(box) {
		return d.declareRoster(ctx, box)
	}
	var allReady time.Time
	for _, q := range []broker.Queue{turnsOf(box), deletionsOf(box), boxOf(box)} {
		ready, err := d.declareQueue(ctx, q, "")
		if err != nil {
			return err
		} else if !ready.IsZero() {
			allReady = ready
		}
	}
	return wait.For(ctx, time.Until(allReady))
}

func entryOf(body *string, attributes map[string]types.MessageAttributeValue) types.SendMessageBatchRequestEntry {
	return types.SendMessageBatchRequestEntry{MessageBody: body, MessageAttributes: attributes, MessageGroupId: aws.String(letterGroup), MessageDeduplicationId: fresh()}
}

// add sends one message to one of the letter box's queues, and returns that queue.
func (d *driver) add(ctx context.Context, to broker.Queue, body string, attributes map[string]types.MessageAttributeValue) (queue, error) {
	url, err := d.urlOf(ctx, to)
	if err != nil {
		return queue{}, err
	}
	q := queue{d.sqs, url}
	return q, q.send(ctx, []types.SendMessageBatchRequestEntry{entryOf(&body, attributes)})
}

func (d *driver) PutLetter(ctx context.Context, box string, r broker.Record) error {
	if broker.IsRoster(box) {
		return d.putInRoster(ctx, box, r)
	}
	body, attributes := encode(r, 0)
	_, err := d.add(ctx, boxOf(box), body, attributes)
	return err
}

func (d *driver) Letters(ctx context.Context, box string, use func(broker.Record)) error {
	if broker.IsRoster(box) {
		return d.readRoster(ctx, box, use)
	}
	var count int64
	err := d.turnOver(ctx, box, func(r broker.Record) bool {
		count++
		use(r)
		return true
	})
	if err == nil {
		d.listed.Store(count)
	}
	return err
}

func (d *driver) DeleteLetters(ctx context.Context, box string, serials []string) error {
	if broker.IsRoster(box) {
		return d.deleteFromRoster(ctx, box, serials)
	}
	if d.listed.Load() > smallBox {
		if err := d.noteDeletions(ctx, box, serials); !errors.Is(err, broker.ErrNotFound) {
			return err
		}
	}
	unwanted := make(map[string]bool, len(serials))
	for _, serial := range serials {
		unwanted[serial] = true
	}
	return d.turnOver(ctx, box, func(r broker.Record) bool { return !unwanted[r.Headers[broker.SerialHeader]] })
}

func (d *driver) noteDeletions(ctx context.Context, box string, serials []string) error {
	for some := range slices.Chunk(serials, notedSerials) {
		list, err := json.Marshal(some)
		if err != nil {
			return err
		}
		if _, err := d.add(ctx, deletionsOf(box), string(list), nil); err != nil {
			return err
		}
	}
	return nil
}

// renewLetters turns the box over if its first letter, which is the oldest, is due.
func (d *driver) renewLetters(ctx context.Context, box string) error {
	url, err := d.urlOf(ctx, boxOf(box))
	if err != nil {
		return unlessMissing(err)
	}
	age, err := queue{d.sqs, url}.ageOfFirst(ctx)
	if err != nil || age < renewAfter {
		return unlessMissing(err)
	}
	return d.Letters(ctx, box, func(broker.Record) {})
}

// ageOfFirst returns 0 if the queue is empty or is being read. It needs no turn, since it moves nothing.
func (q queue) ageOfFirst(ctx context.Context) (time.Duration, error) {
	if count, err := q.backlog(ctx); err != nil || count == 0 {
		return 0, err
	}
	ctx, cancel := linger(ctx, 2*turnPoll)
	defer cancel()
	first, now, err := q.receive(ctx, 1, turnPoll, snapshotHold)
	if len(first) == 0 {
		return 0, err
	}
	return ageOf(&first[0], now), firstFailure(q.hide(ctx, receiptsOf(first), 0))
}

// turnOver offers each letter to keep, and deletes those that it declines or that are noted as deleted.
func (d *driver) turnOver(ctx context.Context, box string, keep func(broker.Record) bool) (err error) {
	// A missing box means that there are no letters, which a missing queue of turns does not.
	if _, err := d.urlOf(ctx, boxOf(box)); err != nil {
		return err
	}
	turns, ticket, err := d.takeTurn(ctx, box)
	if errors.Is(err, broker.ErrNotFound) {
		return fmt.Errorf("the SQS queue %s does not exist", queueName(turnsOf(box)))
	} else if err != nil {
		return err
	}
	defer func() {
		lasting, cancel := linger(ctx, turnPoll)
		defer cancel()
		turns.delete(lasting, ticket) // or the turn runs out
	}()
	t := &turn{driver: d, turns: turns, ticket: ticket, renewed: time.Now()}
	notes, deleted := map[string]bool{}, map[string]bool{}
	err = t.rotate(ctx, deletionsOf(box), func(note broker.Record) bool {
		var serials []string
		_ = json.Unmarshal(note.Body, &serials) // what is no note deletes nothing
		for _, serial := range serials {
			deleted[serial] = true
		}
		notes[string(note.Body)] = true
		return true
	})
	if unlessMissing(err) != nil {
		return err
	}
	err = t.rotate(ctx, boxOf(box), func(r broker.Record) bool { return !deleted[r.Headers[broker.SerialHeader]] && keep(r) })
	if err != nil || len(notes) == 0 {
		return err
	}
	return t.rotate(ctx, deletionsOf(box), func(note broker.Record) bool { return !notes[string(note.Body)] })
}

// turn is a reader's sole use of the letter box.
type turn struct {
	driver  *driver
	turns   queue
	ticket  []*string
	renewed time.Time
}

// rotate moves each message of a queue to its back, or deletes it if keep declines it.
func (t *turn) rotate(ctx context.Context, which broker.Queue, keep func(broker.Record) bool) error {
	marker := uuid.NewString()
	q, err := t.driver.add(ctx, which, "-", map[string]types.MessageAttributeValue{markerAttribute: text(marker)})
	for done := false; err == nil && !done; {
		done, err = q.turnPage(ctx, marker, keep)
		// Checked after the last page too: a reader that has had a turn meanwhile may have moved letters past the marker.
		if err == nil && time.Since(t.renewed) > turnLength/6 {
			t.renewed = time.Now()
			err = t.turns.hide(ctx, t.ticket, turnLength)[0]
			if errors.Is(err, errRefused) {
				err = errors.New("the turn to read the dead letters ran out")
			}
		}
	}
	return err
}

func (d *driver) takeTurn(ctx context.Context, box string) (turns queue, ticket []*string, err error) {
	turns, err = d.add(ctx, turnsOf(box), "-", nil)
	for err == nil && ctx.Err() == nil {
		var got []types.Message
		lasting, cancel := linger(ctx, 2*turnPoll)
		got, _, err = turns.receive(lasting, 1, turnPoll, turnLength)
		if cancel(); len(got) > 0 {
			return turns, []*string{got[0].ReceiptHandle}, nil
		}
	}
	return turns, nil, cmp.Or(err, ctx.Err())
}

// turnPage moves some letters to the back, and reports whether the marker was among
// them. Other markers were left by readers that gave up.
func (q queue) turnPage(ctx context.Context, marker string, keep func(broker.Record) bool) (done bool, err error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	ctx, cancel := linger(ctx, 2*turnPoll)
	defer cancel()
	page, _, err := q.receive(ctx, batchSize, turnPoll, turnLength)
	if err != nil {
		return false, err
	}
	var copies []types.SendMessageBatchRequestEntry
	var handles []*string
	for i := range page {
		m := &page[i]
		if value, ok := m.MessageAttributes[markerAttribute]; ok {
			done = done || aws.ToString(value.StringValue) == marker
		} else if keep(decode(m)) {
			copies = append(copies, entryOf(m.Body, m.MessageAttributes))
		}
		handles = append(handles, m.ReceiptHandle)
	}
	if err := q.send(ctx, copies); err != nil {
		q.hide(ctx, handles, 0) // or they come back by themselves
		return false, err
	}
	return done, cmp.Or(q.delete(ctx, handles)...)
}

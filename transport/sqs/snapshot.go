package sqs

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
)

// Every node reads the roster often, so it is not kept as the dead letters are. All of
// it is one message, a snapshot, in a FIFO queue with one group. A reader receives the
// snapshot and gives it back.
//
// A writer sends the next version and deletes the one that it holds. The version is the
// deduplication ID, so SQS keeps only the first successor of each, even from a writer
// that has lost its hold. A write is done once its writer has read a snapshot that has it.
//
// A poll that finds nothing cannot tell an empty queue from one that another node holds.
// After a few, the reader sends version 0, which is deleted by whoever sees it beside a
// later one. A poll may give only part of a queue, so the versions below firstVersion are
// never believed: they are only replaced, each by the next.

const (
	snapshotGroup    = "roster"
	versionAttribute = "mailroom-version"
	firstVersion     = 3

	// snapshotHold is how long a node that dies with the snapshot holds up the others.
	snapshotHold = 3 * time.Second
	// missesPerProbe is how many polls find nothing before version 0 is sent. They outlast a hold.
	missesPerProbe = 4
	// maxSnapshot limits a snapshot before it is compressed.
	maxSnapshot = 16 << 20
)

// snapshot is stored as JSON, in gzip and base64.
type snapshot struct {
	Records map[string]broker.Record `json:"records"` // by serial
	Leases  map[string]lease         `json:"leases"`  // by the name of the queue
	Watches map[string]watch         `json:"watches"` // likewise
}

func newSnapshot() *snapshot {
	return &snapshot{Records: map[string]broker.Record{}, Leases: map[string]lease{}, Watches: map[string]watch{}}
}

func (s *snapshot) encode() (string, error) {
	data, err := json.Marshal(s)
	if err != nil {
		return "", err
	}
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write(data) // a buffer does not fail
	_ = w.Close()
	if len(data) > maxSnapshot || packed.Len() > maxSize {
		return "", fmt.Errorf("%w: the roster has outgrown one SQS message; delete the subscriptions that are not used, or give some systems another Prefix", sentinel.ErrTooLarge)
	}
	return base64.StdEncoding.EncodeToString(packed.Bytes()), nil
}

func (s *snapshot) decode(body string) error {
	r, err := gzip.NewReader(base64.NewDecoder(base64.StdEncoding, strings.NewReader(body)))
	if err != nil {
		return err
	}
	return json.NewDecoder(io.LimitReader(r, maxSnapshot)).Decode(s)
}

// versionOf is 0 for a message that is no snapshot.
func versionOf(m *types.Message) int {
	version, _ := strconv.Atoi(aws.ToString(m.MessageAttributes[versionAttribute].StringValue))
	return version
}

// edit changes a snapshot, and reports whether it had to. now is the service's time.
// It is called again with each later snapshot, until it has nothing to change.
type edit func(s *snapshot, now time.Time) (changed bool)

// visit returns once it has read a snapshot that change leaves as it is.
func (d *driver) visit(ctx context.Context, box string, change edit) error {
	url, err := d.urlOf(ctx, boxOf(box))
	if err != nil {
		return err
	}
	q := queue{d.sqs, url}
	for misses := 0; ctx.Err() == nil; {
		outcome, err := q.visitOnce(ctx, change)
		if outcome == missed {
			misses++
		}
		if outcome == missed && err == nil && misses%missesPerProbe == 0 {
			err = q.sendSnapshot(ctx, 0, newSnapshot())
		}
		if outcome == unchanged || err != nil {
			return err
		}
	}
	return ctx.Err()
}

// visitOutcome says what a poll did with the snapshot.
type visitOutcome int

const (
	missed visitOutcome = iota
	replaced
	unchanged
)

func (q queue) visitOnce(ctx context.Context, change edit) (visitOutcome, error) {
	ctx, cancel := linger(ctx, 2*turnPoll)
	defer cancel()
	page, now, err := q.receive(ctx, batchSize, turnPoll, snapshotHold)
	if len(page) == 0 {
		return missed, err
	}
	for i := range page { // put the latest first
		if versionOf(&page[i]) > versionOf(&page[0]) {
			page[0], page[i] = page[i], page[0]
		}
	}
	latest, version := &page[0], versionOf(&page[0])
	isReplaced := version < firstVersion
	s := newSnapshot()
	if !isReplaced {
		if err := s.decode(aws.ToString(latest.Body)); err != nil {
			return unchanged, sentinel.Invalidf("the SQS queue %s holds a damaged roster (%w); purge it, and the nodes will write it again", path.Base(q.url), err)
		}
		isReplaced = change(s, now) || ageOf(latest, now) > renewAfter
	}
	if isReplaced {
		err = q.sendSnapshot(ctx, version+1, s)
	}
	if isReplaced && err == nil {
		return replaced, firstFailure(q.delete(ctx, receiptsOf(page)))
	}
	// If these calls fail, the hold runs out and the next node finishes the work.
	q.delete(ctx, receiptsOf(page[1:]))
	q.hide(ctx, receiptsOf(page[:1]), 0)
	return unchanged, err
}

func (q queue) sendSnapshot(ctx context.Context, version int, s *snapshot) error {
	body, err := s.encode()
	if err != nil {
		return err
	}
	number := strconv.Itoa(version)
	return q.send(ctx, []types.SendMessageBatchRequestEntry{{
		MessageBody: &body, MessageAttributes: map[string]types.MessageAttributeValue{versionAttribute: text(number)},
		MessageGroupId: aws.String(snapshotGroup), MessageDeduplicationId: &number,
	}})
}

package sqs

import (
	"context"
	"errors"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// rosterLease suits a roster that one node holds at a time, for one round trip.
const rosterLease = 5 * time.Second

func (d *driver) declareRoster(ctx context.Context, box string) error {
	ready, err := d.declareQueue(ctx, boxOf(box), "")
	if err != nil || ready.IsZero() {
		return err
	}
	if err := wait.For(ctx, time.Until(ready)); err != nil {
		return err
	}
	// The queue is new, so SQS drops this version if another node has already sent it.
	return queue{d.sqs, d.recall(boxOf(box))}.sendSnapshot(ctx, firstVersion, newSnapshot())
}

// visitOrMake visits the roster, and makes it if it is missing.
func (d *driver) visitOrMake(ctx context.Context, change edit) error {
	err := d.visit(ctx, d.roster, change)
	if !errors.Is(err, broker.ErrNotFound) {
		return err
	}
	if err := d.declareRoster(ctx, d.roster); err != nil {
		return err
	}
	return d.visit(ctx, d.roster, change)
}

func (d *driver) putInRoster(ctx context.Context, box string, r broker.Record) error {
	serial := r.Headers[broker.SerialHeader]
	return d.visit(ctx, box, func(s *snapshot, _ time.Time) bool {
		_, has := s.Records[serial]
		s.Records[serial] = r
		return !has
	})
}

func (d *driver) readRoster(ctx context.Context, box string, use func(broker.Record)) error {
	var records map[string]broker.Record
	err := d.visit(ctx, box, func(s *snapshot, _ time.Time) bool {
		records = s.Records
		return false
	})
	if err != nil {
		return err
	}
	for _, r := range records {
		use(r)
	}
	return nil
}

func (d *driver) deleteFromRoster(ctx context.Context, box string, serials []string) error {
	return d.visit(ctx, box, func(s *snapshot, _ time.Time) bool {
		before := len(s.Records)
		for _, serial := range serials {
			delete(s.Records, serial)
		}
		return len(s.Records) < before
	})
}

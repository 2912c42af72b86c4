package rabbitmq

import (
	"context"
	"slices"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

func (d *driver) DeclareLetters(ctx context.Context, box string) error {
	return d.declaring.call(ctx, func(ch *channel) error { return ch.declareQueue(nameOf(box), amqp.Table{}) })
}

func (d *driver) PutLetter(ctx context.Context, box string, r broker.Record) error {
	err := d.publish(ctx, direct, nameOf(box), publishingOf(r), broker.ErrNotFound)
	if err != nil || !broker.IsRoster(box) {
		return err
	}
	return d.announce(ctx, box, publishingOf(r))
}

func (d *driver) Letters(ctx context.Context, box string, use func(broker.Record)) error {
	if broker.IsRoster(box) {
		return d.readRoster(ctx, box, use)
	}
	d.deleting.release()
	r, err := d.read(ctx, box, func(m *amqp.Delivery) { use(recordOf(m)) })
	if err == nil {
		r.close()
	}
	return err
}

// deleting keeps the reader of one DeleteLetters for the next. A replay deletes a page at a
// time, and to read the whole box for each would take quadratic time. The reader is kept
// for a few times as long as its reading took, so reading is a fixed part of the whole
// time, and the other nodes still get their turns.
type deleting struct {
	turn wait.Turn

	mu     sync.Mutex
	reader *reader // nil while it is in use
	until  time.Time
	timer  *time.Timer
	closed bool
}

const keptReadings = 3

func (d *driver) DeleteLetters(ctx context.Context, box string, serials []string) error {
	if broker.IsRoster(box) {
		return d.deleteFromRoster(ctx, box, serials)
	}
	if err := d.deleting.turn.Take(ctx); err != nil {
		return err
	}
	defer d.deleting.turn.Release()
	r, until := d.deleting.take()
	if r != nil {
		unseen := func(serial string) bool { return r.letters[serial] == nil }
		if r.box == nameOf(box) && !slices.ContainsFunc(serials, unseen) && r.delete(ctx, serials) == nil {
			d.deleting.keep(r, until)
			return nil
		}
		r.close()
	}
	r, err := d.read(ctx, box, func(*amqp.Delivery) {})
	if err != nil {
		return err
	}
	if err = r.delete(ctx, serials); err != nil || len(r.letters) <= pageSize {
		r.close()
		return err
	}
	d.deleting.keep(r, time.Now().Add(keptReadings*r.took))
	return nil
}

func (d *deleting) take() (*reader, time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	r := d.reader
	if r != nil {
		d.reader = nil
		d.timer.Stop()
	}
	return r, d.until
}

func (d *deleting) keep(r *reader, until time.Time) {
	d.mu.Lock()
	kept := !d.closed && len(r.letters) > 0 && time.Now().Before(until)
	if kept {
		d.reader, d.until = r, until
		d.timer = time.AfterFunc(time.Until(until), d.release)
	}
	d.mu.Unlock()
	if !kept {
		r.close()
	}
}

// release gives the box back, if a reader has been kept.
func (d *deleting) release() {
	if r, _ := d.take(); r != nil {
		r.close()
	}
}

func (d *deleting) close() {
	d.mu.Lock()
	d.closed = true
	d.mu.Unlock()
	d.release()
}

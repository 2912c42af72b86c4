package rabbitmq

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// Every node reads the roster often, so they cannot take turns. Each keeps a copy, and an
// exclusive queue in which it hears of changes. A writer changes the box and then announces
// that, and a node reads the box only after it has begun to listen, so it misses nothing.
//
// A writer may die between the two. So a node that has read the box announces which
// entries it found, and one that lacks any of them reads the box again.
const (
	maxChanges = 1000            // that a node's queue keeps
	mirrorLife = 5 * time.Minute // after which the box is read again, in case a writer died before it announced

	// The types of the announcements whose bodies are serials, one to a line.
	deletedType = "deleted"
	foundType   = "found"

	// alarmLimit bounds a send that is part of a reading. An alarm stops sends, and must not stop that.
	alarmLimit = time.Second

	// The server keeps a queue's log from its oldest message on, and each reading adds to
	// it. So a record that has been read this often is written again, and the old one deleted.
	renewAfter = 100
	maxRenewed = 32 // at one reading
)

var errStale = errors.New("the copy of the roster is out of date")

// mirror is a node's copy of the roster.
type mirror struct {
	turn    wait.Turn
	box     string
	conn    *connection // that owns the queue
	queue   string
	records map[string]broker.Record
	expires time.Time
}

func changesOf(box string) string { return nameOf(box) + "::changes" }

// announce returns once every node that has a copy has been told.
func (d *driver) announce(ctx context.Context, box string, p amqp.Publishing) error {
	p.DeliveryMode = amqp.Transient
	if err := d.publish(ctx, changesOf(box), "", p, nil); !errors.Is(err, broker.ErrNotFound) {
		return err
	}
	return nil // no node has ever listened
}

func (d *driver) announceSerials(ctx context.Context, box, typ string, serials []string) error {
	return d.announce(ctx, box, amqp.Publishing{Type: typ, Body: []byte(strings.Join(serials, "\n"))})
}

func (d *driver) deleteFromRoster(ctx context.Context, box string, serials []string) error {
	if _, err := d.scanRoster(ctx, box, serials); err != nil {
		return err
	}
	return d.announceSerials(ctx, box, deletedType, serials)
}

// scanRoster reads the box itself, deletes some records, and returns the others.
func (d *driver) scanRoster(ctx context.Context, box string, doomed []string) (map[string]broker.Record, error) {
	records, worn := map[string]broker.Record{}, []string(nil)
	r, err := d.read(ctx, box, func(m *amqp.Delivery) {
		record := recordOf(m)
		serial := record.Headers[broker.SerialHeader]
		if slices.Contains(doomed, serial) {
			return
		}
		records[serial] = record
		if countOf(m) > renewAfter && len(worn) < maxRenewed {
			worn = append(worn, serial)
		}
	})
	if err != nil {
		return nil, err
	}
	defer r.close()
	limited, cancel := context.WithTimeout(ctx, alarmLimit)
	defer cancel()
	doomed = slices.Clip(doomed)
	for _, serial := range worn {
		if d.publish(limited, direct, nameOf(box), publishingOf(records[serial]), broker.ErrNotFound) != nil {
			break
		}
		doomed = append(doomed, serial)
	}
	return records, r.delete(ctx, doomed)
}

func (d *driver) readRoster(ctx context.Context, box string, use func(broker.Record)) error {
	records, err := d.currentRoster(ctx, box)
	for _, r := range records {
		use(r)
	}
	return err
}

func (d *driver) currentRoster(ctx context.Context, box string) ([]broker.Record, error) {
	m := &d.roster
	if err := m.turn.Take(ctx); err != nil {
		return nil, err
	}
	defer m.turn.Release()
	if m.box != box || time.Now().After(m.expires) || d.catchUp(ctx) != nil {
		m.expires = time.Time{}
		if err := d.reload(ctx, box); err != nil {
			return nil, err
		}
	}
	return slices.Collect(maps.Values(m.records)), nil
}

// reload makes a new copy, with a new queue. A call that was given up may still take from the old one.
func (d *driver) reload(ctx context.Context, box string) error {
	m := &d.roster
	oldConn, oldQueue := m.conn, m.queue
	queue, used := nameOf(box)+"::"+rand.Text()[:12], make(chan *connection, 1)
	err := d.declaring.call(ctx, func(ch *channel) error {
		used <- ch.conn
		if ch.conn == oldConn {
			if _, err := ch.QueueDelete(oldQueue, false, false, false); err != nil {
				return err
			}
		}
		args := amqp.Table{"x-queue-type": "classic", "x-max-length": int64(maxChanges), "x-expires": mirrorLife.Milliseconds()}
		if _, err := ch.QueueDeclare(queue, false, false, true, false, args); err != nil {
			return err
		}
		return cmp.Or(
			ch.ExchangeDeclare(changesOf(box), amqp.ExchangeFanout, true, false, false, false, nil),
			ch.QueueBind(queue, "", changesOf(box), false, nil))
	})
	if errors.Is(err, broker.ErrNotFound) { // which would say that the box is empty
		return fmt.Errorf("%w: %v", errStale, err) //nolint:errorlint // see above
	} else if err != nil {
		return err
	}
	m.box, m.conn, m.queue = box, <-used, queue
	if m.records, err = d.scanRoster(ctx, box, nil); err != nil {
		return err
	}
	m.expires = time.Now().Add(mirrorLife)
	if len(m.records) > 0 {
		limited, cancel := context.WithTimeout(ctx, alarmLimit)
		defer cancel()
		_ = d.announceSerials(limited, box, foundType, slices.Collect(maps.Keys(m.records))) // or they find out within a mirrorLife
	}
	return nil
}

// catchUp applies the changes that have been announced.
func (d *driver) catchUp(ctx context.Context) error {
	m := &d.roster
	conn, queue := m.conn, m.queue
	var changes []amqp.Delivery
	err := d.declaring.call(ctx, func(ch *channel) error {
		for ch.conn == conn {
			change, ok, err := ch.Get(queue, true)
			if err != nil || !ok {
				return err
			}
			if change.MessageCount+1 >= maxChanges || len(changes) >= maxChanges { // some may have been dropped
				break
			}
			changes = append(changes, change)
		}
		return errStale
	})
	if err != nil {
		return err
	}
	return m.apply(changes)
}

// apply fails if another node has found an entry of which this one has heard nothing.
func (m *mirror) apply(changes []amqp.Delivery) error {
	var found []string
	deleted := map[string]bool{}
	for _, change := range changes {
		switch serials := strings.SplitSeq(string(change.Body), "\n"); change.Type {
		case foundType:
			found = slices.AppendSeq(found, serials)
		case deletedType:
			for serial := range serials {
				delete(m.records, serial)
				deleted[serial] = true
			}
		default:
			record := recordOf(&change)
			m.records[record.Headers[broker.SerialHeader]] = record
		}
	}
	for _, serial := range found {
		if _, has := m.records[serial]; !has && !deleted[serial] {
			return errStale
		}
	}
	return nil
}

package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/transport/broker"
)

// A letter box is a queue. To read it is to take every letter and give it back,
// which hides them from other readers meanwhile, so readers take turns.

const (
	pageSize = 256
	// channelSize spreads the letters over channels, since the server searches all of a
	// channel's for each acknowledgement.
	channelSize = 1024
	// stallLimit is how long a reader that has its turn waits for the box.
	stallLimit = time.Minute
)

var errDisturbed = errors.New("the dead letters did not come; another program may be consuming them")

// reader has a connection of its own, whose end gives back the letters and ends its turn.
// Each page is a consumer, which gets its prefetch and no more.
type reader struct {
	conn    *connection
	box     string
	letters map[string][]place // by serial
	took    time.Duration      // to read them

	ch        *channel // the latest
	channels  int
	onChannel int
	sizes     sizes
}

// place is where a reader has a letter.
type place struct {
	ch  *channel
	tag uint64
}

// read gives use every letter, and returns a reader that still has them.
func (d *driver) read(ctx context.Context, box string, use func(*amqp.Delivery)) (*reader, error) {
	conn, err := d.config.dial(ctx, minHeartbeat) // so that a silent reader soon loses its turn
	if err != nil {
		return nil, err
	}
	r, done := &reader{conn: conn, box: nameOf(box), letters: map[string][]place{}}, false
	defer func() { // use may panic
		if !done {
			r.close()
		}
	}()
	defer context.AfterFunc(ctx, conn.cut)()
	if r.ch, err = conn.lock(r.box + "::lock"); err != nil {
		return nil, cmp.Or(ctx.Err(), classify(err))
	}
	began := time.Now()
	if err := r.read(use); err != nil {
		if err = cmp.Or(ctx.Err(), classify(err)); len(r.letters) == 0 {
			err = explainSilence(err, began, "the queue "+r.box)
		}
		return nil, err
	}
	r.took = time.Since(began)
	done = true
	return r, nil
}

func (r *reader) close() { r.conn.close() }

// lock waits to have an exclusive queue, which lasts as long as the connection.
func (c *connection) lock(name string) (*channel, error) {
	for wait := 10 * time.Millisecond; ; wait = min(2*wait, 250*time.Millisecond) {
		ch, err := c.open()
		if err == nil {
			_, err = ch.QueueDeclare(name, false, false, true, false, amqp.Table{"x-queue-type": "classic"})
		}
		// It is not found while the last reader's is being deleted.
		if code := codeOf(err); code != amqp.ResourceLocked && code != amqp.NotFound {
			return ch, err
		}
		time.Sleep(wait/2 + rand.N(wait/2))
	}
}

func (r *reader) read(use func(*amqp.Delivery)) error {
	const firstTag = "first"
	first, err := r.ch.consume(r.box, firstTag, 1, nil)
	if err != nil {
		return err
	}
	rest, err := r.count()
	if err != nil {
		return err
	}
	if rest == 0 { // it has one letter or none
		if err := r.ch.Cancel(firstTag, false); err != nil {
			return err
		}
		if m, ok := <-first; ok {
			r.note(&m, use)
		}
		return nil
	}
	err = r.take(first, 1, use)
	for err == nil && rest > 0 {
		size := r.sizes.fit(aheadBytes, min(rest, pageSize))
		err = r.readPage(size, use)
		rest -= size
	}
	return err
}

// count returns how many letters are ready, once the last reader's are back. The server
// counts no letters and no consumers if the queue is slow to answer, so the caller is one.
func (r *reader) count() (int, error) {
	for limit := time.Now().Add(stallLimit); time.Now().Before(limit); time.Sleep(10 * time.Millisecond) {
		if q, err := r.ch.QueueDeclarePassive(r.box, true, false, false, false, nil); err != nil || q.Consumers == 1 {
			return q.Messages, err
		}
	}
	return 0, errDisturbed
}

func (r *reader) readPage(size int, use func(*amqp.Delivery)) error {
	if r.onChannel >= channelSize && r.channels < int(r.conn.Config.ChannelMax)/2 {
		ch, err := r.conn.open()
		if err != nil {
			return err
		}
		r.ch, r.onChannel = ch, 0
		r.channels++
	}
	page, err := r.ch.consume(r.box, "", size, nil)
	if err != nil {
		return err
	}
	return r.take(page, size, use)
}

func (r *reader) take(page <-chan amqp.Delivery, size int, use func(*amqp.Delivery)) error {
	for range size {
		select {
		case m, ok := <-page:
			if !ok {
				return amqp.ErrClosed
			}
			r.note(&m, use)
		case <-time.After(stallLimit):
			return errDisturbed
		}
	}
	return nil
}

func (r *reader) note(m *amqp.Delivery, use func(*amqp.Delivery)) {
	serial := textOf(m.Headers[broker.SerialHeader])
	r.letters[serial] = append(r.letters[serial], place{r.ch, m.DeliveryTag})
	r.onChannel++
	r.sizes.add(m)
	use(m)
}

// delete returns once the queue has the acknowledgements.
func (r *reader) delete(ctx context.Context, serials []string) error {
	defer context.AfterFunc(ctx, r.conn.cut)()
	var places []place
	for _, serial := range serials {
		places = append(places, r.letters[serial]...)
		delete(r.letters, serial)
	}
	slices.SortFunc(places, func(a, b place) int { return cmp.Compare(a.tag, b.tag) })
	used := map[*channel]bool{}
	for _, p := range places {
		if err := p.ch.Ack(p.tag, false); err != nil {
			return cmp.Or(ctx.Err(), err)
		}
		used[p.ch] = true
	}
	for ch := range used {
		if err := ch.flush(r.box); err != nil {
			return cmp.Or(ctx.Err(), classify(err))
		}
	}
	return nil
}

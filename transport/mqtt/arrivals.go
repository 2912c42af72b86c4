package mqtt

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho"

	"github.com/mailroom/mailroom/internal/wait"
)

// A window counts messages, and cannot be changed. So a consumer has a wide one, and stops
// reading its socket while it has aheadBytes that have not been taken. It hears no answers
// meanwhile. A connection that must hear them has a smallWindow, which never stops it.
const (
	aheadBytes  = 16 << 20
	overhead    = 512 // bytes of a message in memory, beside its payload
	smallWindow = 16
)

// arrival is a message that a connection has read.
type arrival struct {
	*paho.Publish
	token *token
	at    time.Time // the latest at which the server can have sent it
}

// token is what it takes to acknowledge a message.
type token struct {
	conn    *conn
	id      uint16 // 0 for a message with QoS 0, or a saved copy
	serial  uint64 // of its arrival
	message *arrival

	// Its connection's lock guards these:
	settled bool
	copy    string // the topic of its saved copy, if it has one
	done    bool   // the server need not keep the original
}

// arrivals is the messages that a connection has read, and that have not been taken.
type arrivals struct {
	added, taken chan struct{}

	mu         sync.Mutex
	list       []*arrival
	bytes      int
	discarding bool
}

// keep drops a message only if it drops all the later ones too.
func (c *conn) keep(p *paho.Publish) {
	t := &token{conn: c, id: p.PacketID}
	t.message = &arrival{Publish: p, token: t, at: c.pinger.position()}
	if t.id != 0 {
		c.mu.Lock()
		c.arrived++
		t.serial = c.arrived
		if sharing := c.unacked[t.id]; len(sharing) > 0 {
			c.lastReused = max(c.lastReused, sharing[len(sharing)-1].serial)
			wait.Poke(c.reused)
		}
		c.unacked[t.id] = append(c.unacked[t.id], t)
		c.mu.Unlock()
	}
	c.arrivals.add(t.message)
}

func (a *arrivals) add(m *arrival) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.discarding {
		a.list = append(a.list, m)
		a.bytes += len(m.Payload) + overhead
		wait.Poke(a.added)
	}
}

func (a *arrivals) isFull() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.bytes >= aheadBytes && len(a.list) > smallWindow
}

// discard forgets the messages and all later ones, which the server still has.
func (a *arrivals) discard() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.list, a.bytes, a.discarding = nil, 0, true
	wait.Poke(a.taken)
}

// remove returns up to limit of the first messages, for as long as they are wanted.
func (a *arrivals) remove(limit int, wanted func(*arrival) bool) []*arrival {
	a.mu.Lock()
	defer a.mu.Unlock()
	n := 0
	for ; n < min(len(a.list), limit) && wanted(a.list[n]); n++ {
		a.bytes -= len(a.list[n].Payload) + overhead
	}
	batch := slices.Clone(a.list[:n])
	clear(a.list[:n])
	a.list = a.list[n:]
	wait.Poke(a.taken)
	return batch
}

// take waits for 1 to limit messages. Only one goroutine may wait.
func (c *conn) take(ctx context.Context, limit int) ([]*arrival, error) {
	for c.ctx.Err() == nil && ctx.Err() == nil {
		if batch := c.arrivals.remove(limit, func(*arrival) bool { return true }); len(batch) > 0 {
			return batch, nil
		}
		select {
		case <-c.arrivals.added:
		case <-c.ctx.Done():
		case <-ctx.Done():
		}
	}
	return nil, cmp.Or(context.Cause(c.ctx), ctx.Err())
}

const (
	batchSize = 64
	markLimit = 10 * time.Second
)

var errNoMark = errors.New("a message to this client's own topic under " + ownTopics + " did not arrive; see the server's permissions and max_queued_messages")

// takeDue is take for a connection that has sent itself a mark.
func (c *conn) takeDue(ctx context.Context) ([]*arrival, error) {
	limited, cancel := context.WithTimeout(ctx, markLimit)
	defer cancel()
	batch, err := c.take(limited, batchSize)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		err = errNoMark
	}
	return batch, err
}

func tokensOf(batch []*arrival) []*token {
	tokens := make([]*token, len(batch))
	for i, a := range batch {
		tokens[i] = a.token
	}
	return tokens
}

// ack settles messages in any order, so that a slow one holds up no others.
func ack(ctx context.Context, tokens []*token) error {
	var copies []string
	for _, t := range tokens {
		t.conn.mu.Lock()
		t.settled = true
		if t.copy != "" {
			copies = append(copies, t.copy)
		}
		t.conn.mu.Unlock()
	}
	if len(copies) > 0 {
		if err := tokens[0].conn.driver.deleteRetained(ctx, copies); err != nil {
			return err
		}
	}
	return release(ctx, tokens)
}

// release sends the acknowledgements that are due. It does nothing for a message that it has had before.
func release(ctx context.Context, tokens []*token) error {
	due := map[*conn]*bytes.Buffer{}
	for _, t := range tokens {
		for range t.markDone() {
			if due[t.conn] == nil {
				due[t.conn] = new(bytes.Buffer)
			}
			_, _ = (&packets.Puback{PacketID: t.id, Properties: new(packets.Properties)}).WriteTo(due[t.conn]) // a buffer takes all
		}
	}
	for c, acks := range due {
		if err := c.write(ctx, encoded(acks.Bytes())); err != nil {
			return err
		}
	}
	return nil
}

// markDone returns how many acknowledgements of the token's packet ID are now due. Messages
// that share an ID are acknowledged in order: see stuck.go.
func (t *token) markDone() (due int) {
	c := t.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	t.done = true
	sharing := c.unacked[t.id]
	for due < len(sharing) && sharing[due].done {
		due++
	}
	if due == len(sharing) {
		delete(c.unacked, t.id)
	} else {
		c.unacked[t.id] = sharing[due:]
	}
	return due
}

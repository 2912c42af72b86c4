package mqtt

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/eclipse/paho.golang/paho"

	"github.com/mailroom/mailroom/internal/wait"
)

// mirror is a node's copy of a small letter box that it reads often. Its connection stays
// subscribed to the letters, so a read needs only a mark, which comes behind every earlier change.
type mirror struct {
	box     string
	conn    *conn
	end     string // the topic of its marks
	sent    int    // marks
	changed chan struct{}

	mu      sync.Mutex
	letters map[string]*paho.Publish // by topic
	mark    string                   // the latest that has come
}

func (m *mirror) hear(p *paho.Publish) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case p.Topic == m.end:
		m.mark = string(p.Payload)
		wait.Poke(m.changed)
	case len(p.Payload) == 0:
		delete(m.letters, p.Topic)
	default:
		m.letters[p.Topic] = p
	}
}

// mirrored returns the letters of a box, with every change that the server had confirmed when it was called.
func (d *driver) mirrored(ctx context.Context, box string) ([]*paho.Publish, error) {
	if err := d.mirroring.Take(ctx); err != nil {
		return nil, err
	}
	defer d.mirroring.Release()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(d.life, cancel)() // Close waits for the turn
	if m := d.mirror; m != nil && (m.box != box || m.conn.ctx.Err() != nil) {
		d.dropMirror()
	}
	if d.mirror == nil {
		if err := d.startMirror(ctx, box); err != nil {
			return nil, err
		}
	}
	letters, err := d.mirror.read(ctx)
	if err != nil {
		d.dropMirror()
	}
	return letters, err
}

func (d *driver) startMirror(ctx context.Context, box string) (err error) {
	if d.life.Err() != nil {
		return errLost
	}
	m := &mirror{box: box, end: endTopics + newID(), changed: make(chan struct{}, 1), letters: map[string]*paho.Publish{}}
	if m.conn, err = d.connect(ctx, login{hear: m.hear}); err != nil {
		return err
	}
	if err := m.conn.watch(ctx, m.end, lettersOf(box)); err != nil {
		m.conn.close()
		return err
	}
	d.mirror = m
	return nil
}

// dropMirror is called in the turn to use the mirror.
func (d *driver) dropMirror() {
	if d.mirror != nil {
		d.mirror.conn.close()
		d.mirror = nil
	}
}

func (m *mirror) read(ctx context.Context) (letters []*paho.Publish, err error) {
	m.sent++
	mark := strconv.Itoa(m.sent)
	if err := m.conn.write(ctx, (&paho.Publish{Topic: m.end, Payload: []byte(mark)}).Packet()); err != nil {
		return nil, err
	}
	limit := time.After(markLimit)
	for {
		select {
		case <-m.changed:
		case <-limit:
			return nil, errNoMark
		case <-m.conn.ctx.Done():
			return nil, context.Cause(m.conn.ctx)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		m.mu.Lock()
		arrived := m.mark == mark
		letters = slices.Collect(maps.Values(m.letters))
		m.mu.Unlock()
		if arrived {
			return letters, nil
		}
	}
}

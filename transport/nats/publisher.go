package nats

import (
	"context"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"time"

	natsgo "github.com/nats-io/nats.go"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// maxQueued keeps a sender from writing, or waiting for, more of the others' bytes than the client buffers.
const maxQueued = 32 << 10

// publisher writes messages, and matches confirmations to them. The client's Publish
// would need a context for each to notice a disconnection, and parses each
// confirmation, which together cost more than the rest of a send.
type publisher struct {
	conn   *natsgo.Conn
	dialer *dialer
	inbox  string
	spare  sync.Pool

	turn     sync.Mutex // to give messages to the client; before mu
	overflow wait.Turn  // to give it one that does not fit in the queue

	mu      sync.Mutex
	serial  uint64
	waiting map[string]*publication // by reply subject; one for each caller
	queue   []*publication          // of those, the ones that have yet to be written
	queued  int                     // their bytes
	writing []*publication          // and the ones that are being written
}

// publication is what a send needs, and the next can use again.
type publication struct {
	natsgo.Msg
	values []string // of its headers
	size   int
	answer chan answer
	timer  *time.Timer
}

// answer is the server's, or else why the client did not take the message.
type answer struct {
	*natsgo.Msg
	err error
}

func (p *publisher) listen(conn *natsgo.Conn) error {
	p.conn, p.inbox, p.waiting = conn, conn.NewInbox()+".", map[string]*publication{}
	p.overflow = wait.NewTurn()
	p.spare.New = func() any {
		return &publication{Msg: natsgo.Msg{Header: natsgo.Header{}}, answer: make(chan answer, 1), timer: time.NewTimer(tryLimit)}
	}
	_, err := conn.Subscribe(p.inbox+"*", func(m *natsgo.Msg) { p.tell(m.Subject, answer{Msg: m}) })
	return err
}

func (p *publisher) tell(reply string, a answer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if m := p.waiting[reply]; m != nil {
		delete(p.waiting, reply)
		m.answer <- a
	}
}

// prepare returns a message for publish.
func (p *publisher) prepare(subject string, r broker.Record) *publication {
	m := p.spare.Get().(*publication) //nolint:forcetypeassert // see listen
	m.Subject, m.Data, m.size = subject, r.Body, len(subject)+len(r.Body)
	for name, value := range r.Headers {
		m.set(name, value)
	}
	if r.ContentType != "" {
		m.set(contentTypeHeader, r.ContentType)
	}
	return m
}

func (m *publication) set(name, value string) {
	m.values, m.size = append(m.values, value), m.size+len(name)+len(value)
	m.Header[name] = slices.Clip(m.values[len(m.values)-1:])
}

// write sees to it that m is answered, unless the server is silent or ctx ends first.
//
// The client makes a system call as soon as a sender sleeps. So the first in the
// queue lets the other senders that can run join it, and then writes for all.
func (p *publisher) write(ctx context.Context, m *publication) error {
	if err := p.dialer.awaitRoom(ctx); err != nil {
		return err
	}
	p.mu.Lock()
	p.serial++
	var digits [16]byte
	m.Reply = p.inbox + string(strconv.AppendUint(digits[:0], p.serial, 36))
	if p.waiting[m.Reply] = m; p.queued+m.size > maxQueued {
		p.mu.Unlock()
		return p.writeAlone(ctx, m)
	}
	p.queue, p.queued = append(p.queue, m), p.queued+m.size
	first, alone := len(p.queue) == 1, len(p.waiting) == 1
	if p.mu.Unlock(); !first {
		return nil
	} else if !alone {
		runtime.Gosched()
	}
	p.turn.Lock()
	defer p.turn.Unlock()
	p.mu.Lock()
	p.writing, p.queue, p.queued = p.queue, p.writing, 0
	p.mu.Unlock()
	for _, m := range p.writing {
		p.put(m)
	}
	p.mu.Lock()
	p.writing = slices.Delete(p.writing, 0, len(p.writing))
	p.mu.Unlock()
	return nil
}

// writeAlone lets one sender at a time look for room, so that many large messages cannot all find the same.
func (p *publisher) writeAlone(ctx context.Context, m *publication) error {
	select {
	case p.overflow <- struct{}{}: // which saves ctx from making its timer
	default:
		if err := p.overflow.Take(ctx); err != nil {
			return err
		}
	}
	defer p.overflow.Release()
	err := p.dialer.awaitRoom(ctx)
	if err == nil {
		p.put(m)
	}
	return err
}

func (p *publisher) put(m *publication) {
	if err := p.conn.PublishMsg(&m.Msg); err != nil {
		p.tell(m.Reply, answer{err: err})
	}
}

// giveUp returns once m has been written, or never will be.
func (p *publisher) giveUp(m *publication) {
	p.mu.Lock()
	delete(p.waiting, m.Reply)
	if i := slices.Index(p.queue, m); i >= 0 {
		p.queue, p.queued = slices.Delete(p.queue, i, i+1), p.queued-m.size
	}
	inUse := slices.Contains(p.writing, m)
	if p.mu.Unlock(); inUse {
		p.turn.Lock()
		defer p.turn.Unlock()
	}
}

// recycle is for a message that the server has answered.
func (p *publisher) recycle(m *publication) {
	clear(m.Header)
	m.Data, m.values = nil, m.values[:0]
	p.spare.Put(m)
}

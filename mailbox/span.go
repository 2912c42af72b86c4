package mailbox

import (
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/message"
)

// A worker takes as many slots as the mailbox's rules allow. Where it is the only worker, and no
// rule looks at each start, that is all of the line: a span. It goes on from one message to the
// next with no lock, for as long as they succeed and have no key or ticket to be settled.
//
// The slots stay in the line meanwhile, and the worker only counts those that it has started.
// Whoever takes the lock can collect them, which keeps the ledger exact, or interrupt the span.
type span[T any] struct {
	started atomic.Uint32                   // and the bit interrupted
	context atomic.Pointer[message.Context] // once a message has needed a new one

	collected uint32 // guarded by the mailbox's lock

	// The worker's own:
	chunk *chunk[T]
	index int
	left  int
}

const (
	interrupted = 1 << 31
	maxSpan     = 1 << 20
)

func (s *slot[T]) needsSettling() bool { return s.ticket != nil || s.lane != nil }

// beginSpan is called with the lock held, once w has taken its first message.
func (m *Mailbox[T]) beginSpan(w *worker[T]) {
	line := &m.ready.line
	if !m.allowsSpan || line.length == 0 || len(m.ready.heap) > 0 || m.lineHolds > 0 || w.taken[0].needsSettling() {
		return
	}
	m.spanning = w
	w.span.started.Store(0)
	w.span.collected, w.span.chunk, w.span.index, w.span.left = 0, line.head, int(line.first), min(line.length, maxSpan)
}

// next starts the span's next message, if it may, and returns that. The slot is
// read before it is counted, since from then on another goroutine may clear it.
func (p *span[T]) next() (msg T, meta *message.Meta, ok bool) {
	if p.left == 0 {
		return msg, nil, false
	}
	s := &p.chunk.slots[p.index]
	if s.needsSettling() {
		return msg, nil, false
	}
	msg, meta = s.msg, s.meta
	p.left--
	p.index++
	if p.index == chunkSize && p.left > 0 {
		p.chunk, p.index = p.chunk.next, 0
	}
	started := p.started.Load()
	return msg, meta, started&interrupted == 0 && p.started.CompareAndSwap(started, started+1)
}

// collectSpan counts the messages that a span has finished, and notes the one that is running as its worker's.
func (m *Mailbox[T]) collectSpan() {
	w := m.spanning
	if w == nil {
		return
	}
	started := w.span.started.Load() &^ interrupted
	n, line := int(started-w.span.collected), &m.ready.line
	if n == 0 {
		return
	}
	w.span.collected = started
	m.ledger.Handled += int64(n)
	m.size -= int32(n)
	line.drop(n-1, &m.pools.chunks)
	w.taken[0] = *line.front()
	line.drop(1, &m.pools.chunks)
}

// interruptSpan has the worker come back once its present message has ended.
func (m *Mailbox[T]) interruptSpan() {
	if w := m.spanning; w != nil {
		w.span.started.Or(interrupted)
		m.collectSpan()
	}
}

func (m *Mailbox[T]) endSpan(w *worker[T]) {
	if w.span.context.Load() != nil {
		w.span.context.Store(nil)
	}
	if m.spanning == w {
		m.collectSpan()
		m.spanning, w.span.chunk, w.span.left = nil, nil, 0
	}
}

package mailbox

import (
	"sync"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/message"
)

// slot is one message. It is copied from one place to the next as the message moves.
type slot[T any] struct {
	msg    T
	meta   *message.Meta
	ticket *Ticket  // nil while nothing needs to find the message again
	lane   *lane[T] // of its key, if it has one
	rank   rank
	at     clock.Time // when it is due; once it is lined up for a batch, when that was
}

// set copies field by field. The processor stalls if it must read a whole slot that was just written in parts.
func (s *slot[T]) set(from *slot[T]) {
	s.msg, s.meta, s.ticket, s.lane, s.rank, s.at = from.msg, from.meta, from.ticket, from.lane, from.rank, from.at
}

// isRemoved reports whether the message has ended while it waited. Its slot is skipped when it comes up.
func (s *slot[T]) isRemoved() bool { return s.ticket != nil && s.ticket.phase == ended }

// rank orders the messages that are ready: first one that holds up a serial
// mailbox, then by level of priority, and then by sequence number.
type rank uint64

const (
	seqBits       = 55
	notFirst rank = 1 << 63
)

func rankOf(level int, seq uint64) rank { return notFirst | rank(level)<<seqBits | rank(seq) }

func (r rank) seq() uint64     { return uint64(r) & (1<<seqBits - 1) }
func (r rank) level() int      { return int(uint8(r >> seqBits)) }
func (r rank) holdsLine() bool { return r&notFirst == 0 }

const chunkSize = 32

type chunk[T any] struct {
	slots [chunkSize]slot[T]
	next  *chunk[T]
}

// line is a first-in, first-out list of slots. A slot stays where it is until it is
// dropped, so a worker can read ahead with no lock while senders append.
type line[T any] struct {
	head, tail *chunk[T]
	first, end uint32 // in head and in tail
	length     int
}

func (l *line[T]) front() *slot[T] { return &l.head.slots[l.first] }
func (l *line[T]) back() *slot[T]  { return &l.tail.slots[(l.end-1)%chunkSize] }

func (l *line[T]) push(s *slot[T], spare *sync.Pool) {
	if l.isFull() {
		l.extend(spare)
	}
	l.grow().set(s)
}

func (l *line[T]) isFull() bool { return l.end%chunkSize == 0 }

// grow returns a new slot at the back of a line that is not full.
func (l *line[T]) grow() *slot[T] {
	l.end++
	l.length++
	return l.back()
}

// maxChain is how many chunks go to the pool together, since to get one from another core takes as long as several sends.
const maxChain = 8

// extend adds a chunk. Those that are chained to it stay behind the tail until they are needed.
func (l *line[T]) extend(spare *sync.Pool) {
	if l.tail == nil {
		l.head = fromPool[chunk[T]](spare)
		l.head.cutChain(spare) // most lines stay short
		l.tail, l.end = l.head, 0
		return
	} else if l.tail.next == nil {
		l.tail.next = fromPool[chunk[T]](spare)
	}
	l.tail, l.end = l.tail.next, 0
	clear(l.tail.slots[:]) // a worker had it last; this fetches it all at once, and not a slot at a time
}

func (c *chunk[T]) cutChain(spare *sync.Pool) {
	if rest := c.next; rest != nil {
		c.next = nil
		spare.Put(rest)
	}
}

// drop removes n slots from the front.
func (l *line[T]) drop(n int, spare *sync.Pool) {
	used, chained := l.head, 0
	for l.length -= n; n > 0; {
		step := min(n, chunkSize-int(l.first))
		clear(l.head.slots[l.first:][:step])
		l.first += uint32(step)
		n -= step
		switch last := l.head; {
		case n == 0 && l.length == 0:
			*l = line[T]{}
			last.cutChain(spare)
			spare.Put(used)
		case l.first == chunkSize:
			l.head, l.first = last.next, 0
			if chained++; chained == maxChain || n < chunkSize {
				last.next = nil
				spare.Put(used)
				used, chained = l.head, 0
			}
		}
	}
}

func (l *line[T]) each(visit func(*slot[T])) {
	c, i := l.head, int(l.first)
	for range l.length {
		if i == chunkSize {
			c, i = c.next, 0
		}
		visit(&c.slots[i])
		i++
	}
}

func fromPool[X any](p *sync.Pool) *X {
	if x, ok := p.Get().(*X); ok {
		return x
	}
	return new(X)
}

// order yields slots by rank or, if it is for timers, by time. Slots nearly always
// arrive in that order, and those go in a line. The others go in a heap.
type order[T any] struct {
	line          line[T]
	heap          []slot[T]
	byTime        bool
	isMostlyShort bool // so its first few slots go in the heap, which needs no chunk
}

const shortOrder = 4

func (o *order[T]) len() int { return o.line.length + len(o.heap) }

func (o *order[T]) before(a, b *slot[T]) bool {
	if o.byTime {
		return a.at < b.at || a.at == b.at && a.rank.seq() < b.rank.seq()
	}
	return a.rank < b.rank
}

func (o *order[T]) push(s *slot[T], spare *sync.Pool) {
	if o.line.length == 0 && (!o.isMostlyShort || len(o.heap) >= shortOrder) || o.line.length > 0 && o.before(o.line.back(), s) {
		o.line.push(s, spare)
		return
	}
	o.heap = append(o.heap, *s)
	i := len(o.heap) - 1
	for ; i > 0 && o.before(s, &o.heap[(i-1)/arity]); i = (i - 1) / arity {
		o.heap[i] = o.heap[(i-1)/arity]
	}
	o.heap[i] = *s
}

// arity halves the depth of a binary heap.
const arity = 4

// peek returns the first slot, or nil.
func (o *order[T]) peek() *slot[T] {
	switch {
	case len(o.heap) > 0 && (o.line.length == 0 || o.before(&o.heap[0], o.line.front())):
		return &o.heap[0]
	case o.line.length > 0:
		return o.line.front()
	}
	return nil
}

// pop removes the slot that peek returned, and returns its value.
func (o *order[T]) pop(first *slot[T], spare *sync.Pool) slot[T] {
	s := *first
	o.drop(first, spare)
	return s
}

func (o *order[T]) drop(first *slot[T], spare *sync.Pool) {
	if len(o.heap) == 0 || first != &o.heap[0] {
		o.line.drop(1, spare)
		return
	}
	end := len(o.heap) - 1
	last, i := o.heap[end], 0
	for least := 1; least < end; least = i*arity + 1 {
		for child, stop := least+1, min(least+arity, end); child < stop; child++ {
			if o.before(&o.heap[child], &o.heap[least]) {
				least = child
			}
		}
		if !o.before(&o.heap[least], &last) {
			break
		}
		o.heap[i], i = o.heap[least], least
	}
	o.heap[i] = last
	o.heap[end] = slot[T]{}
	o.heap = o.heap[:end]
	if end == 0 && cap(o.heap) > 1024 {
		o.heap = nil
	}
}

func (o *order[T]) each(visit func(*slot[T])) {
	o.line.each(visit)
	for i := range o.heap {
		visit(&o.heap[i])
	}
}

// filter keeps the slots that keep accepts. It leaves the old chunks as they are, since a worker may be reading one.
func (o *order[T]) filter(keep func(*slot[T]) bool, spare *sync.Pool) {
	old := *o
	*o = order[T]{byTime: o.byTime, isMostlyShort: o.isMostlyShort}
	old.line.each(func(s *slot[T]) {
		if keep(s) {
			o.line.push(s, spare)
		}
	})
	for i := range old.heap {
		if keep(&old.heap[i]) {
			o.push(&old.heap[i], spare)
		}
	}
}

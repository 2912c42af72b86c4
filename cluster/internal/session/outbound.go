package session

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/wire"
)

// maxStreams limits a session's dictionary. When that is full, it is emptied.
const maxStreams = 8192

// Sender is the node's side of an Outbound. Its methods are called with the node's lock held.
type Sender[M any] interface {
	Ping() *wire.Ping
	Answered(*wire.Pong)
	// Notice returns the next control that need not wait behind messages, or nil. If it
	// says that more must follow, no message or other control is sent before those.
	Notice() (c *wire.Control, moreMustFollow bool)
	// Handled is told of messages with an equal M that have succeeded, and of the size of their records. It must not keep msg.
	Handled(msg *M, count, bytes int)
	// Ended is told any other result of a message, and must keep none of its arguments. The node of an error is left empty.
	Ended(msg *M, record Record, result *Result)
	// Loaded is told what other senders have pending at an endpoint.
	Loaded(endpoint uint64, pending int)
	// Caught is called after the last of those for one frame.
	Caught()
}

// Outbound is the end of a session from which messages go. It has each, as an M, until its
// result comes back. The node's lock guards it, and must be held for all but Run, Received and Progress.
type Outbound[M comparable] struct {
	channel
	lock   sync.Locker
	sender Sender[M]

	backlog   backlog
	written   uint64 // no message with this tag or a later one has left
	takenUpTo uint64 // the messages before this have been given back
	result    Result // the last that was read
	owesPing  bool
	isClosed  bool
	streams   map[stream]uint64
	last      stream
	lastIndex uint64
	lastReply Kind
	unsettled unsettled[M]

	hasNotices bool
	owesTurn   bool // to the backlog, since the last frame was of notices

	waking    atomic.Int32 // senders that have their results, and have yet to run
	owesWrite atomic.Bool
}

type stream struct {
	endpoint uint64
	kind     *Kind
}

// NewOutbound returns one that begins with a ping, and then its sender's notices.
func NewOutbound[M comparable](lock sync.Locker, sender Sender[M], spare *Buffers) *Outbound[M] {
	o := &Outbound[M]{lock: lock, sender: sender, backlog: backlog{spare: spare}, streams: map[stream]uint64{}, owesPing: true, hasNotices: true}
	o.unsettled.spare = spare
	o.init(spare, o.nextFrame, o.handleFrame)
	return o
}

// frame returns the one to append an item of about this size to.
func (o *Outbound[M]) frame(size int) *frame {
	if len(o.backlog.frames) == 0 {
		o.owesWrite.Store(true)
		o.wakeWriter()
	}
	f := o.backlog.last(size)
	f.endTag = o.unsettled.nextTag()
	return f
}

// Go runs a goroutine that has just been woken ahead of those that were ready before it. So if one frame of results wakes
// many senders, the writer would run after each, and write its next message alone. Instead it takes its turn behind them.

// Waking says that a sender has been given its result, and will call Woken.
func (o *Outbound[M]) Waking() { o.waking.Add(1) }

// Woken needs no lock.
func (o *Outbound[M]) Woken() {
	o.waking.Add(-1)
	o.wakeWriter()
}

func (o *Outbound[M]) wakeWriter() {
	if o.waking.Load() == 0 && o.owesWrite.Swap(false) {
		o.poke()
	}
}

// Send copies a message and its record, and returns its tag.
func (o *Outbound[M]) Send(msg *M, l *Label, record Record) (tag uint64) {
	if s := (stream{l.Endpoint, l.Kind}); s != o.last {
		o.last, o.lastIndex = s, o.indexOf(s)
	}
	const mostForLabel = 48
	f := o.frame(mostForLabel + len(l.Key) + record.Size())
	f.bytes = appendMessage(f.bytes, o.lastIndex, l, record)
	f.endTag++
	return o.unsettled.add(msg, f, record.Size(), record.Order)
}

// indexOf adds a stream to the dictionary if need be.
func (o *Outbound[M]) indexOf(s stream) uint64 {
	if index, isKnown := o.streams[s]; isKnown {
		return index
	}
	f := o.frame(0)
	if len(o.streams) == maxStreams {
		clear(o.streams)
		f.bytes = appendItem(f.bytes, itemForget)
	}
	f.bytes = appendItem(f.bytes, itemStream, s.endpoint)
	for _, text := range []string{s.kind.Type, s.kind.ContentType, s.kind.ReplyType, s.kind.Origin} {
		f.bytes = appendText(f.bytes, text)
	}
	index := uint64(len(o.streams))
	o.streams[s] = index
	return index
}

// Cancel tells the receiver that nobody waits for a message any more.
func (o *Outbound[M]) Cancel(tag uint64) {
	f := o.frame(0)
	f.bytes = appendItem(f.bytes, itemCancel, tag)
}

// Tell sends a control, behind the messages so far.
func (o *Outbound[M]) Tell(c *wire.Control) {
	item := appendControl(nil, c)
	f := o.frame(len(item))
	f.bytes = append(f.bytes, item...)
}

// Ping has one sent ahead of all that waits.
func (o *Outbound[M]) Ping() {
	o.owesPing = true
	o.poke()
}

// Notify says that its sender has notices. Their frames take turns with those of the messages.
func (o *Outbound[M]) Notify() {
	o.hasNotices = true
	o.poke()
}

// Close sends nothing more.
func (o *Outbound[M]) Close() { o.isClosed = true }

// TakeAll gives back each message that has no result, oldest first, and says whether
// the receiver may have it. Their results are passed over if they come.
func (o *Outbound[M]) TakeAll(take func(msg *M, record Record, hasLeft bool)) {
	o.takenUpTo = o.unsettled.nextTag()
	for _, tag := range o.unsettled.tags() {
		o.unsettled.remove(tag, func(msg *M, record Record) { take(msg, record, tag < o.written) })
	}
}

func (o *Outbound[M]) nextFrame() *frame {
	o.lock.Lock()
	defer o.lock.Unlock()
	if o.isClosed {
		return nil
	} else if o.owesPing {
		o.unsettled.shrink()
		f := o.spare.get(0)
		f.bytes, o.owesPing = appendControl(f.bytes, &wire.Control{Ping: o.sender.Ping()}), false
		return f
	}
	if o.hasNotices && (!o.owesTurn || len(o.backlog.frames) == 0) {
		if f := o.gatherNotices(); f != nil {
			return f
		}
	}
	f := o.backlog.take()
	if f != nil {
		o.written, o.owesTurn = f.endTag, false
	}
	return f
}

// gatherNotices returns a frame of them, or nil.
func (o *Outbound[M]) gatherNotices() *frame {
	var items []byte
	for len(items) < frameTarget {
		c, moreMustFollow := o.sender.Notice()
		if c == nil {
			o.hasNotices = false
			break
		}
		items, o.owesTurn = appendControl(items, c), !moreMustFollow
	}
	if items == nil {
		return nil
	}
	f := o.spare.get(len(items))
	f.bytes = append(f.bytes, items...)
	return f
}

func (o *Outbound[M]) handleFrame(f *frame) (err error) {
	o.lock.Lock()
	defer o.lock.Unlock()
	defer o.sender.Caught()
	defer func() { o.result = Result{} }()
	r := reader{data: f.bytes}
	for r.left() > 0 && err == nil && !o.isClosed {
		switch r.number() {
		case itemHandled:
			if first, more := r.number(), r.number(); !r.isBroken {
				err = o.endHandled(first, more)
			}
		case itemResult:
			var tag uint64
			if tag, o.result = r.readResult(&o.lastReply); !r.isBroken {
				err = o.end(tag, &o.result)
			}
		case itemLoad:
			o.sender.Loaded(r.number(), int(min(r.number(), 1<<30)))
		case itemControl:
			c := new(wire.Control)
			if r.proto(c); c.GetPong() != nil {
				o.sender.Answered(c.GetPong())
			}
		default:
			r.fail()
		}
	}
	return errors.Join(err, r.err())
}

func (o *Outbound[M]) end(tag uint64, result *Result) error {
	if tag < o.takenUpTo || tag < o.written && o.unsettled.remove(tag, func(msg *M, record Record) { o.sender.Ended(msg, record, result) }) {
		return nil
	}
	return errNotSent
}

var errNotSent = errors.New("it settled a message that it did not have")

// endHandled ends a message, and so many more that follow it.
func (o *Outbound[M]) endHandled(first, more uint64) error {
	if sent := max(o.written, o.takenUpTo); first >= sent || more >= sent-first {
		return errNotSent
	}
	for tag, end := max(first, o.takenUpTo), first+more+1; tag < end; {
		count := o.unsettled.removeSome(tag, end, o.sender.Handled)
		if count == 0 {
			return errNotSent
		}
		tag += uint64(count)
	}
	return nil
}

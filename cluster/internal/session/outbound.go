package session

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/mailroom/mailroom/internal/wire"
)

// maxStreams limits a session's dictionary. When that is full, it is emptied.
const maxStreams = 8192

// Sender is the node's side of an Outbound. Its methods are called with the node's lock held.
type Sender[M any] interface {
	Ping() *wire.Ping
	Answered(*wire.Pong)
	// Ended is told the result of a message. The node of an error is left empty.
	Ended(msg *M, result Result)
	// Loaded is told what other senders have pending at an endpoint.
	Loaded(endpoint uint64, pending int)
	// Caught is called after the last of those for one frame.
	Caught()
}

// Outbound is the end of a session from which messages go. It has each, as an *M, until its
// result comes back. The node's lock guards it, and must be held for all but Run, Received and Progress.
type Outbound[M any] struct {
	channel
	lock   sync.Locker
	sender Sender[M]

	backlog   backlog
	tagsIn    []uint64 // for each frame of the backlog, the tag after its last message
	written   uint64   // no message with this tag or a later one has left
	owesPing  bool
	isClosed  bool
	streams   map[stream]uint64
	last      stream
	lastIndex uint64
	lastReply Kind
	unsettled unsettled[M]
}

type stream struct {
	endpoint uint64
	kind     *Kind
}

// NewOutbound returns one that begins with a ping.
func NewOutbound[M any](lock sync.Locker, sender Sender[M], spare *Buffers) *Outbound[M] {
	o := &Outbound[M]{lock: lock, sender: sender, backlog: backlog{spare: spare}, streams: map[stream]uint64{}, owesPing: true}
	o.init(spare, o.nextFrame, o.handleFrame)
	return o
}

// frame returns the one to append an item to.
func (o *Outbound[M]) frame() *[]byte {
	if len(o.backlog.frames) == 0 {
		o.poke()
	}
	frame := o.backlog.last()
	if len(o.tagsIn) < len(o.backlog.frames) {
		o.tagsIn = append(o.tagsIn, o.unsettled.next())
	}
	return frame
}

// Send copies a message's record, and returns its tag.
func (o *Outbound[M]) Send(msg *M, l *Label, record []byte) (tag uint64) {
	frame := o.frame()
	if s := (stream{l.Endpoint, l.Kind}); s != o.last {
		o.last, o.lastIndex = s, o.indexOf(s, frame)
	}
	*frame = appendMessage(*frame, o.lastIndex, l, record)
	tag = o.unsettled.add(msg)
	o.tagsIn[len(o.tagsIn)-1] = tag + 1
	return tag
}

// indexOf adds a stream to the dictionary if need be.
func (o *Outbound[M]) indexOf(s stream, frame *[]byte) uint64 {
	if index, isKnown := o.streams[s]; isKnown {
		return index
	} else if len(o.streams) == maxStreams {
		clear(o.streams)
		*frame = appendItem(*frame, itemForget)
	}
	*frame = appendItem(*frame, itemStream, s.endpoint)
	for _, text := range []string{s.kind.Type, s.kind.ContentType, s.kind.ReplyType, s.kind.Origin} {
		*frame = appendText(*frame, text)
	}
	index := uint64(len(o.streams))
	o.streams[s] = index
	return index
}

// Cancel tells the receiver that nobody waits for a message any more.
func (o *Outbound[M]) Cancel(tag uint64) {
	frame := o.frame()
	*frame = appendItem(*frame, itemCancel, tag)
}

// Tell sends a control, behind the messages so far.
func (o *Outbound[M]) Tell(c *wire.Control) {
	frame := o.frame()
	*frame = appendControl(*frame, c)
}

// Ping has one sent ahead of all that waits.
func (o *Outbound[M]) Ping() {
	o.owesPing = true
	o.poke()
}

// HasLeft reports whether the receiver may have the message with this tag.
func (o *Outbound[M]) HasLeft(tag uint64) bool { return tag < o.written }

// Close sends nothing more, and returns the messages that have no result, oldest first.
func (o *Outbound[M]) Close() []*M {
	o.isClosed = true
	return o.TakeAll()
}

// TakeAll returns the messages that have no result, oldest first. Their results are passed over if they come.
func (o *Outbound[M]) TakeAll() []*M { return o.unsettled.takeAll() }

func (o *Outbound[M]) nextFrame() *[]byte {
	o.lock.Lock()
	defer o.lock.Unlock()
	switch {
	case o.isClosed:
		return nil
	case o.owesPing:
		frame := o.spare.get()
		*frame, o.owesPing = appendControl(*frame, &wire.Control{Ping: o.sender.Ping()}), false
		return frame
	case len(o.tagsIn) > 0:
		o.written = o.tagsIn[0]
		o.tagsIn = slices.Delete(o.tagsIn, 0, 1)
	}
	return o.backlog.take()
}

func (o *Outbound[M]) handleFrame(items []byte) (err error) {
	o.lock.Lock()
	defer o.lock.Unlock()
	defer o.sender.Caught()
	r := reader{rest: items}
	for len(r.rest) > 0 && err == nil && !o.isClosed {
		switch r.number() {
		case itemHandled:
			first, more := r.number(), r.number()
			for step := uint64(0); step <= more && err == nil && !r.isBroken; step++ {
				err = o.end(first+step, Result{})
			}
		case itemResult:
			if tag, result := r.readResult(&o.lastReply); !r.isBroken {
				err = o.end(tag, result)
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

func (o *Outbound[M]) end(tag uint64, result Result) error {
	if tag < o.unsettled.takenUpTo {
		return nil
	}
	var msg *M
	if o.HasLeft(tag) {
		msg = o.unsettled.remove(tag)
	}
	if msg == nil {
		return errors.New("it settled a message that it did not have")
	}
	o.sender.Ended(msg, result)
	return nil
}

// unsettled finds messages by their tags. Most end nearly in order, and are in a ring.
// One that the others have left far behind moves to a map.
type unsettled[M any] struct {
	ring       []*M // its length is a power of two
	first, end uint64
	inRing     int
	stragglers map[uint64]*M
	takenUpTo  uint64
}

func (u *unsettled[M]) next() uint64      { return u.end }
func (u *unsettled[M]) at(tag uint64) **M { return &u.ring[tag&uint64(len(u.ring)-1)] }

func (u *unsettled[M]) add(msg *M) (tag uint64) {
	if u.end-u.first == uint64(len(u.ring)) {
		u.makeRoom()
	}
	*u.at(u.end) = msg
	u.inRing++
	u.end++
	return u.end - 1
}

func (u *unsettled[M]) makeRoom() {
	if 2*u.inRing < len(u.ring) {
		if u.stragglers == nil {
			u.stragglers = map[uint64]*M{}
		}
		tag := u.first
		u.stragglers[tag] = u.remove(tag)
		return
	}
	old := *u
	u.ring = make([]*M, max(2*len(u.ring), 16))
	for tag := u.first; tag < u.end; tag++ {
		*u.at(tag) = *old.at(tag)
	}
}

// remove returns nil if it has no such message.
func (u *unsettled[M]) remove(tag uint64) (msg *M) {
	if tag < u.first || tag >= u.end {
		msg = u.stragglers[tag]
		delete(u.stragglers, tag)
		return msg
	}
	if msg = *u.at(tag); msg != nil {
		*u.at(tag) = nil
		u.inRing--
	}
	for u.first < u.end && *u.at(u.first) == nil {
		u.first++
	}
	return msg
}

func (u *unsettled[M]) takeAll() (all []*M) {
	for _, tag := range slices.Sorted(maps.Keys(u.stragglers)) {
		all = append(all, u.remove(tag))
	}
	for u.first < u.end {
		all = append(all, u.remove(u.first))
	}
	u.takenUpTo = u.end
	return all
}

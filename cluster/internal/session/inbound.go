package session

import (
	"bytes"
	"context"
	"errors"
	"sync"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// Honest windows stay far below these, for one endpoint. A session that passes them is dropped.
const (
	maxUnsettled      = 1_600_000
	maxUnsettledBytes = 1 << 30
)

// maxLent limits the frames that are kept for their messages' bodies. One that is stuck
// would keep a whole frame, so past this each new message gets a copy of its own.
const maxLent = 48 << 20

// Receiver is the node's side of an Inbound. Its methods are called with no lock held.
type Receiver interface {
	// Endpoint returns nil if the node has none with that ID.
	Endpoint(id uint64) Endpoint
	// Told takes in a control, and returns the answer if it needs one.
	Told(*wire.Control) (*wire.Control, error)
	// Counted is called as the sender counts frames, once HasDelivered has been asked.
	Counted()
}

// Endpoint is where messages go.
type Endpoint interface {
	Consumer() transport.Consumer
	// Lease returns that under which a message may run whose sender went by this version of the claim, or nil.
	Lease(key string, claim uint64) *transport.Lease
}

// Inbound is the end of a session at which messages arrive.
type Inbound struct {
	channel
	receiver Receiver

	// The reader's own:
	streams []*inStream
	boxes   map[uint64]*box
	nextTag uint64
	message transport.Message
	unused  []delivery

	mu       sync.Mutex // may be taken with any other lock held
	isClosed bool
	awaited  map[uint64]*asker
	answer   *wire.Control // goes ahead of the results
	backlog  backlog
	handled  span   // that is not yet in the backlog
	touched  []*box // that have settled something since the last frame
	lent     int    // the capacity of the frames that are
	isAwake  bool   // the writer will look again
	flushed  uint64 // the count of frames with which the sender has every result, if that has been asked since the last
}

type inStream struct {
	box *box
	Kind
}

// box is one endpoint, as one session sees it. The session's lock guards the counts.
type box struct {
	session  *Inbound
	id       uint64
	endpoint Endpoint

	unsettled, bytes int
	hasSettled       int // since the last frame
	hasReported      bool
}

type span struct{ first, count uint64 }

// asker is a sender that waits for a message's outcome.
type asker struct {
	held        transport.Held
	isAbandoned bool
}

// NewInbound returns one that has had no frame.
func NewInbound(receiver Receiver, spare *Buffers) *Inbound {
	in := &Inbound{receiver: receiver, boxes: map[uint64]*box{}, awaited: map[uint64]*asker{}, backlog: backlog{spare: spare}}
	in.init(spare, in.nextFrame, in.handleFrame)
	in.counted = receiver.Counted
	return in
}

// Close sends nothing more. What has arrived is still handled, but nobody waits
// for it. The caller must Abandon the messages that it returns, with no lock held.
func (in *Inbound) Close() (abandoned []transport.Held) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.isClosed, in.backlog.frames = true, nil
	for _, w := range in.awaited {
		if w.isAbandoned = true; w.held != nil {
			abandoned = append(abandoned, w.held)
		}
	}
	clear(in.awaited)
	return abandoned
}

// HasDelivered reports whether the sender has every result, and asks it to say so if not.
func (in *Inbound) HasDelivered() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.isClosed {
		return true
	} else if in.flushed == 0 || !in.hasCounted(in.flushed) && in.hasUnwritten() {
		frames := in.hurry()
		if !in.hasUnwritten() {
			in.flushed = frames
		}
		return false
	}
	return in.hasCounted(in.flushed)
}

func (in *Inbound) hasUnwritten() bool { return len(in.backlog.frames) > 0 || in.handled.count > 0 }

func (in *Inbound) handleFrame(f *frame) (err error) {
	r, run := reader{rest: f.bytes}, arrivals{frame: f}
	in.mu.Lock()
	run.mustCopy = in.lent > maxLent
	in.mu.Unlock()
	defer in.lend(&run)
	for len(r.rest) > 0 && err == nil {
		switch r.number() {
		case itemMessage:
			err = in.receiveMessage(&r, &run)
		case itemStream:
			in.addStream(&r)
		case itemForget:
			in.streams = nil
			clear(in.boxes)
		case itemCancel:
			in.abandon(r.number())
		case itemControl:
			err = in.receiveControl(&r)
		default:
			r.fail()
		}
	}
	return errors.Join(err, r.err(), run.count())
}

func (in *Inbound) receiveControl(r *reader) error {
	c := new(wire.Control)
	if r.proto(c); r.isBroken {
		return nil
	}
	answer, err := in.receiver.Told(c)
	if answer != nil {
		in.mu.Lock()
		defer in.mu.Unlock()
		in.answer = answer
		in.poke()
	}
	return err
}

func (in *Inbound) addStream(r *reader) {
	id := r.number()
	kind := Kind{string(r.bytes()), string(r.bytes()), string(r.bytes()), string(r.bytes())}
	if r.isBroken || len(in.streams) == maxStreams {
		r.fail()
		return
	}
	if in.boxes[id] == nil {
		in.boxes[id] = &box{session: in, id: id, endpoint: in.receiver.Endpoint(id)}
	}
	in.streams = append(in.streams, &inStream{in.boxes[id], kind})
}

// arrivals is the messages of one frame.
type arrivals struct {
	frame     *frame
	mustCopy  bool
	borrowers int

	// Consecutive ones for one endpoint are counted together:
	box             *box
	messages, bytes int
}

// lend keeps a frame that has been read, if some of the messages whose bodies are in it have yet to be settled.
func (in *Inbound) lend(a *arrivals) {
	in.mu.Lock()
	defer in.mu.Unlock()
	f := a.frame
	if f.unsettled += a.borrowers; f.unsettled > 0 {
		f.users.Add(1)
		f.isLent, in.lent = true, in.lent+cap(f.bytes)
	}
}

func (a *arrivals) count() error {
	b := a.box
	if b == nil {
		return nil
	}
	b.session.mu.Lock()
	defer b.session.mu.Unlock()
	b.unsettled, b.bytes = b.unsettled+a.messages, b.bytes+a.bytes
	a.messages, a.bytes = 0, 0
	if b.unsettled > maxUnsettled || b.bytes > maxUnsettledBytes {
		return errors.New("it sends more than any window allows")
	}
	return nil
}

func (in *Inbound) receiveMessage(r *reader, run *arrivals) error {
	m := &in.message
	defer func() { *m = transport.Message{} }()
	before := len(r.rest)
	index, claim := r.readMessage(m)
	if r.isBroken || index >= uint64(len(in.streams)) {
		r.fail()
		return nil
	}
	s := in.streams[index]
	m.Type, m.ContentType, m.ReplyType, m.Origin = s.Type, s.ContentType, s.ReplyType, s.Origin
	if run.box != s.box {
		if err := run.count(); err != nil {
			return err
		}
	}
	if len(in.unused) == 0 {
		in.unused = make([]delivery, 10)
	}
	d := &in.unused[0]
	*d = delivery{stream: s, tag: in.nextTag, claim: claim, size: int32(before - len(r.rest)), bodySize: int32(len(m.Body)), isAwaited: m.Want != transport.Nothing}
	if run.mustCopy {
		d.frame, d.bodyEnd = &frame{bytes: bytes.Clone(m.Body)}, d.bodySize
	} else {
		d.frame, d.bodyEnd = run.frame, int32(len(run.frame.bytes)-len(r.rest))
		run.borrowers++
	}
	in.unused, in.nextTag = in.unused[1:], in.nextTag+1
	run.box, run.messages, run.bytes = s.box, run.messages+1, run.bytes+int(d.size)
	in.deliver(m, d)
	return nil
}

func (in *Inbound) deliver(m *transport.Message, d *delivery) {
	var w *asker
	if d.isAwaited {
		in.mu.Lock()
		w = &asker{isAbandoned: in.isClosed}
		in.awaited[d.tag] = w
		in.mu.Unlock()
	}
	held, refusal := Deliver(d.stream.box.endpoint, m, d)
	if refusal != nil {
		d.report(refusal)
	} else if w != nil && held != nil {
		in.mu.Lock()
		isAbandoned := w.isAbandoned
		w.held = held
		in.mu.Unlock()
		if isAbandoned {
			held.Abandon()
		}
	}
}

// Deliver gives a message to an endpoint, which may be nil, and does not wait for room. It returns the result of one that is not taken.
func Deliver(to Endpoint, m *transport.Message, receipt transport.Receipt) (transport.Held, *Result) {
	if to == nil {
		return nil, &Result{Ending: Released}
	}
	held, err := to.Consumer().Deliver(context.Background(), m, receipt, transport.InLine)
	if err == nil {
		return held, nil
	} else if moved, ok := errors.AsType[*transport.MovedError](err); ok {
		return nil, &Result{Ending: Moved, Key: moved.Key}
	}
	return nil, &Result{Ending: Released}
}

func (in *Inbound) abandon(tag uint64) {
	var held transport.Held
	in.mu.Lock()
	if w := in.awaited[tag]; w != nil {
		held, w.isAbandoned = w.held, true
	}
	in.mu.Unlock()
	if held != nil {
		held.Abandon()
	}
}

func (in *Inbound) endSpan() {
	if s := &in.handled; s.count > 0 {
		in.backlog.addNumbers(itemHandled, s.first, s.count-1)
		*s = span{first: s.first + s.count}
	}
}

func (in *Inbound) nextFrame() *frame {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.isClosed {
		return nil
	} else if in.answer != nil {
		f := in.spare.get(0)
		f.bytes, in.answer = appendControl(f.bytes, in.answer), nil
		return f
	}
	in.endSpan()
	for _, b := range in.touched {
		in.reportLoad(b)
	}
	clear(in.touched)
	f := in.backlog.take()
	in.touched, in.isAwake = in.touched[:0], f != nil
	return f
}

func (in *Inbound) reportLoad(b *box) {
	others := 0
	if b.endpoint != nil { // its mailbox may still count those that have just been settled
		others = max(b.endpoint.Consumer().Load()-b.unsettled-b.hasSettled, 0)
	}
	if others > 0 || b.hasReported {
		in.backlog.addNumbers(itemLoad, b.id, uint64(others))
	}
	b.hasSettled, b.hasReported = 0, others > 0
}

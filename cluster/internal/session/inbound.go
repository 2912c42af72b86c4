package session

import (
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

	intake *intake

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
	in := &Inbound{receiver: receiver, awaited: map[uint64]*asker{}, backlog: backlog{spare: spare}}
	in.intake = &intake{session: in, boxes: map[uint64]*box{}}
	in.init(spare, in.nextFrame, in.intake.handleFrame)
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

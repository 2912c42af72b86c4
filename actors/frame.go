package actors

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/scope"
)

// frame is a handler's context. Its address also identifies that run of the
// handler to the deadlock detector.
//
// The messages of one stretch of the express lane share a frame, so that they
// allocate nothing. It is replaced once it has been used to wait, so that the
// wait is not blamed on the next message.
type frame struct {
	*terms
	life *life
	meta *meta
	debt *debt                               // nil unless a message is carried
	note atomic.Pointer[atomic.Pointer[any]] // made on first use

	spent atomic.Bool // it has been used to wait
	over  atomic.Bool // its code has returned
}

// terms is the part of a frame that all first attempts with no ticket share, and never
// change. Each carried message needs a frame, and collecting them costs by the byte.
type terms struct {
	ticket   *ticket
	batch    *[]Message
	task     *frame // the work that this is a part of, if it is not its own
	attempt  int
	detached bool // of work that runs beside the handlers

	// A request or carried message can be cancelled by itself. Few handlers
	// look, so the context that does it is made on first use.
	cancellable bool
	cancelled   atomic.Bool
	deadline    clock.Time // zero for none
	inner       atomic.Pointer[cancellation]
}

// ownFrame is a frame and its terms, in one allocation.
type ownFrame struct {
	frame frame
	terms terms
}

func (o *ownFrame) init(l *life, m *meta) *frame {
	o.frame.terms, o.frame.life, o.frame.meta = &o.terms, l, m
	return &o.frame
}

func newFrame(l *life, m *meta) *frame { return new(ownFrame).init(l, m) }

type cancellation struct {
	ctx    context.Context
	cancel context.CancelFunc
}

// frameOf returns the frame behind ctx if it belongs to this system.
func (s *System) frameOf(ctx context.Context) *frame {
	if f := frameOf(ctx); f != nil && f.life.cell.sys == s {
		return f
	}
	return nil
}

func frameOf(ctx context.Context) *frame {
	f, _ := ctx.Value(scope.Key{}).(*frame)
	return f
}

// identify returns the identity under which the frame waits, or nil if it is no
// running handler's.
func (f *frame) identify() *frame {
	if f == nil || f.over.Load() {
		return nil
	}
	if f.task != nil {
		return f.task
	}
	f.spent.Store(true)
	return f
}

func (f *frame) Deadline() (time.Time, bool) {
	if f.deadline == 0 {
		return time.Time{}, false
	}
	return f.life.cell.sys.clock.Calendar(f.deadline), true
}

func (f *frame) Done() <-chan struct{} { return f.context().Done() }

func (f *frame) Err() error {
	if f.cancellable && f.inner.Load() == nil && !f.cancelled.Load() && f.life.ctx.Err() == nil &&
		(f.deadline == 0 || f.life.cell.sys.clock.Now() < f.deadline) {
		return nil
	}
	return f.context().Err()
}

func (f *frame) Value(key any) any {
	if key == (scope.Key{}) {
		return f
	}
	if scope.IsPrivate(key) {
		return nil
	}
	// These two answer only the context package's own question, who cancels this,
	// which must never get through to the sender's context.
	own := f.life.ctx
	if inner := f.inner.Load(); inner != nil {
		own = inner.ctx
	}
	if v := own.Value(key); v != nil {
		return v
	}
	if f.ticket != nil && f.ticket.values != nil {
		if v := f.ticket.values.Value(key); v != nil {
			return v
		}
	}
	if f.meta != nil && f.meta.trace != nil { // a relay waits too, and is no part of the trace
		return f.meta.trace.Value(key)
	}
	return nil
}

// String keeps fmt from reading the fields, which other goroutines write.
func (f *frame) String() string { return "context of actor " + f.life.cell.name }

func (f *frame) context() context.Context {
	if !f.cancellable {
		return f.life.ctx
	}
	if inner := f.inner.Load(); inner != nil {
		return inner.ctx
	}
	inner := new(cancellation)
	if deadline, ok := f.Deadline(); ok {
		inner.ctx, inner.cancel = context.WithDeadline(f.life.ctx, deadline)
	} else {
		inner.ctx, inner.cancel = context.WithCancel(f.life.ctx)
	}
	if !f.inner.CompareAndSwap(nil, inner) || f.cancelled.Load() {
		inner.cancel()
	}
	return f.inner.Load().ctx
}

// cancel ends a cancellable frame.
func (f *frame) cancel() {
	f.cancelled.Store(true)
	inner := f.inner.Load()
	// Past its deadline the context ends by itself, and with the better error.
	if inner != nil && (f.deadline == 0 || f.life.cell.sys.clock.Now() < f.deadline) {
		inner.cancel()
	}
}

package message

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/scope"
)

// Actor is one incarnation of an actor, as its contexts see it.
type Actor interface {
	Name() string
	// Lifetime is cancelled as the incarnation ends.
	Lifetime() *Cancellation
	// IsCancelled reports whether its Lifetime is. It cancels that first if its lease has lapsed.
	IsCancelled() bool
	// IsEnding reports whether it has begun to stop or restart.
	IsEnding() bool

	// These do for a handler what [scope.Host] and [scope.Origin] describe.
	End()
	Pause() (resume func())
	Detach(*Context) (context.Context, func(error))
	Waiting(by *Context, holders func() []scope.Host) (over func())
	Original(*Context) (any, bool)
}

// Key is the key of an entity. It lasts as long as the key has messages or an owner.
type Key struct {
	Name  string
	Owner KeyOwner
	Turn  uint32 // numbers the last time that a worker took a message of it, among all keys. It wraps round
	aside atomic.Int32
}

// CountAside counts messages that its entity has set aside. k may be nil.
func (k *Key) CountAside(n int32) {
	if k != nil {
		k.aside.Add(n)
	}
}

// HasAside reports whether there are any.
func (k *Key) HasAside() bool { return k.aside.Load() > 0 }

// KeyOwner is what a mailbox's handler keeps for a key.
type KeyOwner interface {
	// Fetch reads the memory that a message will need, and changes nothing. It is called with the mailbox's lock held.
	Fetch()
}

// Context is what a handler, create function or hook is given. Its address also
// identifies that code to the deadlock detector.
//
// Messages that run one after another with the same Meta share a Context, so that they allocate
// nothing. It is replaced once it has been used to wait, so that the wait is not blamed on the next.
type Context struct {
	Actor   Actor
	Meta    *Meta
	Key     *Key     // if the message is an entity's
	Details *Details // nil for most messages
	Attempt int32    // from 1; 0 if it is no handler's

	state atomic.Uint32
	note  atomic.Pointer[atomic.Pointer[any]] // made on first use
}

// The bits of a Context's state.
const (
	hasWaited = 1 << iota
	hasReturned
)

// Details is the part of a Context that a first attempt needs only if somebody follows its message.
type Details struct {
	// Of is what the code runs for, if that is more than one message: a []Member, the *Context of the
	// lifecycle work that it is a part of, or the mailbox's ticket if a transport or timer has a use for that.
	Of       any
	Values   context.Context // of a sender that waits
	Deadline time.Time
	Term     *Term // of the shared permits under which it runs; it is then cancellable, and ends with that
	own      Cancellation
	answer   answer

	isBeside      bool // see [Context.Beside]
	IsDetached    bool // it is of work that runs beside the handlers
	IsCancellable bool // by itself, as a request or a carried message is
	IsRequest     bool
	TakesReply    bool
	hasReplied    bool // guarded by the answer's lock
}

// IsRequest reports whether c's message is one.
func (c *Context) IsRequest() bool { return c.Details != nil && c.Details.IsRequest }

// WaiterValues returns the context of the sender in this process that waits for c's message, or nil.
func (c *Context) WaiterValues() context.Context {
	if c.Details == nil {
		return nil
	}
	return c.Details.Values
}

// Batch returns the messages of a batch, or nil if c is not that of one.
func (c *Context) Batch() (members []Member) {
	if c.Details != nil {
		members, _ = c.Details.Of.([]Member)
	}
	return members
}

// Member is one message of a batch.
type Member struct {
	Meta    *Meta
	Attempt int
}

// Detailed is a Context and its Details, in one allocation.
type Detailed struct {
	context Context
	details Details
}

// Init returns the Context.
func (d *Detailed) Init(actor Actor, meta *Meta) *Context {
	d.context.Actor, d.context.Meta, d.context.Details = actor, meta, &d.details
	return &d.context
}

// NewContext returns a Context that has Details.
func NewContext(actor Actor, meta *Meta) *Context { return new(Detailed).Init(actor, meta) }

// Beside returns a Context for more work on the same message, which is live whatever has become of c.
func (c *Context) Beside() *Context {
	other := NewContext(c.Actor, c.Meta)
	other.Key, other.Attempt, other.Details.isBeside = c.Key, c.Attempt, true
	return other
}

// Detached returns a Context for work that outlives c's handler. It has c's values, but not the right to reply.
func (c *Context) Detached() *Context {
	work := c.Beside()
	work.note.Store(c.Note())
	work.Details.IsDetached, work.Details.Values = true, c.WaiterValues()
	if members := c.Batch(); members != nil {
		work.Details.Of = members
	}
	return work
}

// From returns the Context behind ctx, or nil.
func From(ctx context.Context) *Context {
	if c, ok := ctx.(*Context); ok {
		return c
	}
	c, _ := ctx.Value(scope.Key{}).(*Context)
	return c
}

// Returned notes that the code which was given c has returned.
func (c *Context) Returned() { c.state.Or(hasReturned) }

// IsRunning reports whether that code has yet to return. c may be nil.
func (c *Context) IsRunning() bool { return c != nil && c.state.Load()&hasReturned == 0 }

// IsHandling reports whether c is that of a message's handler, which has yet to return.
func (c *Context) IsHandling() bool {
	return c.IsRunning() && c.Attempt > 0 && (c.Details == nil || !c.Details.isBeside)
}

// IsReusable reports whether c can serve the next message too.
func (c *Context) IsReusable() bool { return c.state.Load() == 0 }

// Waiter returns the identity under which c waits, or nil if it is no running code's. c may be nil.
func (c *Context) Waiter() *Context {
	if !c.IsRunning() {
		return nil
	} else if c.Details != nil {
		if task, ok := c.Details.Of.(*Context); ok {
			return task
		}
	}
	c.state.Or(hasWaited)
	return c
}

// Cancel ends c if it is cancellable by itself.
func (c *Context) Cancel() {
	if c.isCancellable() {
		c.Details.own.Cancel()
	}
}

func (c *Context) isCancellable() bool { return c.Details != nil && c.Details.IsCancellable }

// EndWith gives a new Context its Term, unless that is nil.
func (c *Context) EndWith(term *Term) {
	if term != nil {
		c.Details.Term, c.Details.IsCancellable = term, true
	}
}

// HasLapsed reports whether other nodes may be using the permits under which c runs. It cancels c first if so.
func (c *Context) HasLapsed() bool {
	if c.Details == nil || c.Details.Term == nil || !c.Details.Term.IsOver() {
		return false
	}
	c.Cancel()
	return true
}

// Deadline implements context.Context.
func (c *Context) Deadline() (time.Time, bool) {
	if c.Details == nil {
		return time.Time{}, false
	}
	return c.Details.Deadline, !c.Details.Deadline.IsZero()
}

// Done implements context.Context.
func (c *Context) Done() <-chan struct{} {
	c.Actor.IsCancelled()
	c.HasLapsed()
	return c.standard().Done()
}

// Err implements context.Context.
func (c *Context) Err() error {
	if c.Actor.IsCancelled() || c.isCancellable() && (c.Details.own.IsCancelled() || c.HasLapsed() || hasPassed(c.Deadline())) {
		return c.standard().Err()
	}
	return nil
}

// Value implements context.Context.
func (c *Context) Value(key any) any {
	if key == (scope.Key{}) {
		return c
	} else if scope.IsPrivate(key) {
		return nil
	}
	// The context package asks who cancels c. That question must never reach the sender's context.
	own := c.Actor.Lifetime().ifMade()
	if c.isCancellable() && c.Details.own.ifMade() != nil {
		own = c.Details.own.ifMade()
	}
	if own != nil {
		if v := own.Value(key); v != nil {
			return v
		}
	}
	if values := c.WaiterValues(); values != nil {
		if v := values.Value(key); v != nil {
			return v
		}
	}
	if t := c.Meta.Trace(); t != nil {
		return t.value(key)
	}
	return nil
}

// standard returns the context of the standard library that ends when c does.
func (c *Context) standard() context.Context {
	lifetime := c.Actor.Lifetime().Context(context.Background(), time.Time{})
	if c.isCancellable() {
		return c.Details.own.Context(lifetime, c.Details.Deadline)
	}
	return lifetime
}

// String keeps fmt from reading the fields, which other goroutines write.
func (c *Context) String() string { return "context of actor " + c.Actor.Name() }

// End implements [scope.Host].
func (c *Context) End() { c.Actor.End() }

// Pause implements [scope.Host].
func (c *Context) Pause() (resume func()) { return c.Actor.Pause() }

// Detach implements [scope.Host].
func (c *Context) Detach() (context.Context, func(error)) { return c.Actor.Detach(c) }

// Waiting implements [scope.Host].
func (c *Context) Waiting(holders func() []scope.Host) (over func()) {
	return c.Actor.Waiting(c, holders)
}

// Original implements [scope.Origin].
func (c *Context) Original() (any, bool) { return c.Actor.Original(c) }

// Noted returns what is in the Note, or nil. c may be nil.
func (c *Context) Noted() any {
	if c != nil {
		if note := c.note.Load(); note != nil {
			if value := note.Load(); value != nil {
				return *value
			}
		}
	}
	return nil
}

// Note implements [scope.Host].
func (c *Context) Note() *atomic.Pointer[any] {
	if c.note.Load() == nil {
		c.note.CompareAndSwap(nil, new(atomic.Pointer[any]))
	}
	return c.note.Load()
}

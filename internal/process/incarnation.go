package process

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/deadlock"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/scope"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/supervisor"
)

// Incarnation is one life of an actor, from create to the stop hook. Its children,
// timers and watches end with it. It is the [message.Actor] of its handlers' contexts.
type Incarnation struct {
	state    any
	process  *Process
	lifetime message.Cancellation
	asSender atomic.Pointer[message.Meta]

	attached    atomic.Int32 // timers and watches
	isEnding    atomic.Bool
	isReceiving atomic.Bool // see SoleOwner
	isBroken    atomic.Bool
}

// Of returns the incarnation whose code was given c.
func Of(c *message.Context) *Incarnation { return c.Actor.(*Incarnation) } //nolint:forcetypeassert // there is no other Actor

// Process returns the actor that it is a life of.
func (in *Incarnation) Process() *Process { return in.process }

// State returns what create made.
func (in *Incarnation) State() any { return in.state }

// AsSender returns the Meta that the plain messages which it sends share.
func (in *Incarnation) AsSender() *message.Meta {
	m := in.asSender.Load()
	if m == nil {
		m = m.WithSender(in.Name())
		in.asSender.Store(m)
	}
	return m
}

// Name implements [message.Actor].
func (in *Incarnation) Name() string { return in.process.Name() }

// Lifetime implements [message.Actor].
func (in *Incarnation) Lifetime() *message.Cancellation { return &in.lifetime }

// IsCancelled implements [message.Actor].
func (in *Incarnation) IsCancelled() bool {
	if e := in.process.entity; e != nil && e.isOusted() {
		in.lifetime.Cancel()
	}
	return in.lifetime.IsCancelled()
}

// IsEnding implements [message.Actor].
func (in *Incarnation) IsEnding() bool { return in.isEnding.Load() }

// End drops what has not started, and gives what has all the time that it needs.
func (in *Incarnation) End() {
	p := in.process.mailboxOwner()
	p.change(func() {
		if !p.isHalted && !p.isClosed {
			p.isHalted, p.extras().isFinished = true, true
		}
	})
	if p.beginStop(clock.Never, false) {
		go p.runStop()
	}
}

// Pause implements [message.Actor].
func (in *Incarnation) Pause() (resume func()) { return in.process.mailboxOwner().hold() }

// Detach implements [message.Actor].
func (in *Incarnation) Detach(c *message.Context) (context.Context, func(error)) {
	p := in.process
	p.change(func() { p.extras().detached++ })
	work, done := p.def.Mailbox.Detach(c)
	return work, func(err error) {
		done(err)
		p.change(func() { p.more.detached-- })
	}
}

// Waiting implements [message.Actor].
func (in *Incarnation) Waiting(c *message.Context, holders func() []scope.Host) (over func()) {
	by := c.Waiter()
	if by == nil {
		return func() {}
	}
	return in.process.def.tree.Env.Detector.Watch(&deadlock.Wait{By: by, Actor: in, On: &stageSlots{holders}})
}

// stageSlots is a stage, such as a semaphore, whose places some handlers hold.
type stageSlots struct{ holders func() []scope.Host }

func (s *stageSlots) Gates([]*deadlock.Wait) []*deadlock.Gate {
	gate := new(deadlock.Gate)
	for _, host := range s.holders() {
		c, _ := host.(*message.Context)
		gate.Holders = append(gate.Holders, c)
	}
	return []*deadlock.Gate{gate}
}

// Original implements [message.Actor].
func (in *Incarnation) Original(c *message.Context) (any, bool) {
	if c.Batch() != nil {
		return in.process.def.Mailbox.OriginalBatch(c)
	}
	msg, err := c.Meta.Fresh()
	return msg, msg != nil && err == nil
}

// Withdraw undoes any Stash or DeferReply of a handler that has failed.
func (in *Incarnation) Withdraw(c *message.Context) { in.process.def.Mailbox.Withdraw(c) }

// ErrForeignContext is the error of a handler that a stage has called with a context of its own.
var ErrForeignContext = sentinel.Invalidf("a stage must pass on the context that it was given, or one derived from it")

var (
	errNotSoleOwner = supervisor.Permanent(sentinel.Invalidf("a stage called a stateful actor in parallel, or after returning"))
	errBrokenState  = errors.New("mailroom: the actor has panicked, and needs fresh state before it is called again")
)

// SoleOwner goes inside the stages of a stateful actor, and keeps its promises whatever they do.
// A panic that one of them recovers leaves the state marked, for RestartIfBroken.
func SoleOwner[T any](receive func(context.Context, T) error) func(context.Context, T) error {
	return func(ctx context.Context, msg T) error {
		c := message.From(ctx)
		if c == nil {
			return ErrForeignContext
		}
		in := Of(c)
		if c.Details != nil && c.Details.IsDetached || !c.IsRunning() || in.IsEnding() || !in.isReceiving.CompareAndSwap(false, true) {
			return errNotSoleOwner
		}
		defer in.isReceiving.Store(false)
		if in.isBroken.Swap(true) {
			return errBrokenState
		}
		err := receive(ctx, msg)
		in.isBroken.Store(false)
		if err != nil {
			c.TakeReply() // a stage may try again
			in.Withdraw(c)
		}
		return err
	}
}

// RestartIfBroken goes outside those stages.
func RestartIfBroken[T any](h func(context.Context, T) error) func(context.Context, T) error {
	return func(ctx context.Context, msg T) error {
		err := guard.Checked(h(ctx, msg))
		if in := Of(message.From(ctx)); in.isBroken.Load() {
			in.process.raise(supervisor.Restart, true, cmp.Or(err, errBrokenState), nil)
		}
		return err
	}
}

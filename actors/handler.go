package actors

import (
	"context"
	"reflect"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// These are for a handler, a create function or a hook, which passes them the context that it was given.

// Message is what a handler can learn about its message.
type Message struct {
	ID          string // empty unless the sender gave one, or it was carried or replayed
	Source      string // the other program that gave the ID, which is unique only within its source
	Key         string // given with ByKey, or the entity's
	Headers     map[string]string
	Sender      string // the name of the actor that sent it; empty from outside
	Attempt     int    // from 1
	Redelivered bool   // its carrier may have delivered it before
	// Trace is the span that sent it, if any.
	Trace trace.SpanContext
}

// MessageOf describes the message of the handler or interceptor that was given
// ctx. Anywhere else it is the zero Message. For a batch, see [BatchOf].
func MessageOf(ctx context.Context) Message { return describe(router.MessageOf(ctx)) }

func describe(p router.Passage) Message {
	e := p.Meta.Envelope()
	info := Message{ID: e.ID, Source: e.Source, Key: e.Key, Headers: p.Meta.Headers().Map(), Sender: e.Sender, Attempt: p.Attempt, Redelivered: e.Redelivered}
	if t := p.Meta.Trace(); t != nil {
		info.Trace = t.Span
	}
	if p.Key != nil {
		info.Key = p.Key.Name
	}
	return info
}

// Reply answers the message that a stateful actor is handling. The asker gets
// the value once Receive has returned nil. If nobody asked, it does nothing.
func Reply[R any](ctx context.Context, value R) error {
	c := message.From(ctx)
	if c == nil || c.Attempt == 0 {
		return sentinel.Invalidf("Reply needs the context that Receive was given")
	}
	return message.SetReply(c, value, false)
}

// Instance is an actor as its own code sees it. It is the [Parent] of its children.
type Instance struct{ context *message.Context }

// Self returns the actor whose handler, create function or stop hook was given ctx.
func Self(ctx context.Context) Instance { return Instance{message.From(ctx)} }

func (i Instance) incarnation(call string) (*process.Incarnation, error) {
	if i.context == nil {
		return nil, sentinel.Invalidf("%s needs the context that an actor's handler or create function was given", call)
	}
	return process.Of(i.context), nil
}

func (i Instance) parent() (*System, *message.Context, error) {
	in, err := i.incarnation("Self")
	if err != nil {
		return nil, nil, err
	}
	return (*System)(router.Of(in.Process()).System()), i.context, nil
}

// Name returns the actor's name; an entity's ends with a slash and its key.
// Outside an actor it is empty.
func (i Instance) Name() string {
	if i.context == nil {
		return ""
	}
	return i.context.Actor.Name()
}

// Group returns the name of the actor's [Group].
func (i Instance) Group() string {
	if i.context == nil {
		return ""
	}
	return process.Of(i.context).Process().GroupName()
}

// Epoch returns a number that is higher for each new owner of an entity's key or a singleton, on any node. Store it with
// the entity's state, and refuse a write that has a lower one: that also stops an owner which was frozen
// between checking its context and writing. It is 0 for an actor that no other process could run.
func (i Instance) Epoch() uint64 {
	if i.context == nil {
		return 0
	}
	return process.Of(i.context).Process().Lease().Epoch()
}

// Stop begins to drain and stop the actor, and returns. For an entity it stops
// that one, once its current message is done.
func (i Instance) Stop() {
	if i.context != nil {
		process.Of(i.context).Process().StopSoon()
	}
}

// SelfRef returns the Ref of the actor that was given ctx, or of its Entities.
func SelfRef[T any](ctx context.Context) (*Ref[T], error) {
	in, err := Self(ctx).incarnation("SelfRef")
	if err != nil {
		return nil, err
	}
	return refTo[T](router.Of(in.Process()))
}

// Every sends msg to the actor that was given ctx, each interval, until stop is
// called or the actor drains or restarts. A tick is skipped while the one before
// it is still queued or running, so ticks never pile up.
func Every[M any](ctx context.Context, interval time.Duration, msg M) (stop func(), err error) {
	if interval <= 0 {
		return nil, sentinel.Invalidf("Every(%v): give a positive interval", interval)
	} else if any(msg) == nil {
		return nil, sentinel.Invalidf("Every: the message is nil")
	}
	in, err := Self(ctx).incarnation("Every")
	if err != nil {
		return nil, err
	}
	return in.Every(interval, msg)
}

// Terminated is the news that a watched actor has stopped.
type Terminated struct {
	Name string
	Err  error // the failure for which a supervisor stopped it, or nil
}

// Watchable is any [*Ref].
type Watchable interface{ actor() *router.Actor }

// Watch sends the actor that was given ctx one message, made by notice, when
// target stops, or at once if it has. A restart of target is no stop. The watch
// ends when stop is called, or the watcher stops or restarts.
func Watch[M any](ctx context.Context, target Watchable, notice func(Terminated) M) (stop func(), err error) {
	if target == nil || notice == nil || reflect.ValueOf(target).IsNil() {
		return nil, sentinel.Invalidf("Watch: the target or the notice function is nil")
	}
	in, err := Self(ctx).incarnation("Watch")
	if err != nil {
		return nil, err
	}
	return in.Watch(target.actor().Process(), reflect.TypeFor[M](), func(t process.Terminated) any { return notice(Terminated(t)) })
}

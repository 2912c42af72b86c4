package cqrs

import (
	"context"
	"reflect"
	"time"
	"unicode/utf8"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/journal"
	"github.com/mailroom/mailroom/internal/jsonstate"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
)

type saga struct {
	reactions map[reflect.Type]reaction
	onTimeout func(context.Context, *Scope, *journal.Saga, timeout) error
	onFailure map[reflect.Type]compensation // by the type of command
	steps     map[reflect.Type]step         // of Continue
	state     reflect.Type
	begins    bool
}

type (
	reaction     func(context.Context, *Scope, *Event[Message]) error
	step         func(ctx context.Context, instance any, e *Event[Message]) error
	compensation func(ctx context.Context, s *Scope, stored *journal.Saga, n notice, command Message) error
)

func (c *member) react(part string, typ reflect.Type, given bool, h reaction) {
	c.allow(part, roleSaga)
	c.require(given, "%s of %v: a function is nil", part, typ)
	c.require(c.saga.reactions[typ] == nil, "%v has two handlers", typ)
	c.saga.reactions[typ] = h
}

// sender keeps a saga from the rest of a Scope.
type sender struct{ scope *Scope }

func (s sender) Send(ctx context.Context, to string, command Message, opts ...actors.SendOption) error {
	return s.scope.Send(ctx, to, command, opts...)
}

// React declares a saga's handler of an event, with no state. Its commands go out once it has returned nil.
func React[E Message](h func(ctx context.Context, commands Sender, event Event[E]) error) Part {
	return func(c *member) {
		c.react("React", reflect.TypeFor[E](), h != nil, func(ctx context.Context, s *Scope, e *Event[Message]) error { return h(ctx, sender{s}, eventOf[E](e)) })
	}
}

// Instance is one run of a saga. Once its handler has returned nil, its State, commands,
// timeouts and end commit together. If another handler has changed it by then, this one runs again.
type Instance[S any] struct {
	State S
	Key   string
	Sender

	timeouts map[string]time.Duration // that this handler has set, or if negative cancelled
	ended    bool
}

// SetTimeout has the saga's [OnTimeout] called after d, in place of any earlier timeout with this name.
func (i *Instance[S]) SetTimeout(name string, d time.Duration) { i.timeouts[name] = max(d, 0) }

// CancelTimeout cancels a timeout, if it is set.
func (i *Instance[S]) CancelTimeout(name string) { i.timeouts[name] = -1 }

// End deletes the state, and cancels the timeouts. Later events with its key are ignored
// for as long as the store's InboxWindow, and no [OnFailure] hears of its commands.
func (i *Instance[S]) End() { i.ended = true }

// Begin declares a saga's handler of an event that makes an instance, unless its key has one.
// An event whose key is "" is ignored.
func Begin[S any, E Message](key func(E) string, h func(ctx context.Context, saga *Instance[S], event Event[E]) error) Part {
	return correlate("Begin", true, key, h)
}

// Continue is [Begin] for an event that needs an instance. One that comes early is kept,
// and handled right after the event that begins it; see [ErrNotBegun].
func Continue[S any, E Message](key func(E) string, h func(ctx context.Context, saga *Instance[S], event Event[E]) error) Part {
	return correlate("Continue", false, key, h)
}

func correlate[S any, E Message](part string, begins bool, keyOf func(E) string, h func(context.Context, *Instance[S], Event[E]) error) Part {
	return func(c *member) {
		c.hasState(reflect.TypeFor[*S]())
		if c.saga.begins = c.saga.begins || begins; !begins {
			c.requireWhole(reflect.TypeFor[E]())
			c.saga.steps[reflect.TypeFor[E]()] = func(ctx context.Context, instance any, e *Event[Message]) error {
				return h(ctx, instance.(*Instance[S]), eventOf[E](e)) //nolint:forcetypeassert // see hasState
			}
		}
		c.react(part, reflect.TypeFor[E](), keyOf != nil && h != nil, func(ctx context.Context, s *Scope, e *Event[Message]) error {
			event := eventOf[E](e)
			key := keyOf(event.Data)
			if key == "" {
				return nil
			}
			stored, err := s.engine.journal.Saga(ctx, c.name+"/"+key)
			if err != nil || stored.Ended {
				return err
			} else if !hasBegun(&stored) && !begins {
				return s.keepEarly(ctx, &stored, key, e)
			}
			return runInstance(s, &stored, key, func(i *Instance[S]) error {
				if err := h(ctx, i, event); err != nil {
					return err
				}
				return c.handleEarly(ctx, &stored, i, &i.ended)
			})
		})
	}
}

func (c *member) hasState(pointer reflect.Type) {
	if c.saga.state == nil {
		c.saga.state = pointer
		c.requireWhole(pointer)
	}
	c.require(c.saga.state == pointer, "its state is both a %v and a %v", c.saga.state.Elem(), pointer.Elem())
}

// timeout is the message of a saga's timeout.
type timeout struct {
	Saga, Name, Token string
	Key               []byte
	Early             bool // it looks whether the instance has begun
}

func (t timeout) AggregateID() string { return string(t.Key) }

// OnTimeout declares a saga's handler of the timeouts that it has set. For a name that it
// does not know, it can return actors.ErrWaiting, which leaves the timeout to a build that does.
func OnTimeout[S any](h func(ctx context.Context, saga *Instance[S], name string) error) Part {
	return func(c *member) {
		c.allow("OnTimeout", roleSaga)
		c.require(h != nil && c.saga.onTimeout == nil, "OnTimeout: give one function")
		c.hasState(reflect.TypeFor[*S]())
		c.saga.onTimeout = func(ctx context.Context, s *Scope, stored *journal.Saga, t timeout) error {
			return runInstance(s, stored, string(t.Key), func(i *Instance[S]) error { return h(ctx, i, t.Name) })
		}
	}
}

func (c *member) handleTimeout(ctx context.Context, s *Scope, t timeout) error {
	stored, err := s.engine.journal.Saga(ctx, c.name+"/"+string(t.Key))
	switch {
	case err != nil:
		return err
	case t.Early:
		return c.reportEarly(&stored)
	case stored.GetTimeouts()[t.Name] != t.Token: // cancelled, replaced or handled
		return nil
	case c.saga.onTimeout == nil:
		return waitingf("%q has the timeout %q, and %v has no OnTimeout in this build", stored.ID, t.Name, c)
	}
	delete(stored.Timeouts, t.Name)
	return c.saga.onTimeout(ctx, s, &stored, t)
}

const maxTimeouts = 100 // of one instance

// runInstance gives a handler the stored state, and stages what it makes of it.
func runInstance[S any](s *Scope, stored *journal.Saga, key string, h func(*Instance[S]) error) (err error) {
	i := &Instance[S]{Key: key, Sender: sender{s}, timeouts: map[string]time.Duration{}}
	saved, begun := stored.GetState(), hasBegun(stored)
	if begun {
		if err := decodeState(saved, &i.State); err != nil {
			return waitingf("this build cannot read the state of %q: %w", stored.ID, err)
		}
	}
	if err := h(i); err != nil {
		return err
	}
	if stored.State, err = encodeState(&i.State); err != nil {
		return sentinel.Invalidf("encoding the state of %q: %w", stored.ID, err)
	}
	if begun && !i.ended && !isProtobuf[S]() { // which keeps the fields of other builds by itself
		if hasMore, _ := jsonstate.Decode(saved, new(S)); hasMore {
			if stored.State, err = jsonstate.KeepUnknown[S](saved, stored.GetState()); err != nil {
				return waitingf("saving %q: %w", stored.ID, err)
			}
		}
	}
	if stored.Ended = i.ended; stored.Timeouts == nil {
		stored.Timeouts = map[string]string{}
	}
	var timeouts []journal.Message
	for name, wait := range i.timeouts {
		if delete(stored.Timeouts, name); wait < 0 || i.ended {
			continue
		} else if s.member.saga.onTimeout == nil || !utf8.ValidString(name) || len(stored.Timeouts) >= maxTimeouts {
			return sentinel.Invalidf("timeout %q: a saga needs OnTimeout, a name that is text, and no more than %d at once", name, maxTimeouts)
		}
		t := timeout{Saga: s.member.name, Name: name, Token: uuid.NewString(), Key: []byte(key)}
		stored.Timeouts[name] = t.Token
		timeouts = append(timeouts, s.member.later(t, wait))
	}
	return s.stage(func(c *journal.Commit) error {
		if !i.ended {
			if err := s.engine.askForNotices(s.member, c.Messages, key); err != nil {
				return err
			}
		}
		c.Saga, c.Messages = stored, append(c.Messages, timeouts...)
		return nil
	})
}

func (c *member) later(t timeout, wait time.Duration) journal.Message {
	return journal.Message{Value: t, Wait: wait, Options: []actors.SendOption{actors.OnlyFor(timeoutsOf(c))}}
}

func timeoutsOf(c *member) string { return c.name + ".saga.timeouts" }

func (e *Engine) startSaga(c *member) error {
	if c.role != roleSaga {
		return nil
	}
	if c.saga.state != nil {
		if err := e.registerTimeouts(); err != nil {
			return err
		}
		ref, err := actors.Subscribe(e.sys, timeoutsOf(c), func(ctx context.Context, t timeout) error {
			return e.leaveForAnotherBuild(ctx, e.work(ctx, c, t, t, e.config.Events, func(ctx context.Context, s *Scope) error { return c.handleTimeout(ctx, s, t) }))
		}, actors.WithMailbox(mailbox.OrderedBy(timeout.AggregateID)), actors.WithSupervisor(c.redelivery()), actors.Paused())
		if err := keep(e, ref, err); err != nil {
			return err
		}
		if err := e.recordSaga(c); err != nil {
			return err
		}
		if err := e.startFailures(c); err != nil {
			return err
		}
	}
	routes, lines := onRoute(c.listens)
	for _, route := range routes {
		name := c.name + "." + route
		in, err := e.listen(name, c, "", lines[route])
		if err != nil {
			return err
		}
		ref, err := actors.Subscribe(e.sys, name, func(ctx context.Context, msg Message) error {
			event, listened, err := in.event(ctx, msg, actors.MessageOf(ctx))
			if listened {
				err = e.work(ctx, c, msg, event.Data, e.config.Events, func(ctx context.Context, s *Scope) error {
					return c.saga.reactions[reflect.TypeOf(event.Data)](ctx, s, &event)
				})
			}
			return e.leaveForAnotherBuild(ctx, err)
		}, append(c.routeOptions(lines[route]), actors.WithSupervisor(c.redelivery()))...)
		if err := keep(e, ref, err); err != nil {
			return err
		}
	}
	return nil
}

// registerTimeouts keeps timeouts where the sagas' state is.
func (e *Engine) registerTimeouts() error {
	if e.hasTimeouts {
		return nil
	}
	route := actors.InMemory()
	if e.hasTimeouts = true; e.config.Store != nil {
		route = actors.Via(e.config.Store)
	}
	return Type[timeout]("mailroom.saga-timeout").register(e.sys, route)
}

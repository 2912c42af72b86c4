package cqrs

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/journal"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// Sender sends the commands that its context or saga has declared.
type Sender interface {
	Send(ctx context.Context, to string, command Message, opts ...actors.SendOption) error
}

// Scope is a context's command sender, event publisher and repository; see also [Load].
// A handler's collects its effects, and ends when the handler returns.
type Scope struct {
	engine *Engine
	member *member

	mu     sync.Mutex
	commit *journal.Commit // nil outside a handler
	over   bool
	lacks  error // of a Load that needs another build
}

// Send sends a command to a context.
func (s *Scope) Send(ctx context.Context, to string, command Message, opts ...actors.SendOption) error {
	e, typ := s.engine, reflect.TypeOf(command)
	l := find(s.member.sends, to, typ)
	if l == nil {
		l = find(e.defaults.sends, to, typ)
	}
	if l == nil {
		return notDeclaredf("%v does not send %v to %q; add that with Sends or Loopback", s.member, typ, to)
	}
	m, err := s.describe(opts)
	if err != nil {
		return err
	} else if m.Priority >= len(l.endpoints) {
		return sentinel.Invalidf("Priority(%d): route %q of %q has %d Priorities", m.Priority, l.route, to, len(l.endpoints)-1)
	}
	return s.post(ctx, journal.Message{Value: command, Options: slices.Concat(opts, l.sendOptions(m.Priority), []actors.SendOption{actors.OnlyFor(to + "." + l.route)})})
}

// Publish publishes an event that is no aggregate's.
func (s *Scope) Publish(ctx context.Context, event Message, opts ...actors.SendOption) error {
	l := find(s.member.publishes, s.member.name, reflect.TypeOf(event))
	if l == nil {
		return notDeclaredf("%v does not publish %T; add that with Publishes", s.member, event)
	} else if s.engine.isStored(l) {
		return sentinel.Invalidf("%T is an aggregate's event; Raise it, and Save publishes it", event)
	} else if _, err := s.describe(opts); err != nil {
		return err
	}
	return s.post(ctx, l.announce(event, opts))
}

func (m *model) isStored(l *line) bool {
	return m.stored[kindOf(l.context, l.MessageType)].MessageType != nil
}

func (l *line) announce(event Message, opts []actors.SendOption) journal.Message {
	return journal.Message{Value: event, Optional: true, Options: slices.Concat(opts, l.sendOptions(0), []actors.SendOption{actors.Header(contextHeader, l.context)})}
}

func (s *Scope) describe(opts []actors.SendOption) (transport.Message, error) {
	m, err := s.engine.conn.Describe(opts)
	if err == nil && m.Want != transport.Nothing && s.commit != nil {
		err = sentinel.Invalidf("Confirm: a handler's messages go out after it has returned")
	}
	return m, err
}

func (s *Scope) post(ctx context.Context, m journal.Message) error {
	if s.commit == nil {
		return actors.Publish(ctx, s.engine.sys, m.Value, m.Options...)
	}
	return s.stage(func(c *journal.Commit) error {
		if len(c.Messages) >= maxEffects {
			return errTooManyEffects
		}
		c.Messages = append(c.Messages, m)
		return nil
	})
}

const maxEffects = 10_000

var errTooManyEffects = fmt.Errorf("%w: one commit takes up to %d events, and as many other messages", actors.ErrTooLarge, maxEffects)

// stage changes what a handler will commit.
func (s *Scope) stage(change func(*journal.Commit) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.over {
		return sentinel.Invalidf("a handler's Scope cannot be used after it has returned")
	}
	return change(s.commit)
}

// ConflictError says that an aggregate has changed since it was loaded, so nothing was saved.
type ConflictError = journal.ConflictError

// maxConflicts is how often a handler is run on fresh state before that counts as a failure.
const maxConflicts = 1000

// work runs a handler and commits its effects, again if they conflict with another's.
// arrived is the message before any Upcast, by which every build knows a repeat.
func (e *Engine) work(ctx context.Context, c *member, arrived, msg Message, interceptors []Interceptor, h func(context.Context, *Scope) error) error {
	run := func(s *Scope) error {
		return intercept(ctx, interceptors, Call{Context: c.name, Messages: []Message{msg}}, func(ctx context.Context) error { return h(ctx, s) })
	}
	once, carried := e.onceOf(ctx, arrived, actors.MessageOf(ctx)), e.conn.IsDurable(ctx)
	for conflicts := 0; ; conflicts++ {
		err := e.try(ctx, &Scope{engine: e, member: c, commit: &journal.Commit{Once: once, Carried: carried}}, run)
		if err == nil {
			return nil
		}
		if _, conflict := errors.AsType[*ConflictError](err); !conflict || conflicts == maxConflicts || ctx.Err() != nil {
			// A repeat may well fail, on the state that it left the first time.
			if once != "" {
				if seen, _ := e.journal.Seen(ctx, once); seen {
					return nil
				}
			}
			return err
		}
		if conflicts > 8 { // or the quickest writer always wins
			time.Sleep(rand.N(5 * time.Millisecond))
		}
	}
}

// onceOf names a message as one actor gets it. One with no ID is never repeated.
func (e *Engine) onceOf(ctx context.Context, msg Message, info actors.Message) string {
	if info.ID == "" {
		return ""
	}
	return onceFor(actors.Self(ctx).Name(), e.sys.WireName(msg), msg.AggregateID(), info.Source, info.ID)
}

func onceFor(actor, wireName, aggregate, source, id string) string {
	if source != "" { // an ID that another program gave is unique only there
		source = fmt.Sprintf("%q", source)
	}
	return fmt.Sprintf("%s/%q/%q%s/%s", actor, wireName, aggregate, source, id)
}

func (e *Engine) try(ctx context.Context, s *Scope, run func(*Scope) error) error {
	err := run(s)
	_ = s.stage(func(*journal.Commit) error { s.over = true; return nil })
	if err != nil && s.lacks != nil { // however the handler has reported that
		return s.lacks
	}
	if c := s.commit; err == nil && (len(c.Appends) > 0 || c.Saga != nil || len(c.Messages) > 0) {
		return e.commit(ctx, c)
	}
	return err
}

func (e *Engine) commit(ctx context.Context, c *journal.Commit) error {
	err := e.journal.Commit(ctx, c)
	if err == nil && len(c.Appends) > 0 {
		for _, f := range e.followers {
			f.nudge(ctx)
		}
	}
	return err
}

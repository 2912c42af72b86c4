package cqrs

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/journal"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

// This file is the saga's side of a command that fails for good. The command carries its
// instance in a header, and the context that gives it up sends a notice back; see report.go.

// Failure is a command that has failed for good. Nothing that its handler saved, published or sent was committed.
type Failure[C Message] struct {
	Command C
	Context string // to which it was sent
	ID      string // of the command, and so of its dead letter
	// Err has the text of the last attempt's error. For errors.Is, it matches
	// the errors that both nodes have given to RegisterError.
	Err error
}

// ErrEnded is the error of a dead letter which says that a command's failure came after
// its instance had ended, so no [OnFailure] has handled it.
var ErrEnded = errors.New("mailroom: the saga has ended")

// OnFailure declares a saga's handler of a command that an instance has sent, and that has failed
// for good: its attempts are used up, or its error is supervisor.Permanent. The handler has its effect
// once. The command is still a dead letter, but a replay does not run it; see [ErrReported].
//
// An instance that has ended hears nothing, so end it only once its commands have succeeded.
func OnFailure[S any, C Message](h func(ctx context.Context, saga *Instance[S], failure Failure[C]) error) Part {
	return func(c *member) {
		typ := reflect.TypeFor[C]()
		c.allow("OnFailure", roleSaga)
		c.require(h != nil, "OnFailure of %v: the function is nil", typ)
		c.require(c.saga.onFailure[typ] == nil, "%v has two OnFailures", typ)
		c.hasState(reflect.TypeFor[*S]())
		c.saga.onFailure[typ] = func(ctx context.Context, s *Scope, stored *journal.Saga, n notice, command Message) error {
			cause := &transport.RemoteError{Node: n.Node, Type: n.ErrorType, Text: n.Error, Sentinels: n.Sentinels}
			failure := Failure[C]{command.(C), n.Context, n.ID, s.engine.conn.Types().DecodeError(cause)} //nolint:forcetypeassert // found by its type
			return runInstance(s, stored, string(n.Key), func(i *Instance[S]) error { return h(ctx, i, failure) })
		}
	}
}

func (c *member) checkFailures() {
	for _, typ := range sortedTypes(c.saga.onFailure) {
		sent := slices.ContainsFunc(slices.Concat(c.sends, c.model.defaults.sends), func(l *line) bool { return l.typ == typ })
		if c.require(sent, "it has an OnFailure of %v, which it does not send; add that with Sends", typ); sent {
			c.requireWhole(typ)
		}
	}
}

// notice tells an instance of a failure. It is stored, so only add fields.
type notice struct {
	Key         []byte // of the instance
	Context, ID string
	Command     []byte // in the codec of its MessageType

	Node, ErrorType, Error string
	Sentinels              []string
}

func (n notice) AggregateID() string { return string(n.Key) }
func (n notice) contents() notice    { return n }

// noticeOf gives the notices of each command a type of their own. So they can take the same
// store or broker as the command, and one waits there for a build that has its OnFailure.
type noticeOf[C Message] struct{ notice }

func (noticeOf[C]) commandType() reflect.Type { return reflect.TypeFor[C]() }

// anyNotice is a noticeOf any command.
type anyNotice interface {
	Message
	contents() notice
	commandType() reflect.Type
}

const (
	sagaHeader   = "cqrs-saga" // of a command: its saga's name, a slash, and its instance's key in base64
	noticePrefix = "mailroom.saga-failure."
	noticeTopic  = "mailroom.saga-failures"
	noticeRoom   = 64 << 10 // for all of a notice but its command
)

func failuresOf(saga string) string { return saga + ".saga.failures" }

// askForNotices names an instance in those of its commands that have an OnFailure.
func (e *Engine) askForNotices(c *member, messages []journal.Message, key string) error {
	for i := range messages {
		if m := &messages[i]; c.saga.onFailure[reflect.TypeOf(m.Value)] != nil {
			if err := e.checkNoticeFits(m.Value); err != nil {
				return err
			}
			m.Options = append(m.Options, actors.Header(sagaHeader, c.name+"/"+base64.RawURLEncoding.EncodeToString([]byte(key))))
		}
	}
	return nil
}

// checkNoticeFits refuses a command whose notice, which holds it in base64 beside an error, would be too large to send.
func (e *Engine) checkNoticeFits(command any) error {
	via, limit := e.conn.Route(reflect.TypeOf(command)).Transport(), e.conn.Types().MaxSize
	if e.config.Store == nil && via == nil {
		return nil
	} else if carrier, ok := via.(transport.Carrier); ok {
		limit = min(limit, cmp.Or(carrier.Features().MaxSize, limit))
	}
	p, err := e.conn.Encode(command, false)
	if most := base64.StdEncoding.DecodedLen(limit - min(limit/4, noticeRoom)); err == nil && len(p.Body) > most {
		err = fmt.Errorf("%w: a %T that has an OnFailure can have %d bytes, and this has %d; send less in it", actors.ErrTooLarge, command, most, len(p.Body))
	}
	return err
}

// instanceIn returns the instance that a command's headers name.
func instanceIn(headers map[string]string) (saga string, key []byte, ok bool) {
	saga, encoded, ok := strings.Cut(headers[sagaHeader], "/")
	if !ok {
		return "", nil, false
	}
	key, err := base64.RawURLEncoding.DecodeString(encoded)
	return saga, key, err == nil && len(key) > 0 && validName.MatchString(saga)
}

// registerNotices gives the notices of a command its route, if this engine can send or handle them.
func (e *Engine) registerNotices(t *MessageType) error {
	if !slices.ContainsFunc(e.members, func(c *member) bool { return c.saga.onFailure[t.typ] != nil || find(c.accepts, c.name, t.typ) != nil }) {
		return nil
	}
	var opts []actors.TypeOption
	command := e.conn.Route(t.typ).Settings()
	if command.InMemory {
		opts = append(opts, actors.InMemory())
	}
	if command.Via != nil {
		opts = append(opts, actors.Via(command.Via))
		if command.Via.Features().Topics {
			opts = append(opts, actors.Topic(noticeTopic))
		}
	}
	for _, alias := range command.Aliases {
		opts = append(opts, actors.Alias(noticePrefix+alias))
	}
	return t.registerNotice(e.sys, opts...)
}

// startFailures starts the actor that takes a saga's notices.
func (e *Engine) startFailures(c *member) error {
	if len(c.saga.onFailure) == 0 {
		return nil
	}
	var taken []reflect.Type
	commands := map[reflect.Type]*MessageType{}
	for _, t := range e.types {
		if c.saga.onFailure[t.typ] != nil {
			taken, commands[t.typ] = append(taken, reflect.TypeOf(t.newNotice(notice{}))), t
		}
	}
	ref, err := actors.Subscribe(e.sys, failuresOf(c.name), func(ctx context.Context, n anyNotice) error {
		return e.leaveForAnotherBuild(ctx, e.work(ctx, c, n, n, e.config.Events, func(ctx context.Context, s *Scope) error {
			return c.handleNotice(ctx, s, commands[n.commandType()], n.contents())
		}))
	}, actors.OnlyTypes(taken...), actors.WithMailbox(mailbox.OrderedBy(anyNotice.AggregateID)), actors.WithSupervisor(c.redelivery()), actors.Paused())
	return keep(e, ref, err)
}

func (c *member) handleNotice(ctx context.Context, s *Scope, t *MessageType, n notice) error {
	stored, err := s.engine.journal.Saga(ctx, c.name+"/"+string(n.Key))
	if err != nil {
		return err
	} else if !hasBegun(&stored) {
		return supervisor.Permanent(fmt.Errorf("%w: %q cannot hear that its %s %q has failed (%s); compensate for it yourself, and call End only once a command has succeeded",
			ErrEnded, stored.ID, t.name, n.ID, n.Error))
	}
	command, err := t.decode(n.Command)
	if err != nil {
		return waitingf("this build cannot read the %s that failed for %q: %w", t.name, stored.ID, err)
	}
	return c.saga.onFailure[t.typ](ctx, s, &stored, n, command)
}

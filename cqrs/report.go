package cqrs

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/journal"
	"github.com/mailroom/mailroom/internal/scope"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

// This file is the context's side of a saga's command that fails for good.
//
// The notice is committed before the command becomes a dead letter, so a crash in between brings
// the command back. That commit has the same Once as the handler's would have had, so only one of the
// two is ever written. It also leaves a mark, which tells a repeat that the command failed.

// ErrReported is the error of a dead letter whose command was not run again, since its saga has been told that
// it failed and may have compensated. It follows a replay, or a crash just after the last attempt.
var ErrReported = errors.New("mailroom: the command's failure has been reported to its saga")

var errHasSucceeded = errors.New("another delivery of the command has been committed")

// reportLimit bounds one try at reporting a failure.
const reportLimit = 10 * time.Second

// sagaCommand is a command whose instance is to hear if it fails for good.
type sagaCommand struct {
	engine   *Engine
	line     *line
	value    Message           // nil if it could not be decoded
	came     transport.Payload // empty if it was never encoded
	id, once string
	saga     string
	key      []byte
}

// sagaCommandOf returns nil unless the command of the handler that was given ctx names an instance.
func (e *Engine) sagaCommandOf(ctx context.Context, c *member, command Message) *sagaCommand {
	info := actors.MessageOf(ctx)
	saga, key, ok := instanceIn(info.Headers)
	if !ok || info.ID == "" {
		return nil
	}
	came, _ := e.conn.Received(ctx)
	return &sagaCommand{
		engine: e, line: find(c.accepts, c.name, reflect.TypeOf(command)), value: command, came: came,
		id: info.ID, once: e.onceOf(ctx, command, info), saga: saga, key: key,
	}
}

// mark is the ID of an ended instance that stands for the failure. No saga's ID begins with a slash.
func (sc *sagaCommand) mark() string { return "/failed/" + sc.once }

// run runs the command's handler, unless it has failed for good before.
func (sc *sagaCommand) run(ctx context.Context, handle func() error) error {
	if reported, err := sc.isReported(ctx); err != nil {
		return sc.putBack(ctx, err)
	} else if reported {
		return supervisor.Permanent(fmt.Errorf("%w: %q may have compensated for it; discard this letter, and send a new command if the work is still wanted",
			ErrReported, sc.saga+"/"+string(sc.key)))
	}
	cause := handle()
	if !supervisor.IsPermanent(cause) {
		return cause
	}
	// This is not left to reportLastFailure, since no policy can bring a Permanent failure back.
	switch err := sc.report(ctx, cause); {
	case errors.Is(err, errHasSucceeded):
		return nil
	case err != nil:
		return sc.putBack(ctx, err)
	}
	return cause
}

// putBack keeps the command, with no attempt used, while its saga's notice is in doubt.
func (sc *sagaCommand) putBack(ctx context.Context, err error) error {
	sc.noteWait(ctx, err)
	return &scope.NotNow{Wait: offerEvery}
}

func (sc *sagaCommand) noteWait(ctx context.Context, err error) {
	sc.engine.putBacks.note(ctx, waitingf("the %s %q is kept until saga %q can be told if it fails: %w", sc.line.name, sc.id, sc.saga, err))
}

// reportLastFailure is the policy outside a route's redelivery. It sees each failure that has no attempt left, also a panic.
func (e *Engine) reportLastFailure(c *member) supervisor.Policy {
	return supervisor.Custom(func(ctx context.Context, command Message, cause error, _ int) supervisor.Action {
		sc := e.sagaCommandOf(ctx, c, command)
		if sc == nil {
			return supervisor.Action{}
		}
		switch err := sc.report(ctx, cause); {
		case errors.Is(err, errHasSucceeded):
			return supervisor.Action{Do: supervisor.Ignore}
		case err != nil:
			sc.noteWait(ctx, err)
			return supervisor.Action{Retry: true, Wait: offerEvery}
		}
		return supervisor.Action{}
	})
}

// report sends the saga its notice, unless that has been done. After nil, the command can become a dead letter.
func (sc *sagaCommand) report(ctx context.Context, cause error) error {
	ctx, cancel := context.WithTimeout(ctx, reportLimit)
	defer cancel()
	if reported, err := sc.isReported(ctx); reported || err != nil {
		return err
	}
	e := sc.engine
	m, err := sc.notice(cause)
	if err != nil {
		sc.logUntold(ctx, err)
		return nil
	}
	commit := &journal.Commit{Once: sc.once, Saga: &journal.Saga{Saga: new(wire.Saga), ID: sc.mark(), Ended: true}, IsFailure: true}
	if e.config.Store != nil {
		commit.Messages = []journal.Message{m}
	}
	if err := e.journal.Commit(ctx, commit); err != nil {
		return err
	}
	if mark, err := e.journal.Saga(ctx, sc.mark()); err != nil {
		return err
	} else if !mark.Ended {
		return errHasSucceeded
	}
	if e.config.Store == nil {
		e.unsent.Store(sc.once, m)
	}
	return sc.sendUnsent(ctx)
}

// isReported reports whether the command has failed for good. If so, its notice is on its way unless there is an error.
func (sc *sagaCommand) isReported(ctx context.Context) (bool, error) {
	mark, err := sc.engine.journal.Saga(ctx, sc.mark())
	if err != nil || !mark.Ended {
		return false, err
	}
	return true, sc.sendUnsent(ctx)
}

// sendUnsent is for an engine with no store. The outbox in memory would give up, and a crash would
// lose what it has, so the command stays with its carrier until its notice has been accepted.
func (sc *sagaCommand) sendUnsent(ctx context.Context) error {
	e := sc.engine
	kept, _ := e.unsent.Load(sc.once)
	m, ok := kept.(journal.Message)
	if !ok {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, reportLimit)
	defer cancel()
	err := actors.Publish(ctx, e.sys, m.Value, m.Options...)
	if err != nil {
		isGone := e.running.Err() != nil && !isCarried(sc.line) && !e.conn.IsClustered() // the saga ends with this process
		if !isGone && !errors.Is(err, actors.ErrTooLarge) {
			return err
		}
		sc.logUntold(ctx, err)
	}
	e.unsent.Delete(sc.once)
	return nil
}

func (sc *sagaCommand) logUntold(ctx context.Context, err error) {
	sc.engine.sys.Logger().Log(ctx, slog.LevelError, "mailroom: a saga cannot be told that its command has failed",
		"saga", sc.saga, "key", string(sc.key), "type", sc.line.name, "id", sc.id, "error", err)
}

// notice returns the message for the saga. It has the command as it came, with any fields
// that this build lacks, unless its carrier has another codec.
func (sc *sagaCommand) notice(cause error) (m journal.Message, err error) {
	remote := sc.engine.conn.Types().EncodeError(cause)
	n := notice{
		Key: sc.key, Context: sc.line.context, ID: sc.id, Command: sc.came.Body,
		Node: remote.Node, ErrorType: remote.Type, Error: remote.Text, Sentinels: remote.Sentinels,
	}
	if sc.came.ContentType != sc.line.codec.ContentType() {
		if sc.value == nil {
			return m, fmt.Errorf("it came as %q, and cannot be decoded", sc.came.ContentType)
		} else if n.Command, err = sc.line.codec.Marshal(sc.value); err != nil {
			return m, err
		}
	}
	id := uuid.NewSHA1(uuid.Nil, []byte(sc.mark())) // the same on every node, so that the saga knows a repeat
	m = journal.Message{Value: sc.line.newNotice(n), Options: []actors.SendOption{actors.ID(id.String()), actors.OnlyFor(failuresOf(sc.saga))}}
	if sc.engine.config.Store != nil || sc.came.ContentType != "" {
		_, err = sc.engine.conn.Encode(m.Value, true) // it may be too large
	}
	return m, err
}

// reportUnhandled comes before the dead letter of a command that has not reached its handler: one that
// cannot be decoded, has killed too many consumers, or has been given up by an outbox.
func (e *Engine) reportUnhandled(ctx context.Context, letter *actors.DeadLetter) error {
	sc := e.sagaCommandIn(letter)
	if sc == nil {
		return nil
	}
	if err := sc.report(ctx, letter.Err); !errors.Is(err, errHasSucceeded) {
		return err
	}
	return nil
}

// sagaCommandIn returns nil unless a letter is of such a command, and that names an instance.
func (e *Engine) sagaCommandIn(letter *actors.DeadLetter) *sagaCommand {
	saga, key, ok := instanceIn(letter.Headers)
	actor, came := letter.Actor, letter.Payload
	if !ok || letter.Attempts > 0 || came == nil {
		return nil
	}
	value, _ := letter.Message.(Message)
	aggregate := letter.Key
	if value != nil {
		aggregate = value.AggregateID()
	}
	for _, c := range e.members {
		for _, l := range slices.Concat(c.accepts, c.sends, e.defaults.sends) {
			if l.context+"."+l.route == actor && (l.name == came.Type || l.typ == reflect.TypeOf(value)) {
				once := onceFor(actor, l.name, aggregate, letter.Source, letter.ID)
				return &sagaCommand{engine: e, line: l, value: value, came: *came, id: letter.ID, once: once, saga: saga, key: key}
			}
		}
	}
	return nil
}

package router

import (
	"context"
	"errors"
	"log/slog"
	"reflect"

	"github.com/mailroom/mailroom/internal/deadletter"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// letterHost is the system as its dead letters see it.
type letterHost struct{ *System }

func (h letterHost) Services() (list []transport.Service) {
	for t := range h.attached.Range {
		if service, ok := t.(transport.Service); ok {
			list = append(list, service)
		}
	}
	return list
}

func (h letterHost) Unpark(actor, serial string) {
	if a, err := h.Find(actor); err == nil {
		a.Mailbox().Unpark(serial)
	}
}

func (h letterHost) Announce(l deadletter.DeadLetter) {
	for _, a := range h.Route(reflect.TypeOf(l)).Targets().Subscribers {
		if box, ok := a.Mailbox().(*mailbox.Mailbox[deadletter.DeadLetter]); ok {
			own := l
			own.Headers = message.HeadersOf(l.Headers).Map()
			if _, err := box.Post(own, &mailbox.Arrival{IsInside: true, NoWait: true}); err != nil && !errors.Is(err, sentinel.ErrStopped) {
				h.env.Log(slog.LevelWarn, "a subscriber missed a dead letter", "id", l.ID, "error", err)
			}
		}
	}
}

// Replay gives a letter to its actor here, unless it came by a transport. It then goes back
// through that, unless it is parked here, and so must go ahead of its key.
func (h letterHost) Replay(ctx context.Context, l *deadletter.DeadLetter, resend func(context.Context) error) error {
	a, err := h.Find(l.Actor)
	if l.To == nil || l.Parked && err == nil {
		isTaken := true
		if err == nil {
			isTaken, err = a.replay(ctx, l)
		}
		if isTaken {
			return err
		}
	}
	if resend != nil {
		return resend(ctx)
	}
	return h.replayVia(ctx, l)
}

func (s *System) reopen(l *deadletter.DeadLetter, find func(string) (*registry.Wire, error)) (any, *message.Meta, error) {
	msg, received, err := s.letters.Reopen(l, find)
	meta := s.withEnvelope(nil, l.ID, &transport.Message{Source: l.Source, Sender: l.Sender, Headers: message.HeadersOf(l.Headers)}).WithKey(l.Key)
	if received != nil {
		meta = meta.WithOrigin(received, nil)
	}
	return msg, meta, err
}

func (a *Actor) replay(ctx context.Context, l *deadletter.DeadLetter) (isTaken bool, err error) {
	msg, meta, err := a.System().reopen(l, a.findType)
	if err != nil {
		return true, err
	}
	arrival := mailbox.Arrival{From: a.System().handlerOf(ctx), Meta: meta, Ticket: new(mailbox.Ticket), Priority: l.Priority}
	if a.kind == Entities {
		arrival.Ticket.Key = l.Key // a timer's message has no key of its own
	}
	return a.Mailbox().Replay(ctx, l.Serial, msg, arrival, l.To != nil)
}

// outboxActor has the letters of messages that have gone nowhere yet.
const outboxActor = "outbox"

// replayVia sends a letter to its address again.
func (s *System) replayVia(ctx context.Context, l *deadletter.DeadLetter) error {
	msg, meta, err := s.reopen(l, s.types.Find)
	if err != nil {
		return err
	}
	send, err := s.resend(msg, meta, *l.To, l.Priority)
	if err != nil {
		return err
	}
	send.From, send.address.isRepeat, send.address.isCopied = s.handlerOf(ctx), true, l.Actor == outboxActor && l.To.Name == ""
	if l.To.Kind == transport.Actor && s.IsClustered() {
		send.via = s.clusterTransport()
	}
	var local []*Actor
	if l.To.Name == "" || l.Actor == outboxActor {
		local = send.localFor(l.To.Kind)
	}
	return send.again(ctx, *l.To, local, msg)
}

// DeadLetter records a message that a transport had accepted, and cannot deliver. Its replay goes to the same address.
func (s *System) DeadLetter(to transport.Address, m *transport.Message, cause error) {
	if m.Value == nil {
		if err := guard.Isolate(func() (err error) { m.Value, err = s.types.Decode(&m.Payload); return err }); err != nil {
			m.Value = m.Payload
		}
	}
	meta := s.keptMeta(m)
	meta = meta.WithHeaders(s.propagator.Inject(meta, true)) // a letter keeps its trace there
	letters := []deadletter.DeadLetter{deadletter.New(to.Name, message.Undelivered{Message: m.Value, Meta: meta, Priority: m.Priority, Err: s.localError(cause)})}
	l := &letters[0]
	l.To = &to
	s.letters.Put(letters, true)
	s.env.Log(slog.LevelError, "dead letter", "actor", to.Name, "node", to.Node, "id", l.ID, "error", l.Err)
	s.tree.Root.Report(func(r *process.StopResult) { r.Letters = append(r.Letters, *l) })
	s.letters.Announce(letters)
}

// localError returns an error that a transport has got, as this system's users know it.
func (s *System) localError(err error) error {
	if remote, ok := err.(*transport.RemoteError); ok { //nolint:errorlint // as the transport got it
		return s.types.DecodeError(remote)
	}
	return err
}

package router

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/mailroom/mailroom/internal/inspect"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

// This is what an outbox, a future or a schedule needs in order to keep a message, and send it later.

// Prepare takes a send through the interceptors and its options, and gives keep the result in place
// of sending it. The message has an envelope, its Value and its wire name, but no body yet; see [System.Encode].
// to has only its Node, Name and Topic. via is the carrier that the type is registered with, if any.
func (s *System) Prepare(ctx context.Context, msg any, opts []SendOption, keep Keep) error {
	if Intercepts[any](s) {
		return s.Intercept(ctx, "keep", msg, opts, func(ctx context.Context, msg any, opts []SendOption) error { return s.prepare(ctx, msg, opts, keep) })
	}
	return s.prepare(ctx, msg, opts, keep)
}

// Keep takes a message in place of its being sent.
type Keep = func(ctx context.Context, m transport.Message, to transport.Address, via transport.Transport) error

func (s *System) prepare(ctx context.Context, msg any, opts []SendOption, keep Keep) (err error) {
	var send sending
	if err = send.begin(ctx, s, opts); err != nil {
		return err
	} else if send.route, err = routeOf(s, msg); err != nil {
		return err
	} else if err = send.findKey(send.route.Targets().Handlers, msg); err != nil {
		return err
	} else if err = send.findFlowKey(nil, msg); err != nil {
		return err
	}
	to := transport.Address{Node: send.address.node, Name: send.address.only, Topic: send.address.topic}
	if settings := send.route.Settings(); settings != nil && settings.Via != nil {
		send.via = settings.Via
	}
	send.address.node, send.address.isCopied = "", true // its node may be known by the time that it is sent
	if err := send.checkAddress(); err != nil {
		return err
	}
	var m transport.Message
	send.value, send.serial, send.payload.Type = msg, s.serial.Add(1), send.route.Wire().Name
	send.fill(ctx, &m, true)
	return keep(ctx, m, to, send.via)
}

// Describe returns what options say about a message: its GivenID, Key, Headers, Priority and Want.
func (s *System) Describe(opts []SendOption) (m transport.Message, err error) {
	var send sending
	err = send.begin(context.Background(), s, opts)
	m.Priority, m.Want = send.Priority, send.want
	m.GivenID, m.Key, m.Headers = send.Meta.Envelope().ID, send.Meta.Key(), send.Meta.Headers()
	return m, err
}

// Encode encodes a value. With registered, it refuses a type that has no wire name of its own.
func (s *System) Encode(value any, registered bool) (transport.Payload, error) {
	if raw, ok := value.(transport.Payload); ok {
		return raw, nil
	}
	rt, err := routeOf(s, value)
	if err != nil {
		return transport.Payload{}, err
	} else if registered && rt.Settings() == nil {
		return transport.Payload{}, sentinel.Invalidf("%v needs a wire name to be stored; call actors.Register first", rt.Go)
	}
	return rt.Wire().Encode(value, nil, s.types.MaxSize, nil)
}

// DecodeReply decodes a reply as the type that was asked for.
func DecodeReply[R any](s *System, p *transport.Payload) (zero R, err error) {
	want := reflect.TypeFor[R]()
	t := s.Route(want).Type
	if want.Kind() == reflect.Interface {
		raw, isRaw := any(*p).(R)
		switch t = s.types.Named(p.Type); {
		case p.Type == "":
			return zero, nil // the handler's own nil
		case t == nil && isRaw && want == reflect.TypeFor[inspect.AnyReply]():
			return raw, nil
		case t == nil || !t.Go.Implements(want):
			return zero, fmt.Errorf("%w: the reply is a %s, which is not registered here as a %v", sentinel.ErrNoReply, p.Type, want)
		}
	}
	if !t.Wire().IsNamed(p.Type) && (p.Type != "" || len(p.Body) == 0) {
		return zero, fmt.Errorf("%w: the reply is a %s, not a %s", sentinel.ErrNoReply, p.Type, t.Wire().Name)
	}
	value, err := t.Wire().Decode(p)
	reply, _ := value.(R)
	return reply, err
}

// keptMeta returns that of a message which a transport has kept.
func (s *System) keptMeta(m *transport.Message) *message.Meta {
	meta := s.withEnvelope(nil, m.ID(), m).WithKey(m.Key)
	if m.ContentType != "" && m.Value != nil {
		meta = meta.WithOrigin(&registry.Received{Payload: m.Payload, Wire: s.types.WireOf(m.Value)}, nil)
	}
	return meta
}

func (s *System) resend(msg any, meta *message.Meta, to transport.Address, priority int) (sending, error) {
	rt, err := routeOf(s, msg)
	if err != nil {
		return sending{}, err
	}
	send := sending{Arrival: mailbox.Arrival{Meta: meta, Priority: priority}, sys: s, route: rt, via: rt.Transport()}
	send.address = address{node: to.Node, topic: to.Topic, insists: true, isResent: true}
	if to.Kind != transport.Handler {
		send.address.only, send.address.endpoint = to.Name, to.Kind
	}
	return send, nil
}

func (s *sending) localFor(kind transport.Kind) []*Actor {
	if kind == transport.Handler {
		return s.route.Targets().Handlers
	}
	return s.route.Targets().Subscribers
}

// again sends a message that has been kept.
func (s *sending) again(ctx context.Context, to transport.Address, local []*Actor, msg any) error {
	if to.Kind != transport.Handler {
		awaited, err := publish(ctx, s, local, msg, nil)
		return errors.Join(err, s.confirm(ctx, awaited))
	}
	s.address.isCopied = false
	var only *Actor
	if s.via == nil && len(local) == 1 {
		only = local[0]
	}
	return sendToOne(ctx, s, only, msg, new(leg))
}

// Audience returns in how many places a message would arrive if it were published now.
func (s *System) Audience(msg any) int {
	send, err := s.resend(msg, nil, transport.Address{}, 0)
	if err != nil || send.findKey(nil, msg) != nil {
		return 0 // a send will say what is wrong
	}
	local, legs, _, _ := send.findPlaces(transport.Subscription, send.localFor(transport.Subscription), nil)
	giveUp(legs)
	return len(local) + len(legs)
}

// Delivery is a message that is kept in memory, and so was never encoded.
type Delivery struct {
	transport.Message // of which only the envelope, the Value, Attempts and Retry count
	Sink              message.Sink
	// Lease ends when the caller revokes the message. It is then taken out of the mailbox, or its
	// handler is cancelled and its result ignored. Its Sink is not told, unless it was a duplicate.
	Lease context.Context
}

// Call gives this process's handler a message. It waits for room under any overflow rule. The sink
// gets the handler's error, which is then no dead letter; if Call fails, it is never told anything.
func (s *System) Call(ctx context.Context, d Delivery) error {
	handler, err := s.Handler(d.Value)
	if err != nil {
		return err
	}
	t := &mailbox.Ticket{
		Sink: d.Sink, Carried: &mailbox.Carried{IsAwaited: true, IsRevocable: true},
		History: &supervisor.History{Attempts: d.Attempts, DefaultAttempts: d.Retry.Attempts, DefaultWait: d.Retry.Wait},
	}
	ended, end := context.WithCancel(context.Background())
	t.Watcher = endWatcher(end)
	a := mailbox.Arrival{Meta: s.withEnvelope(nil, d.ID(), &d.Message).WithKey(d.Key), Ticket: t, Priority: d.Priority}
	switch err := post(ctx, handler.Mailbox(), d.Value, a); {
	case errors.Is(err, mailbox.ErrRemembered):
		handler.Mailbox().TurnAway(d.Value, a, err)
	case err != nil:
		return err
	default:
		unhook := context.AfterFunc(d.Lease, t.Revoke)
		context.AfterFunc(ended, func() { unhook() })
	}
	return nil
}

// endWatcher is a mailbox.Watcher that only calls a function as its message ends.
type endWatcher func()

func (end endWatcher) Ended()                     { end() }
func (endWatcher) Move(message.Undelivered) error { return nil } // its sink is told to release it

// Handler returns this process's handler of a message.
func (s *System) Handler(msg any) (*Actor, error) {
	rt, err := routeOf(s, msg)
	if err != nil {
		return nil, err
	}
	handlers := rt.Targets().Handlers
	if len(handlers) != 1 {
		return nil, rt.errHandlers(handlers)
	}
	return handlers[0], nil
}

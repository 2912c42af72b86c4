package router

import (
	"context"
	"fmt"
	"reflect"
	"sync"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// Where other processes could run the same Entities, a transport decides which owns a key.
// This file makes every way in go by that transport.

// isShared reports whether it is an Entities whose keys a transport gives out.
func (a *Actor) isShared() bool { return a.kind == Entities && len(a.endpoints().routed) > 0 }

// checkCommand refuses a type that would reach an entity without asking who owns it.
func (a *Actor) checkCommand(rt *Route) error {
	e := a.endpoints()
	if e.routed[rt.Wire().Name] == nil && (len(e.routed) > 0 || len(e.listeners) > 0 && rt.Transport() != nil) {
		return sentinel.Invalidf("other nodes may own the keys of %q, and a %v cannot reach them; Register it as its other commands are", a.Name(), rt.Go)
	}
	return nil
}

// entityKey returns the key of a message for Entities. It must be the one by which other nodes would route it.
func (a *Actor) entityKey(w *registry.Wire, msg any) (string, error) {
	key, err := a.Mailbox().EntityKey(msg)
	registered := key
	if err == nil && w.Settings != nil && w.Settings.Key != nil && a.isRouted(w) {
		err = guard.Call(func() error { registered = w.Settings.Key(msg); return nil })
	}
	if err != nil {
		return "", fmt.Errorf("mailroom: the key function of %v failed: %w", w.Go, err)
	} else if registered != key {
		return "", sentinel.Invalidf("the registered Key of a %v is %q, but %q takes it for the entity %q; give both the same function", w.Go, registered, a.Name(), key)
	}
	return key, nil
}

// onlyAsOwner goes around the handler of Entities. A message that no transport has let in, such as
// a replay, or one that was accepted before the system joined a cluster, is sent on by its type's route.
func onlyAsOwner[T any](a *Actor, h func(context.Context, T) error) func(context.Context, T) error {
	return func(ctx context.Context, msg T) error {
		if a.exposure.Load() == nil {
			return h(ctx, msg)
		}
		c := message.From(ctx)
		if c.Meta.Lease() == nil && a.isStray(c) {
			if isDone, err := a.sendOn(c, msg); isDone {
				return err
			}
		}
		err := h(ctx, msg)
		if err == message.ErrMoved && !hasWayBack(c) { //nolint:errorlint // our own mark
			_, err = a.sendOn(c, msg)
		}
		return err
	}
}

// hasWayBack reports whether c's message has a carrier or a sender's window to go back to. A replay may not.
func hasWayBack(c *message.Context) bool {
	t := mailbox.TicketOf(c)
	return c.Meta.Sink() != nil || c.WaiterValues() != nil || t != nil && (t.Sink != nil || t.Watcher != nil)
}

func (a *Actor) isStray(c *message.Context) bool {
	t := mailbox.TicketOf(c)
	return a.isShared() && (t == nil || t.Owner == nil) && !c.Meta.IsKept()
}

// sendOn reports false if somebody waits for the message, and it has turned out to be for here. c then has the lease.
func (a *Actor) sendOn(c *message.Context, msg any) (isDone bool, err error) {
	s, err := a.System().resend(msg, c.Meta, transport.Address{Kind: transport.Handler}, 0)
	if err == nil {
		err = a.checkCommand(s.route)
	}
	if err != nil {
		return true, err
	}
	s.address.isStray = true
	if t := mailbox.TicketOf(c); c.WaiterValues() == nil && (t == nil || t.Sink == nil) {
		if err = sendToOne(c, &s, a, msg, new(leg)); err == nil {
			err = message.ErrMoved
		}
		return true, err
	} else if _, isCarrier := s.via.(transport.Carrier); isCarrier { // it would come back behind itself
		return true, sentinel.Invalidf("the commands of %q go through a store or broker; send this one with Send or Request", a.Name())
	}
	s.want, s.key, s.address.isStray = transport.AnyReply, c.Key.Name, false
	if places, _ := s.via.Route(s.addressFor(transport.Handler, a)); len(places) == 1 && places[0].Stay != nil {
		c.Meta = c.Meta.WithLease(places[0].Stay.Lease())
		places[0].Stay.End()
		return false, nil
	}
	if err = sendToOne(c, &s, a, msg, new(leg)); err != nil || s.replied == nil {
		return true, err
	}
	reply, err := a.System().types.Decode(s.replied)
	if err != nil { // it is of a type that this process has never used, and its asker may know better
		reply = *s.replied
	}
	return true, message.SetReply(c, reply, true)
}

// stay is a message in a mailbox of this process that a transport chose. If its key moves before it
// starts, it goes to the transport's queue, and a sender that waits for it goes on waiting there.
type stay struct {
	transport.Stay
	ticket mailbox.Ticket // if its sender does not wait
	route  *Route

	mu      sync.Mutex
	asked   *asked // nil unless its sender is waiting
	sending transport.Sending
}

// asked is what a waiting sender has asked for.
type asked struct {
	ctx   context.Context
	want  transport.Want
	reply reflect.Type
}

func newStay(s transport.Stay) *stay {
	if s == nil {
		return nil
	}
	return &stay{Stay: s}
}

func (st *stay) watch(ctx context.Context, s *sending) {
	st.route = s.route
	if s.Ticket == nil {
		s.Ticket = &st.ticket
	} else {
		st.asked = &asked{ctx, s.want, s.reply}
	}
	s.Ticket.Watcher = st
}

// Ended implements mailbox.Watcher.
func (st *stay) Ended() { st.End() }

// Move implements mailbox.Watcher.
func (st *stay) Move(u message.Undelivered) (err error) {
	s := sending{Arrival: mailbox.Arrival{Meta: u.Meta, Priority: u.Priority}, sys: st.route.sys, route: st.route, key: u.Key}
	s.value, s.serial = u.Message, s.sys.serial.Add(1)
	if s.payload, err = s.route.Wire().Encode(u.Message, registry.ReceivedOf(u.Meta), s.roomForBody(), nil); err != nil {
		return err
	}
	st.mu.Lock()
	asked := st.asked
	st.mu.Unlock()
	ctx := context.Background()
	if asked != nil {
		ctx, s.want, s.reply = asked.ctx, asked.want, asked.reply
	}
	var m transport.Message
	s.fill(ctx, &m, false)
	m.Redelivered = true // its handler may have been cancelled

	st.mu.Lock()
	defer st.mu.Unlock()
	if st.asked == nil && m.Want == transport.Reply {
		return nil // a request dies with its waiter
	} else if st.asked == nil {
		m.Want = transport.Nothing
	}
	st.sending, err = st.Stay.Move(m)
	return err
}

// followMove is called once a sender's wait in the mailbox has ended, for any reason.
func (st *stay) followMove(s *sending, l *leg) {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.asked = nil
	if st.sending != nil {
		*l, s.acceptedAt = leg{sending: st.sending}, s.sys.env.Clock.Now()
	}
}

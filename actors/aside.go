package actors

import (
	"context"
	"errors"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/supervisor"
)

// Stash sets aside the message that a stateful actor is handling, once Receive has returned nil.
//
// The message is still pending: its sender goes on waiting, it takes room, and it keeps an entity from idling.
// A restart does an [Unstash]. At a stop it goes back to the node that sent it, or becomes a dead letter.
//
// The error matches [ErrMailboxFull] if the stash would leave no room for the message that ends the wait,
// and errors.ErrUnsupported for a message from a store or broker.
func Stash(ctx context.Context) error {
	c, a, err := statefulActorOf(ctx, "Stash")
	if err != nil {
		return err
	}
	return permanentIfUnsupported(a.Mailbox().Stash(c, a.Spec().Process.MaxEntities))
}

// Unstash puts the messages that this actor or entity has stashed back at the front
// of its mailbox, in order. In a mailbox with Priorities, each goes to the front of its level.
func Unstash(ctx context.Context) error {
	c, a, err := statefulActorOf(ctx, "Unstash")
	if err != nil {
		return err
	} else if !c.IsRunning() {
		return sentinel.Invalidf("Unstash: the handler that was given this context has returned; send the actor a message instead")
	}
	a.Mailbox().Unstash(c.Key)
	return nil
}

// permanentIfUnsupported keeps a store or broker from retrying what can never work.
func permanentIfUnsupported(err error) error {
	if errors.Is(err, errors.ErrUnsupported) {
		return supervisor.Permanent(err)
	}
	return err
}

func statefulActorOf(ctx context.Context, call string) (*message.Context, *router.Actor, error) {
	c, a, err := actorOf(ctx, call)
	if err == nil && !a.Spec().Mailbox.IsStateful {
		err = sentinel.Invalidf("%s: %q is a %v, which has no state to wait for; use Spawn or Entities", call, a.Name(), a.Kind())
	}
	return c, a, err
}

func actorOf(ctx context.Context, call string) (*message.Context, *router.Actor, error) {
	self := Self(ctx)
	in, err := self.incarnation(call)
	if err != nil {
		return nil, nil, err
	}
	a := router.Of(in.Process())
	if a.Spec().IsDurable {
		return nil, nil, supervisor.Permanent(sentinel.Unsupportedf("%s: a durable entity commits each command as it returns; keep what is needed in its state, and answer with a message", call))
	}
	return self.context, a, nil
}

// DeferReply lets an actor go on to its next message, and answer this one later, from any goroutine. It takes
// effect once the handler has returned nil, and ctx then lives until the message ends. Only the first answer counts.
//
// The message is pending until it is answered, its asker gives up, or the actor stops. An error goes to the
// asker, or makes a dead letter if nobody waits; the supervisor does not see it. The goroutine must not touch the actor's state.
//
// For a message from a store or broker, the error matches errors.ErrUnsupported.
func DeferReply[R any](ctx context.Context) (answer func(R, error), err error) {
	c, a, err := actorOf(ctx, "DeferReply")
	switch {
	case err != nil:
		return nil, err
	case !a.Spec().Mailbox.GivesReplies:
		return nil, sentinel.Invalidf("DeferReply: %q is a %v, which gives no replies; use Respond, Spawn or Entities", a.Name(), a.Kind())
	case c.HasReplied():
		return nil, sentinel.Invalidf("DeferReply: actor %q has replied already", c.Actor.Name())
	}
	give, err := a.Mailbox().DeferReply(c)
	if err != nil {
		return nil, permanentIfUnsupported(err)
	}
	return func(value R, err error) { give(message.NewReply(value), guard.Checked(err)) }, nil
}

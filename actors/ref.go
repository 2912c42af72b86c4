package actors

import (
	"context"
	"reflect"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Ref is the address of an actor that takes messages of type T. It stays valid
// through restarts.
type Ref[T any] router.Actor

func (r *Ref[T]) actor() *router.Actor { return (*router.Actor)(r) }

// refTo returns the Ref of an actor, if it takes a T.
func refTo[T any](a *router.Actor) (*Ref[T], error) {
	if a.Type() != reflect.TypeFor[T]() {
		return nil, sentinel.Invalidf("%q takes %v, not %v", a.Name(), a.Type(), reflect.TypeFor[T]())
	}
	return (*Ref[T])(a), nil
}

// Lookup returns a Ref to the actor that was spawned as [Exposed], under this
// name, on this node. An unknown node is [ErrUnknownNode], and an unknown name
// [ErrNoHandler]. Keep the Ref: the system tracks it until that actor is gone.
//
// It can be told, asked and watched, and Done and Err work. If its node is lost
// it ends with [ErrNodeLost]; look it up again then. If this node leaves, it ends
// with [ErrStopped]. Only its own node can stop, pause or inspect it.
func Lookup[T any](s *System, node, name string) (*Ref[T], error) {
	a, err := router.Lookup[T](s.core(), node, name)
	if err != nil {
		return nil, err
	}
	return refTo[T](a)
}

// Name returns the actor's name, after those of its parents and a slash.
func (r *Ref[T]) Name() string { return r.actor().Name() }

// Stop is [System.Shutdown] for one actor and its children. It frees the name,
// and ends a subscription. Only the actor's own handlers, and its children's,
// can send to it while it drains.
func (r *Ref[T]) Stop(ctx context.Context) error {
	if r.actor().IsRemote() {
		return sentinel.Invalidf("%q is on another node, which alone can stop it", r.Name())
	}
	return stop(ctx, r.actor().Process())
}

// Done returns a channel that is closed once the actor has stopped.
func (r *Ref[T]) Done() <-chan struct{} { return r.actor().Process().Done() }

// Err returns the failure for which a supervisor stopped the actor, or that ended a listener, or nil.
func (r *Ref[T]) Err() error { return r.actor().Process().Err() }

// Pause keeps messages from starting. Those that are running finish, and new
// ones are still accepted.
func (r *Ref[T]) Pause() { r.actor().Process().SetPaused(true) }

// Resume undoes Pause and [Paused].
func (r *Ref[T]) Resume() { r.actor().Process().SetPaused(false) }

// Stats returns the actor's ledger, which balances at every moment.
func (r *Ref[T]) Stats() Stats { return Stats(r.actor().Mailbox().Ledger()) }

// PID returns the actor's protoactor address. A plain protoactor actor can send
// it a T, request a reply, and watch it. Stop and Poison both drain it. A listener has none.
//
// A protoactor send can neither wait nor fail, so a message of the wrong type,
// or one that finds the mailbox full or draining, becomes a dead letter. A
// requester then gets an actor.DeadLetterResponse, as it does for a failure.
func (r *Ref[T]) PID() *actor.PID { return r.actor().Process().PID() }

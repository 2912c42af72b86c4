package router

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// Actor joins a process and its mailbox to the routes.
type Actor struct {
	process    process.Process
	kind       Kind
	spec       *Spec
	definition process.Definition
	route      *Route // of its own type, which may be an interface
	self       [1]*Actor
	entities   *process.EntitySet
	exposure   atomic.Pointer[exposure]
	remote     *remote   // if it only stands for an actor of another node
	listener   *listener // if it is one
}

// Of returns the Actor of a process, or of its Entities. It is nil for the root.
func Of(p *process.Process) *Actor {
	a, _ := p.Definition().Receiver.(*Actor)
	return a
}

// Name returns the path from the root.
func (a *Actor) Name() string { return a.definition.Name }

// Kind says which call made it.
func (a *Actor) Kind() Kind { return a.kind }

// Spec returns its settings.
func (a *Actor) Spec() *Spec { return a.spec }

// Process returns the actor's.
func (a *Actor) Process() *process.Process { return &a.process }

// Mailbox returns the actor's.
func (a *Actor) Mailbox() mailbox.Untyped { return a.definition.Mailbox }

// Type returns that of its messages.
func (a *Actor) Type() reflect.Type { return a.route.Go }

// System returns the one that it is in.
func (a *Actor) System() *System { return a.route.sys }

// IsRemote reports whether it stands for an actor of another node.
func (a *Actor) IsRemote() bool { return a.remote != nil }

// Code is what an actor does. It has Handle or HandleBatch.
type Code[T any] struct {
	Handle       func(context.Context, T) error
	HandleBatch  func(context.Context, []T) error
	Create       func(context.Context) (any, error)         // of a spawned actor
	CreateEntity func(context.Context, string) (any, error) // of Entities
}

// Start makes an actor below parent, or at the top if that is nil, and returns once it can be reached.
func Start[T any](s *System, parent *message.Context, name string, kind Kind, code Code[T], opts []ActorOption) (*Actor, error) {
	above, err := s.tree.Top()
	if parent != nil {
		above, err = process.Of(parent), nil
		name = above.Name() + "/" + name
	}
	sp, specErr := specOf[T](s, name, kind, opts)
	if err := cmp.Or(specErr, err); err != nil {
		return nil, err
	}
	a, err := newActor(s, name, kind, sp, code)
	if err == nil {
		err = a.checkExposure()
	}
	switch {
	case err != nil:
	case kind == Spawned:
		err = a.process.Spawn(above, parent)
	default:
		if err = a.route.add(a, func() error { return a.process.Open(above) }); err == nil {
			a.process.StartPolls()
		}
	}
	if err != nil {
		return nil, err
	}
	if err := a.expose(context.Background()); err != nil {
		a.process.Discard()
		return nil, err
	}
	return a, nil
}

func specOf[T any](s *System, name string, kind Kind, opts []ActorOption) (*Spec, error) {
	overridden := ""
	for _, lookup := range s.config.Overrides {
		if more, source := lookup(name); len(more) > 0 {
			opts, overridden = slices.Concat(opts, more), overridden+", overridden at "+source
		}
	}
	if len(opts) == 0 && kind == Spawned {
		return s.defaults, nil
	}
	sp, err := newSpec[T](kind, opts)
	if err != nil {
		return nil, sentinel.Invalidf("actor %q%s: %w", name, overridden, err)
	}
	return sp, nil
}

// newActor returns one that is not yet in the tree.
func newActor[T any](s *System, name string, kind Kind, sp *Spec, code Code[T]) (a *Actor, err error) {
	a = &Actor{kind: kind, spec: sp, route: s.Route(reflect.TypeFor[T]())}
	a.self[0] = a
	def := &a.definition
	def.Name, def.Type, def.Settings, def.Create, def.Receiver = name, a.route.Go, &sp.Process, code.Create, a
	a.process.Init(s.tree, def)
	parts := mailbox.Parts[T]{Env: &s.env, Pools: &a.route.pools, Config: &sp.Mailbox, Supervisor: sp.Process.Supervisor, Owner: &a.process}
	if code.HandleBatch != nil {
		parts.HandleBatch, err = decorate(a, code.HandleBatch)
	} else if code.Handle != nil {
		parts.Handle, err = decorate(a, code.Handle)
	}
	if err != nil {
		return nil, err
	}
	if kind == Entities {
		a.entities = process.NewEntitySet(&a.process, code.CreateEntity)
		parts.Handle = onlyAsOwner(a, process.OnEntity(a.entities, parts.Handle))
	}
	def.Mailbox, err = mailbox.New(parts)
	return a, err
}

// decorate puts an actor's own stages, and the system's interceptors, around h.
func decorate[T any](a *Actor, h func(context.Context, T) error) (_ func(context.Context, T) error, err error) {
	interceptors := &a.System().config.Handlers
	isGuarded := a.kind.isStateful() && (a.spec.Stages != nil || interceptors.mayTake(reflect.TypeFor[T]()))
	if isGuarded {
		h = process.SoleOwner(h)
	}
	for _, untyped := range slices.Backward(a.spec.Stages) {
		stages, ok := untyped.(Stages[T])
		if !ok {
			return nil, sentinel.Invalidf("actor %q: WithStages: they are a %T, but the messages are %v", a.Name(), untyped, reflect.TypeFor[T]())
		}
		if h, err = applyStages(stages, h); err != nil {
			return nil, sentinel.Invalidf("actor %q: WithStages: %w", a.Name(), err)
		}
	}
	h = interceptHandler(interceptors, h)
	if isGuarded {
		h = process.RestartIfBroken(h)
	}
	return h, nil
}

// GroupName implements [process.Receiver].
func (a *Actor) GroupName() string {
	if a.kind == Spawned {
		return a.Type().String()
	}
	return a.Name()
}

// Ended implements [process.Receiver]. An actor that stops with the system stays on
// its route, so that the Publish of a late stop hook fails, and is not lost.
func (a *Actor) Ended() {
	if a.listener != nil {
		a.listener.end()
		return
	}
	a.stopSharing()
	if a.kind == Singleton {
		a.System().givenUp.set(a.Name(), a.process.Err())
	}
	if a.kind != Spawned {
		if !a.process.IsLeaving() {
			return
		}
		a.route.remove(a)
	}
	for _, l := range a.listeners() {
		var cause *transport.RemoteError
		if err := a.process.Err(); err != nil {
			cause = a.System().types.EncodeError(err)
		}
		l.Close(cause)
	}
}

// checkReply returns why the actor cannot give a reply of this type, or of any if it is nil.
func (a *Actor) checkReply(want reflect.Type) error {
	switch gives := a.spec.Reply; {
	case !a.spec.Mailbox.GivesReplies:
		return fmt.Errorf("%w: %q is a %s, which gives none; register it with Respond, or send with Confirm", sentinel.ErrNoReply, a.Name(), a.kind)
	case want == nil || gives == nil || gives == want || gives.Kind() == reflect.Interface || want.Kind() == reflect.Interface && gives.Implements(want):
		return nil
	default:
		return fmt.Errorf("%w: %q replies with %v, not %v", sentinel.ErrNoReply, a.Name(), gives, want)
	}
}

func (a *Actor) errNoReply() error {
	return fmt.Errorf("%w: %q was done with the message without calling Reply", sentinel.ErrNoReply, a.Name())
}

// Find returns the actor with this name. With none, the error is ErrNoHandler.
func (s *System) Find(name string) (*Actor, error) {
	if p := s.tree.Directory.Find(name); p != nil {
		return Of(p), nil
	}
	return nil, fmt.Errorf("%w: no actor is named %q now", sentinel.ErrNoHandler, name)
}

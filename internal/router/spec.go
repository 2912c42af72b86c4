package router

import (
	"errors"
	"reflect"
	"slices"

	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// Kind says which call made an actor.
type Kind uint8

// The kinds of actor.
const (
	Spawned Kind = iota
	Entities
	Subscription
	Handler
	Responder
	Listener
	Singleton
)

func (k Kind) String() string {
	return [...]string{"actor", "entities", "subscription", "handler", "responder", "listener", "singleton"}[k]
}

func (k Kind) isStateful() bool { return k == Spawned || k == Entities }

// ActorOption is a setting of one actor.
type ActorOption func(*Spec)

// Spec is what an actor's options add up to. It does not change once the actor exists.
type Spec struct {
	Mailbox  mailbox.Config
	Process  process.Settings
	Policies []supervisor.Policy
	Stages   []any // each a Stages[T]

	IsOnEveryNode, IsLocal, IsExposed bool
	IsDurable                         bool // it is the Entities of package entity, which takes only its commands

	Topics   []string
	Only     []reflect.Type
	Prefetch int
	Code     string       // the full name of its function, or of its entities' type
	Reply    reflect.Type // of a Responder
}

// Require records a bad setting unless ok.
func (sp *Spec) Require(ok bool, format string, args ...any) { sp.Mailbox.Require(ok, format, args...) }

func (sp *Spec) passesOver(typ reflect.Type) bool {
	return sp.Only != nil && !slices.Contains(sp.Only, typ)
}

// newSpec applies the options of an actor for messages of type T, and returns every bad setting.
func newSpec[T any](kind Kind, opts []ActorOption) (*Spec, error) {
	sp, typ := &Spec{Mailbox: mailbox.NewConfig()}, reflect.TypeFor[T]()
	box := &sp.Mailbox
	for _, apply := range opts {
		sp.Require(apply != nil, "an option is nil")
		if apply != nil {
			apply(sp)
		}
	}
	box.IsStateful, box.GivesReplies, box.HasEntities = kind.isStateful(), kind.isStateful() || kind == Responder, kind == Entities
	var policyErr error
	sp.Process.Supervisor, policyErr = supervisor.New[T](sp.Policies...)
	require := sentinel.Require
	boxErr := mailbox.Check[T](box)
	if kind == Listener {
		return sp, errors.Join(boxErr, policyErr, sp.checkListener())
	}
	return sp, errors.Join(boxErr, policyErr,
		require(kind != Spawned || box.Workers == 0,
			"Concurrent or ConcurrentBy: a stateful actor's state has one owner; use Entities for one actor per key, or Subscribe"),
		require(kind != Responder || box.Remember == 0,
			"Distinct: a remembered key has no reply to give; use NoDuplicates"),
		require(kind == Subscription || !sp.IsOnEveryNode, "EveryNode: only a subscription can be on every node"),
		require(kind == Subscription || box.Filters == nil, "WhereHeader: only a subscription can pass a message over"),
		require(!sp.IsExposed || kind == Spawned && !sp.IsLocal, "Exposed: only a spawned actor that is not Local takes it"),
		require(sp.Only == nil || (kind == Subscription || sp.IsDurable) && typ.Kind() == reflect.Interface &&
			!slices.ContainsFunc(sp.Only, func(t reflect.Type) bool { return t != nil && !t.Implements(typ) }),
			"OnlyTypes: only a subscription to an interface that they implement takes it"),
		require(sp.Topics == nil || kind != Spawned && !sp.IsLocal, "FromTopics: no topic reaches a spawned or Local actor"),
		require(sp.Prefetch == 0 || sp.Prefetch >= box.BatchSize, "a batch of %d does not fit in Prefetch(%d)", box.BatchSize, sp.Prefetch),
		require(kind == Entities || sp.Process.IdleAfter == 0 && sp.Process.MaxEntities == 0, "IdleAfter and MaxEntities: only Entities takes them"),
	)
}

// Package router is the one path from a send to the mailboxes that it is for, in this
// process or through a cluster, store or broker; and the way in for what those bring.
//
// Its [System] is what an actors.System is made of. The packages beside actors that carry or keep
// messages convert one to the other: (*router.System)(sys).
package router

import (
	"cmp"
	"context"
	"log/slog"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"time"

	"github.com/asynkron/protoactor-go/actor"
	"github.com/google/uuid"
	"go.opentelemetry.io/otel/propagation"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/deadletter"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// Config is what a system's options add up to.
type Config struct {
	Name                       string // empty for one that is made up
	Logger                     *slog.Logger
	Grace, TimeLimit           time.Duration
	MaxActors, MaxMessageSize  int
	MaxLetters, MaxLetterBytes int
	LetterStore                deadletter.Store
	Propagator                 propagation.TextMapPropagator
	Protoactor                 *actor.ActorSystem
	Sends, Handlers            Interceptors
	Overrides                  []func(name string) (opts []ActorOption, source string)
}

// System holds a tree of actors, their routes and their dead letters.
type System struct {
	config     Config
	id         string
	env        mailbox.Env
	propagator message.Propagator
	types      registry.Registry
	letters    *deadletter.Box
	tree       *process.Tree
	routes     routes
	listening  listening
	defaults   *Spec // shared by the spawned actors that have no options

	cluster  atomic.Pointer[membership]
	attached sync.Map      // the stores and brokers that are in use, as keys
	starting sync.Mutex    // one broker at a time
	lookups  sync.Map      // lookupKey to *Actor
	serial   atomic.Uint64 // of the messages that have left
	buffers  sync.Pool     // of *[]byte, to encode into
	unrouted atomic.Int64

	placing sync.Mutex          // a singleton is started wholly before or after the system gets a cluster or store
	store   transport.Transport // that decides where singletons run, or nil
	givenUp givenUp
}

// New starts a system.
func New(c Config) (s *System, err error) {
	s = &System{config: c, id: uuid.NewString(), propagator: message.NewPropagator(c.Propagator)}
	s.env.Clock, s.env.Logger = clock.New(), c.Logger
	s.env.Labels = pprof.WithLabels(context.Background(), pprof.Labels("mailroom.system", s.id))
	s.types.Node, s.types.MaxSize = cmp.Or(c.Name, "node-"+s.id[:8]), c.MaxMessageSize
	s.letters = deadletter.NewBox(deadletter.Config{
		Env: &s.env, Types: &s.types, Host: letterHost{s}, Store: c.LetterStore, MaxCount: c.MaxLetters, MaxBytes: c.MaxLetterBytes,
	})
	if s.defaults, err = newSpec[any](Spawned, nil); err != nil {
		return nil, err
	}
	s.tree, err = process.NewTree(process.Config{
		Name: s.Name(), Env: &s.env, Letters: s.letters, Grace: c.Grace, MaxActors: c.MaxActors, Host: c.Protoactor,
	})
	return s, err
}

// Name returns the node's name.
func (s *System) Name() string { return s.types.Node }

// ID is different for every system ever started.
func (s *System) ID() string { return s.id }

// Tree returns its actors.
func (s *System) Tree() *process.Tree { return s.tree }

// Letters returns its dead letters.
func (s *System) Letters() *deadletter.Box { return s.letters }

// Types returns its types of message and error.
func (s *System) Types() *registry.Registry { return &s.types }

// Unrouted returns how many messages were published with no subscriber.
func (s *System) Unrouted() int64 { return s.unrouted.Load() }

// handlerOf returns the context of the handler behind ctx, if that is one of this system's.
func (s *System) handlerOf(ctx context.Context) *message.Context {
	return s.tree.Own(message.From(ctx))
}

// refuses reports whether Shutdown has begun, and this is no running handler.
func (s *System) refuses(from *message.Context) bool { return s.tree.IsClosing() && !from.IsRunning() }

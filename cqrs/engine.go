package cqrs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/journal"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// Config is the settings of an engine.
type Config struct {
	// Store, which must be the system's, keeps events, snapshots, sagas and checkpoints.
	// Without one they are in this process's memory.
	Store *durable.Store
	// OneNode promises that no other process runs this engine's aggregates and sagas. Without
	// a Store, it is needed in a cluster or on a broker, where each would have its own state.
	OneNode bool
	// Endpoints is for the routes that have none of their own. The default is the Store
	// if there is one, and otherwise memory or the cluster.
	Endpoints Resolver
	// Commands wrap each run of a command's handler, and Events each of a projection's
	// or saga's. The first is outermost.
	Commands, Events []Interceptor
}

// Interceptor wraps a handler. It can stop the call by not calling next.
type Interceptor func(ctx context.Context, call Call, next func(context.Context) error) error

// Call is one run of a handler.
type Call struct {
	Context    string // or the saga
	Projection string
	Messages   []Message // more than one only in a batch
}

func intercept(ctx context.Context, list []Interceptor, call Call, h func(context.Context) error) error {
	if len(list) == 0 {
		return guard.Checked(h(ctx))
	}
	return guard.Checked(list[0](ctx, call, func(ctx context.Context) error { return intercept(ctx, list[1:], call, h) }))
}

// ErrNotDeclared says that the map has no place for a command, event, aggregate or
// projection. It also matches actors.ErrInvalid.
var ErrNotDeclared = sentinel.Invalidf("not declared")

func notDeclaredf(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrNotDeclared, fmt.Errorf(format, args...))
}

var errUnsharedState = errors.New("its state is in this process's memory, and other nodes can take its messages; give the Config a Store, or set OneNode if no other runs it")

// Engine is a running map. It stops with its system.
type Engine struct {
	*model
	config    Config
	sys       *actors.System
	conn      *router.System
	journal   journal.Journal
	followers []*follower
	records   []*kindRecord
	timers    timers
	putBacks  putBacks
	unsent    sync.Map    // with no Store, the notice of each failed command that waits for it to be sent, by its Once
	ready     atomic.Bool // Start has finished, so followers no longer changes

	hasTimeouts bool // their type is registered

	running context.Context // ends as Shutdown begins
	stop    context.CancelFunc
	started []func(context.Context) error // each stops an actor
	paused  []func()                      // each resumes one, at the end of the start
}

// Start checks the whole map, and lists every problem that it has. If there is none,
// it registers the types, and starts the routes, projections and processes.
func Start(sys *actors.System, config Config, declarations ...Declaration) (*Engine, error) {
	if sys == nil {
		return nil, sentinel.Invalidf("cqrs: the system is nil")
	}
	e := &Engine{model: newModel(declarations), config: config, sys: sys, conn: (*router.System)(sys)}
	e.check(&config)
	e.require(!slices.ContainsFunc(slices.Concat(config.Commands, config.Events), func(i Interceptor) bool { return i == nil }), "an interceptor is nil")
	for _, c := range e.members {
		hasState := len(c.aggregates) > 0 || c.saga.state != nil
		shared := e.conn.IsClustered() || slices.ContainsFunc(slices.Concat(c.accepts, c.listens), isCarried)
		c.require(!hasState || !shared || config.Store != nil || config.OneNode, "%w", errUnsharedState)
		for _, p := range c.projections {
			c.require(!p.InTransaction || config.Store != nil, "projection %q is InTransaction, and there is no Store", p.name)
			c.require(!p.EveryNode || len(p.lines(false)) == 0, "projection %q is for EveryNode, so it can take only the events of this engine's aggregates", p.name)
		}
	}
	if len(e.problems) > 0 {
		return nil, sentinel.Invalidf("the map has %d problems:\n%w", len(e.problems), errors.Join(e.problems...))
	}
	e.running, e.stop = context.WithCancel(context.Background())
	if err := e.start(); err != nil {
		e.stop()
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		for _, stop := range slices.Backward(e.started) {
			err = errors.Join(err, stop(ctx))
		}
		return nil, err
	}
	return e, nil
}

func (e *Engine) start() (err error) {
	if e.config.Store != nil {
		e.journal, err = e.config.Store.Journal(e.sys)
	}
	if err == nil {
		err = e.sys.Extend(e.running, actors.Extension{Name: "cqrs", Drain: e.drain, Health: e.health})
	}
	if err == nil && e.config.Store == nil {
		e.journal, err = newMemory(e)
	}
	for _, t := range e.types {
		if err == nil {
			err = t.register(e.sys, e.typeOptions(t)...)
		}
		if err == nil {
			err = e.registerNotices(t)
		}
	}
	if err == nil {
		e.conn.Letters().Precede(e.reportUnhandled)
	}
	// These start paused, so nothing is sent or published before its receiver has recorded its type.
	for _, start := range []func(*member) error{e.startProjections, e.startSaga, e.startCommands} {
		for _, c := range e.members {
			if err == nil {
				err = start(c)
			}
		}
	}
	for _, c := range e.members {
		if err == nil {
			err = e.startProcesses(c)
		}
	}
	if err != nil {
		return err
	}
	e.ready.Store(true)
	for _, resume := range e.paused {
		resume()
	}
	for _, f := range e.followers {
		f.nudge(context.Background())
	}
	return nil
}

func (e *Engine) drain(context.Context) error {
	e.stop()
	e.timers.stopAll()
	return nil
}

// keep notes an actor, to be resumed once the start has succeeded, or stopped if it fails.
func keep[T any](e *Engine, ref *actors.Ref[T], err error) error {
	if err == nil {
		e.started = append(e.started, ref.Stop)
		e.paused = append(e.paused, ref.Resume)
	}
	return err
}

// routeOptions returns the settings of an actor that takes these lines, which share a route.
func (c *member) routeOptions(lines []*line) []actors.Option {
	route := c.routes[lines[0].route]
	behaviors := []mailbox.Behavior{mailbox.OrderedBy(Message.AggregateID), mailbox.Concurrent(cmp.Or(route.Concurrent, 1))}
	if route.Capacity > 0 {
		behaviors = append(behaviors, mailbox.Capacity(route.Capacity))
	}
	if route.Priorities > 1 {
		behaviors = append(behaviors, mailbox.Priorities(route.Priorities))
	}
	return append(c.model.listenOptions(lines), actors.WithMailbox(behaviors...), actors.Paused())
}

func (c *member) redelivery() supervisor.Policy {
	return supervisor.Retry(c.attempts, supervisor.Delays(c.wait))
}

func (e *Engine) startCommands(c *member) error {
	routes, lines := onRoute(c.accepts)
	for _, route := range routes {
		ref, err := actors.Subscribe(e.sys, c.name+"."+route, func(ctx context.Context, command Message) error {
			if e.isForAnotherRoute(ctx, lines[route], command) {
				return nil
			}
			handle := func() error {
				return e.leaveForAnotherBuild(ctx, e.work(ctx, c, command, command, e.config.Commands, func(ctx context.Context, s *Scope) error {
					return c.handlers[reflect.TypeOf(command)](ctx, s, command)
				}))
			}
			if sc := e.sagaCommandOf(ctx, c, command); sc != nil {
				return sc.run(ctx, handle)
			}
			return handle()
		}, append(c.routeOptions(lines[route]), actors.WithSupervisor(e.reportLastFailure(c), c.redelivery()))...)
		if err := keep(e, ref, err); err != nil {
			return err
		}
	}
	return nil
}

// Send sends a command to a context by the [DefaultRouting]. With actors.Confirm it
// waits until the command's effects are committed, or it has failed for good.
func (e *Engine) Send(ctx context.Context, to string, command Message, opts ...actors.SendOption) error {
	return (&Scope{engine: e, member: e.defaults}).Send(ctx, to, command, opts...)
}

// Scope returns a context's Scope, for code that is no handler. What it does takes effect at once.
func (e *Engine) Scope(context string) (*Scope, error) {
	if c := e.member(context); c != nil && c.role == roleContext {
		return &Scope{engine: e, member: c}, nil
	}
	return nil, notDeclaredf("this engine has no context %q", context)
}

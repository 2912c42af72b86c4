// Package entity has actors whose state is kept in a store, one for each key. A command's new state, its reply, the
// messages that it sends and the reminders that it sets commit together, or not at all.
//
//	type Wallet struct{ Cents int }
//
//	func (w *Wallet) Withdraw(ctx context.Context, c Withdraw) (Receipt, error) { ... }
//
//	err = actors.Register[Withdraw](sys, "withdraw", actors.Via(store), actors.Key(func(c Withdraw) string { return c.Owner }))
//	wallets, err := entity.Start(sys, entity.Config{Name: "wallet", Store: store}, entity.Respond((*Wallet).Withdraw))
//	receipt, err := actors.Request[Receipt](ctx, sys, Withdraw{"ann", 30}, actors.ID("t-1"))
//
// The commands of a key run one at a time, in order, on whichever node owns it. A handler holds no transaction or connection.
package entity

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/entitystore"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// Config is the settings of [Start]. It needs a Name and a Store.
type Config struct {
	// Name is the actor's, and that under which the states are stored. Keep it stable.
	Name  string
	Store *durable.Store
	// Options are those of actors.Entities, such as a mailbox or a supervisor. Stages are for messages of type any.
	Options []actors.Option

	// Revision numbers the shape of the state, from 0. Raise it for a change that is more than an added field.
	// A build never reads a state that has a higher one.
	Revision int
	// Upgrade turns an encoded state of one revision into that of the next. It is needed once Revision is above 0.
	Upgrade func(revision int, state []byte) ([]byte, error)
	// MaxStateSize limits an encoded state, in bytes. The default is 256 KiB, and the most is 16 MiB.
	MaxStateSize int
}

const maxRevision = 1000

// Command is one kind of message to an entity whose state is an S. [Handle] and [Respond] make one.
type Command[S any] struct {
	typ, reply reflect.Type
	run        func(*S, context.Context, any) error
}

// Handle makes a command of a method, such as (*Wallet).Deposit.
func Handle[S, C any](method func(*S, context.Context, C) error) Command[S] {
	c := Command[S]{typ: reflect.TypeFor[C]()}
	if method != nil {
		c.run = func(state *S, ctx context.Context, msg any) error { return method(state, ctx, msg.(C)) } //nolint:forcetypeassert // it is found by its type
	}
	return c
}

// Respond is [Handle] for a method that gives a reply. The asker gets that once it is committed.
func Respond[S, C, R any](method func(*S, context.Context, C) (R, error)) Command[S] {
	if method == nil {
		return Handle[S, C](nil)
	}
	c := Handle(func(state *S, ctx context.Context, msg C) error {
		reply, err := method(state, ctx, msg)
		if err != nil {
			return err
		}
		return actors.Reply(ctx, reply)
	})
	c.reply = reflect.TypeFor[R]()
	return c
}

// Set is the entities of one name, on all the nodes that share the store.
type Set[S any] struct {
	name     string
	store    entitystore.Store
	codec    codec[S]
	commands map[reflect.Type]Command[S]
	ref      *actors.Ref[commandOf[S]]
}

// commandOf is what the actor takes. It is a type of its own for each S, since a type has one handler.
type commandOf[S any] interface{}

// Start runs this node's share of a set of entities. Each command's type must be registered with actors.Via(cfg.Store) and
// actors.Key, and is then sent with actors.Send and actors.Request like any message. Its error lists every problem.
func Start[S any](sys *actors.System, cfg Config, commands ...Command[S]) (*Set[S], error) {
	if sys == nil || cfg.Store == nil {
		return nil, sentinel.Invalidf("entities %q: give a system, and a Config with a Store", cfg.Name)
	}
	s := &Set[S]{name: cfg.Name, commands: map[reflect.Type]Command[S]{}}
	var storeErr, codecErr error
	s.store, storeErr = cfg.Store.Entities(sys)
	s.codec, codecErr = newCodec[S](cfg)
	conn, own := (*router.System)(sys), reflect.TypeFor[commandOf[S]]()
	problems := []error{
		storeErr, codecErr, sentinel.Require(len(commands) > 0, "give at least one command"),
		sentinel.Require(cfg.Name != "", "give a Name"),
		sentinel.Require(!slices.ContainsFunc(conn.Route(own).Targets().Handlers, func(a *router.Actor) bool { return a.Type() == own }),
			"another set has the state %v; give each set a type of its own", reflect.TypeFor[S]()),
	}
	var types []reflect.Type
	for _, c := range commands {
		problems = append(problems, c.check(conn, cfg.Store), sentinel.Require(!slices.Contains(types, c.typ), "the command %v is given twice", c.typ))
		s.commands[c.typ], types = c, append(types, c.typ)
	}
	if err := errors.Join(problems...); err != nil {
		return nil, sentinel.Invalidf("entities %q: %w", cfg.Name, err)
	}

	_ = actors.RegisterError(sys, "mailroom.entity.unreadable", ErrUnreadable) // another set may have
	started, err := s.store.Keep(cfg.Name, cfg.Revision)
	if err != nil {
		return nil, err
	}
	defer started()
	s.ref, err = actors.Entities(sys, cfg.Name, func(msg commandOf[S]) string { return conn.Route(reflect.TypeOf(msg)).Settings().Key(msg) },
		func(_ context.Context, key string) (runner[S], error) { return runner[S]{s, key}, nil },
		append(slices.Clip(cfg.Options), func(sp *router.Spec) {
			sp.Require(!sp.IsLocal, "Local: a durable entity has one owner among all the nodes")
			sp.Require(sp.Mailbox.DedupKey == nil, "Distinct and NoDuplicates would drop a command that must run again; send it with actors.ID")
			for i, given := range sp.Stages {
				if stages, ok := given.(router.Stages[any]); ok && stages != nil {
					sp.Stages[i] = forCommands[S](stages)
				}
			}
			sp.IsDurable, sp.Only, sp.Code = true, types, fmt.Sprint(reflect.TypeFor[S]().PkgPath(), ".", reflect.TypeFor[S]().Name())
		})...)
	if err != nil {
		return nil, err
	}
	return s, nil
}

func forCommands[S any](stages router.Stages[any]) router.Stages[commandOf[S]] {
	return func(next func(context.Context, commandOf[S]) error) (func(context.Context, commandOf[S]) error, error) {
		h, err := stages(func(ctx context.Context, msg any) error { return next(ctx, msg) })
		if h == nil {
			return nil, err
		}
		return func(ctx context.Context, msg commandOf[S]) error { return h(ctx, msg) }, err
	}
}

func (c Command[S]) check(conn *router.System, store *durable.Store) error {
	if c.run == nil {
		return errors.New("a command has no method; make it with Handle or Respond")
	} else if c.typ.Kind() == reflect.Interface {
		return fmt.Errorf("the command %v is an interface; give each of its types", c.typ)
	}
	route := conn.Route(c.typ)
	settings := route.Settings()
	if settings == nil {
		return fmt.Errorf("the command %v is not registered; call actors.Register with Via(store) and Key first", c.typ)
	}
	problems := []error{
		sentinel.Require(settings.Via == transport.Carrier(store), "the command %v is not stored; register it with actors.Via and this store", c.typ),
		sentinel.Require(settings.Key != nil, "the command %v has no key; register it with actors.Key", c.typ),
	}
	for _, other := range route.Targets().Handlers {
		problems = append(problems, fmt.Errorf("the command %v has a handler already, %q", c.typ, other.Name()))
	}
	if c.reply != nil && c.reply.Kind() != reflect.Interface {
		problems = append(problems, conn.Route(c.reply).Wire().Lossy)
	}
	return errors.Join(problems...)
}

// Stop ends this node's share, once the commands that it has taken are committed. Other nodes take over its keys.
func (s *Set[S]) Stop(ctx context.Context) error { return s.ref.Stop(ctx) }

// Read returns an entity's committed state, from any node. found is false if no command has changed that from the zero S, or it has been deleted.
func (s *Set[S]) Read(ctx context.Context, key string) (state S, found bool, err error) {
	stored, err := s.store.Read(ctx, s.name, key)
	if err != nil || stored == nil || len(stored.Body) == 0 {
		return state, false, err
	}
	if _, err = s.codec.decode(stored, &state); err != nil {
		var zero S
		return zero, false, s.errAbout(key, err)
	}
	return state, true, nil
}

func (s *Set[S]) errAbout(key string, err error) error {
	return fmt.Errorf("the entity %q of %q: %w", key, s.name, err)
}

// Entry is an entity in a list. Err is set, in place of its State, if that cannot be read.
type Entry[S any] struct {
	Key   string
	State S
	Err   error
}

const maxPage = 1000

// List returns up to limit entities whose keys come after a key, in the order of their bytes. Begin with "", and go on from the
// last key of each page until one is empty. limit can be up to 1,000; 0 means 100.
func (s *Set[S]) List(ctx context.Context, after string, limit int) ([]Entry[S], error) {
	if limit < 0 || limit > maxPage {
		return nil, sentinel.Invalidf("List: give a limit of 0 to %d", maxPage)
	}
	limit = cmp.Or(limit, 100)
	page := make([]Entry[S], 0, limit)
	for len(page) < limit {
		wanted := limit - len(page)
		states, err := s.store.List(ctx, s.name, after, wanted)
		if err != nil {
			return nil, err
		}
		for i := range states {
			if after = states[i].Key; len(states[i].Body) > 0 { // or it has only reminders
				page = append(page, Entry[S]{Key: after})
				entry := &page[len(page)-1]
				if _, err := s.codec.decode(&states[i], &entry.State); err != nil {
					*entry = Entry[S]{Key: after, Err: s.errAbout(after, err)}
				}
			}
		}
		if len(states) < wanted {
			break
		}
	}
	return page, nil
}

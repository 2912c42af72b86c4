// Package durable keeps messages in a SQL database: stored mailboxes, futures,
// schedules, an outbox and dead letters, all on one queue.
//
//	store, err := sqlite.Open(ctx, "mail.db") // or postgres.Open
//	sys, err := actors.NewSystem(durable.WithStore(store))
//	err = actors.Register[Mail](sys, "mail", actors.Via(store))
//
// A send of a Mail now returns once it is committed, and its subscriptions and
// handlers do not change. Delivery is at least once; see [Transactional] for
// effects that happen exactly once.
package durable

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/inspect"
	"github.com/mailroom/mailroom/internal/router"
)

// Option is a setting of a store.
type Option func(*settings)

type settings struct {
	prefix      string
	lease       time.Duration
	dedupWindow time.Duration
	inboxWindow time.Duration
	connections int // 0 leaves the pool as it is
}

// Prefix sets how the names of the tables begin. The default is "mailroom_".
func Prefix(prefix string) Option { return func(s *settings) { s.prefix = prefix } }

// Lease sets how long after a node dies its messages and keys go to another. A live
// node renews its lease. The default is 15 s.
func Lease(d time.Duration) Option { return func(s *settings) { s.lease = d } }

// DedupWindow sets how long a message's actors.ID keeps another with the same
// out of the same queue, unless the first fails. The default is 24 hours.
func DedupWindow(d time.Duration) Option { return func(s *settings) { s.dedupWindow = d } }

// InboxWindow sets how long [Transactional] remembers the ID of a message that
// did not come from the store. The default is 7 days.
func InboxWindow(d time.Duration) Option { return func(s *settings) { s.inboxWindow = d } }

// Connections sets how many the pool may have, from 4. The default is 16. [Transactional]
// handlers can take all but a quarter of them, and never the last two.
func Connections(n int) Option { return func(s *settings) { s.connections = cmp.Or(n, -1) } }

var (
	// ErrUnavailable says that the database refused a write, or could not be reached.
	ErrUnavailable = errors.New("mailroom: the store is unavailable")
	// ErrNewerSchema says that a later version of this package has migrated the tables.
	ErrNewerSchema = errors.New("mailroom: the store's schema is newer than this program")
	// ErrLeaseLost says that a message has gone to another worker, or been cancelled.
	ErrLeaseLost = errors.New("mailroom: the lease on the message was lost")
)

func invalidf(format string, args ...any) error {
	return fmt.Errorf("%w: store: %w", actors.ErrInvalid, fmt.Errorf(format, args...))
}

func unavailable(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrUnavailable, err)
}

// Store is a database that one system keeps messages in. Several systems, each
// with a Store of its own, can share the database.
type Store struct {
	settings
	db          *sql.DB
	dialect     Dialect
	keeper      keeper
	waiters     waiters
	statements  sync.Map // as the dialect has them, by their text; the program's own bound it
	relay       *relay
	aliases     sync.Map // of each registered type, by its wire name
	subscribers sync.Map // the queues of each type that it has published, as last read
	entitySets  sync.Map // by name, while they start
	stalls      stalls
	attach      atomic.Pointer[attachment]
	turn        chan struct{} // to write, if the database has one writer
	handlers    chan struct{} // a place for each transaction that runs user code; nil if the pool has no limit

	ctx   context.Context // ends at Close
	stop  context.CancelFunc
	tasks sync.WaitGroup
	close sync.Once
}

type attachment struct {
	sys  *actors.System
	conn *router.System
}

var validPrefix = regexp.MustCompile(`^[a-z][a-z0-9_]{0,30}$`)

// Open creates or migrates the tables in db. Packages sqlite and postgres call it.
func Open(ctx context.Context, db *sql.DB, dialect Dialect, opts ...Option) (*Store, error) {
	s := &Store{db: db, dialect: dialect, turn: make(chan struct{}, 1), settings: settings{
		prefix: "mailroom_", lease: 15 * time.Second, dedupWindow: 24 * time.Hour, inboxWindow: 7 * 24 * time.Hour,
	}}
	for _, opt := range opts {
		if opt == nil {
			return nil, invalidf("an option is nil")
		}
		opt(&s.settings)
	}
	switch {
	case db == nil || dialect.Placeholder == nil:
		return nil, invalidf("give a database, and a Dialect with a Placeholder")
	case !validPrefix.MatchString(s.prefix):
		return nil, invalidf("Prefix(%q): give up to 31 lower-case letters, digits and underscores, a letter first", s.prefix)
	case s.lease < 100*time.Millisecond:
		return nil, invalidf("Lease(%v): give at least 100ms", s.lease)
	case s.dedupWindow <= 0 || s.inboxWindow <= 0:
		return nil, invalidf("DedupWindow and InboxWindow must be positive")
	case s.connections != 0 && s.connections < 4:
		return nil, invalidf("Connections: give at least 4")
	case s.connections > 0:
		db.SetMaxOpenConns(s.connections)
		db.SetMaxIdleConns(s.connections)
	}
	if most := db.Stats().MaxOpenConnections; most > 0 {
		s.handlers = make(chan struct{}, max(most-max(most/5, 2), 1))
	}
	if err := s.migrate(ctx); err != nil {
		return nil, err
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.relay = newRelay(s)
	s.keeper.init(s)
	s.waiters.store, s.waiters.wake, s.waiters.byTicket = s, make(chan struct{}, 1), map[string][]*waiter{}
	s.tasks.Go(s.waiters.run)
	s.tasks.Go(s.keeper.run)
	s.tasks.Go(s.keeper.checker.run)
	s.tasks.Go(s.keeper.watchSession)
	if dialect.Listen != nil {
		s.tasks.Go(s.listen)
	}
	return s, nil
}

// WithStore makes store the system's: its dead letters are kept there, its outbox
// is relayed, and types can be registered with actors.Via(store). Close the
// system before the store.
func WithStore(store *Store) actors.SystemOption {
	if store == nil {
		return nil // which NewSystem refuses
	}
	return actors.Options(actors.WithDeadLetterStore(letters{store}), actors.WithExtension(actors.Extension{
		Name: inspect.StoreName,
		Start: func(_ context.Context, sys *actors.System) error {
			if !store.attach.CompareAndSwap(nil, &attachment{sys, (*router.System)(sys)}) {
				return invalidf("it has a system already; open the database again for another")
			}
			if err := (*router.System)(sys).PlaceSingletonsBy(store); err != nil {
				return err
			}
			(*router.System)(sys).Attach(store)
			store.relay.start()
			return nil
		},
		Drain:   store.relay.drain,
		Close:   store.keeper.flush,
		Health:  func(ctx context.Context) error { return errors.Join(store.keeper.health(ctx), store.health(ctx)) },
		Inspect: store.inspect,
	}))
}

func (s *Store) system() (*attachment, error) {
	if a := s.attach.Load(); a != nil {
		return a, nil
	}
	return nil, invalidf("it has no system; give durable.WithStore to actors.NewSystem")
}

func (s *Store) checkSystem(sys *actors.System) error {
	if a := s.attach.Load(); a == nil || a.sys != sys {
		return invalidf("it is not this system's; give durable.WithStore to actors.NewSystem")
	}
	return nil
}

// DB returns the database, for your own tables and transactions.
func (s *Store) DB() *sql.DB { return s.db }

// Close ends the store's work, and calls its dialect's Close. That closes a database
// which package sqlite or postgres opened.
func (s *Store) Close() (err error) {
	s.close.Do(func() {
		s.stop()
		s.tasks.Wait()
		if s.dialect.Close != nil {
			err = s.dialect.Close()
		}
	})
	return err
}

func (s *Store) log(level slog.Level, msg string, args ...any) {
	logger := slog.Default()
	if a := s.attach.Load(); a != nil {
		logger = a.sys.Logger()
	}
	_ = guard.Isolate(func() error { logger.Log(s.ctx, level, "mailroom: "+msg, args...); return nil })
}

// listen hears of other processes' commits. While it cannot, polling stands in.
func (s *Store) listen() {
	for s.ctx.Err() == nil {
		_ = s.dialect.Listen(s.ctx, s.prefix+"wake", s.keeper.hear) // the keeper reports an outage
		select {
		case <-time.After(250 * time.Millisecond):
		case <-s.ctx.Done():
		}
	}
}

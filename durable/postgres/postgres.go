// Package postgres opens a store in PostgreSQL, which many nodes can share.
package postgres

import (
	"context"
	"crypto/rand"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/mailroom/mailroom/durable"
)

// Open connects with a URL or a "host=... dbname=..." string. It uses up to 16
// connections, or those of durable.Connections, and one more that listens. Behind a pooler
// such as PgBouncer, in any mode, it polls and does not listen.
func Open(ctx context.Context, connString string, opts ...durable.Option) (*durable.Store, error) {
	db, dialect, err := Connect(connString)
	if err != nil {
		return nil, err
	}
	store, err := durable.Open(ctx, db, dialect, opts...)
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return store, nil
}

// Connect returns what Open gives to durable.Open.
func Connect(connString string) (*sql.DB, durable.Dialect, error) {
	config, err := pgx.ParseConfig(connString) // its error hides the password
	if err != nil {
		return nil, durable.Dialect{}, fmt.Errorf("mailroom: %w", err)
	}
	self, client := rand.Text(), ""
	if config.RuntimeParams[nameSetting] == "" { // the user's own may be that of other nodes too
		client = "mailroom-" + self
		config.RuntimeParams[nameSetting] = client
	}
	s := &server{Connector: stdlib.GetConnector(*config), config: config, self: self}
	db := sql.OpenDB(s)
	db.SetMaxOpenConns(16)
	db.SetMaxIdleConns(16)
	db.SetConnMaxIdleTime(idleTime)
	const synced = `set_config('synchronous_commit', CASE current_setting('synchronous_commit') WHEN 'off' THEN 'on' ELSE current_setting('synchronous_commit') END, true)`
	const brief = `set_config('idle_in_transaction_session_timeout', '3s', true)`
	return db, durable.Dialect{
		Serial: "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", Bytes: "BYTEA",
		Placeholder: func(n int) string { return "$" + strconv.Itoa(n) },
		Begin:       begin,
		// A commit must be synced, a frozen node must not keep its locks,
		// and a queue's size changes too quickly for the planner's statistics.
		Settings: `SELECT ` + synced + `, ` + brief + `, set_config('enable_seqscan', 'off', true),
			set_config('enable_bitmapscan', 'off', true), set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_generic_plan', true)`,
		Sync:       synced + " || " + brief + " <> ''", // only the commit follows it
		Now:        "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
		Lock:       "SELECT pg_advisory_xact_lock(hashtext(?))",
		SkipLocked: "FOR UPDATE SKIP LOCKED",
		NoWait:     "SELECT set_config('lock_timeout', '10ms', true)",
		Client:     client,
		Evict:      `SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE ` + nameSetting + ` = ? AND xact_start IS NOT NULL`,
		Pipeline:   s.pipeline,
		// The store need not hear its own notices, but for those in a user's transaction, which has not committed yet.
		Notify: "SELECT pg_notify(?, CASE WHEN txid_current_if_assigned() IS NULL THEN '" + s.self + "' ELSE '' END)",
		Listen: s.listen,
		Close:  db.Close,
	}, nil
}

const nameSetting = "application_name"

const begin = "BEGIN ISOLATION LEVEL READ COMMITTED"

// idleTime is how long the pool keeps a connection that nothing uses.
const idleTime = 5 * time.Second

// server is one database, as one store reaches it. It is the pool's driver.Connector.
type server struct {
	driver.Connector
	config    *pgx.ConnConfig
	self      string // marks the notices of the store's own writers
	isPooled  atomic.Bool
	described sync.Map // behind a pooler, the store's statements by their text
}

// Connect prepares no statement behind a pooler, where the next transaction may have another session.
func (s *server) Connect(ctx context.Context) (driver.Conn, error) {
	if !s.isPooled.Load() {
		conn, err := s.Connector.Connect(ctx)
		if err != nil {
			return nil, err
		}
		if err = s.notePooler(ctx, conn.(*stdlib.Conn).Conn()); err == nil && !s.isPooled.Load() { //nolint:forcetypeassert // it is pgx's connector
			return conn, nil
		} else if _ = conn.Close(); err != nil {
			return nil, err
		}
	}
	config := s.config.Copy()
	if config.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement {
		config.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	return stdlib.GetConnector(*config).Connect(ctx)
}

// notePooler finds one by the process ID that it makes up for each client.
func (s *server) notePooler(ctx context.Context, conn *pgx.Conn) error {
	var pid int64
	err := conn.QueryRow(ctx, "SELECT pg_backend_pid()", pgx.QueryExecModeSimpleProtocol).Scan(&pid)
	if err == nil && pid != int64(conn.PgConn().PID()) {
		s.isPooled.Store(true)
	}
	return err
}

// listen does nothing behind a pooler, which would pass the notices to other clients.
func (s *server) listen(ctx context.Context, channel string, wake func()) error {
	if s.isPooled.Load() {
		<-ctx.Done()
		return ctx.Err()
	}
	conn, err := pgx.ConnectConfig(ctx, s.config)
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = conn.Close(ctx)
	}()
	notice := new(pgconn.Notification)
	for _, err = conn.Exec(ctx, "LISTEN "+pgx.Identifier{channel}.Sanitize()); err == nil; notice, err = conn.WaitForNotification(ctx) {
		if notice.Payload != s.self {
			wake()
		}
	}
	return err
}

// Tx lets durable.Publish and durable.Send take part in a pgx transaction.
func Tx(tx pgx.Tx) durable.Tx { return pgxTx{tx} }

type pgxTx struct{ tx pgx.Tx }

func (p pgxTx) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	tag, err := p.tx.Exec(ctx, query, args...)
	return driver.RowsAffected(tag.RowsAffected()), err
}

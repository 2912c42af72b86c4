package durable

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"reflect"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/scope"
	"github.com/mailroom/mailroom/supervisor"
)

// transaction is a handler's, as its context carries it.
type transaction struct {
	store *Store
	*sql.Tx
	hasSends atomic.Bool
}

func txOf(ctx context.Context, s *Store) *transaction {
	if t, ok := ctx.Value(scope.Private[transaction]{}).(*transaction); ok && t.store == s {
		return t
	}
	return nil
}

// Transactional returns a handler that runs h in a transaction of the store's
// database, so that its effects there happen exactly once for each message.
//
// For a message from the store, the transaction also settles it, and fails with
// [ErrLeaseLost] if another worker has it by then. For any other message with an
// ID, it records the ID and its source in the inbox, and h is not run for a repeat.
//
// Stored sends and futures that are made with h's context join the transaction,
// as do [Publish] and [Send] with tx. h must neither commit nor roll back.
//
// A message has one transaction, so wrap the whole of its work. A batch, a second
// part of a message that a stage has split, or a second Transactional for the same
// message, fails for good with actors.ErrInvalid. An equal part counts as a repeat.
func Transactional[T any](store *Store, h func(ctx context.Context, tx *sql.Tx, msg T) error) func(context.Context, T) error {
	if store == nil || h == nil {
		return nil // which Subscribe and Handle refuse
	}
	return func(ctx context.Context, msg T) (err error) {
		giveUp, only := onlyWork(ctx, work{&h, msg})
		if !only {
			return supervisor.Permanent(invalidf("a handler can have one Transactional, which takes one whole message, not a batch or a part of one"))
		}
		done := false
		defer func() {
			if !done {
				giveUp()
			}
		}()
		err = store.transactional(ctx, msg, func(ctx context.Context, tx *sql.Tx) error { return h(ctx, tx, msg) })
		done = err == nil
		return err
	}
}

// work is what one Transactional is given.
type work struct{ handler, msg any }

// onlyWork reserves the transaction of ctx's message. Other work for the same
// message would be taken for a repeat, and dropped.
func onlyWork(ctx context.Context, w work) (giveUp func(), ok bool) {
	host := scope.From(ctx)
	if actors.BatchOf(ctx) != nil {
		return nil, false
	} else if host == nil || actors.MessageOf(ctx).ID == "" {
		return func() {}, true
	}
	for note, mine := host.Note(), new(any(w)); ; {
		if note.CompareAndSwap(nil, mine) {
			return func() { note.Store(nil) }, true
		} else if held := note.Load(); held != nil {
			first, _ := (*held).(work)
			return func() {}, first.handler == w.handler && reflect.DeepEqual(first.msg, w.msg)
		}
	}
}

func (s *Store) transactional(ctx context.Context, msg any, work func(context.Context, *sql.Tx) error) error {
	a, err := s.system()
	if err != nil {
		return err
	}
	if txOf(ctx, s) != nil {
		return invalidf("Transactional cannot be nested")
	}
	h, _ := a.conn.ReceiptOf(ctx).(*hold)
	if h != nil && h.source.keeper.store != s {
		h = nil
	}
	if h != nil && h.committed.Load() {
		return nil // a later stage failed, and is trying again
	}
	run := s.inTx
	if h != nil {
		run = s.inUnsyncedTx // its last statement sees to that
	}
	var inboxID []byte
	if h == nil {
		inboxID = inboxIDOf(ctx, a.sys.WireName(msg))
	}
	own := &transaction{store: s}
	err = run(ctx, func(tx *sql.Tx) error {
		if own.Tx = tx; inboxID != nil {
			if first, err := s.firstSightIn(ctx, tx, inboxID, s.inboxWindow); err != nil || !first {
				return err
			}
		}
		if err := work(context.WithValue(ctx, scope.Private[transaction]{}, own), tx); err != nil || h == nil {
			return err
		}
		h.mayHaveCommitted.Store(true)
		// Last, so that the row is locked only for the commit.
		if settled, err := changes(tx.ExecContext(ctx, s.sql(`UPDATE @messages SET state = 3 WHERE seq = ? AND lease = ? AND state = 2 AND {sync}`), h.seq, h.lease)); !settled {
			return cmp.Or(err, ErrLeaseLost)
		}
		return nil
	})
	if err != nil && h != nil {
		err = s.checkRow(h, err)
	}
	if err != nil && !s.isInInbox(inboxID) {
		return err
	}
	if h != nil {
		h.committed.Store(true)
	}
	if own.hasSends.Load() {
		s.keeper.announce()
	}
	return nil
}

// checkRow finds out what became of a commit that has failed, and returns nil if it went through.
// If it cannot, the keeper does when the message is given back.
func (s *Store) checkRow(h *hold, failure error) error {
	if !h.mayHaveCommitted.Load() {
		return failure
	}
	state := 0
	err := s.do(s.ctx, func(t *txn) {
		t.send(sqlf(`SELECT state FROM @messages WHERE ? {for update}`, s.areHeld(h.fence)), func(scan scanner) { scan(&state) })
	})
	switch {
	case err != nil || state == leased:
		return failure
	case state == committed:
		return nil
	}
	return ErrLeaseLost
}

// inboxIDOf returns nil if ctx's message has no ID.
func inboxIDOf(ctx context.Context, typ string) []byte {
	m := actors.MessageOf(ctx)
	if m.ID == "" {
		return nil
	}
	return digest(withSource("inbox:"+actors.Self(ctx).Name(), m.Source), []byte(typ+"\x00"+m.ID))
}

// isInInbox finds out whether a message whose transaction has failed has had its effect all the same: by a commit
// whose answer was lost, or on the node that has taken over.
func (s *Store) isInInbox(id []byte) (is bool) {
	if id == nil {
		return false
	}
	ctx, cancel := context.WithTimeout(s.ctx, writeLimit)
	defer cancel()
	return s.read(ctx, `SELECT 1 FROM @seen WHERE id = ? AND expires > {now}`, []any{id}, func(scanner) { is = true }) == nil && is
}

// withSource gives each other program a space of IDs of its own. Mailroom's IDs have no source.
func withSource(space, source string) string {
	if source == "" {
		return space
	}
	return strconv.Quote(source) + space
}

func (s *Store) nowInTx(ctx context.Context, tx *sql.Tx) (now micros, err error) {
	if s.dialect.Now == "" {
		return time.Now().UnixMicro(), nil
	}
	err = tx.QueryRowContext(ctx, s.sql(s.dialect.Now)).Scan(&now)
	return now, unavailable(err)
}

func changes(result sql.Result, err error) (bool, error) {
	if err != nil {
		return false, unavailable(err)
	}
	n, err := result.RowsAffected()
	return n > 0, unavailable(err)
}

// inTx runs work in a transaction beside the keeper's. Neither the database's default isolation nor its default for syncing matters.
func (s *Store) inTx(ctx context.Context, work func(*sql.Tx) error) error {
	return s.inUnsyncedTx(ctx, func(tx *sql.Tx) error {
		if err := work(tx); err != nil || s.dialect.Sync == "" {
			return err
		}
		_, err := tx.ExecContext(ctx, s.sql(`SELECT {sync}`))
		return unavailable(err)
	})
}

// inUnsyncedTx leaves some connections for what work does outside its transaction, or it could wait for itself.
func (s *Store) inUnsyncedTx(ctx context.Context, work func(*sql.Tx) error) error {
	if s.handlers != nil {
		select {
		case s.handlers <- struct{}{}:
			defer func() { <-s.handlers }()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	release, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	options := &sql.TxOptions{Isolation: sql.LevelReadCommitted}
	if s.dialect.OneWriter {
		options = nil
	}
	tx, err := s.db.BeginTx(ctx, options)
	if err != nil {
		return unavailable(err)
	}
	if s.dialect.OneWriter {
		s.keeper.setSoleWriter(true)
		defer s.keeper.setSoleWriter(false)
	}
	defer tx.Rollback() //nolint:errcheck // after a commit it does nothing
	if err := work(tx); err != nil {
		return err
	}
	if err := tx.Commit(); err != nil {
		return unavailable(errors.Join(err, ctx.Err()))
	}
	return nil
}

package durable

import (
	"cmp"
	"context"
	"database/sql"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/transport"
)

// Tx is a transaction in the store's database: a *sql.Tx, or postgres.Tx of a pgx.Tx.
type Tx interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
}

var errAwaitedInTx = invalidf("a message in a transaction goes out after the commit, so its outcome cannot be awaited")

// Publish is actors.Publish that goes out if and only if tx commits. The type must
// be registered.
//
// It is for the subscribers that this node knows now, by name, and waits for each of them
// apart. A relay forwards it to each in the order of its key, and with the same ID if that
// takes several tries. It stays in the outbox until a store or broker has it or, in memory
// and the cluster, until its handlers have settled it; also while it has no subscriber, or
// a broker refuses it for its set-up. One that can never be sent becomes a dead letter.
func Publish[T any](ctx context.Context, store *Store, tx Tx, msg T, opts ...actors.SendOption) error {
	return store.post(ctx, tx, transport.Subscription, msg, opts)
}

// Send is [Publish] for actors.Send.
func Send[T any](ctx context.Context, store *Store, tx Tx, msg T, opts ...actors.SendOption) error {
	return store.post(ctx, tx, transport.Handler, msg, opts)
}

func (s *Store) post(ctx context.Context, tx Tx, kind transport.Kind, msg any, opts []actors.SendOption) error {
	if plain, ok := tx.(*sql.Tx); s == nil || tx == nil || ok && plain == nil {
		return invalidf("the store or the transaction is nil")
	}
	return s.prepareForOutbox(ctx, kind, msg, opts, func(ctx context.Context, p *parcel, _ bool) error {
		return s.insertInTx(ctx, tx, outboxQueue, p)
	})
}

// prepareForOutbox gives keep a message's parcel, and whether a store or broker carries its type.
func (s *Store) prepareForOutbox(ctx context.Context, kind transport.Kind, msg any, opts []actors.SendOption,
	keep func(ctx context.Context, p *parcel, carried bool) error,
) error {
	a, err := s.system()
	if err != nil {
		return err
	}
	return a.conn.Prepare(ctx, msg, opts, func(ctx context.Context, m transport.Message, to transport.Address, via transport.Transport) error {
		to.Kind = kind
		p, err := s.parcelForOutbox(&m, to)
		if err != nil {
			return err
		}
		return keep(ctx, p, via != nil)
	})
}

func (s *Store) parcelForOutbox(m *transport.Message, to transport.Address) (_ *parcel, err error) {
	a := s.attach.Load()
	if m.Want != transport.Nothing {
		return nil, errAwaitedInTx
	} else if to.Kind == transport.Handler && to.Name != "" {
		return nil, invalidf("OnlyFor: only a Publish can take it")
	} else if m.Payload, err = a.conn.Encode(m.Value, true); err != nil {
		return nil, err
	}
	p := newParcel(m, to)
	p.stored.Recipients = s.recipientsFor(a, m.Value, to)
	return p, nil
}

// stage is a stored send or future that joins a handler's transaction. It needs no
// relay, and has the same duplicates and subscribers as it would have outside.
func (s *Store) stage(ctx context.Context, tx *sql.Tx, p *parcel) error {
	if p.want() != transport.Nothing && !p.isFuture() {
		return errAwaitedInTx
	}
	var err error
	queues := p.queues(func(typ string) (queues []string) {
		err = readRows(collect(&queues))(tx.QueryContext(ctx, s.sql(subscribedQueues), typ))
		return queues
	})
	if err != nil || queues == nil {
		return cmp.Or(unavailable(err), transport.ErrNoSubscriber)
	}
	for _, queue := range queues {
		first, err := s.firstInTx(ctx, tx, queue, p)
		if first {
			err = s.insertInTx(ctx, tx, queue, p)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// firstInTx records a parcel's ID, and reports whether it is new to the queue.
func (s *Store) firstInTx(ctx context.Context, tx *sql.Tx, queue string, p *parcel) (bool, error) {
	if !p.dedup {
		return true, nil
	}
	now, err := s.nowInTx(ctx, tx)
	if err != nil {
		return false, err
	}
	id, ticket := identity(queue, p.stored.GetEnvelope()), p.ticketIn(queue)
	// A look first, since the insert would lock a row that the keeper may want to delete.
	known := false
	err = readRows(func(scanner) { known = true })(tx.QueryContext(ctx,
		s.sql(`SELECT 1 FROM @seen WHERE id = ? AND expires > ? UNION ALL SELECT 1 FROM @messages WHERE ticket = ?`), id, now, orNull(ticket)))
	if err != nil || known {
		return false, unavailable(err)
	}
	return s.firstSightIn(ctx, tx, id, s.dedupWindowOf(p, now))
}

// insertInTx reads the clock in its statement, since a second connection might never be free.
func (s *Store) insertInTx(ctx context.Context, tx Tx, queue string, p *parcel) error {
	due := sqlf(`clock + ?`, p.wait.Microseconds())
	if !p.at.IsZero() {
		due = sqlf(`CAST(? AS BIGINT)`, p.at.UnixMicro())
	}
	key := p.keyHash()
	_, err := s.execIn(ctx, tx, sqlf(insertRows+`SELECT CAST(? AS TEXT), CASE WHEN ? > clock THEN 0 ELSE CAST(? AS INTEGER) END, CAST(? AS INTEGER),
		nullif(CAST(? AS BIGINT), 0), CAST(? AS BIGINT), CAST(? AS {bytes}), clock, ?, {txid}, CAST(? AS {bytes}), CAST(? AS {bytes}) FROM (SELECT {now} AS clock) AS given`,
		queue, due, firstState(key), p.priority(), key, p.flowHash(), orNull(p.ticketIn(queue)), due, encode(p.stored), p.body))
	if own := txOf(ctx, s); own != nil && Tx(own.Tx) == tx {
		own.hasSends.Store(true)
		return unavailable(err)
	}
	if err == nil && s.keeper.expectCommit() {
		_, err = tx.ExecContext(ctx, s.sql(s.dialect.Notify), s.prefix+"wake")
	}
	return unavailable(err)
}

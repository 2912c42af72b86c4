package durable

import (
	"cmp"
	"context"
	"database/sql"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/journal"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// Journal is the store as package cqrs uses it. It fails unless the store is sys's.
func (s *Store) Journal(sys *actors.System) (journal.Journal, error) {
	if err := s.checkSystem(sys); err != nil {
		return nil, err
	}
	return sqlJournal{s}, nil
}

type sqlJournal struct{ *Store }

func streamKey(stream string) []byte { return digest("stream", []byte(stream)) }
func onceKey(once string) []byte     { return digest("once", []byte(once)) }
func sagaKey(id string) []byte       { return digest("saga", []byte(id)) }

func (j sqlJournal) Commit(ctx context.Context, c *journal.Commit) error {
	loose, err := j.parcelsOf(ctx, c.Messages)
	announced := make([][]*parcel, len(c.Appends))
	for i := 0; i < len(c.Appends) && err == nil; i++ {
		announced[i], err = j.parcelsOf(ctx, c.Appends[i].Messages)
	}
	if err != nil {
		return err
	}
	w := &write{commit: &commit{Commit: c, announced: announced, loose: loose}}
	if err := j.write(ctx, w); err != nil {
		return err
	}
	return w.commit.conflict
}

func (j sqlJournal) parcelsOf(ctx context.Context, messages []journal.Message) (parcels []*parcel, err error) {
	for _, m := range messages {
		err := j.prepareForOutbox(ctx, transport.Subscription, m.Value, m.Options, func(_ context.Context, p *parcel, carried bool) error {
			// In memory and the cluster, a subscriber that it has now is waited for.
			p.outbox, p.dedup, p.stored.Optional = true, false, m.Optional && (carried || p.stored.GetRecipients() == nil)
			p.wait = max(p.wait, m.Wait)
			parcels = append(parcels, p)
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return parcels, nil
}

const isSeen = `SELECT 1 FROM @seen WHERE id = ?`

// An instance that has ended is version -1 for as long as the inbox remembers it.
const readSaga = `SELECT version, saga FROM @sagas WHERE id = ? UNION ALL SELECT -1, NULL FROM @seen WHERE id = ?`

func (j sqlJournal) Saga(ctx context.Context, id string) (journal.Saga, error) {
	s, data := journal.Saga{Saga: new(wire.Saga), ID: id}, []byte(nil)
	if err := j.read(ctx, readSaga, []any{sagaKey(id), sagaKey(id)}, func(scan scanner) { scan(&s.Version, &data) }); err != nil {
		return s, err
	}
	s.Ended = s.Version < 0
	return s, decodeBlob(data, s.Saga)
}

func decodeBlob(data []byte, into proto.Message) error {
	if err := (proto.UnmarshalOptions{Merge: true}).Unmarshal(data, into); err != nil {
		return invalidf("a stored %s is damaged: %w", into.ProtoReflect().Descriptor().Name(), err)
	}
	return nil
}

func (j sqlJournal) Seen(ctx context.Context, once string) (seen bool, err error) {
	err = j.read(ctx, isSeen, []any{onceKey(once)}, func(scanner) { seen = true })
	return seen, err
}

func (j sqlJournal) Transact(ctx context.Context, work func(*sql.Tx) ([]string, error)) error {
	return j.inTx(ctx, func(tx *sql.Tx) error {
		done, err := work(tx)
		if err != nil {
			return err
		}
		for _, once := range done {
			if first, err := j.firstSightIn(ctx, tx, onceKey(once), j.inboxWindow); !first {
				return cmp.Or(err, journal.ErrOvertaken)
			}
		}
		return nil
	})
}

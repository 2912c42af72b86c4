package durable

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/google/uuid"
	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/deadletter"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

func newID() string { return uuid.Must(uuid.NewV7()).String() }

// letters is a store's actors.DeadLetterStore.
type letters struct{ *Store }

// Put fails for a message that its codec cannot hold, which the system then keeps in memory.
func (s letters) Put(ctx context.Context, list []actors.DeadLetter) error {
	return s.put(ctx, list, fence{}, nil)
}

// put stores letters, and does a chore in the same transaction, unless that is nil. own is the row of those that have no receipt, if any.
func (s letters) put(ctx context.Context, list []actors.DeadLetter, own fence, chore func(*txn)) error {
	a, err := s.system()
	if err != nil {
		return err
	}
	rows := make([][]any, len(list))
	var direct *hold // the letter of such a request comes alone
	for i, l := range list {
		m := transport.Message{GivenID: l.ID, Source: l.Source, Key: l.Key, Sender: l.Sender, Headers: transport.HeadersOf(l.Headers), Priority: l.Priority}
		// One with an address, such as a future that was in memory, is kept whatever its size.
		if m.Payload, err = payloadOf(a.conn, &l); err != nil && (l.To == nil || !errors.Is(err, actors.ErrTooLarge)) {
			return err
		}
		from := own // so that a node which has lost the message leaves no letter of it
		if h, ok := deadletter.ReceiptOf(&l).(*hold); ok && h.source.keeper.store == s.Store {
			if from = h.fence; h.isDirect() {
				direct = h
			}
		}
		cause := a.conn.Types().EncodeError(l.Err)
		rows[i] = []any{[]byte(l.Serial), append([]byte{}, l.Actor...), digest("letter", []byte(l.ID)), encode(&wire.Letter{
			Envelope: wire.EnvelopeOf(&m), Body: m.Body, Target: wire.TargetOf(l.To), UnixNanos: l.Time.UnixNano(), Parked: l.Parked,
			Ending: &wire.Ending{Error: wire.ErrorOf(cause), Node: cause.Node, Attempts: uint32(l.Attempts)},
		}), from.seq, from.lease}
	}
	w := &write{isChore: chore != nil, work: func(t *txn) {
		t.forRows([]column{{"serial", blob}, {"actor", blob}, {"id", blob}, {"letter", blob}, {"seq", number}, {"lease", number}}, rows,
			`INSERT INTO @letters (serial, actor, id, letter) SELECT serial, actor, id, letter`+ifHeld+` ON CONFLICT DO NOTHING`, nil, nil)
		if chore != nil {
			chore(t)
		}
	}}
	if direct != nil {
		return direct.writeLetter(ctx, w)
	}
	return s.write(ctx, w)
}

// payloadOf returns the bytes in which a letter's message came, and encodes only one that never had any.
func payloadOf(conn *router.System, l *actors.DeadLetter) (transport.Payload, error) {
	if l.Payload == nil {
		return conn.Encode(l.Message, false)
	}
	p := *l.Payload
	// Another program may send any bytes as these names, and the stored form takes only text.
	p.Type, p.ContentType = strings.ToValidUTF8(p.Type, "?"), strings.ToValidUTF8(p.ContentType, "?")
	return p, nil
}

func (s letters) List(ctx context.Context, filter actors.Filter) (list []actors.DeadLetter, err error) {
	a, err := s.system()
	if err != nil {
		return nil, err
	}
	query, conditions := `SELECT serial, actor, letter FROM @letters WHERE serial > ?`, []any(nil)
	for _, c := range []struct {
		column string
		given  bool
		value  []byte
	}{{"actor", filter.Actor != "", []byte(filter.Actor)}, {"serial", filter.Serial != "", []byte(filter.Serial)}, {"id", filter.ID != "", digest("letter", []byte(filter.ID))}} {
		if c.given {
			query, conditions = query+" AND "+c.column+" = ?", append(conditions, c.value)
		}
	}
	const pageSize = 100
	for from := filter.After; ; { // by pages, since Match is user code and must not hold a connection
		var page []actors.DeadLetter
		err := s.read(ctx, query+` ORDER BY serial LIMIT 100`, append([]any{append([]byte{}, from...)}, conditions...), func(scan scanner) {
			var serial, actor, data []byte
			scan(&serial, &actor, &data)
			page, from = append(page, decodeLetter(a.conn, string(serial), string(actor), data)), string(serial)
		})
		if err != nil {
			return nil, err
		}
		for _, l := range page {
			if raw, ok := l.Message.(actors.Undecoded); ok {
				if value, err := a.conn.Types().Decode(&raw); err == nil {
					l.Message = value
				}
			}
			if filter.Matches(l) {
				if list = append(list, l); len(list) == filter.Limit {
					return list, nil
				}
			}
		}
		if len(page) < pageSize {
			return list, nil
		}
	}
}

func decodeLetter(conn *router.System, serial, actor string, data []byte) actors.DeadLetter {
	stored := new(wire.Letter)
	if err := proto.Unmarshal(data, stored); err != nil || stored.GetEnding().GetError() == nil {
		return actors.DeadLetter{Serial: serial, Actor: actor, Message: actors.Undecoded{Body: data}, Err: invalidf("the letter is damaged")}
	}
	m, ending := stored.GetEnvelope().Message(), stored.GetEnding()
	m.Body = stored.GetBody()
	return actors.DeadLetter{
		Serial: serial, Actor: actor, Message: m.Payload, Payload: &m.Payload, ID: m.GivenID, Source: m.Source, Key: m.Key, Headers: m.Headers.Map(), Sender: m.Sender, Priority: m.Priority,
		Err: conn.Types().DecodeError(ending.GetError().Remote(ending.GetNode())), Attempts: int(ending.GetAttempts()),
		Time: time.Unix(0, stored.GetUnixNanos()), To: stored.GetTarget().Address(), Parked: stored.GetParked(),
	}
}

func (s letters) Delete(ctx context.Context, serials []string) error {
	return s.do(ctx, func(t *txn) {
		for _, serial := range serials {
			t.run(`DELETE FROM @letters WHERE serial = ?`, []byte(serial))
			t.dropParked(serial)
		}
	})
}

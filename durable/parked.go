package durable

import (
	"context"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/deadletter"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// A parked message keeps its row, which blocks its line, so that its key waits
// on every node and through a restart. The row's ticket names its letter.

func parkedTicket(serial string) []byte { return digest("parked", []byte(serial)) }

// Park is Put for a letter that parks its key, and reports whether the store now holds that key.
func (s letters) Park(ctx context.Context, l actors.DeadLetter) (bool, error) {
	a, err := s.system()
	if err != nil {
		return false, err
	}
	payload, _ := payloadOf(a.conn, &l) // put reports the error
	queue := subscriptionPrefix + l.To.Name
	if l.To.Kind == transport.Handler {
		queue = handlerPrefix + payload.Type
	}
	s.keeper.cutAtPark(hashKey([]byte(l.Key)), l.ID)
	cause, held := a.conn.Types().EncodeError(l.Err), false
	result := &wire.Ending{Error: wire.ErrorOf(cause), Node: cause.Node, Attempts: uint32(l.Attempts)}
	err = s.put(ctx, []actors.DeadLetter{l}, fence{}, func(t *txn) {
		if h, ok := deadletter.ReceiptOf(&l).(*hold); ok && h.isDirect() && h.source.keeper.store == s.Store {
			seq := t.parkDirect(h, parkedTicket(l.Serial))
			held = seq != 0
			t.block(sqlf(`seq = ?`, seq))
			return
		}
		e := ending{queue: queue, result: result}
		var envelope []byte
		t.send(sqlf(`SELECT seq, ticket, envelope FROM @messages WHERE holder = ? AND holder <> 0 AND key_hash = ? AND queue = ? AND state + 0 = 2 ORDER BY seq + 0 LIMIT 1 {for update}`,
			t.claims.id, hashKey([]byte(l.Key)), queue), func(scan scanner) { scan(&e.seq, &e.ticket, &envelope) })
		t.flush()
		stored := decodeStored(envelope)
		held = string(stored.GetEnvelope().GetId()) == l.ID &&
			t.exec(`UPDATE @messages SET state = 7, lease = 0, holder = 0, ticket = ? WHERE seq = ?`, parkedTicket(l.Serial), e.seq)
		if held {
			t.block(sqlf(`seq = ?`, e.seq))
			e.forget, e.keepFor = idToFree(queue, stored.GetEnvelope(), e.ticket), keepFor(stored)
			t.ended(e)
		}
	})
	return err == nil && held, err
}

// Resume replays a letter where it stands in its line, if the store holds its key.
func (s letters) Resume(ctx context.Context, serial string) (bool, error) {
	held := false
	err := s.do(ctx, func(t *txn) {
		var queue string
		var envelope []byte
		t.query(`SELECT queue, envelope FROM @messages WHERE ticket = ?`, []any{parkedTicket(serial)}, func(scan scanner) { scan(&queue, &envelope) })
		stored := decodeStored(envelope)
		if e := stored.GetEnvelope(); e != nil {
			e.Redelivered, e.Want, e.NanosLeft = true, wire.Envelope_Want(transport.Nothing), 0
		}
		held = t.exec(`UPDATE @messages SET state = 4, ticket = NULL, attempts = 0, crashes = 0, written = {txid}, envelope = ? WHERE ticket = ?`,
			encode(stored), parkedTicket(serial))
		if held {
			t.exec(`DELETE FROM @letters WHERE serial = ?`, []byte(serial))
			t.touch(queue)
			t.others = true
		}
	})
	return err == nil && held, err
}

// dropParked deletes a letter's row, if it has one, and moves its line on.
func (t *txn) dropParked(serial string) {
	var seqs []int64
	t.query(`DELETE FROM @messages WHERE ticket = ? RETURNING seq`, []any{parkedTicket(serial)}, collect(&seqs))
	t.unblock(seqs)
}

package durable

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/wire"
)

// These stand in place of a subscription in [Store.RetireType]. No subscription has such a name.
const (
	Outbox  = "\x00outbox"
	Handler = "\x00handler" // that of the type, or the entities that it is a command of
)

// RetireType stops a subscription from collecting a type, and deletes the messages of that type which
// wait in it, or for it in the outbox. It fails while a running node takes the type, and one that starts
// records it again. With [Outbox], it deletes the type's rows that have yet to be relayed, whomever they are for.
// With [Handler], it deletes those that were sent to its handler, futures and reminders among them.
func (s *Store) RetireType(ctx context.Context, subscription, wireName string) error {
	if !storable(wireName) || !storable(subscription) && subscription != Outbox && subscription != Handler {
		return invalidf("RetireType: the names of a subscription and a type are 1 to 500 bytes of text")
	}
	dropIfOfType := func(stored *wire.Stored) fate {
		if stored.GetEnvelope().GetType() == wireName {
			return dropped
		}
		return untouched
	}
	if subscription == Outbox {
		return s.revise(ctx, inOutbox, outboxQueue, dropIfOfType)
	} else if subscription == Handler {
		return s.retireHandler(ctx, wireName)
	} else if err := s.retireSubscriber(ctx, subscription, wireName); err != nil {
		return err
	} else if err := s.stopCollecting(ctx, subscription, wireName); err != nil {
		return err
	}
	return s.revise(ctx, `queue = ?`, subscriptionPrefix+subscription, dropIfOfType)
}

// retireHandler goes over the queue until nothing is left of what was there. A durable entity that
// lacks the command leases each row for a moment as its turn comes, and it cannot be cancelled then.
func (s *Store) retireHandler(ctx context.Context, wireName string) error {
	queue := handlerPrefix + wireName
	for last := int64(math.MaxInt64); ; {
		live, err := s.liveMembers(ctx)
		if err != nil {
			return err
		} else if live.runs(queue) {
			return invalidf("a node still handles %q; stop it first or, if it has died, wait for its lease to end", wireName)
		}
		err = s.read(ctx, `SELECT coalesce(max(seq), 0) FROM @messages WHERE queue = ? AND seq <= ? AND state <> 7`, []any{queue, last}, func(scan scanner) { scan(&last) })
		if err != nil || last == 0 {
			return err
		} else if err := s.revise(ctx, `queue = ?`, queue, func(*wire.Stored) fate { return dropped }); err != nil {
			return err
		}
		time.Sleep(blockedPause)
	}
}

// StopCounting lets a type's outbox rows that the first release wrote go to the subscribers that there are.
// Such a row has no names, so it otherwise waits for as many subscribers as it had when it was written.
func (s *Store) StopCounting(ctx context.Context, wireName string) error {
	if !storable(wireName) {
		return invalidf("StopCounting: the name of a type is 1 to 500 bytes of text")
	}
	return s.revise(ctx, `queue = ?`, outboxQueue, func(stored *wire.Stored) fate {
		if stored.GetEnvelope().GetType() != wireName || stored.GetAudience() == 0 || stored.GetRecipients() != nil {
			return untouched
		}
		stored.Audience = 0
		return edited
	})
}

// retireSubscriber gives up what the outbox has for a subscriber, or of one type for it. If a node runs it
// in memory, that is an error unless the store has a subscription of that name too, which is then what is meant.
func (s *Store) retireSubscriber(ctx context.Context, name string, typ ...string) error {
	if name == "" { // as is the Target of a row that is for all
		return nil
	}
	lane, own := laneNamed(subscriberLane, name), []string(nil)
	if a := s.attach.Load(); a != nil && s.relay.claiming.Err() == nil {
		own = s.typesFor(lane, slices.Collect(a.conn.Reaches))
	}
	runsHere := slices.ContainsFunc(own, func(taken string) bool { return typ == nil || taken == typ[0] })
	var isRunning, isStored bool
	err := s.do(ctx, func(t *txn) {
		live := t.liveMembers()
		isRunning = runsHere || live.runs(subscriptionPrefix+name, typ...) ||
			slices.DeleteFunc(live, func(m member) bool { return m.session == t.claims.id }).runs(lane, typ...)
		isStored = isRunning && storable(name) && (t.has(`SELECT 1 FROM @subscriptions WHERE name = ?`, name) || t.hasWork(subscriptionPrefix+name))
	})
	switch {
	case err != nil || isStored:
		return err
	case !isRunning:
		return s.strikeOff(ctx, name, typ...)
	case typ == nil:
		return invalidf("a node still runs subscription %q; stop it first or, if it has died, wait for its lease to end", name)
	}
	return errStillTaken(name, typ[0])
}

func errStillTaken(subscription, wireName string) error {
	return invalidf("a node still takes %q in subscription %q; stop it first or, if it has died, wait for its lease to end", wireName, subscription)
}

// strikeOff takes a subscriber off the outbox's rows, or those of one type, and deletes the rows that were for nobody else.
func (s *Store) strikeOff(ctx context.Context, name string, typ ...string) error {
	lane := laneNamed(subscriberLane, name)
	return s.revise(ctx, inOutbox, outboxQueue, func(stored *wire.Stored) fate {
		list := stored.GetRecipients()
		switch i := slices.IndexFunc(list, func(r *wire.Recipient) bool { return laneOf(r) == lane }); {
		case typ != nil && stored.GetEnvelope().GetType() != typ[0]:
			return untouched
		case i >= 0 && len(list) == 1, list == nil && string(stored.GetTarget().GetName()) == name:
			return dropped
		case i < 0:
			return untouched
		default:
			stored.Recipients, stored.Audience = slices.Delete(list, i, i+1), 0
			return edited
		}
	})
}

// fate is what becomes of a row that is revised.
type fate uint8

const (
	untouched fate = iota
	edited         // its envelope is
	dropped
)

// inOutbox is a condition for the first queue, which is its parameter, and the lanes.
const inOutbox = `(queue = ? OR queue LIKE '` + lanePrefix + `%')`

// revise goes through the rows that meet a condition on their queue, a few in each transaction.
func (s *Store) revise(ctx context.Context, condition, queue string, judge func(*wire.Stored) fate) error {
	for from, more, isOnceMore := int64(0), true, false; more; {
		var seqs []int64
		count, envelopes := 0, map[int64][]byte{}
		err := s.read(ctx, `SELECT seq, envelope FROM @messages WHERE seq > ? AND `+condition+` ORDER BY seq LIMIT ?`, []any{from, queue, step}, func(scan scanner) {
			var envelope []byte
			scan(&from, &envelope)
			count++
			switch stored := decodeStored(envelope); judge(stored) {
			case dropped:
				seqs = append(seqs, from)
			case edited:
				envelopes[from] = encode(stored)
			case untouched:
			}
		})
		if err == nil && len(seqs)+len(envelopes) > 0 {
			err = s.do(ctx, func(t *txn) {
				for seq, envelope := range envelopes {
					t.exec(`UPDATE @messages SET envelope = ? WHERE seq = ?`, envelope, seq)
				}
				t.cancel(sqlf(`seq ? AND state <> 7`, s.amongNumbers(seqs)), 0) // a parked row goes with its dead letter
			})
		}
		if err != nil {
			return err
		}
		if more = count == step; !more && !isOnceMore { // a row that was being sorted has come again, further on
			more, isOnceMore = true, true
		}
	}
	return nil
}

func (s *Store) stopCollecting(ctx context.Context, subscription, wireName string) error {
	taken := false
	err := s.do(ctx, func(t *txn) {
		taken = t.liveMembers().runs(subscriptionPrefix+subscription, wireName)
		if !taken {
			t.exec(`DELETE FROM @subscriptions WHERE type = ? AND name = ?`, wireName, subscription)
		}
	})
	if err == nil && taken {
		return errStillTaken(subscription, wireName)
	}
	return err
}

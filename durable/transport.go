package durable

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// Features implements transport.Carrier.
func (*Store) Features() transport.Features {
	return transport.Features{
		ConfirmPublish: true, Order: true, AnyKey: true, Entities: true, CountsCrashes: true,
		MaxDelay: transport.AnyDelay, DelayKeyed: true, Flows: true,
	}
}

// Carry implements transport.Carrier.
func (s *Store) Carry(_ context.Context, t transport.Type) error {
	if !storable(t.Name) {
		return invalidf("a wire name must be 1 to 500 bytes of text")
	}
	s.aliases.Store(t.Name, t.Aliases)
	return nil
}

func (s *Store) withAliases(types []string) []string {
	all := slices.Clone(types)
	for _, typ := range types {
		found, _ := s.aliases.Load(typ)
		aliases, _ := found.([]string)
		all = append(all, aliases...)
	}
	return all
}

// Route implements transport.Transport. The store has one destination, and copies
// a published message for each subscription as it commits.
func (s *Store) Route(to transport.Address) ([]transport.Destination, error) {
	if to.Name != "" && !storable(to.Name) {
		return nil, invalidf("a subscription's name must be 1 to 500 bytes of text")
	}
	if to.Node != "" {
		return nil, sentinel.Unsupportedf("a store cannot send %s to one node; leave out To, or do not store the type", to.Type)
	}
	return []transport.Destination{{Queue: destination{s, to}}}, nil
}

type destination struct {
	store *Store
	to    transport.Address
}

func (d destination) Put(m transport.Message) (transport.Sending, error) {
	return &sending{store: d.store, parcel: newParcel(&m, d.to), timedFrom: time.Now()}, nil
}

type sending struct {
	store     *Store
	parcel    *parcel
	waiter    *waiter   // if its one ticket is known before it is stored
	direct    *hold     // if it has not been stored
	timedFrom time.Time // a request's time limit is
}

func (s *sending) Accepted(ctx context.Context, _ time.Duration) error {
	p := s.parcel
	if p.want() == transport.Nothing || p.stored.GetTarget().Address().Kind != transport.Handler {
		return s.store.put(ctx, p)
	}
	ticket := p.ticketIn(handlerPrefix + p.stored.GetEnvelope().GetType())
	if txOf(ctx, s.store) == nil && commandOf(ctx, s.store) == nil {
		if s.direct = s.store.keeper.takeDirect(ctx, p, ticket); s.direct != nil {
			return nil
		}
	}
	return s.storeAwaited(ctx, ticket)
}

func (s *sending) storeAwaited(ctx context.Context, ticket []byte) error {
	p, waiters := s.parcel, &s.store.waiters
	s.waiter = waiters.expect(ticket)
	err := s.store.put(ctx, p)
	if err != nil {
		waiters.giveUp(s.waiter)
	} else {
		waiters.begin(s.waiter, p.repeats)
	}
	return err
}

// put commits a parcel, or makes it part of the handler's commit.
func (s *Store) put(ctx context.Context, p *parcel) error {
	if tx := txOf(ctx, s); tx != nil {
		return s.stage(ctx, tx.Tx, p)
	} else if c := commandOf(ctx, s); c != nil {
		return c.add(p)
	}
	err := s.keeper.commit(ctx, &write{parcel: p})
	if err == nil && p.reached == 0 {
		return transport.ErrNoSubscriber
	}
	return err
}

// storeAgain is for a request that has had no effect. It goes with the time that it has left.
func (s *sending) storeAgain(ctx context.Context, ticket []byte) error {
	stored, now := proto.CloneOf(s.parcel.stored), time.Now() // a handler may still be reading the first
	if e := stored.GetEnvelope(); e.GetNanosLeft() > 0 {
		e.NanosLeft = max(e.GetNanosLeft()-int64(now.Sub(s.timedFrom)), 1)
	}
	s.parcel.stored, s.timedFrom = stored, now
	return s.storeAwaited(ctx, ticket)
}

func (s *sending) await(ctx context.Context, ticket []byte) (*wire.Ending, error) {
	if s.waiter != nil {
		return s.store.waiters.awaitBegun(ctx, s.waiter)
	}
	return s.store.waiters.await(ctx, ticket)
}

// maxOutlived is how many earlier requests one can take the place of. Without a limit it could find the
// same ending for ever: that stays if a message that nobody waits for has taken the ID since.
const maxOutlived = 3

// outlives reports whether it is the repeat of a request that has died with its own asker.
func (s *sending) outlives(first *wire.Ending) bool {
	hasDied := first.GetCancelled() || first.GetError().GetCode() == transport.CodeExpired
	return hasDied && s.parcel.repeats && s.parcel.want() == transport.Reply
}

func (s *sending) Outcome(ctx context.Context) (result transport.Result, err error) {
	if h := s.direct; h != nil {
		ending, err := s.store.keeper.awaitDirect(ctx, h)
		if ending != nil || err != nil {
			return resultOf(ending), err
		}
		if err := s.storeAgain(ctx, h.ticket); err != nil && h.asker.isInDoubt {
			return result, fmt.Errorf("%w: %w", actors.ErrOutcomeUnknown, err)
		} else if err != nil {
			return result, err
		}
	}
	for _, ticket := range s.parcel.tickets {
		ending, err := s.await(ctx, ticket)
		for i := 0; i < maxOutlived && s.outlives(ending); i++ {
			if err := s.storeAgain(ctx, ticket); err != nil {
				return result, errGaveUp(err)
			}
			ending, err = s.await(ctx, ticket)
		}
		switch {
		case errors.Is(err, ErrUnknownFuture) && s.parcel.want() != transport.Reply:
			return result, fmt.Errorf("%w: an earlier message had this ID and its outcome is not kept, or the subscription was deleted", actors.ErrOutcomeUnknown)
		case errors.Is(err, ErrUnknownFuture):
			return result, fmt.Errorf("%w: an earlier message had this ID, and its reply is not kept", actors.ErrNoReply)
		case err != nil:
			if s.parcel.want() == transport.Reply && !s.parcel.repeats { // a request dies with its own waiter
				s.store.keeper.later(func(t *txn) { t.cancel(hasTicket(ticket), time.Minute) })
			}
			return result, errGaveUp(err)
		case ending.GetKeyHash() != 0 && s.parcel.keyed() && s.parcel.repeats && ending.GetKeyHash() != s.parcel.keyHash():
			return result, invalidf("the ID %q is that of an earlier message for another key, so this one has not run; give each message an ID of its own", s.parcel.stored.GetEnvelope().GetId())
		case ending.GetCancelled():
			return result, fmt.Errorf("%w: the stored message was cancelled", actors.ErrOutcomeUnknown)
		case result.Err == nil:
			result = resultOf(ending)
		case ending.GetError() != nil:
			next := ending.GetError().Remote(ending.GetNode())
			result.Err.Text += "\n" + next.Text
			result.Err.Sentinels = slices.Concat(result.Err.Sentinels, next.Sentinels)
		}
	}
	return result, nil
}

func resultOf(ending *wire.Ending) transport.Result {
	return transport.Result{Err: ending.GetError().Remote(ending.GetNode()), Reply: ending.GetReply().Payload()}
}

func errGaveUp(why error) error {
	return fmt.Errorf("%w: gave up waiting for the stored message: %w", actors.ErrOutcomeUnknown, why)
}

// DeleteSubscription stops a subscription from collecting, and deletes what it
// has, also in the outbox. It fails while a node runs the subscription, and one that starts records it again.
func (s *Store) DeleteSubscription(ctx context.Context, name string) error {
	if err := s.retireSubscriber(ctx, name); err != nil {
		return err
	}
	for more := storable(name); more; {
		isRunning := false
		err := s.do(ctx, func(t *txn) {
			isRunning = t.liveMembers().runs(subscriptionPrefix + name)
			if isRunning {
				return
			}
			t.exec(`DELETE FROM @subscriptions WHERE name = ?`, name)
			// From the back, so that each key still has its first row if this is cut short.
			var seqs []int64
			t.query(`DELETE FROM @messages WHERE seq IN (SELECT seq FROM @messages WHERE queue = ? ORDER BY seq DESC LIMIT ?) RETURNING seq`,
				[]any{subscriptionPrefix + name, 20 * step}, collect(&seqs))
			t.unblock(seqs)
			if more = seqs != nil; !more && !t.liveMembers().runs(subscriptionPrefix+name) {
				t.run(`DELETE FROM @blocks WHERE queue = ? AND (SELECT 1 FROM @messages AS m WHERE m.seq = @blocks.seq) IS NULL`, subscriptionPrefix+name)
			}
		})
		if err != nil {
			return err
		} else if isRunning {
			return invalidf("a node still runs subscription %q; stop it first or, if it has died, wait for its lease to end", name)
		}
	}
	return nil
}

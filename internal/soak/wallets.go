//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/supervisor"
)

const (
	transferPath = "entity-transfer"
	walletCount  = 20
	largestSum   = 100
	overdraft    = 3 * largestSum // wallets begin at zero, and may owe this much
)

// wallet is a durable entity. It counts its commands too, so that no two errors can cancel out.
type wallet struct{ Cents, Transfers, Deposits int }

// payment is what a transfer moves out of the wallet that is its note's key.
type payment struct {
	To    string
	Cents int
}

type (
	transfer struct {
		Note note
		payment
	}
	payout  transfer // is a reminder to send the deposit
	deposit transfer
)

func (d deposit) content() note { return d.Note }

// receipt is the reply to a transfer. Serial counts up in each wallet, and is 0 for a poisoned transfer.
type receipt struct {
	Paid   bool
	Serial int
}

// hostWallets takes a share of the wallets. Commands fail only after their work, so a failure must undo that.
func hostWallets(sys *actors.System, store *durable.Store) (*entity.Set[wallet], error) {
	if err := errors.Join(
		actors.Register[transfer](sys, "transfer", actors.Via(store), actors.Key(func(t transfer) string { return t.Note.Key })),
		actors.Register[payout](sys, "payout", actors.Via(store), actors.Key(func(p payout) string { return p.Note.Key })),
		actors.Register[deposit](sys, "deposit", actors.Via(store), actors.Key(func(d deposit) string { return d.To })),
	); err != nil {
		return nil, err
	}
	retry := actors.WithSupervisor(supervisor.Retry(10, supervisor.Exponential(50*time.Millisecond, 2*time.Second)))
	return entity.Start(sys, entity.Config{Name: "wallets", Store: store, Options: []actors.Option{retry}},
		entity.Respond(func(w *wallet, ctx context.Context, t transfer) (r receipt, err error) {
			time.Sleep(workTime)
			w.Transfers++
			if r = (receipt{w.Cents-t.Cents >= -overdraft, w.Transfers}); r.Paid {
				if w.Cents -= t.Cents; t.Note.N%3 == 0 {
					err = entity.Remind(ctx, t.Note.String(), 200*time.Millisecond, payout(t))
				} else {
					err = actors.Send(ctx, sys, deposit(t))
				}
			}
			if t.Note.poisoned() {
				err = supervisor.Permanent(errPoisoned)
			}
			return r, err
		}),
		entity.Handle(func(_ *wallet, ctx context.Context, p payout) error { return actors.Send(ctx, sys, deposit(p)) }),
		entity.Handle(func(w *wallet, ctx context.Context, d deposit) error {
			w.Cents, w.Deposits = w.Cents+d.Cents, w.Deposits+1
			_, err := attempt(ctx, d.Note)
			return err
		}))
}

// ask makes one try at a transfer, always with the same ID, and notes what it was told.
func ask(sys *actors.System, h *history, t transfer) error {
	ctx, cancel := context.WithTimeout(context.Background(), sendTime)
	defer cancel()
	e := event{What: answered, note: t.Note, Since: time.Now()}
	r, err := actors.Request[receipt](ctx, sys, t, actors.ID(t.Note.String()))
	if err == nil || errors.Is(err, errPoisoned) {
		e.Receipt, err = r, nil
	} else {
		e.What, e.Text = unsure, err.Error()
	}
	h.add(e)
	return err
}

// makeTransfers asks for each transfer until it has an answer, or ctx ends.
func (w *worker) makeTransfers(ctx context.Context, r *rand.Rand) {
	pick := func() string { return strconv.Itoa(r.IntN(walletCount)) }
	for n := 1; sleep(ctx, time.Duration(r.Int64N(int64(w.Gap/2)))); n++ {
		t := transfer{note{Path: transferPath, From: w.Name, N: n, Key: pick()}, payment{pick(), 1 + r.IntN(largestSum)}}
		w.history.add(event{What: asked, note: t.Note, Payment: t.payment})
		for ask(w.sys, w.history, t) != nil {
			if !sleep(ctx, time.Second) {
				return
			}
		}
	}
}

// auditWallets takes the wallets over once the workers have stopped. It asks again for each transfer that
// has no answer, and for some that have, and then notes what is in each wallet.
func (s *servers) auditWallets(ctx context.Context, dir string, h *history) error {
	events, err := readHistories(dir)
	if err != nil {
		return err
	}
	store, err := postgres.Open(ctx, s.database.String(), durable.Lease(lease))
	if err != nil {
		return err
	}
	defer store.Close()
	sys, err := actors.NewSystem(durable.WithStore(store))
	if err != nil {
		return err
	}
	defer sys.Close()
	wallets, err := hostWallets(sys, store)
	if err := errors.Join(err, actors.RegisterError(sys, "poisoned", errPoisoned)); err != nil {
		return err
	}
	hasAnswer := map[note]bool{}
	for _, e := range events {
		hasAnswer[e.note] = hasAnswer[e.note] || e.What == answered
	}
	for _, e := range events {
		if e.What == asked && (!hasAnswer[e.note] || e.N%20 == 1) {
			if err := ask(sys, h, transfer{e.note, e.Payment}); err != nil {
				return fmt.Errorf("%v: %w", e.note, err)
			}
		}
	}
	if err := awaitBacklog(ctx, s, h); err != nil {
		return err
	}
	list, err := wallets.List(ctx, "", 0)
	for _, entry := range list {
		err = errors.Join(err, entry.Err)
		h.add(event{What: audited, note: note{Path: transferPath, Key: entry.Key}, Wallet: entry.State})
	}
	return err
}

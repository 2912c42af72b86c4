//go:build unix

package main

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
)

// lease is how long a silent node keeps its wallets. The default of 15 s would make a slow show.
const lease = time.Second

// Wallet is the state of one key. The library loads and saves it.
type Wallet struct{ Cents int }

type (
	// Deposit goes to the wallet To.
	Deposit struct {
		To    string
		Cents int
	}
	// Transfer goes to the wallet From.
	Transfer struct {
		From, To string
		Cents    int
	}
	// Receipt is the reply to a Transfer.
	Receipt struct{ Paid bool }
)

// Deposit adds money.
func (w *Wallet) Deposit(_ context.Context, d Deposit) error {
	w.Cents += d.Cents
	return nil
}

// hostWallets has this process take its share of the wallets.
func hostWallets(b bank) (*entity.Set[Wallet], error) {
	transfer := func(w *Wallet, ctx context.Context, t Transfer) (Receipt, error) {
		if t.Cents > w.Cents {
			// A reply is remembered under the request's ID, and an error is not. So this refusal is final.
			return Receipt{Paid: false}, nil
		}
		// The new balance, the deposit and the receipt commit together, or not at all.
		w.Cents -= t.Cents
		return Receipt{Paid: true}, actors.Send(ctx, b.sys, Deposit{t.To, t.Cents})
	}
	return entity.Start(b.sys, entity.Config{Name: "wallet", Store: b.store}, entity.Handle((*Wallet).Deposit), entity.Respond(transfer))
}

// bank is what every process has. They share nothing but the database.
type bank struct {
	sys   *actors.System
	store *durable.Store
}

func isPostgres(db string) bool {
	return strings.HasPrefix(db, "postgres://") || strings.HasPrefix(db, "postgresql://")
}

func openBank(ctx context.Context, db string) (b bank, err error) {
	open := sqlite.Open
	if isPostgres(db) {
		open = postgres.Open
	}
	if b.store, err = open(ctx, db, durable.Lease(lease), durable.Prefix("wallets_")); err != nil {
		return b, err
	}
	if b.sys, err = actors.NewSystem(durable.WithStore(b.store), actors.WithLogger(slog.New(slog.DiscardHandler))); err != nil {
		return b, errors.Join(err, b.store.Close())
	}
	err = errors.Join(
		actors.Register[Deposit](b.sys, "deposit", actors.Via(b.store), actors.Key(func(d Deposit) string { return d.To })),
		actors.Register[Transfer](b.sys, "transfer", actors.Via(b.store), actors.Key(func(t Transfer) string { return t.From })),
	)
	if err != nil {
		b.close()
	}
	return b, err
}

func (b bank) close() {
	_ = b.sys.Close()
	_ = b.store.Close()
}

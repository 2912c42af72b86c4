package entity_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/durable/sqlite"
)

type Wallet struct{ Cents int }

type Change struct {
	Owner string
	Cents int
}

var ErrInsufficient = errors.New("not enough money")

func (w *Wallet) Change(_ context.Context, c Change) (left int, _ error) {
	if w.Cents += c.Cents; w.Cents < 0 {
		return 0, ErrInsufficient // which also undoes the change
	}
	return w.Cents, nil
}

func Example() {
	ctx := context.Background()
	dir, _ := os.MkdirTemp("", "bank")
	defer os.RemoveAll(dir)
	store, _ := sqlite.Open(ctx, filepath.Join(dir, "bank.db"))
	defer store.Close()
	sys, _ := actors.NewSystem(durable.WithStore(store))
	defer sys.Close()

	_ = actors.Register[Change](sys, "change", actors.Via(store), actors.Key(func(c Change) string { return c.Owner }))
	_ = actors.RegisterError(sys, "insufficient", ErrInsufficient)
	wallets, _ := entity.Start(sys, entity.Config{Name: "wallet", Store: store}, entity.Respond((*Wallet).Change))

	fmt.Println(actors.Request[int](ctx, sys, Change{"ann", 100}))
	fmt.Println(actors.Request[int](ctx, sys, Change{"ann", -30}, actors.ID("t-1")))
	fmt.Println(actors.Request[int](ctx, sys, Change{"ann", -30}, actors.ID("t-1"))) // a repeat
	_, err := actors.Request[int](ctx, sys, Change{"ann", -500})
	fmt.Println(errors.Is(err, ErrInsufficient))
	fmt.Println(wallets.Read(ctx, "ann"))
	// Output:
	// 100 <nil>
	// 70 <nil>
	// 70 <nil>
	// true
	// {70} true <nil>
}

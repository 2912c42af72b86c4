package cqrs_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cqrs"
	"github.com/mailroom/mailroom/supervisor"
)

type (
	Paid struct {
		Order  string
		Amount int
	}
	Ship   struct{ Order string }
	Refund Paid

	Checkout struct {
		Paid    int
		Problem string
	}
)

func (m Paid) AggregateID() string   { return m.Order }
func (m Ship) AggregateID() string   { return m.Order }
func (m Refund) AggregateID() string { return m.Order }

// A saga refunds an order that will never ship, and the program reads where it stands.
func ExampleOnFailure() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	must := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	sys, err := actors.NewSystem(actors.WithLogger(slog.New(slog.DiscardHandler)))
	must(err)

	paid, ship, refund := cqrs.Type[Paid]("payment.paid"), cqrs.Type[Ship]("shipping.ship"), cqrs.Type[Refund]("payment.refund")
	refunds := make(chan Refund, 1)
	engine, err := cqrs.Start(sys, cqrs.Config{},
		cqrs.Context("payment", cqrs.Publishes("events", paid), cqrs.Accepts("commands", refund),
			cqrs.Handle(func(_ context.Context, _ *cqrs.Scope, c Refund) error {
				refunds <- c
				return nil
			})),
		cqrs.Context("shipping", cqrs.Accepts("commands", ship),
			cqrs.Handle(func(context.Context, *cqrs.Scope, Ship) error {
				return supervisor.Permanent(errors.New("out of stock"))
			})),
		cqrs.Saga("checkout",
			cqrs.Listens("payment", "events", paid), cqrs.Sends("shipping", "commands", ship), cqrs.Sends("payment", "commands", refund),
			cqrs.Begin(Paid.AggregateID, func(ctx context.Context, s *cqrs.Instance[Checkout], e cqrs.Event[Paid]) error {
				s.State.Paid = e.Data.Amount
				return s.Send(ctx, "shipping", Ship{s.Key})
			}),
			cqrs.OnFailure(func(ctx context.Context, s *cqrs.Instance[Checkout], f cqrs.Failure[Ship]) error {
				s.State.Problem = f.Context + " gave up"
				return s.Send(ctx, "payment", Refund{f.Command.Order, s.State.Paid})
			})))
	must(err)

	_, status, err := cqrs.ReadSaga[Checkout](ctx, engine, "checkout", "order-1")
	must(err)
	fmt.Println(status)

	payment, err := engine.Scope("payment")
	must(err)
	must(payment.Publish(ctx, Paid{"order-1", 30}))
	select {
	case c := <-refunds:
		fmt.Println("refunded", c.Amount)
	case <-ctx.Done():
	}

	state, status, err := cqrs.ReadSaga[Checkout](ctx, engine, "checkout", "order-1")
	must(err)
	fmt.Printf("%v: %+v\n", status, state)
	must(sys.Shutdown(ctx))
	// Output:
	// not begun
	// refunded 30
	// running: {Paid:30 Problem:shipping gave up}
}

// Command hybrid uses three routes in one program. A shop takes orders in memory,
// and commits each with its event to a SQLite outbox. The events go through NATS
// to a warehouse, which is another system and could be another process.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/transport/nats"
)

type placeOrder struct{ Customer, Item string } // stays in memory

type orderPlaced struct { // goes through the outbox, and then NATS
	Number         int64
	Customer, Item string
}

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	dir, err := os.MkdirTemp("", "hybrid")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	ns, err := server.NewServer(&server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: true, SyncAlways: true, StoreDir: dir, NoSigs: true})
	if err != nil {
		return err
	}
	ns.Start()
	defer ns.WaitForShutdown()
	defer ns.Shutdown()
	if !ns.ReadyForConnections(30 * time.Second) {
		return errors.New("NATS did not start")
	}
	store, err := sqlite.Open(ctx, filepath.Join(dir, "shop.db"))
	if err != nil {
		return err
	}
	defer store.Close()

	warehouse, err := newSystem(ctx, ns.ClientURL())
	if err != nil {
		return err
	}
	defer warehouse.Close()
	packed := make(chan orderPlaced, 16)
	if _, err := actors.Subscribe(warehouse, "packing", func(ctx context.Context, o orderPlaced) error {
		select {
		case packed <- o:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}); err != nil {
		return err
	}

	shop, err := newSystem(ctx, ns.ClientURL(), durable.WithStore(store))
	if err != nil {
		return err
	}
	defer shop.Close()
	if err := openTill(ctx, shop, store); err != nil {
		return err
	}
	return buy(ctx, shop, packed)
}

// newSystem returns one whose orderPlaced goes through NATS, in order for each customer.
func newSystem(ctx context.Context, url string, opts ...actors.SystemOption) (*actors.System, error) {
	bus, err := nats.Open(ctx, nats.Config{URL: url, SyncsAlways: true})
	if err != nil {
		return nil, err
	}
	sys, err := actors.NewSystem(append(opts, actors.WithLogger(slog.New(slog.DiscardHandler)))...)
	if err != nil {
		return nil, errors.Join(err, bus.Close())
	}
	byCustomer := actors.Key(func(o orderPlaced) string { return o.Customer })
	if err := actors.Register[orderPlaced](sys, "shop.order-placed", actors.Via(bus), byCustomer); err != nil {
		return nil, errors.Join(err, sys.Close(), bus.Close())
	}
	return sys, nil
}

var errSoldOut = errors.New("sold out")

// openTill answers a placeOrder with its number. The event goes out only if the order commits.
func openTill(ctx context.Context, shop *actors.System, store *durable.Store) error {
	if _, err := store.DB().ExecContext(ctx, "CREATE TABLE orders (number INTEGER PRIMARY KEY, customer TEXT, item TEXT)"); err != nil {
		return err
	}
	_, err := actors.Respond(shop, "till", func(ctx context.Context, p placeOrder) (int64, error) {
		tx, err := store.DB().BeginTx(ctx, nil)
		if err != nil {
			return 0, err
		}
		defer tx.Rollback() //nolint:errcheck // it fails after a commit
		o := orderPlaced{Customer: p.Customer, Item: p.Item}
		if err := tx.QueryRowContext(ctx, "INSERT INTO orders (customer, item) VALUES ($1, $2) RETURNING number", p.Customer, p.Item).Scan(&o.Number); err != nil {
			return 0, err
		}
		if err := durable.Publish(ctx, store, tx, o); err != nil {
			return 0, err
		}
		if p.Item == "piano" { // found out late, so the event is rolled back too
			return 0, errSoldOut
		}
		return o.Number, tx.Commit()
	})
	return err
}

func buy(ctx context.Context, shop *actors.System, packed <-chan orderPlaced) error {
	var last int64
	for _, item := range []string{"teapot", "piano", "kettle"} {
		switch number, err := actors.Request[int64](ctx, shop, placeOrder{"ann", item}); {
		case errors.Is(err, errSoldOut):
			fmt.Printf("shop: the %s is sold out\n", item)
		case err != nil:
			return err
		default:
			fmt.Printf("shop: order %d is a %s\n", number, item)
			last = number
		}
	}
	for seen := int64(0); seen < last; {
		select {
		case o := <-packed:
			if o.Number > seen { // delivery is at least once
				fmt.Printf("warehouse: packed order %d, a %s for %s\n", o.Number, o.Item, o.Customer)
				seen = o.Number
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

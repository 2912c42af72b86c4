//go:build unix

package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/internal/host"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/nats"
)

const (
	workerEnv = "MAILROOM_SOAK_WORKER" // holds its settings
	lease     = 6 * time.Second        // of the store, and the broker's deadline
)

// settings are what a worker is started with.
type settings struct {
	Name, Dir, Bind, Secret, Store, Broker string
	Counters                               string // the database, with no proxy
	Seeds                                  []string
	Seed                                   uint64
	Gap                                    time.Duration // between a path's bursts
	Swallow                                []note        // planted losses
}

// order is a line of a worker's standard input. At the end of that, it shuts down.
type order struct {
	Cut    []string // the addresses that it cannot reach
	Linger bool     // its counters are to wait between checking their contexts and writing
	Quiet  bool     // it is to send no more
}

type worker struct {
	settings
	history  *history
	store    *durable.Store
	counters *sql.DB
	bus      *broker.Broker
	sys      *actors.System
	node     *cluster.Node
	order    atomic.Pointer[order]
}

// work is the life of a worker process.
func work(encoded string) (err error) {
	w, orders := new(worker), json.NewDecoder(os.Stdin)
	if err := errors.Join(json.Unmarshal([]byte(encoded), &w.settings), w.obey(orders)); err != nil {
		return err
	}
	if w.history, err = openHistory(w.Dir, w.Name); err != nil {
		return err
	}
	began := time.Now()
	sends, err := w.start()
	if err != nil {
		return err
	}
	fmt.Println("ready")

	var tasks sync.WaitGroup
	sending, quiet := context.WithCancel(context.Background())
	tasks.Go(func() { w.watch(sending) })
	for i, p := range paths() {
		tasks.Go(func() { w.produce(sending, p, sends[i], rand.New(rand.NewPCG(w.Seed, uint64(i)))) })
	}
	tasks.Go(func() { w.makeTransfers(sending, rand.New(rand.NewPCG(w.Seed, uint64(len(paths()))))) })
	for w.obey(orders) == nil {
		if w.order.Load().Quiet {
			quiet()
		}
	}
	quiet()
	tasks.Wait()
	w.stop(began)
	return errors.Join(w.store.Close(), w.counters.Close())
}

func (w *worker) obey(orders *json.Decoder) error {
	next := new(order)
	err := orders.Decode(next)
	if err == nil {
		w.order.Store(next)
	}
	return err
}

func (w *worker) start() (sends []sendFunc, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if w.store, err = postgres.Open(ctx, w.Store, durable.Lease(lease)); err != nil {
		return nil, err
	}
	if w.counters, err = sql.Open("pgx", w.Counters); err != nil {
		return nil, err
	}
	w.counters.SetMaxOpenConns(2)
	if w.bus, err = nats.Open(ctx, nats.Config{URL: w.Broker, AcceptLoss: []string{"*"}}, broker.AckDeadline(lease)); err != nil {
		return nil, err
	}
	opts := []actors.SystemOption{actors.NodeName(nodeOf(w.Name)), durable.WithStore(w.store), actors.WithLogger(slog.New(slog.NewTextHandler(os.Stderr, nil)))}
	if w.Swallow != nil {
		opts = append(opts, actors.InterceptHandlers(actors.Around(w.swallow)))
	}
	if w.sys, err = actors.NewSystem(opts...); err != nil {
		return nil, err
	}
	_, err = actors.Subscribe(w.sys, "letters", func(_ context.Context, l actors.DeadLetter) error {
		w.history.add(letterEvent(buried, l))
		return nil
	}, actors.Local())
	if err := errors.Join(err, actors.RegisterError(w.sys, "poisoned", errPoisoned)); err != nil {
		return nil, err
	}
	for _, p := range paths() {
		send, err := p.wire(w, p)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", p.name, err)
		}
		sends = append(sends, send)
	}
	if _, err := hostWallets(w.sys, w.store); err != nil {
		return nil, fmt.Errorf("%s: %w", transferPath, err)
	}
	ctx = host.WithFirewall(ctx, func(addr string) bool { return slices.Contains(w.order.Load().Cut, addr) })
	w.node, err = cluster.Join(ctx, w.sys, cluster.Config{Bind: w.Bind, Seeds: w.Seeds, Secret: w.Secret})
	return sends, err
}

// swallow settles the planted losses without handling them.
func (w *worker) swallow(ctx context.Context, msg any, next func(context.Context, any) error) error {
	if n := noteOf(msg); slices.Contains(w.Swallow, note{Path: n.Path, From: n.From, N: n.N}) {
		return nil
	}
	return next(ctx, msg)
}

// stop shuts the system down, and notes the dead letters that may end with the process.
func (w *worker) stop(began time.Time) {
	if err := w.node.Err(); err != nil {
		w.history.add(event{What: broken, Text: err.Error()})
	}
	_ = w.sys.Close() // it logs its error, and what it leaves is among the letters
	if ledger := w.sys.Stats().Ledger; !ledger.Balanced() || ledger.Pending != 0 {
		w.history.add(event{What: broken, Text: "after shutdown the ledger is " + ledger.String()})
	}
	ctx, cancel := context.WithTimeout(context.Background(), sendTime)
	defer cancel()
	// The broker is closed, which fails the list only after Match has seen the rest.
	_, _ = w.sys.DeadLetters().List(ctx, actors.Filter{Match: func(l actors.DeadLetter) bool {
		if l.Time.After(began) {
			w.history.add(letterEvent(dead, l))
		}
		return false
	}})
}

func (w *worker) members() (names []string) {
	for _, m := range w.node.Members() {
		names = append(names, m.Name)
	}
	return names
}

func noteOf(msg any) (n note) {
	switch m := msg.(type) {
	case interface{ content() note }:
		return m.content()
	case actors.Undecoded:
		_ = json.Unmarshal(m.Body, &n) // the checker reports a letter with no path
	}
	return n
}

func letterEvent(kind what, l actors.DeadLetter) event {
	e := event{What: kind, At: l.Time, note: noteOf(l.Message), ID: l.ID, Text: l.Err.Error()}
	if l.To != nil && l.To.Node != "" {
		e.Nodes = []string{l.To.Node}
	}
	return e
}

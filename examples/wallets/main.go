//go:build unix

// Command wallets keeps wallets as durable entities on three processes. It makes transfers
// while it kills and freezes those, and then shows that the money is all there.
//
//	go run ./examples/wallets [-db postgres://me@localhost/bank]
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mailroom/mailroom/actors"
)

const (
	opening = 1000 // cents in each wallet
	tellers = 8
)

var owners = []string{"ann", "bob", "cy", "dee", "eve", "fay", "gus", "hal", "ida", "jo"}

func main() {
	db := flag.String("db", "", "a PostgreSQL URL or a SQLite file; by default a temporary file")
	flag.Parse()
	if flag.NArg() > 0 {
		log.Fatal("give the database with -db")
	}
	if err := run(*db); err != nil {
		log.Fatal(err)
	}
}

func run(db string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	if db := os.Getenv(nodeVariable); db != "" {
		return serve(ctx, db)
	}
	if db == "" {
		dir, err := os.MkdirTemp("", "wallets")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		db = filepath.Join(dir, "bank.db")
	}
	b, err := openBank(ctx, db)
	if err != nil {
		return err
	}
	defer b.close()
	o := &office{bank: b, run: fmt.Sprintf("%08x/", rand.Uint32()), expected: map[string]int{}}
	if err := o.trade(ctx, db); err != nil {
		return err
	}
	return o.audit(ctx)
}

// office asks for transfers, and keeps its own books from nothing but the receipts.
type office struct {
	bank
	run string // begins each key and ID, so that a database can be used again

	mu                     sync.Mutex
	expected               map[string]int
	paid, refused, repeats int
}

// trade fills the wallets, and makes transfers for as long as the nodes are being harmed.
func (o *office) trade(ctx context.Context, db string) error {
	nodes := []*node{{name: "east", db: db}, {name: "north", db: db}, {name: "west", db: db}}
	for _, n := range nodes {
		if err := n.start(ctx); err != nil {
			return err
		}
		defer n.kill()
	}
	for _, owner := range owners {
		if err := actors.Send(ctx, o.sys, Deposit{o.run + owner, opening}); err != nil {
			return err
		}
		o.expected[o.run+owner] = opening
	}
	fmt.Printf("%d wallets of %d cents, on %d nodes\n", len(owners), opening, len(nodes))

	group, working := errgroup.WithContext(ctx)
	open, closeDoors := context.WithCancel(working)
	defer closeDoors()
	for teller := range tellers {
		group.Go(func() error {
			for n := 0; sleep(open, 10*time.Millisecond); n++ {
				pair := rand.Perm(len(owners))
				t := Transfer{From: o.run + owners[pair[0]], To: o.run + owners[pair[1]], Cents: 1 + rand.IntN(opening/4)}
				if err := o.transfer(working, fmt.Sprint(o.run, teller, "-", n), t); err != nil {
					return err
				}
			}
			return nil
		})
	}
	err := harm(ctx, nodes, o.say)
	closeDoors()
	return errors.Join(err, group.Wait())
}

// transfer asks until it has a receipt. Each try has the same ID, so the money moves at most once.
func (o *office) transfer(ctx context.Context, id string, t Transfer) error {
	for repeats := 0; ; repeats++ {
		try, cancel := context.WithTimeout(ctx, lease*time.Duration(1+repeats)/2) // impatient, so that there are repeats to see
		receipt, err := actors.Request[Receipt](try, o.sys, t, actors.ID(id))
		cancel()
		if err == nil {
			o.book(t, receipt, repeats)
			return nil
		}
		// After actors.ErrOutcomeUnknown this try may have run, and after any other error an earlier one may have.
		// Only a receipt settles it.
		if !sleep(ctx, 20*time.Millisecond) {
			return fmt.Errorf("transfer %s: %w", id, err)
		}
	}
}

func (o *office) book(t Transfer, r Receipt, repeats int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.repeats += repeats
	if !r.Paid {
		o.refused++
		return
	}
	o.paid++
	o.expected[t.From] -= t.Cents
	o.expected[t.To] += t.Cents
}

func (o *office) say(what string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	fmt.Printf("%6d paid: %s\n", o.paid, what)
}

// audit compares each wallet with the books. Every node has been killed by now, so
// this process takes the wallets over, and makes the deposits that were on their way.
func (o *office) audit(ctx context.Context) error {
	o.say("kill -9 for all, and audit")
	wallets, err := hostWallets(o.bank)
	if err != nil {
		return err
	}
	for {
		queues, err := o.store.Queues(ctx)
		if err != nil {
			return err
		} else if len(queues) == 0 {
			break
		}
		sleep(ctx, 50*time.Millisecond)
	}
	fmt.Printf("%d transfers paid, %d refused, %d requests repeated with the same ID\n", o.paid, o.refused, o.repeats)
	total, wrong := 0, 0
	for _, owner := range owners {
		w, _, err := wallets.Read(ctx, o.run+owner)
		if err != nil {
			return err
		}
		fmt.Printf("  %-3s has %5d, and the receipts say %5d\n", owner, w.Cents, o.expected[o.run+owner])
		if total += w.Cents; w.Cents != o.expected[o.run+owner] {
			wrong++
		}
	}
	if wrong > 0 {
		return fmt.Errorf("%d wallets differ from the receipts", wrong)
	}
	fmt.Printf("%d of %d cents: the money is all there\n", total, opening*len(owners))
	return nil
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

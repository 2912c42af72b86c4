package main

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable/entity"
)

// walletRows returns requests with IDs to durable entities, beside the transaction that gives the same promise.
func walletRows(seed uint64) []row {
	s := sizes{rand.New(rand.NewPCG(seed, 3))}
	many := load{senders: s.between(32, 64), keys: texts(s.between(2000, 9000), s.between(8, 36)), seed: s.Uint64()}
	hot := load{senders: many.senders, keys: many.keys[:1]}
	file := site{database: sqliteDatabase(), nodes: 1}
	near := site{database: postgresDatabase(), nodes: 1}
	far := site{database: postgresDatabase(), nodes: 1, distance: time.Millisecond}
	twoNear, twoFar := near, far
	twoNear.nodes, twoFar.nodes = 2, 2
	versus := func(name string, l load, at site) row {
		return l.row(name, entrant{"mailroom", l.on(at, durableWallets())}, entrant{"a hand-written transaction", l.on(at, handWrittenWallets(l.keys))})
	}
	return []row{
		versus("wallets, on loopback", many, near).atLeast(2),
		versus("wallets, 1 ms away", many, far).atLeast(2),
		versus("wallets on two nodes, on loopback", many, twoNear).atLeast(2),
		versus("wallets on two nodes, 1 ms away", many, twoFar).atLeast(2),
		versus("wallets, SQLite", many, file),
		versus("one hot wallet, on loopback", hot, near),
		versus("one hot wallet, 1 ms away", hot, far),
	}
}

type wallet struct{ Cents int64 }

func (w *wallet) deposit(_ context.Context, t task) (int64, error) {
	w.Cents += t.N
	return w.Cents, nil
}

func durableWallets() service {
	return ourService(func(ctx context.Context, n ourNode) func(task) {
		n.stores(byKey())
		must(entity.Start(n.sys, entity.Config{Name: "wallet", Store: n.store}, entity.Respond((*wallet).deposit)))
		return func(t task) {
			if must(actors.Request[int64](ctx, n.sys, t, actors.ID(t.id()))) >= t.N {
				n.handled(t.N)
			}
		}
	})
}

// handWrittenWallets locks the row, records the ID and the reply, and updates. Its pool is as large as a store's, and its rows exist already.
func handWrittenWallets(keys []string) service {
	return service{
		prepare: func(at site, address string) {
			db, _ := at.connect(address)
			defer db.Close()
			tx := must(db.Begin())
			must(tx.Exec(`CREATE TABLE wallets (name TEXT PRIMARY KEY, cents BIGINT NOT NULL)`))
			must(tx.Exec(`CREATE TABLE replies (id TEXT PRIMARY KEY, cents BIGINT NOT NULL)`))
			for _, key := range keys {
				must(tx.Exec(`INSERT INTO wallets VALUES ($1, 0) ON CONFLICT DO NOTHING`, key))
			}
			ok(tx.Commit())
		},
		start: func(_ context.Context, at site, address string, handled func(int64)) node {
			db, _ := at.connect(address)
			lock := " FOR UPDATE"
			if at.isFile() { // a transaction has the one writer from its start
				lock = ""
				db.SetMaxOpenConns(1)
			}
			read := must(db.Prepare(`SELECT cents FROM wallets WHERE name = $1` + lock))
			record := must(db.Prepare(`INSERT INTO replies VALUES ($1, $2) ON CONFLICT DO NOTHING`))
			update := must(db.Prepare(`UPDATE wallets SET cents = $1 WHERE name = $2`))
			return node{func(t task) {
				tx, cents := must(db.Begin()), int64(0)
				ok(tx.Stmt(read).QueryRow(t.Key).Scan(&cents))
				expect("new IDs", must(must(tx.Stmt(record).Exec(t.id(), cents+t.N)).RowsAffected()), 1)
				must(tx.Stmt(update).Exec(cents+t.N, t.Key))
				ok(tx.Commit())
				handled(t.N)
			}, func() { ok(db.Close()) }}
		},
	}
}

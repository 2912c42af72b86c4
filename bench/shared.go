package main

import (
	"context"
	"database/sql"
	"fmt"
	"math/rand/v2"
	"net/url"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
)

// sharedRows returns the work of nodes that share a database, timed from send to handled.
func sharedRows(seed uint64) []row {
	l := sharedLoad(seed)
	file := site{database: sqliteDatabase(), nodes: 1} // between stores, SQLite polls
	near := site{database: postgresDatabase(), nodes: 2}
	far := site{database: postgresDatabase(), nodes: 2, distance: time.Millisecond}

	versus := func(name string, at site, ours, rivers service) row {
		return l.row(name, entrant{"mailroom", l.on(at, ours)}, entrant{"river", l.on(at, rivers)})
	}
	everywhere := func(name string, ours service) row {
		return l.row(name, entrant{"mailroom, SQLite", l.on(file, ours)}, entrant{"mailroom, PostgreSQL", l.on(near, ours)},
			entrant{"mailroom, PostgreSQL 1 ms away", l.on(far, ours)})
	}
	one, four := far, far
	one.nodes, four.nodes = 1, 4
	fourfold := l
	fourfold.senders *= 4
	moreNodes := func(name string, l load, s service) row {
		return l.row("more nodes, 1 ms away, "+name, entrant{"mailroom, 1 node", l.on(one, s)}, entrant{"mailroom, 4 nodes", l.on(four, s)})
	}
	return []row{
		versus("plain, on loopback", near, plainSends(), riverJobs(false)).atLeast(3),
		versus("keys and IDs, on loopback", near, identifiedSends(), riverJobs(true)).atLeast(3),
		versus("plain, 1 ms away", far, plainSends(), riverJobs(false)).atLeast(3),
		versus("keys and IDs, 1 ms away", far, identifiedSends(), riverJobs(true)).atLeast(3),
		versus("keyed and Transactional, 1 ms away", far, transactionalSends(), riverTransactions()).atLeast(1.5),
		moreNodes("keyed", l, keyedSends()),
		moreNodes("keyed, with four times the senders", fourfold, keyedSends()),
		moreNodes("keyed and Transactional", l, transactionalSends()),
		everywhere("stored confirmed sends", confirmedSends()),
		everywhere("stored requests", storedRequests()),
		everywhere("futures, submitted and awaited", awaitedFutures()),
		everywhere("the outbox, to a subscriber in memory", outboxEvents()),
		everywhere("CQRS commands, until projected", commands()),
	}
}

func sharedLoad(seed uint64) load {
	s := sizes{rand.New(rand.NewPCG(seed, 2))}
	return load{senders: s.between(32, 64), keys: texts(s.between(200, 900), s.between(8, 36)), seed: s.Uint64()}
}

// site is a database, and the nodes that share it.
type site struct {
	database
	nodes    int
	distance time.Duration // in each direction
}

func (s site) isFile() bool { return s.name == "SQLite" }

func (s site) connect(address string) (*sql.DB, durable.Dialect) {
	connect := postgres.Connect
	if s.isFile() {
		connect = func(path string) (*sql.DB, durable.Dialect, error) { return sqlite.Connect(context.Background(), path) }
	}
	db, dialect, err := connect(address)
	ok(err)
	return db, dialect
}

// through returns the address by which the nodes reach the database.
func (s site) through(proxies *distant, address string) string {
	if s.distance == 0 {
		return address
	}
	u := must(url.Parse(address))
	u.Host = proxies.reach(u.Host, s.distance)
	return u.String()
}

// task is what the shared rows send, as JSON. Each has an N of its own, counting from 1.
type task struct {
	Key string
	N   int64
}

func (task) Kind() string          { return "task" }
func (t task) AggregateID() string { return t.Key }
func (t task) id() string          { return strconv.FormatInt(t.N, 10) }

// service is what each node runs.
type service struct {
	prepare    func(at site, address string) // makes its tables
	start      func(ctx context.Context, at site, address string, handled func(n int64)) node
	hasEffects bool // each task writes a row, with insertEffect
}

const insertEffect = "INSERT INTO effects (n) VALUES ($1)"

type node struct {
	send func(task)
	stop func()
}

// load is senders, each of which stays with one node and draws a key for every task.
type load struct {
	senders int
	keys    []string
	seed    uint64
}

func (l load) row(name string, entrants ...entrant) row {
	return row{name: name, detail: fmt.Sprintf("%d sending, %d keys of %d B", l.senders, len(l.keys), len(l.keys[0])), rounds: 3, entrants: entrants}
}

// on measures a service on an empty database, and checks that each task was handled once.
func (l load) on(at site, s service) func(*meter) {
	const warmUp, timed = 500 * time.Millisecond, time.Second
	return func(m *meter) {
		at.create(func(address string) {
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			db, _ := at.connect(address)
			defer db.Close()
			s.prepare(at, address)
			must(db.Exec("CREATE TABLE effects (n BIGINT PRIMARY KEY)"))

			var proxies distant
			defer proxies.close()
			var p progress
			nodes := make([]node, at.nodes)
			spread(at.nodes, at.nodes, new(sync.WaitGroup), func(i int) { nodes[i] = s.start(ctx, at, at.through(&proxies, address), p.count) })

			l.drive(nodes, &p, warmUp)
			m.timeCounted(func() int { return l.drive(nodes, &p, timed) })
			m.report("a second", float64(time.Second)/m.samples[timeUnit][len(m.samples[timeUnit])-1])
			if !at.isFile() {
				m.report("connections", float64(count(db, "pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()")))
			}

			spread(at.nodes, at.nodes, new(sync.WaitGroup), func(i int) { nodes[i].stop() })
			sent := p.sent.Load()
			expect("tasks handled", p.handled.Load(), sent)
			expect("the sum of their numbers", p.sum.Load(), sent*(sent+1)/2)
			if s.hasEffects {
				expect("rows written", count(db, "effects"), sent)
			}
		})
	}
}

func count(db *sql.DB, from string) (n int64) {
	ok(db.QueryRow("SELECT count(*) FROM " + from).Scan(&n))
	return n
}

// progress counts the tasks of all the nodes.
type progress struct{ sent, handled, sum atomic.Int64 }

func (p *progress) count(n int64) {
	p.sum.Add(n)
	p.handled.Add(1)
}

// drive sends for so long, waits until all has been handled, and returns how many tasks that was.
//
// Sending can be many times as fast as handling. So that the wait stays short, senders pause
// while the backlog is more than a few tasks for each of them plus half of what has been handled.
func (l load) drive(nodes []node, p *progress, span time.Duration) int {
	before, end := p.sent.Load(), time.Now().Add(span)
	spread(l.senders, l.senders, new(sync.WaitGroup), func(sender int) {
		for keys := rand.New(rand.NewPCG(l.seed, uint64(sender))); time.Now().Before(end); {
			if handled := p.handled.Load(); p.sent.Load()-handled > int64(4*l.senders)+(handled-before)/2 {
				time.Sleep(time.Millisecond)
				continue
			}
			nodes[sender%len(nodes)].send(task{l.keys[keys.IntN(len(l.keys))], p.sent.Add(1)})
		}
	})
	for p.handled.Load() < p.sent.Load() {
		if time.Sleep(time.Millisecond); time.Since(end) > 2*time.Minute {
			panic(fmt.Sprintf("gave up waiting, with %d of %d tasks handled", p.handled.Load(), p.sent.Load()))
		}
	}
	return int(p.sent.Load() - before)
}

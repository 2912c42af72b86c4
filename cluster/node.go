// Package cluster lets the actors of several processes reach each other, with no
// broker. After [Join], the same Publish, Send and Request calls cross nodes.
//
// Members are found with hashicorp/memberlist, and messages go directly between
// nodes over mutual TLS. Delivery is at least once: a sender keeps each message
// until it is settled, and gives it to another node if that one is lost. An
// entity's key has one owner, and in a partition only the larger side runs entities.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster/internal/roster"
	"github.com/mailroom/mailroom/cluster/internal/session"
	"github.com/mailroom/mailroom/cluster/internal/shards"
	"github.com/mailroom/mailroom/cluster/internal/tally"
	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/inspect"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sleep"
)

// Node is a system's place in a cluster. The system's Shutdown leaves the
// cluster, having drained, so that nothing is lost or repeated.
type Node struct {
	sys  *actors.System
	cfg  Config
	net  *network
	list *memberlist.Memberlist
	conn *router.System // set before connected is closed

	connected    chan struct{}
	leaveOnce    once
	handOverWake chan struct{} // see wakeHandOver

	buffers   session.Buffers
	spareKeys *keyState // a list, until the next tick
	sleepers  sleep.Pool
	clock     *clock.Clock // theirs

	// mu guards the rest, and all peers, sessions' sending sides, groups and entries. Neither user code nor
	// memberlist is called with it held. Code that may have let a message move ends with unlockAndMove.
	mu sync.Mutex

	// Members:
	self             *peer
	peers            map[string]*peer // by per-start ID
	byName           map[string]*peer // those whose tables are in use
	lost             map[string]time.Time
	dialling         map[string]bool // the addresses that searches are
	silentSeeds      []string        // in the last search
	removedSeeds     []string
	rejections       []error   // the same
	rejectedAt       time.Time // when that was last logged
	sessions         uint64    // that it has begun
	lookedAt, wokeAt time.Time // the last tick, and the last after a long gap

	// Ownership:
	roster        *roster.Roster
	claims        claims
	sharing       sharing
	isOutnumbered bool

	// Routing:
	table       ownTable
	routes      routes
	topics      topics
	later       schedule
	local       localDeliveries
	stirred     []*group
	stirredKeys []*keyState
	order       uint64 // of the last message
	scratch     []byte // for a message's envelope
	inWindows   int
	ledger      actors.Stats

	joining    bool
	isClosed   bool // to messages
	err        error
	changed    chan struct{}
	chores     chores
	rebalances chores // which must not wait behind user code
	events     chores
}

const (
	joinLimit = 10 * time.Second // for live peers to answer a new node
	syncLimit = 5 * time.Second  // for them to learn of a change
)

// Join makes sys a node, and returns once it and its live peers know each
// other's subscriptions. A seed that is down is no error; one that rejects this
// node is [ErrRejected], and a live node with the same name is actors.ErrNameTaken.
// If Join fails, sys goes on alone.
//
// Every subscription and handler, present and future, can then be reached from
// other nodes unless it is actors.Local. One whose type would not survive its
// codec is refused. So is an actors.Singleton that is running already, with no store to decide where.
func Join(ctx context.Context, sys *actors.System, cfg Config) (*Node, error) {
	if sys == nil {
		return nil, invalidf("the system is nil")
	}
	cfg, err := cfg.checked(sys.Name())
	if err != nil {
		return nil, err
	}
	n := &Node{
		sys: sys, cfg: cfg, clock: clock.New(), connected: make(chan struct{}), leaveOnce: once{done: make(chan struct{})}, joining: true,
		peers: map[string]*peer{}, byName: map[string]*peer{}, lost: map[string]time.Time{}, handOverWake: make(chan struct{}, 1), lookedAt: time.Now(), claims: claims{}, dialling: map[string]bool{},
		table: ownTable{version: 1, listeners: map[uint64]*listener{}, entities: map[string]*listener{}},
		local: localDeliveries{unsettled: map[*localDelivery]struct{}{}}, topics: newTopics(),
	}
	if n.net, err = listen(ctx, newID(), &n.cfg); err != nil {
		return nil, err
	}
	n.routes, n.roster = newRoutes(n), roster.New(n.net.id, n.Addr(), sys.Name(), cfg.AllSides)
	n.sharing.tally = tally.New(n.net.id, n.roster)
	n.self = &peer{id: n.net.id, addr: n.Addr(), name: sys.Name(), labels: cfg.Labels, known: true, needs: map[string]*shards.Bits{}}
	n.byName[sys.Name()] = n.self
	if _, port, _ := splitAddr(cfg.Bind, 0); port != 0 || cfg.Advertise != "" { // so others may have it as their seed
		n.roster.AwaitCallers(3 * searchEvery)
	}
	if err = (*router.System)(sys).Connect(ctx, (*carrier)(n)); err == nil {
		n.conn = (*router.System)(sys)
	}
	close(n.connected)
	if err == nil {
		err = n.join(ctx)
	}
	if err == nil {
		err = sys.Extend(ctx, actors.Extension{
			Name: inspect.ClusterName, Drain: n.drain, Flush: n.flush,
			Close:   func(context.Context) error { n.leave(); return nil },
			Health:  func(context.Context) error { return n.health() },
			Inspect: func(context.Context) (any, error) { return n.inspect(), nil },
		})
	}
	if err != nil {
		n.quit(err)
		return nil, err
	}
	return n, nil
}

func (n *Node) join(ctx context.Context) (err error) {
	n.net.serve(n.acceptSession)
	if n.list, err = memberlist.Create(n.gossipConfig()); err != nil {
		return fmt.Errorf("mailroom: cluster: %w", err)
	}
	n.net.tasks.Go(n.watch)
	n.net.tasks.Go(n.handOver)
	if err := n.joinSeeds(ctx); err != nil {
		return err
	}
	n.net.tasks.Go(n.keepSearching)

	n.mu.Lock()
	defer n.unlockAndMove()
	version, topicsVersion := n.table.version, n.topics.version
	n.await(ctx, joinLimit, func() bool { return n.namesake() != nil || n.inStep(version, true) && n.areTopicsKnown(topicsVersion) })
	if twin := n.namesake(); twin != nil {
		return n.errNamesake(twin)
	}
	n.warnIfUnheard(version, "this node has joined")
	n.joining = false
	n.beginTopics(topicsVersion)
	n.awaitKeys(ctx)
	return ctx.Err()
}

// Addr returns the address at which peers reach this node. It can be used as a seed.
func (n *Node) Addr() string { return n.net.addr.String() }

// Err returns nil, unless the node has had to leave because an older node with
// its name was found, as when a partition heals. Its system then goes on alone.
func (n *Node) Err() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.err
}

// Stats returns the ledger of the messages that this node has accepted for
// other nodes. Dead counts dead letters at either end.
func (n *Node) Stats() actors.Stats {
	n.mu.Lock()
	defer n.mu.Unlock()
	st := n.ledger
	st.Pending = int64(n.inWindows + n.later.count)
	return st
}

// SetSecrets changes the secret in use, and the others that are accepted. To
// rotate with no downtime, take each step on every node before the next:
// (old, new), then (new, old), then (new).
func (n *Node) SetSecrets(secret string, others ...string) error {
	keys, err := newKeyring(secret, others)
	if err == nil {
		n.net.keys.Store(&keys)
		n.net.closeConns() // they may rest on a secret that is no longer good
	}
	return err
}

// await waits, with the lock held, for cond or for the time to run out.
func (n *Node) await(ctx context.Context, limit time.Duration, cond func() bool) {
	if cond() {
		return
	}
	if limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limit)
		defer cancel()
	}
	for !cond() && ctx.Err() == nil && n.net.ctx.Err() == nil {
		if n.changed == nil {
			n.changed = make(chan struct{})
		}
		changed := n.changed
		n.unlockAndMove()
		select {
		case <-changed:
		case <-ctx.Done():
		case <-n.net.ctx.Done():
		}
		n.mu.Lock()
	}
}

// signal makes every await look again.
func (n *Node) signal() {
	if n.changed != nil {
		close(n.changed)
		n.changed = nil
	}
}

// chores is work that must not be done with the lock held. It runs in order, on
// a goroutine that exists while there is some.
type chores struct {
	queue   []func()
	running bool
}

func (n *Node) enqueue(c *chores, chore func()) {
	if c.queue = append(c.queue, chore); c.running {
		return
	}
	c.running = true
	go func() {
		<-n.connected
		n.mu.Lock()
		defer n.mu.Unlock()
		for len(c.queue) > 0 {
			chore := c.queue[0]
			c.queue[0], c.queue = nil, c.queue[1:]
			n.mu.Unlock()
			err := guard.Isolate(func() error { chore(); return nil })
			n.mu.Lock()
			if err != nil && c == &n.events {
				n.log(slog.LevelError, "OnEvent failed", "error", err)
			}
		}
		c.queue, c.running = nil, false
		n.signal()
	}()
}

// log is called with the lock held.
func (n *Node) log(level slog.Level, msg string, args ...any) {
	n.enqueue(&n.chores, func() { n.sys.Logger().Log(context.Background(), level, "mailroom: "+msg, args...) })
}

var errLeft = errors.New("this node has left the cluster")

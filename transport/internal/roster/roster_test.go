package roster_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

const (
	deadline = 30 * time.Second
	lease    = 3 * time.Second
)

var audit = roster.Queue{Topic: "orders", Name: "audit"}

// box is as awkward as a broker's may be: a read takes time, misses what is put after it
// has begun, and misses what is deleted before it gets there.
type box struct {
	mu      sync.Mutex
	rand    *rand.Rand
	entries map[string][]byte
}

func newBox(seed uint64) *box {
	return &box{rand: rand.New(rand.NewPCG(seed, 0)), entries: map[string][]byte{}}
}

func (b *box) intN(n int) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.rand.IntN(n)
}

// step runs change after a while.
func (b *box) step(change func()) {
	time.Sleep(time.Duration(b.intN(40)) * time.Millisecond)
	b.mu.Lock()
	defer b.mu.Unlock()
	change()
}

func (b *box) Put(_ context.Context, serial string, body []byte) error {
	b.step(func() { b.entries[serial] = body })
	return nil
}

func (b *box) Delete(_ context.Context, serials []string) error {
	b.step(func() {
		maps.DeleteFunc(b.entries, func(serial string, _ []byte) bool { return slices.Contains(serials, serial) })
	})
	return nil
}

func (b *box) Read(_ context.Context, use func(string, []byte)) error {
	for _, serial := range b.serials() {
		var body []byte
		if b.step(func() { body = b.entries[serial] }); body != nil {
			use(serial, body)
		}
	}
	return nil
}

func (b *box) serials() (serials []string) {
	b.step(func() { serials = slices.Sorted(maps.Keys(b.entries)) })
	return serials
}

type node struct {
	*roster.Roster
	crash func()
}

func claims(types ...string) (list []roster.Claim) {
	for _, typ := range types {
		list = append(list, roster.Claim{Type: typ})
	}
	return list
}

// start returns a node that has recorded its role.
func (b *box) start(t *testing.T, q roster.Queue, role roster.Role) node {
	r := roster.New(roster.Config{
		Box: b, Node: func() string { return "n" }, Deadline: deadline, Lease: lease, Refreshed: func(error) {},
		Roles: func() map[roster.Queue]roster.Role { return map[roster.Queue]roster.Role{q: role} },
	})
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { r.Run(ctx, func() bool { return false }) })
	t.Cleanup(running.Wait)
	check.OK(t, r.Record(ctx, []roster.Queue{q}))
	return node{r, func() { cancel(); running.Wait() }}
}

func TestOnceATypeIsRecordedNoNodeJudgesWithoutIt(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			b := newBox(seed)
			var nodes []node
			var recorded []roster.Claim
			for i := range 15 {
				role := roster.Role{Takes: claims("placed", fmt.Sprint("type", b.intN(i+1)))}
				nodes, recorded = append(nodes, b.start(t, audit, role)), append(recorded, role.Takes...)
				for _, n := range nodes {
					view := check.Must(n.For(t.Context(), audit, time.Now()))
					for _, c := range recorded {
						check.True(t, view.Takes(audit, c), "seed %d: a node would pass over %s", seed, c.Type)
					}
				}
				if gone := b.intN(2 * len(nodes)); gone < len(nodes) {
					if nodes[gone].crash(); b.intN(2) == 0 {
						check.OK(t, nodes[gone].Leave(t.Context()))
					}
					nodes = slices.Delete(nodes, gone, gone+1)
				}
				time.Sleep(time.Duration(b.intN(3)*b.intN(20)) * time.Second)
			}

			// What crashes and changes have left is cleared away, but for one record and each node's latest entries.
			nodes = append(nodes, b.start(t, audit, roster.Role{Takes: claims("placed")}))
			time.Sleep(4 * deadline)
			check.True(t, len(b.serials()) <= 1+2*len(nodes), "seed %d: %d nodes have %d entries", seed, len(nodes), len(b.serials()))
		})
	}
}

func TestANodeStaysAsideOnlyWhileAnotherLives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, paid := newBox(1), claims("paid")
		next := b.start(t, audit, roster.Role{Takes: claims("placed", "paid")})
		old := b.start(t, audit, roster.Role{Takes: claims("placed")})
		old.StepAside(audit)
		time.Sleep(time.Hour)
		check.True(t, old.StaysAside(audit, paid), "it came back while the other ran")
		check.True(t, len(b.serials()) < 20, "an hour has left %d entries", len(b.serials()))
		next.crash()
		time.Sleep(3 * deadline)
		check.True(t, !old.StaysAside(audit, paid), "it stays aside for a node that has died")
	})
}

func TestADeadNodeDoesNotKeepATypeFromBeingRetired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, pick := newBox(1), func(*roster.View, roster.Queue) []roster.Claim { return claims("paid") }
		next, old := b.start(t, audit, roster.Role{Takes: claims("paid")}), b.start(t, audit, roster.Role{Takes: claims("placed")})
		check.Says(t, old.CheckNoTaker(t.Context(), pick), "still takes it")
		next.crash()
		check.OK(t, old.CheckNoTaker(t.Context(), pick))
		check.OK(t, old.Retire(t.Context(), pick))
		check.Equal(t, old.Latest().Taken(audit), claims("placed"))
	})
}

func TestTheRecordsOfNodesThatHaveGoneAreLimited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBox(1)
		for i := range 300 {
			b.entries[fmt.Sprintf("0-%03d", i)] = fmt.Appendf(nil, `{"record":{"topic":"node.%03d","name":"inbox","evictable":true,"claims":[{"type":"job","version":1}]}}`, i)
		}
		n := b.start(t, audit, roster.Role{Takes: claims("placed")})
		queues := check.Must(n.Read(t.Context())).Queues()
		check.Equal(t, []any{len(queues), queues[0].Topic, queues[256]}, []any{257, "node.044", audit})
	})
}

// troubled is one node's way to a box.
type troubled struct {
	*box
	delay   time.Duration // of each call
	refuses atomic.Bool   // to write
}

func (b *troubled) Put(ctx context.Context, serial string, body []byte) error {
	if b.refuses.Load() {
		return errors.New("refused")
	}
	return cmp.Or(wait.For(ctx, b.delay), b.box.Put(ctx, serial, body))
}

func (b *troubled) Read(ctx context.Context, use func(string, []byte)) error {
	return cmp.Or(wait.For(ctx, b.delay), b.box.Read(ctx, use))
}

func configOf(b roster.Box, deadline time.Duration, types ...string) roster.Config {
	return roster.Config{
		Box: b, Node: func() string { return "n" }, Deadline: deadline, Lease: deadline / 3, Refreshed: func(error) {},
		Roles: func() map[roster.Queue]roster.Role {
			return map[roster.Queue]roster.Role{audit: {Takes: claims(types...)}}
		},
	}
}

func TestAShortDeadlineDoesNotFailTheCallsOfASlowServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := roster.New(configOf(&troubled{box: newBox(1), delay: 10 * time.Second}, 3*time.Second, "placed"))
		check.OK(t, r.Record(t.Context(), []roster.Queue{audit}))
	})
}

func TestANodeThatMayBeTakenForDeadDoesNotRelyOnItsLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, queues := newBox(1), []roster.Queue{audit}
		way := &troubled{box: b}
		old := roster.New(configOf(way, deadline, "placed"))
		check.OK(t, old.Record(t.Context(), queues))
		way.refuses.Store(true)

		// The next build calls the roll, and takes a type just as it finds that the old one has not answered.
		takes := claims("placed")
		config := configOf(b, deadline)
		config.Roles = func() map[roster.Queue]roster.Role { return map[roster.Queue]roster.Role{audit: {Takes: takes}} }
		next := roster.New(config)
		check.OK(t, next.Record(t.Context(), queues))
		time.Sleep(deadline + time.Second)
		check.Must(old.Read(t.Context()))
		takes = claims("placed", "paid")
		check.OK(t, next.Record(t.Context(), queues))

		view := check.Must(old.For(t.Context(), audit, time.Now()))
		check.True(t, view.Takes(audit, claims("paid")[0]), "it would pass over a type that has been recorded")
	})
}

func TestANodeLeavesNoQueueToItsOwnLastStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, paid := newBox(1), claims("paid")
		b.start(t, audit, roster.Role{Takes: paid}).crash()
		for name, want := range map[string]bool{"n": false, "another": true} {
			config := configOf(b, deadline, "placed")
			config.Node = func() string { return name }
			r := roster.New(config)
			check.Must(r.Read(t.Context()))
			check.Equal(t, r.HasTaker(audit, paid), want)
		}
	})
}

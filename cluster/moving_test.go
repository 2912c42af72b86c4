package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

// bump adds one to a tally, unless its Do is given a meaning by the test.
type bump struct {
	Key, Do string
	N       int
}

func bumpKey(b bump) string { return b.Key }

// tallies is a cluster of entities that load in create, and save only in their stop hooks.
type tallies struct {
	*testCluster
	opts     []actors.Option
	onCreate func(ctx context.Context, key string) error
	before   func(ctx context.Context, n *node, b bump) error
	onStop   func(ctx context.Context, n *node, key string) error
	refs     map[*node]*actors.Ref[bump]
	all      []*node

	mu           sync.Mutex
	saved, live  map[string]int
	next         map[string]int
	handled      int
	twice, mixed []string
}

type tally struct {
	c   *tallies
	n   *node
	key string
	sum int
}

func newTallies(t *testing.T, opts ...actors.Option) *tallies {
	return &tallies{testCluster: newCluster(t), opts: opts, refs: map[*node]*actors.Ref[bump]{}, saved: map[string]int{}, live: map[string]int{}, next: map[string]int{}}
}

func (c *tallies) prepare(name string) *node {
	n := c.system(name)
	check.OK(c.t, actors.Register[bump](n.System, "bump", actors.Key(bumpKey)))
	c.refs[n] = check.Must(actors.Entities(n.System, "tallies", bumpKey, func(ctx context.Context, key string) (*tally, error) {
		if c.onCreate != nil {
			if err := c.onCreate(ctx, key); err != nil {
				return nil, err
			}
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.live[key]++; c.live[key] > 1 {
			c.twice = append(c.twice, key+" on "+name)
		}
		return &tally{c, n, key, c.saved[key]}, nil
	}, c.opts...))
	c.all = append(c.all, n)
	return n
}

func (c *tallies) host(name string) *node { return c.join(c.prepare(name)) }

func (c *tallies) client(hasKey bool) *node {
	n := c.system("client")
	if hasKey {
		check.OK(c.t, actors.Register[bump](n.System, "bump", actors.Key(bumpKey)))
	} else {
		check.OK(c.t, actors.Register[bump](n.System, "bump"))
	}
	c.all = append(c.all, n)
	return c.join(n)
}

func (e *tally) Receive(ctx context.Context, b bump) error {
	c := e.c
	if c.before != nil {
		if err := c.before(ctx, e.n, b); err != nil {
			return err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if b.Do == "" {
		if b.N != c.next[b.Key] {
			c.mixed = append(c.mixed, fmt.Sprintf("%s got %v, want %d", e.n.Name(), b, c.next[b.Key]))
		}
		c.next[b.Key] = b.N + 1
	}
	if b.Do != "who" {
		e.sum++
		c.handled++
	}
	_ = actors.Reply(ctx, e.n.Name()) // not every sender asks
	return nil
}

func (e *tally) OnStop(ctx context.Context) (err error) {
	time.Sleep(20 * time.Millisecond)
	if e.c.onStop != nil {
		err = e.c.onStop(ctx, e.n, e.key)
	}
	e.c.mu.Lock()
	defer e.c.mu.Unlock()
	e.c.live[e.key]--
	if err = errors.Join(err, ctx.Err()); err == nil {
		e.c.saved[e.key] = e.sum
	}
	return err
}

func (c *tallies) count() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.handled
}

func (c *tallies) owners(from *node) map[string][]string {
	keys := map[string][]string{}
	for i := range someKeys {
		owner := ask(from, bump{Key: strconv.Itoa(i), Do: "who"})
		keys[owner] = append(keys[owner], strconv.Itoa(i))
	}
	return keys
}

// bumpAll sends b to each key.
func (c *tallies) bumpAll(from *node, b bump, opts ...actors.SendOption) {
	for i := range someKeys {
		b.Key = strconv.Itoa(i)
		check.OK(c.t, actors.Send(bg, from.System, b, opts...))
	}
}

func (c *tallies) dead() (letters []string) {
	for _, n := range c.all {
		for _, l := range n.letters() {
			letters = append(letters, fmt.Sprintf("%s: %v: %v", n.Name(), l.Message, l.Err))
		}
	}
	return letters
}

// finish stops every node, and checks that so many bumps were handled and saved, in order and by one entity at a time.
func (c *tallies) finish(want int) {
	c.t.Helper()
	for limit := time.Now().Add(2 * time.Minute); c.count() < want && time.Now().Before(limit); {
		time.Sleep(100 * time.Millisecond)
	}
	for _, n := range c.all {
		_ = n.Close() // its dead letters are counted below
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	sum := 0
	for _, v := range c.saved {
		sum += v
	}
	check.True(c.t, c.handled == want && sum == want, "handled %d and saved %d, want %d", c.handled, sum, want)
	for what, list := range map[string][]string{"second entities": c.twice, "out of order": c.mixed, "dead letters": c.dead()} {
		check.True(c.t, len(list) == 0, "%d %s, first %q", len(list), what, list[:min(2, len(list))])
	}
}

// deploy replaces each host with a new one, while the client bumps each key in turn. It returns how many it sent.
func (c *tallies) deploy(hasKey bool, opts ...actors.SendOption) (sent int) {
	client := c.client(hasKey)
	old := []*node{c.host("a"), c.host("b"), c.host("d")}
	var isDone atomic.Bool
	var sending sync.WaitGroup
	sending.Go(func() {
		for ; !isDone.Load(); sent++ {
			check.OK(c.t, actors.Send(bg, client.System, bump{Key: strconv.Itoa(sent % someKeys), N: sent / someKeys}, opts...))
			time.Sleep(5 * time.Millisecond)
		}
	})
	for _, n := range old {
		time.Sleep(500 * time.Millisecond)
		began := time.Now()
		c.host(n.Name() + "2")
		joined := time.Now()
		time.Sleep(500 * time.Millisecond)
		if err := n.Close(); err != nil {
			c.t.Errorf("closing %s: %.300v", n.Name(), err)
		}
		took := time.Since(joined)
		check.True(c.t, joined.Sub(began) < 5*time.Second && took < 5*time.Second, "the join took %v, and the leave %v", joined.Sub(began), took)
	}
	isDone.Store(true)
	sending.Wait()
	return sent
}

func TestEntitiesThatTalkLoseNothingInARollingDeploy(t *testing.T) {
	other := func(b bump) bump { return bump{Key: "other" + b.Key, Do: "echo", N: b.N} }
	for name, talk := range map[string]func(context.Context, *node, bump) error{
		"Send": func(ctx context.Context, n *node, b bump) error { return actors.Send(ctx, n.System, other(b)) },
		"Confirm": func(ctx context.Context, n *node, b bump) error {
			return actors.Send(ctx, n.System, other(b), actors.Confirm())
		},
		"Request": func(ctx context.Context, n *node, b bump) error {
			_, err := actors.Request[string](ctx, n.System, other(b))
			return err
		},
		"SelfRef": func(ctx context.Context, _ *node, b bump) error {
			return check.Must(actors.SelfRef[bump](ctx)).Tell(ctx, bump{Key: b.Key, Do: "echo", N: b.N})
		},
	} {
		virtual(t, name, func(t *testing.T) {
			c := newTallies(t)
			c.before = func(ctx context.Context, n *node, b bump) error {
				if b.Do != "" {
					return nil
				}
				time.Sleep(100 * time.Millisecond)
				return talk(ctx, n, b)
			}
			c.finish(2 * c.deploy(true))
		})
	}
}

func TestAnEntitysTimersAndChildrenEndBeforeItsKeyMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTallies(t)
		var children sync.Map
		c.onCreate = func(ctx context.Context, key string) error {
			_, isAlive := children.LoadOrStore(key, true)
			check.True(t, !isAlive, "the last child of %s has not stopped", key)
			_, err := actors.Spawn[int](actors.Self(ctx), "child", func(context.Context) (helper, error) {
				return helper(func() { time.Sleep(50 * time.Millisecond); children.Delete(key) }), nil
			})
			if err == nil {
				_, err = actors.Every(ctx, 70*time.Millisecond, bump{Key: key, Do: "who"})
			}
			return err
		}
		c.finish(c.deploy(true))
	})
}

// helper is a child that calls itself as it stops.
type helper func()

func (helper) Receive(context.Context, int) error { return nil }
func (h helper) OnStop(context.Context) error     { h(); return nil }

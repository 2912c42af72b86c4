package cluster_test

import (
	"context"
	"errors"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
)

// someKeys is enough for each of three nodes to own one, but for once in ten million runs.
const someKeys = 48

// counting is a cluster whose nodes run counters.
type counting struct {
	*testCluster
	db   *counters
	refs map[*node]*actors.Ref[command]
	sent atomic.Int64
}

func newCounting(t *testing.T) *counting {
	t.Cleanup(func() { time.Sleep(stallTime) }) // a bubble must not end before a stalled handler
	return &counting{testCluster: newCluster(t), db: newCounters(), refs: map[*node]*actors.Ref[command]{}}
}

func (c *counting) host(name string, changes ...func(*cluster.Config)) *node {
	n := c.system(name)
	registerAdd(c.t, n.System)
	c.refs[n] = check.Must(c.db.host(n.System))
	return c.join(n, changes...)
}

func (c *counting) trio() (a, b, d *node) { return c.host("a"), c.host("b"), c.host("d") }

// next returns an update that is unlike any other.
func (c *counting) next(from *node, key int) update {
	return update{Key: strconv.Itoa(key), Sender: from.Name(), N: int(c.sent.Add(1))}
}

// ask returns the node that has made the update.
func (c *counting) ask(from *node, u update) (string, error) {
	owner, err := actors.Request[string](bg, from.System, add(u))
	return owner, c.db.told(u, err)
}

// addToAll adds one to each key, and returns the keys of each node.
func (c *counting) addToAll(from *node) map[string][]int {
	c.t.Helper()
	keys := map[string][]int{}
	for key := range someKeys {
		owner, err := c.ask(from, c.next(from, key))
		check.OK(c.t, err)
		keys[owner] = append(keys[owner], key)
	}
	return keys
}

func (c *counting) verify(total int) {
	c.t.Helper()
	check.Equal(c.t, c.db.total(), total)
	c.db.verify(c.t)
}

func TestAKeyMovesOnlyAfterEverySendersBacklog(t *testing.T) {
	for name, change := range map[string]func(*counting, *node){
		"a node joins":  func(c *counting, _ *node) { c.host("late") },
		"a node leaves": func(_ *counting, d *node) { go d.Close() },
	} {
		virtual(t, name, func(t *testing.T) {
			c := newCounting(t)
			a, b, d := c.trio()
			send := func(from *node, gap time.Duration) {
				for i := range 2000 {
					u := c.next(from, i%someKeys)
					u.Takes = 20 * time.Millisecond
					check.OK(t, actors.Send(bg, from.System, add(u)))
					time.Sleep(gap)
				}
			}
			send(a, 0)
			time.Sleep(10 * time.Millisecond)
			changed := inBackground(func() error { change(c, d); return nil })
			send(b, time.Millisecond)
			check.OK(t, changed())
			eventually(t, func() bool { return a.settled() && b.settled() }, true)
			c.verify(4000)
		})
	}
}

func TestANodeThatWasFrozenNeverUsesItsOldEntities(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		a, _, d := c.trio()
		c.addToAll(a)
		c.Freeze("d")
		time.Sleep(30 * time.Second)
		check.Equal(t, c.addToAll(a)["d"], nil)
		c.Thaw("d")
		time.Sleep(30 * time.Second)
		check.True(t, c.addToAll(a)["d"] != nil, "it got no keys back")
		c.addToAll(d)
		c.verify(4 * someKeys)
	})
}

func TestAHandlerThatOutlivesItsLeaseIsToldBeforeItSaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		a, _, _ := c.trio()
		stalled := c.next(a, c.addToAll(a)["d"][0])
		stalled.StallsOn = "d"
		check.OK(t, actors.Send(bg, a.System, add(stalled)))
		time.Sleep(time.Second)
		c.Freeze("d")
		time.Sleep(stallTime / 2)
		c.addToAll(a)
		time.Sleep(stallTime)
		c.Thaw("d")
		time.Sleep(30 * time.Second)
		c.addToAll(a)
		c.verify(3*someKeys + 1)
	})
}

func TestKeysAreServedWithinFifteenSecondsOfACrash(t *testing.T) {
	for name, end := range map[string]func(*counting){"killed": func(c *counting) { c.Kill("d") }, "silent": func(c *counting) { c.Crash("d") }} {
		virtual(t, name, func(t *testing.T) {
			c := newCounting(t)
			a, _, _ := c.trio()
			key := c.addToAll(a)["d"][0]
			end(c)
			ctx, err := within(t, 15*time.Second), actors.ErrNodeLost
			for errors.Is(err, actors.ErrNodeLost) && ctx.Err() == nil { // as it is for one that was sent to the dead node
				err = actors.Send(ctx, a.System, add(c.next(a, key)), actors.Confirm())
			}
			check.OK(t, err)
			c.verify(someKeys + 1)
		})
	}
}

// withdrawOnBothSides has two nodes at once make an update that each key, at 1, allows once. It returns how many did so for each key.
func (c *counting) withdrawOnBothSides(sides ...*node) map[int64]int {
	successes := make([]atomic.Int64, someKeys)
	var calls sync.WaitGroup
	for key := range someKeys {
		for _, from := range sides {
			u := c.next(from, key)
			u.OnlyAt, u.Takes = 1, time.Second
			calls.Go(func() {
				if check.Err(c.ask(from, u)) == nil {
					successes[key].Add(1)
				}
			})
		}
	}
	calls.Wait()
	keys := map[int64]int{}
	for key := range successes {
		keys[successes[key].Load()]++
	}
	return keys
}

func TestOnlyOneSideCanWithdraw(t *testing.T) {
	for name, fault := range map[string]func(*counting){
		"a partition": func(c *counting) { c.Partition("d") },
		"a cut link":  func(c *counting) { c.Cut("a", "d") },
	} {
		virtual(t, name, func(t *testing.T) {
			c := newCounting(t)
			a, _, d := c.trio()
			c.addToAll(a)
			fault(c)
			time.Sleep(30 * time.Second)
			check.Equal(t, c.withdrawOnBothSides(a, d), map[int64]int{1: someKeys})
			c.Heal()
			time.Sleep(30 * time.Second)
			c.verify(2 * someKeys)
		})
	}
}

func TestTheMinorityRefusesOrHoldsMessagesForEntities(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		a, b, _ := c.trio()
		answerName[int](a)
		c.Partition("a")
		time.Sleep(30 * time.Second)
		check.Is(t, a.Health(bg), cluster.ErrNoMajority)
		check.OK(t, b.Health(bg))
		check.Is(t, check.Err(c.ask(a, c.next(a, 0))), cluster.ErrNoMajority)
		check.Is(t, actors.Send(within(t, time.Minute), a.System, add(c.next(a, 0)), actors.Confirm()), cluster.ErrNoMajority)
		check.Equal(t, ask(a, 0), "a")
		check.OK(t, actors.Send(bg, a.System, add(c.next(a, 0))))
		time.Sleep(time.Minute)
		check.Equal(t, c.db.total(), 0)
		c.Heal()
		eventually(t, c.db.total, 1)
		eventually(t, func() error { return a.Health(bg) }, nil)
		c.verify(1)
	})
}

func TestATieGoesToTheSideWithTheOldestNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		older := c.host("z")
		time.Sleep(time.Second)
		younger := c.host("a")
		c.addToAll(younger)
		c.Partition("z")
		time.Sleep(30 * time.Second)
		check.Equal(t, len(c.addToAll(older)["z"]), someKeys)
		check.Is(t, check.Err(c.ask(younger, c.next(younger, 0))), cluster.ErrNoMajority)
		c.Heal()
		c.verify(2 * someKeys)
	})
}

func TestAllSidesLetsBothRunEntities(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, all := newCounting(t), func(cfg *cluster.Config) { cfg.AllSides = true }
		a, _, d := c.host("a", all), c.host("b", all), c.host("d", all)
		c.addToAll(a)
		c.Partition("d")
		time.Sleep(30 * time.Second)
		check.Equal(t, c.withdrawOnBothSides(a, d), map[int64]int{2: someKeys})
		c.Heal()
	})
}

func TestACutLinkSendsItsKeysToANodeThatReachesBothEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		a, b, d := c.trio()
		keys := c.addToAll(a)
		c.Cut("a", "d")
		check.OK(t, errors.Join(actors.Send(bg, a.System, add(c.next(a, keys["d"][0]))), actors.Send(bg, d.System, add(c.next(d, keys["a"][0])))))
		time.Sleep(10 * time.Second)
		check.Equal(t, c.db.total(), someKeys)
		time.Sleep(time.Minute)
		check.Equal(t, [3]string{a.names(), b.names(), d.names()}, [3]string{"a b", "a b d", "b d"}) // those that each can send to
		check.Equal(t, c.db.total(), someKeys+2)
		check.Equal(t, len(c.addToAll(a)["b"]), someKeys)
		c.Heal()
		eventually(t, func() bool { return a.settled() && d.settled() }, true)
		c.verify(2*someKeys + 2)
	})
}

func TestTheRefOfEntitiesReachesTheOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		a, _, _ := c.trio()
		for owner, keys := range c.addToAll(a) {
			for _, key := range keys {
				check.OK(t, c.refs[a].Tell(bg, add(c.next(a, key)), actors.Confirm()))
				check.Equal(t, check.Must(actors.Ask[string, command](bg, c.refs[a], add(c.next(a, key)))), owner)
			}
		}
		check.Equal(t, c.db.made, someKeys)
		c.verify(3 * someKeys)
	})
}

func TestACommandThatIsNotRegisteredIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		a, _, _ := c.trio()
		key := c.addToAll(a)["b"][0]
		check.Is(t, actors.Send(bg, a.System, addMore(c.next(a, key))), actors.ErrInvalid)
		check.Is(t, check.Err(actors.Request[string](bg, a.System, addMore(c.next(a, key)))), actors.ErrInvalid)
		check.Is(t, c.refs[a].Tell(bg, addMore(c.next(a, key))), actors.ErrInvalid)
		time.Sleep(time.Second)
		c.verify(someKeys)
	})
}

func TestARegisteredKeyThatDiffersFromTheEntitysIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		a, b := c.host("a"), c.host("b")
		for _, n := range []*node{a, b} {
			check.OK(t, actors.Register[addMore](n.System, "add-more", actors.Key(func(m addMore) string { return m.Sender })))
		}
		for key := range 8 {
			check.Is(t, actors.Send(bg, a.System, addMore(c.next(a, key)), actors.Confirm()), actors.ErrInvalid)
		}
		c.verify(0)
	})
}

// stored returns a node that has a store, and so runs in real time.
func stored(t *testing.T) (*node, *durable.Store) {
	store := check.Must(sqlite.Open(bg, filepath.Join(t.TempDir(), "store.db")))
	t.Cleanup(func() { check.OK(t, store.Close()) })
	c := newCluster(t)
	return c.join(c.system("a", durable.WithStore(store))), store
}

func TestTheCommandsOfOneEntitiesShareARoute(t *testing.T) {
	for _, hostsFirst := range []bool{false, true} {
		a, store := stored(t)
		registerAdd(t, a.System)
		steps := []func() error{
			func() error {
				return actors.Register[addMore](a.System, "add-more", actors.Via(store), actors.Key(commandKey[addMore]))
			},
			func() error { return check.Err(newCounters().host(a.System)) },
		}
		if hostsFirst {
			steps[0], steps[1] = steps[1], steps[0]
		}
		check.OK(t, steps[0]())
		check.Is(t, steps[1](), actors.ErrInvalid)
	}
}

func TestAStoredCommandForLaterIsStoredWhicheverRefItIsToldTo(t *testing.T) {
	a, store := stored(t)
	check.OK(t, actors.Register[numbered](a.System, "numbered", actors.Via(store), actors.Key(keyOf)))
	ref := check.Must(actors.Entities(a.System, "reminders", keyOf, func(context.Context, string) (actorFunc[numbered], error) {
		return func(ctx context.Context, m numbered) error {
			return check.Must(actors.SelfRef[numbered](ctx)).Tell(ctx, m, actors.After(time.Hour))
		}, nil
	}))
	rows := func() (sum int) {
		for _, count := range check.Must(store.Queues(bg)) {
			sum += count
		}
		return sum
	}
	check.OK(t, ref.Tell(bg, numbered{Key: "by the Ref"}, actors.After(time.Hour)))
	check.Equal(t, rows(), 1)
	check.OK(t, actors.Send(bg, a.System, numbered{Key: "by SelfRef"}, actors.Confirm()))
	check.True(t, becomes(2*time.Second, func() bool { return rows() == 2 }), "the store has %d messages, want 2", rows())
}

func TestAMessageThatArrivesWhileEntitiesStartsIsHandled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		a, b, _ := c.start("a"), c.start("b"), c.start("slow")
		registerAdd(t, a.System)
		registerAdd(t, b.System)
		c.Freeze("slow") // so that Entities is still waiting for it
		hosted := inBackground(func() error { return check.Err(c.db.host(b.System)) })
		time.Sleep(time.Second)
		asked := inBackground(func() error { return check.Err(c.ask(a, c.next(a, 0))) })
		time.Sleep(time.Second)
		c.Thaw("slow")
		check.OK(t, errors.Join(asked(), hosted()))
		c.verify(1)
	})
}

func TestAStuckEntityHoldsUpOnlyItsOwnSenders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		a, b, d := c.trio()
		stuck := c.addToAll(a)["b"][0]
		first := c.next(a, stuck)
		first.StallsOn = "b"
		check.OK(t, actors.Send(bg, a.System, add(first)))
		const flood = 12_000
		flooded := inBackground(func() (err error) {
			for i := 0; i < flood && err == nil; i++ {
				err = actors.Send(bg, a.System, add(c.next(a, stuck)))
			}
			return err
		})
		time.Sleep(time.Second)
		for _, from := range []*node{a, b, d} {
			for key := range someKeys {
				if key != stuck {
					check.OK(t, actors.Send(within(t, 100*time.Millisecond), from.System, add(c.next(from, key)), actors.Confirm()))
				}
			}
		}
		check.OK(t, flooded())
		eventually(t, a.settled, true)
		c.verify(someKeys + 1 + flood + 3*(someKeys-1))
	})
}

func TestARingOfEntitiesAcrossNodesIsADeadlock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type call struct{ Keys []string } // the first asks the next
		a, b := newCluster(t).pair()
		var errs check.Log[error]
		for _, n := range []*node{a, b} {
			key := func(c call) string { return c.Keys[0] }
			check.OK(t, actors.Register[call](n.System, "call", actors.Key(key)))
			check.Must(actors.Entities(n.System, "callers", key, func(context.Context, string) (actorFunc[call], error) {
				return func(ctx context.Context, c call) error {
					if len(c.Keys) > 1 {
						errs.Add(check.Err(actors.Request[string](ctx, n.System, call{c.Keys[1:]})))
					}
					return actors.Reply(ctx, n.Name())
				}, nil
			}))
		}
		keyOn := map[string]string{}
		for key := range someKeys {
			keyOn[ask(a, call{[]string{strconv.Itoa(key)}})] = strconv.Itoa(key)
		}
		began := time.Now()
		ask(a, call{[]string{keyOn["a"], keyOn["b"], keyOn["a"]}})
		eventually(t, errs.Len, 2)
		check.Is(t, errors.Join(errs.All()...), actors.ErrDeadlock)
		check.True(t, time.Since(began) < 5*time.Second, "it took %v", time.Since(began))
	})
}

func TestRemovingADeadMemberRestoresTheMajority(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCounting(t)
		c.host("older")
		time.Sleep(time.Second)
		younger := c.host("younger")
		c.addToAll(younger)
		check.Is(t, younger.Remove("older"), actors.ErrUnknownNode)
		c.Crash("older")
		time.Sleep(time.Minute)
		check.Says(t, younger.Health(bg), `"older"`, "Node.Remove")
		check.OK(t, younger.Remove("older"))
		eventually(t, func() error { return younger.Health(bg) }, nil)
		check.Equal(t, len(c.addToAll(younger)["younger"]), someKeys)
		c.verify(2 * someKeys)
	})
}

package cluster_test

import (
	"context"
	"errors"
	"io"
	"net"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/check"
)

func TestMembersHaveLabelsAndNamesAreUnique(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a := c.start("a", func(cfg *cluster.Config) { cfg.Labels = map[string]string{"zone": "eu"} })
		b := c.start("b")
		answerName[int](b)
		check.Equal(t, b.Members()[0], cluster.Member{Name: "a", ID: a.Members()[0].ID, Addr: a.Addr(), Labels: map[string]string{"zone": "eu"}})
		for _, name := range []string{"a", "b"} {
			err := c.tryJoin(c.system(name))
			check.Is(t, err, actors.ErrNameTaken)
			check.Says(t, err, strconv.Quote(name))
		}
		check.Equal(t, ask(a, 0, actors.To("b")), "b")
		check.Equal(t, a.events.All(), []string{"b joined"})
	})
}

func TestAPartitionHeals(t *testing.T) {
	virtual(t, "of the seed", func(t *testing.T) { partitionHeals(t, 0) })
	virtual(t, "of another node", func(t *testing.T) { partitionHeals(t, 2) })
}

func partitionHeals(t *testing.T, isolated int) {
	c := newCluster(t)
	nodes := []*node{c.start("a"), c.start("b"), c.start("c")}
	for _, n := range nodes {
		answerName[int](n)
	}
	alone, other := nodes[isolated], nodes[1]
	c.Partition(alone.Name())
	healed := time.After(time.Minute) // memberlist by itself forgets the other side well before
	eventually(t, alone.names, alone.Name())
	eventually(t, func() int { return len(other.Members()) }, 2)
	check.Equal(t, ask(alone, 0), alone.Name())
	<-healed
	c.Heal()
	for _, n := range nodes {
		eventually(t, n.names, "a b c")
	}
	for _, from := range nodes {
		for _, to := range nodes {
			check.Equal(t, ask(from, 0, actors.To(to.Name())), to.Name())
		}
	}
}

func TestANodeIsKilledAndRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		d := c.start("d")
		answerName[int](a)
		stuck := answerName[int](b, actors.Paused())
		var ids check.Log[actors.Message]
		note := func(ctx context.Context, _ string) error {
			ids.Add(actors.MessageOf(ctx))
			return nil
		}
		check.Must(actors.Handle(b.System, "h", note, actors.Paused()))
		check.OK(t, errors.Join(actors.Send(bg, a.System, "any", actors.ID("any")), actors.Send(bg, a.System, "b only", actors.ID("b only"), actors.To("b"))))
		check.Must(actors.Handle(d.System, "h", note))
		go func() {
			for stuck.Stats().Pending == 0 {
				time.Sleep(time.Millisecond)
			}
			c.Kill("b")
		}()
		check.Is(t, check.Err(actors.Request[string](bg, a.System, 0, actors.To("b"))), actors.ErrNodeLost, actors.ErrOutcomeUnknown)
		eventually(t, ids.All, []actors.Message{{ID: "any", Attempt: 1, Redelivered: true}})
		eventually(t, func() int { return len(a.letters()) }, 1)
		check.Is(t, a.letters()[0].Err, actors.ErrNodeLost)

		b = c.start("b", func(cfg *cluster.Config) { cfg.Bind = b.Addr() })
		answerName[int](b)
		check.Must(actors.Handle(b.System, "h", note))
		check.Equal(t, [2]string{ask(a, 0, actors.To("b")), ask(b, 0, actors.To("a"))}, [2]string{"b", "a"})
		check.Equal(t, check.Must(a.DeadLetters().Replay(bg, actors.Filter{})), 1)
		eventually(t, func() string { return ids.All()[ids.Len()-1].ID }, "b only")
		eventually(t, a.events.All, []string{"b joined", "d joined", "b lost", "b joined"})
	})
}

func TestARestartTakesOverItsName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		for _, end := range []func(){func() { c.Kill("b") }, func() { c.Crash("b") }, func() { c.Partition(b.Addr()) }} {
			end()
			b = c.system("b")
			answerName[int](b)
			c.join(b) // which gives up after 10 s
			check.Equal(t, ask(a, 0, actors.To("b")), "b")
			check.Equal(t, a.Members()[1].Addr, b.Addr())
		}
	})
}

func TestASlowListenerHarmsNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		var heard check.Log[string]
		var self atomic.Pointer[node]
		a := c.start("a", func(cfg *cluster.Config) {
			cfg.OnEvent = func(e cluster.Event) {
				n := self.Load()
				if err := actors.Publish(bg, n.System, len(n.Members())); err == nil && e.Kind == cluster.Joined {
					time.Sleep(10 * time.Second)
					heard.Add(e.Member.Name + " joined")
				}
			}
		})
		self.Store(a)
		b, _ := c.start("b"), c.start("d")
		eventually(t, heard.All, []string{"b joined", "d joined"})
		check.Equal(t, b.events.Len(), 2)
		check.Equal(t, a.names(), "a b d")
	})
}

func TestASeedMayStartLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		gone := c.start("seed")
		check.OK(t, gone.Close())
		_, port, _ := net.SplitHostPort(gone.Addr())
		a := c.start("a", func(cfg *cluster.Config) { cfg.Seeds = []string{"seed:" + port} })
		check.Equal(t, a.names(), "a")
		c.start("seed", func(cfg *cluster.Config) { cfg.Bind = gone.Addr() })
		eventually(t, a.names, "a seed")
	})
}

func TestAnAbsentHandlerIsWaitedOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		check.Must(actors.Subscribe(b.System, "s", nothing[int]))
		check.OK(t, b.Close())
		check.OK(t, actors.Publish(bg, a.System, 1))
		check.Is(t, actors.Publish(within(t, time.Minute), a.System, 2, actors.Confirm()), actors.ErrNoHandler)
		time.Sleep(58 * time.Minute)
		check.Equal(t, a.Node.Stats(), actors.Stats{Accepted: 2, Pending: 2})
		time.Sleep(2 * time.Minute)
		check.Equal(t, a.Node.Stats(), actors.Stats{Accepted: 2, Dead: 2})

		var got, other check.Log[int]
		d := c.start("d")
		check.Must(actors.Subscribe(d.System, "s", record(&got)))
		check.Must(actors.Subscribe(d.System, "other", record(&other)))
		check.Equal(t, check.Must(a.DeadLetters().Replay(bg, actors.Filter{Actor: "s"})), 2)
		check.OK(t, a.Close())
		check.Equal(t, [2][]int{got.All(), other.All()}, [2][]int{{1, 2}, nil})
	})
}

func TestARingOfFullWindowsAcrossNodesEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		small := func(cfg *cluster.Config) { cfg.WindowMessages = 2 }
		a, b := c.start("a", small), c.start("b", small)
		errs := make(chan error, 2)
		var refs []*actors.Ref[bool]
		for from, to := range map[*node]string{a: "b", b: "a"} {
			ref := check.Must(actors.Handle(from.System, "flood", func(ctx context.Context, first bool) (err error) {
				for i := 0; first && i < 10 && err == nil; i++ {
					err = actors.Send(ctx, from.System, false, actors.To(to))
				}
				if first {
					errs <- err
				}
				return nil
			}, actors.Paused()))
			check.OK(t, ref.Tell(bg, true))
			refs = append(refs, ref)
		}
		refs[0].Resume()
		refs[1].Resume()
		check.Is(t, <-errs, actors.ErrMailboxFull)
		<-errs
		eventually(t, func() bool { return a.settled() && b.settled() }, true)
	})
}

func TestNamesakesMeet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		alone := func(cfg *cluster.Config) { cfg.Seeds = nil }
		older, newer := c.start("twin"), c.start("twin", alone)
		exposed, local := newer.listen("room"), newer.listen("room", actors.Local())
		c.start("bridge", func(cfg *cluster.Config) { cfg.Seeds = []string{older.Addr(), newer.Addr()} })
		eventually(t, func() bool { return errors.Is(newer.Err(), actors.ErrNameTaken) }, true)
		check.OK(t, older.Err())
		eventually(t, func() bool { return exposed.Err() != nil }, true)
		check.Is(t, exposed.Err(), actors.ErrMissed, actors.ErrNameTaken)
		check.OK(t, local.Err())
		answerName[int](newer)
		check.Equal(t, ask(newer, 0), "twin")
	})
}

func TestASilentClientIsDropped(t *testing.T) {
	t.Parallel()
	conn := check.Must(net.Dial("tcp", newCluster(t).start("a").Addr()))
	defer conn.Close()
	check.OK(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	check.OK(t, check.Err(io.ReadAll(conn)))
}

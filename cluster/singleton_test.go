package cluster_test

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/cluster/clustertest"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/singletontest"
	"github.com/mailroom/mailroom/supervisor"
)

// withSingleton runs a test on three candidates. The first has the singleton.
func withSingleton(t *testing.T, name string, lingers time.Duration, test func(*testing.T, *clustertest.Network, *singletontest.Job, *actors.System)) {
	virtual(t, name, func(t *testing.T) {
		network, job := clustertest.New(t), &singletontest.Job{T: t, Lingers: lingers}
		var nodes []*actors.System
		for i := range 3 {
			nodes = append(nodes, network.Start(nodeName(i)))
			job.Host(nodes[i])
		}
		time.Sleep(10 * time.Second)
		starts, _ := job.Starts()
		check.True(t, job.Owner() == nodes[0] && starts == 1, "it has moved as nodes joined, in %d starts", starts)
		for i, sys := range nodes {
			info := check.Must(sys.Actor(singletontest.Name))
			check.True(t, (info.Running == 1) == (i == 0) && (info.Epoch == job.Epoch()) == (i == 0), "n%d says %+v", i, info)
		}
		test(t, network, job, nodes[0])
	})
}

// awaitMove fails unless the singleton runs on another node within a limit.
func awaitMove(t *testing.T, job *singletontest.Job, from *actors.System, limit time.Duration) {
	t.Helper()
	began := time.Now()
	for synctest.Wait(); job.Owner() == nil || job.Owner() == from; time.Sleep(10 * time.Millisecond) {
		check.True(t, time.Since(began) < limit, "the singleton has not moved in %v", limit)
	}
	t.Logf("it moved in %v", time.Since(began))
	_, early := job.Starts()
	check.Equal(t, early, 0)
}

func TestASingletonMoves(t *testing.T) {
	const slow, aLease = 3 * time.Second, 10 * time.Second
	withSingleton(t, "as its node leaves", slow, func(t *testing.T, _ *clustertest.Network, job *singletontest.Job, first *actors.System) {
		busy := check.Must(actors.Handle(first, "busy", func(context.Context, int) error { time.Sleep(3 * slow); return nil }))
		check.OK(t, busy.Tell(bg, 1))
		closed := make(chan error)
		go func() { closed <- first.Close() }()
		awaitMove(t, job, first, slow+100*time.Millisecond)
		check.OK(t, <-closed)
	})
	withSingleton(t, "at a pause", slow, func(t *testing.T, _ *clustertest.Network, job *singletontest.Job, first *actors.System) {
		check.OK(t, first.Pause(singletontest.Name))
		awaitMove(t, job, first, slow+100*time.Millisecond)
		second := job.Owner()
		check.OK(t, first.Resume(singletontest.Name))
		time.Sleep(aLease)
		check.True(t, job.Owner() == second, "it has moved back")
	})
	for name, fault := range map[string]func(*clustertest.Network, string){"kill": (*clustertest.Network).Kill, "crash": (*clustertest.Network).Crash} {
		withSingleton(t, "after a "+name, 0, func(t *testing.T, network *clustertest.Network, job *singletontest.Job, first *actors.System) {
			fault(network, first.Name())
			awaitMove(t, job, first, aLease)
		})
	}
	withSingleton(t, "from a frozen node", 0, func(t *testing.T, network *clustertest.Network, job *singletontest.Job, first *actors.System) {
		network.Freeze(first.Name())
		awaitMove(t, job, first, aLease)
		network.Thaw(first.Name())
		time.Sleep(2 * aLease)
		starts, _ := job.Starts()
		check.Equal(t, starts, 2)
	})
	withSingleton(t, "to the larger side", 0, func(t *testing.T, network *clustertest.Network, job *singletontest.Job, first *actors.System) {
		network.Partition(first.Name())
		awaitMove(t, job, first, aLease)
		time.Sleep(aLease)
		check.Is(t, first.Health(bg), cluster.ErrNoMajority)
		network.Heal()
		time.Sleep(2 * aLease)
		starts, _ := job.Starts()
		check.Equal(t, starts, 2)
		check.OK(t, first.Health(bg))
	})
}

func TestASingletonGoesOnlyToCandidatesThatHaveNotGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network, job := clustertest.New(t), &singletontest.Job{T: t}
		a, b := network.Start("a", actors.WithLogger(slog.New(slog.DiscardHandler))), network.Start("b")
		network.Start("bystander")
		check.OK(t, actors.Singleton(a, singletontest.Name, func(context.Context) error {
			time.Sleep(5 * time.Second)
			return errors.New("boom")
		}, actors.WithSupervisor(supervisor.Retry(2, supervisor.Delays()))))
		job.Host(b)
		time.Sleep(9 * time.Second)
		check.True(t, job.Owner() == nil, "it has moved between two attempts")
		awaitMove(t, job, a, 2*time.Second)
		check.Is(t, check.Err(a.Actor(singletontest.Name)), actors.ErrNoHandler)
	})
}

func TestAStoppedSingletonStaysUntilItsFunctionReturns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := clustertest.New(t)
		var ran check.Log[string]
		var isDone atomic.Bool
		check.OK(t, actors.Singleton(network.Start("a", actors.Grace(time.Second)), "job", func(ctx context.Context) error {
			<-ctx.Done()
			time.Sleep(30 * time.Second)
			ran.Add("a returns")
			return nil
		}, actors.StopWhen(isDone.Load)))
		time.Sleep(10 * time.Second)
		check.OK(t, actors.Singleton(network.Start("b"), "job", func(context.Context) error { ran.Add("b starts"); return nil }))
		isDone.Store(true)
		time.Sleep(time.Minute)
		check.Equal(t, ran.All(), []string{"a returns", "b starts"})
	})
}

func TestASingletonThatIsDoneRunsAgainForANewOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := clustertest.New(t)
		var ran check.Log[string]
		for _, name := range []string{"a", "b"} {
			check.OK(t, actors.Singleton(network.Start(name), "once", func(context.Context) error { ran.Add(name); return nil }))
		}
		time.Sleep(10 * time.Second)
		check.Equal(t, ran.All(), []string{"a"})
		check.OK(t, network.Leave("a"))
		time.Sleep(10 * time.Second)
		check.Equal(t, ran.All(), []string{"a", "b"})
	})
}

func TestJoinRefusesASingletonThatIsRunningUnlessItIsLocal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := clustertest.New(t)
		early := network.System("early")
		check.OK(t, actors.Singleton(early, "job", func(context.Context) error { return nil }))
		err := check.Err(network.Join(early, cluster.Config{}))
		check.Is(t, err, actors.ErrInvalid)
		check.Says(t, err, `"job"`, "call Singleton after Join")

		var ran check.Log[uint64]
		run := func(ctx context.Context) error { ran.Add(actors.Self(ctx).Epoch()); return nil }
		a := network.System("a")
		check.OK(t, actors.Singleton(a, "job", run, actors.Local()))
		check.OK(t, check.Err(network.Join(a, cluster.Config{})))
		check.OK(t, actors.Singleton(network.Start("b"), "job", run, actors.Local()))
		synctest.Wait()
		check.Equal(t, ran.All(), []uint64{0, 0})
	})
}

// checkTheSingletonRuns is the last check of a simulation. Its job has made the others as each run began.
func (s *simulation) checkTheSingletonRuns() {
	if s.job.Owner() == nil {
		s.t.Error("the singleton runs on no node")
	}
}

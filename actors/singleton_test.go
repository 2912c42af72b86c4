package actors_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

func ExampleSingleton() {
	sys, _ := actors.NewSystem() // with a store, or after cluster.Join, one node runs it
	started := make(chan struct{})
	_ = actors.Singleton(sys, "poll-feed", func(ctx context.Context) error {
		fmt.Println("polling, in epoch", actors.Self(ctx).Epoch())
		close(started)
		<-ctx.Done()
		fmt.Println("stopped")
		return nil
	})
	<-started
	fmt.Println(sys.Close())
	// Output:
	// polling, in epoch 0
	// stopped
	// <nil>
}

// slowToStop returns a singleton's function that logs its start, and its end a second after it is cancelled.
func slowToStop(log *check.Log[string]) func(context.Context) error {
	return func(ctx context.Context) error {
		log.Add("start")
		<-ctx.Done()
		time.Sleep(time.Second)
		log.Add("end")
		return ctx.Err()
	}
}

func TestShutdownCancelsASingletonAndWaitsForIt(t *testing.T) {
	var lines logLines
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var log check.Log[string]
		check.OK(t, actors.Singleton(sys, "job", slowToStop(&log)))
		pass(time.Hour)
		info := check.Must(sys.Actor("job"))
		check.Equal(t, info, actors.ActorInfo{Name: "job", Kind: actors.KindSingleton, Running: 1})
		began := time.Now()
		check.OK(t, sys.Close())
		check.Equal(t, time.Since(began), time.Second)
		check.Equal(t, log.All(), []string{"start", "end"})
		check.Equal(t, lines.Len(), 0)
		check.Is(t, actors.Singleton(sys, "late", slowToStop(&log)), actors.ErrStopped)
	}, lines.option())
}

func TestShutdownNamesAStuckSingleton(t *testing.T) {
	inBareSystem(t, func(t *testing.T, sys *actors.System) {
		release := make(chan struct{})
		defer close(release)
		check.OK(t, actors.Singleton(sys, "job", func(context.Context) error { <-release; return nil }))
		synctest.Wait()
		stopErr, isStopError := errors.AsType[*actors.StopError](sys.Shutdown(within(t, time.Second)))
		check.True(t, isStopError, "Shutdown reported nothing")
		check.Equal(t, stopErr.Stuck, []string{"job"})
	})
}

func TestASingletonRestartsWithBackOffUntilItIsDone(t *testing.T) {
	inBareSystem(t, func(t *testing.T, sys *actors.System) {
		var starts check.Log[time.Duration]
		began := time.Now()
		check.OK(t, actors.Singleton(sys, "job", func(context.Context) error {
			switch starts.Add(time.Since(began) / time.Second); starts.Len() {
			case 1:
				panic("boom")
			case 2:
				runtime.Goexit()
			case 4:
				time.Sleep(time.Minute) // which begins the back-off afresh
			case 5:
				return nil
			}
			return errBoom
		}, actors.WithSupervisor(supervisor.CreateBackoff(supervisor.Delays(time.Second, 2*time.Second, 4*time.Second)))))
		synctest.Wait()
		info := check.Must(sys.Actor("job"))
		check.True(t, info.Running == 0 && info.Waiting == actors.WaitRestart && info.WaitingFor == time.Second, "in its back-off it is %+v", info)
		pass(time.Hour)
		check.OK(t, errors.Join(sys.Pause("job"), sys.Resume("job")))
		pass(time.Hour)
		check.Equal(t, starts.All(), []time.Duration{0, 1, 3, 7, 68})
		check.Equal(t, check.Must(sys.Actor("job")).Restarts, 4)
		check.Equal(t, len(letters(sys)), 0)
	})
}

func TestASingletonsSupervisorDecidesWhenToGiveUp(t *testing.T) {
	for name, c := range map[string]struct {
		policy  supervisor.Policy
		err     error
		runs    int64
		givesUp int
	}{
		"by default, never": {supervisor.OneForOne(), errBoom, 100, 0},
		"Retry":             {supervisor.Retry(3, supervisor.Delays(time.Second)), errBoom, 3, 1},
		"MaxRestarts":       {supervisor.MaxRestarts(4, time.Hour), errBoom, 5, 1},
		"Stop":              {supervisor.On(supervisor.Is(errBoom), supervisor.Stop), errBoom, 1, 1},
		"Ignore":            {supervisor.On(supervisor.Is(errBoom), supervisor.Ignore), errBoom, 1, 0},
		"Permanent":         {supervisor.OneForOne(), supervisor.Permanent(errBoom), 1, 1},
		"a rule panics":     {supervisor.On(func(error) bool { panic("boom") }, supervisor.Restart), errBoom, 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			var lines logLines
			inSystem(t, func(t *testing.T, sys *actors.System) {
				var runs atomic.Int64
				check.OK(t, actors.Singleton(sys, "job", func(context.Context) error {
					if runs.Add(1) == 100 {
						return nil
					}
					return c.err
				}, actors.WithSupervisor(c.policy)))
				pass(time.Hour)
				check.Equal(t, runs.Load(), c.runs)
				check.Equal(t, lines.count("a supervisor stopped an actor"), c.givesUp)
				check.Equal(t, errors.Is(check.Err(sys.Actor("job")), actors.ErrNoHandler), c.givesUp == 1)
				if c.givesUp == 1 {
					check.Says(t, sys.Health(bg), `given up the singleton "job"`)
					check.OK(t, actors.Singleton(sys, "job", func(context.Context) error { return nil }))
				}
				check.OK(t, sys.Health(bg))
			}, lines.option())
		})
	}
}

func TestAPauseCancelsASingleton(t *testing.T) {
	inBareSystem(t, func(t *testing.T, sys *actors.System) {
		var log check.Log[string]
		var isSick, isOver atomic.Bool
		check.OK(t, actors.Singleton(sys, "job", slowToStop(&log), actors.Paused(), actors.StopWhen(isOver.Load),
			actors.HealthCheck(time.Second, func(context.Context) error { return map[bool]error{true: errBoom}[isSick.Load()] })))
		for i, step := range []func(){
			func() {},
			func() { check.OK(t, sys.Resume("job")) },
			func() { isSick.Store(true) },
			func() { isSick.Store(false) },
			func() { check.OK(t, sys.Pause("job")) },
		} {
			step()
			pass(time.Minute)
			check.Equal(t, log.Len(), i)
		}
		check.OK(t, sys.Resume("job"))
		synctest.Wait()
		check.OK(t, errors.Join(sys.Pause("job"), sys.Resume("job"))) // the next run waits for this one
		pass(time.Minute)
		check.Equal(t, check.Must(sys.Actor("job")).Restarts, 0)
		isOver.Store(true)
		pass(time.Minute)
		check.Equal(t, log.All(), []string{"start", "end", "start", "end", "start", "end", "start", "end"})
		check.Is(t, check.Err(sys.Actor("job")), actors.ErrNoHandler)
	})
}

func TestASingletonsChildrenEndWithItsRun(t *testing.T) {
	inBareSystem(t, func(t *testing.T, sys *actors.System) {
		var children check.Log[*actors.Ref[int]]
		check.OK(t, actors.Singleton(sys, "job", func(ctx context.Context) error {
			child := spawn(actors.Self(ctx), "child", fail[int], actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Escalate)))
			if children.Add(child); children.Len() == 2 {
				actors.Self(ctx).Stop()
			}
			<-ctx.Done()
			return nil
		}))
		synctest.Wait()
		first := children.All()[0]
		check.Equal(t, first.Name(), "job/child")
		check.Equal(t, check.Must(sys.Actor("job")).Children, 1)
		tell(t, first, 1)
		pass(time.Hour)
		check.Equal(t, children.Len(), 2)
		check.True(t, check.Closed(first.Done()) && check.Closed(children.All()[1].Done()), "a child has outlived its run")
		check.Equal(t, check.Must(sys.Actor("job")).Restarts, 1)
	})
}

func TestASingletonRefusesWhatMeansNothingToIt(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		run := func(context.Context) error { return nil }
		for says, opt := range map[string]actors.Option{
			"WithMailbox": actors.WithMailbox(mailbox.Concurrent(2)),
			"WithStages":  actors.WithStages[int](nil),
			"EveryNode":   actors.EveryNode(),
			"Exposed":     actors.Exposed(),
			"Prefetch":    actors.Prefetch(1),
			"FromTopics":  actors.FromTopics("a"),
			"IdleAfter":   actors.IdleAfter(time.Second),
			"Park":        actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Park)),
		} {
			err := actors.Singleton(sys, "job", run, opt)
			check.Is(t, err, actors.ErrInvalid)
			check.Says(t, err, says)
		}
		check.Is(t, actors.Singleton(sys, "", run), actors.ErrInvalid)
		check.Is(t, actors.Singleton(sys, "job", nil), actors.ErrInvalid)
		check.OK(t, actors.Singleton(sys, "job", run))
		check.Is(t, actors.Singleton(sys, "job", run), actors.ErrNameTaken)
		check.Is(t, check.Err(actors.Handle(sys, "job", nothing[int])), actors.ErrNameTaken)

		ticking := make(chan error, 1)
		check.OK(t, actors.Singleton(sys, "ticks", func(ctx context.Context) error {
			ticking <- check.Err(actors.Every(ctx, time.Second, 1))
			return nil
		}))
		check.Says(t, <-ticking, `"ticks" is a singleton`, "time.Ticker")
	})
}

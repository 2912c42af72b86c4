package cluster_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
)

func exposeFunc(n *node, h actorFunc[int], opts ...actors.Option) *actors.Ref[int] {
	create := func(context.Context) (actorFunc[int], error) { return h, nil }
	return check.Must(actors.Spawn[int](n.System, "open", create, append(opts, actors.Exposed())...))
}

func ended[T any](ref *actors.Ref[T]) func() bool {
	return func() bool { return check.Closed(ref.Done()) }
}

func TestARemoteRefReportsWhyItsActorFailed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		own := exposeFunc(b, func(context.Context, int) error { return errBoom }, actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Stop)))
		ref := check.Must(actors.Lookup[int](a.System, "b", "open"))
		check.OK(t, ref.Tell(bg, 1))
		<-own.Done()
		<-ref.Done()
		check.Is(t, own.Err(), errBoom)
		check.Says(t, ref.Err(), "boom")
	})
}

func TestARemoteRefEndsOnlyOnceItsActorHas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		l := newLatch()
		defer l.open()
		own := exposeFunc(b, behind(l, nothing[int]))
		ref := check.Must(actors.Lookup[int](a.System, "b", "open"))
		check.OK(t, ref.Tell(bg, 1))
		eventually(t, l.arrived.Load, 1)
		stopped := inBackground(func() error { return own.Stop(bg) })
		check.True(t, !becomes(300*time.Millisecond, ended(ref)), "Done is closed while the actor's handler runs")
		l.open()
		check.OK(t, stopped())
		<-ref.Done()
	})
}

func TestARemoteRefEndsWhenItsOwnSystemCloses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		exposeFunc(b, nothing[int])
		ref := check.Must(actors.Lookup[int](a.System, "b", "open"))
		check.OK(t, a.Close())
		check.OK(t, b.Close())
		check.True(t, becomes(time.Second, ended(ref)), "both systems have closed, and Done has not")
	})
}

func TestARemoteRefEndsWhenItsActorsParentStops(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		idle := func(context.Context) (actorFunc[int], error) { return nothing[int], nil }
		parent := check.Must(actors.Spawn[int](b.System, "parent", func(ctx context.Context) (actorFunc[int], error) {
			_, err := actors.Spawn[int](actors.Self(ctx), "child", idle, actors.Exposed())
			return nothing[int], err
		}))
		ref := check.Must(actors.Lookup[int](a.System, "b", "parent/child"))
		check.OK(t, parent.Stop(bg))
		eventually(t, ended(ref), true)
		check.OK(t, ref.Err())
	})
}

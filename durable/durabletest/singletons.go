package durabletest

import (
	"time"

	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/singletontest"
)

func singletonCases() []testCase {
	return []testCase{
		{"SingletonMovesOnceItHasReturned", singletonMovesOnceItHasReturned},
		{"SingletonMovesFromAKilledNode", singletonMovesFromAKilledNode},
		{"SingletonEndsWithItsLease", singletonEndsWithItsLease},
	}
}

func (w *world) awaitSingleton(job *singletontest.Job, n *node) {
	w.Helper()
	w.await("the singleton to run on "+n.Name(), func() bool { return job.Owner() == n.System })
}

// The leases outlast the case, so only a hand-over can move it.
func singletonMovesOnceItHasReturned(w *world) {
	job := &singletontest.Job{T: w.T, Lingers: 1300 * time.Millisecond} // longer than the store waits for a slow entity
	first, second := w.start(durable.Lease(time.Hour)), w.start(durable.Lease(time.Hour))
	job.Host(first.System)
	w.awaitSingleton(job, first)
	job.Host(second.System)
	check.OK(w.T, second.Health(w.Context()))
	check.Equal(w.T, check.Must(first.Actor(singletontest.Name)).Epoch, job.Epoch())

	check.OK(w.T, first.Pause(singletontest.Name))
	w.awaitSingleton(job, second)
	check.OK(w.T, first.Resume(singletontest.Name))
	check.OK(w.T, second.stop(time.Minute))
	w.awaitSingleton(job, first)
	starts, early := job.Starts()
	check.Equal(w.T, []int{starts, early}, []int{3, 0})
	check.OK(w.T, first.Health(w.Context()))
	check.OK(w.T, first.stop(time.Minute))
}

func singletonMovesFromAKilledNode(w *world) {
	job, first, second := &singletontest.Job{T: w.T}, w.start(durable.Lease(time.Second)), w.start()
	job.Host(first.System)
	w.awaitSingleton(job, first)
	job.Host(second.System)
	first.die()
	w.awaitSingleton(job, second)
}

func singletonEndsWithItsLease(w *world) {
	job, n := &singletontest.Job{T: w.T}, w.start(durable.Lease(time.Second))
	job.Host(n.System)
	w.awaitSingleton(job, n)
	restore := w.hideTable(n, "sessions")
	w.await("the singleton to be cancelled", func() bool { return job.Owner() == nil })
	before := job.Epoch()
	restore()
	w.awaitSingleton(job, n)
	check.True(w.T, job.Epoch() > before, "it runs again in epoch %d, after %d", job.Epoch(), before)
}

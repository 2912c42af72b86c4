// Package singletontest checks the promises of one singleton, on all the nodes of a test.
package singletontest

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
)

// Name is that of the singleton.
const Name = "job"

// Job fails its test if a run starts while the context of another is live, or with an epoch that is too low.
type Job struct {
	T testing.TB
	// Lingers is how long a run takes to return once it is cancelled.
	Lingers time.Duration

	mu       sync.Mutex
	running  []*run
	last     run
	starts   int
	overlaps int
}

type run struct {
	ctx   context.Context
	done  <-chan struct{}
	sys   *actors.System
	epoch uint64
}

// Host makes a node a candidate.
func (j *Job) Host(sys *actors.System, opts ...actors.Option) {
	j.T.Helper()
	err := actors.Singleton(sys, Name, func(ctx context.Context) error {
		defer j.start(&run{ctx, ctx.Done(), sys, actors.Self(ctx).Epoch()})()
		<-ctx.Done()
		time.Sleep(j.Lingers)
		return ctx.Err()
	}, opts...)
	if err != nil {
		j.T.Fatal(err)
	}
}

func (j *Job) start(r *run) (end func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if r.ctx.Err() != nil { // it was cancelled before it was scheduled
		return func() {}
	}
	for _, other := range j.running {
		if j.overlaps++; other.ctx.Err() == nil || other.sys == r.sys {
			j.T.Errorf("the singleton has started on %s while it runs on %s", r.sys.Name(), other.sys.Name())
		}
	}
	if r.epoch < j.last.epoch || r.epoch == j.last.epoch && r.sys != j.last.sys {
		j.T.Errorf("the singleton has started on %s in epoch %d, after epoch %d", r.sys.Name(), r.epoch, j.last.epoch)
	}
	j.running, j.last = append(j.running, r), *r
	j.starts++
	return func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.running = slices.DeleteFunc(j.running, func(other *run) bool { return other == r })
	}
}

// Owner returns the node of the run whose context is not done, or nil. It does not ask that context for its error, which could end it.
func (j *Job) Owner() *actors.System {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, r := range j.running {
		select {
		case <-r.done:
		default:
			return r.sys
		}
	}
	return nil
}

// Starts returns how many runs there have been, and how often one began before a cancelled one had returned.
func (j *Job) Starts() (all, early int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.starts, j.overlaps
}

// Epoch returns that of the latest run.
func (j *Job) Epoch() uint64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.last.epoch
}

package transporttest

import (
	"context"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// crashCases are for a broker whose crashes are counted in the roster.
func crashCases(s Subject) []testCase {
	if !s.Uncounted {
		return nil
	}
	return []testCase{
		{"OnlyTheKillerIsBlamed", onlyTheKillerIsBlamed},
		{"AKillerAtItsRetryIsBlamed", aKillerAtItsRetryIsBlamed},
		{"ACrashLeavesTheBacklogRunningTogether", aCrashLeavesTheBacklogRunningTogether},
		{"ARebalanceOfRepeatsIsNoCrash", aRebalanceOfRepeatsIsNoCrash},
	}
}

// outlive starts one node after another until isOver, and returns how many died. A handler calls kill to be the cause.
func (w *world) outlive(start func(kill func(context.Context) error) *node, isOver func() bool) (deaths int) {
	for ; deaths < 8; deaths++ {
		var isDead atomic.Bool
		var n *node
		started := make(chan struct{})
		n = start(func(ctx context.Context) error {
			<-started
			n.Crash()
			isDead.Store(true)
			<-ctx.Done()
			return ctx.Err()
		})
		close(started)
		if w.await("a death or the end", func() bool { return isDead.Load() || isOver() }); !isDead.Load() {
			return deaths
		}
		n.die()
	}
	w.Fatal("a message goes on killing its process")
	return deaths
}

// onlyTheKillerIsBlamed has the killer among many keys, some of which fail in each process until it is a dead letter.
func onlyTheKillerIsBlamed(w *world) {
	const count, killer = 24, 12
	sender := w.withSteps("sender")
	var got check.Log[int]
	var last atomic.Pointer[actors.Ref[step]]
	isBuried := func() bool { ref := last.Load(); return ref != nil && ref.Stats().Dead > 0 }
	isFirst := true
	deaths := w.outlive(func(kill func(context.Context) error) *node {
		n := w.withSteps("a")
		ref, err := actors.Subscribe(n.System, "steps", func(ctx context.Context, s step) error {
			switch {
			case s.N == killer:
				return kill(ctx)
			case s.N%3 == 0 && !isBuried():
				return supervisor.RetryAfter(errBoom, w.AckDeadline)
			}
			got.Add(s.N)
			return nil
		}, actors.WithMailbox(mailbox.OrderedBy(keyOf), mailbox.Concurrent(4)))
		check.OK(w.T, err)
		if last.Store(ref); isFirst {
			isFirst = false
			var steps []step
			for i := range count {
				steps = append(steps, step{string(rune('a' + i)), i})
			}
			w.ok(actors.PublishAll(w.Context(), sender.System, steps))
		}
		return n
	}, func() bool { return isBuried() && len(distinct(got.All())) == count-1 })
	check.Equal(w.T, deaths, 5)
	check.Equal[any](w.T, sender.letters(1)[0].Message, step{"m", killer})
}

func aKillerAtItsRetryIsBlamed(w *world) {
	sender := w.withJobs("sender")
	var got check.Log[int]
	var last *actors.Ref[job]
	deaths := w.outlive(func(kill func(context.Context) error) *node {
		n := w.withJobs("a")
		ref, err := actors.Subscribe(n.System, "log", func(ctx context.Context, j job) error {
			switch {
			case j.N != 0:
				got.Add(j.N)
				return nil
			case actors.MessageOf(ctx).Attempt == 1:
				return supervisor.RetryAfter(errBoom, 2*time.Second)
			}
			return kill(ctx)
		})
		if check.OK(w.T, err); last == nil {
			sender.publish(0, 3)
		}
		last = ref
		return n
	}, func() bool { return last.Stats().Dead > 0 && len(distinct(got.All())) == 2 })
	check.Equal(w.T, deaths, 5)
	check.Equal[any](w.T, sender.letters(1)[0].Message, job{0})
}

// aCrashLeavesTheBacklogRunningTogether also has stops that cancel the handlers of the repeats.
func aCrashLeavesTheBacklogRunningTogether(w *world) {
	const count, together = 600, 4
	sender := w.withJobs("sender")
	for start := range 4 {
		var started check.Log[int]
		n, release := w.withJobs("a"), make(chan struct{})
		w.ok(actors.Subscribe(n.System, "log", blocked(&started, release), actors.WithMailbox(mailbox.Concurrent(together))))
		if start == 0 {
			jobs := make([]job, count)
			for i := range jobs {
				jobs[i].N = i
			}
			w.ok(actors.PublishAll(w.Context(), sender.System, jobs))
		}
		w.await("several to run together", func() bool { return started.Len() == together })
		switch start {
		case 0:
			n.die()
		case 3:
			close(release)
			w.await("the whole backlog", func() bool { return len(distinct(started.All())) == count }) // a crash may repeat some
		default:
			_ = n.stop(100 * time.Millisecond) // it names the handlers that it cancels
		}
	}
	sender.letters(0)
}

func aRebalanceOfRepeatsIsNoCrash(w *world) {
	const together = 4
	sender := w.withSteps("sender")
	if !sender.AnyKey {
		w.Skip("one consumer has all of its keys")
	}
	for _, name := range []string{"dies", "stays", "joins"} {
		var started atomic.Int64
		n := w.withSteps(name)
		w.ok(actors.Subscribe(n.System, "steps", func(ctx context.Context, _ step) error {
			started.Add(1)
			<-ctx.Done()
			return ctx.Err()
		}, actors.WithMailbox(mailbox.Concurrent(together))))
		if name == "dies" {
			steps := make([]step, 200)
			for i := range steps {
				steps[i].Key = strconv.Itoa(i)
			}
			w.ok(actors.PublishAll(w.Context(), sender.System, steps))
		}
		if w.await("several to run together", func() bool { return started.Load() >= together }); name == "dies" {
			n.die()
		}
	}
}

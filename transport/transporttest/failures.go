package transporttest

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

func failureCases() []testCase {
	return []testCase{
		{"PoisonMessage", poisonMessage},
		{"RedeliveryAfterACrash", redeliveryAfterACrash},
		{"WorkOutlastsTheDeadline", workOutlastsTheDeadline},
		{"Drain", drain},
		{"ShutdownGivesBack", shutdownGivesBack},
	}
}

func redeliveryAfterACrash(w *world) {
	sender, a := w.withJobs("sender"), w.withJobs("a")
	var before, after check.Log[actors.Message]
	var done check.Log[int]
	w.ok(actors.Subscribe(a.System, "log", func(ctx context.Context, j job) error {
		if j.N == 0 { // later ones are settled first, and must not take this one with them
			before.Add(actors.MessageOf(ctx))
			<-ctx.Done()
			return ctx.Err()
		}
		done.Add(j.N)
		return nil
	}, actors.WithMailbox(mailbox.Concurrent(4))))
	sender.publish(0, 20)
	w.gets(&done, upTo(1, 20)...)
	w.await("the first", func() bool { return before.Len() == 1 })
	time.Sleep(500 * time.Millisecond)
	a.die()
	w.ok(actors.Subscribe(w.withJobs("a2").System, "log", func(ctx context.Context, j job) error {
		if j.N == 0 {
			after.Add(actors.MessageOf(ctx))
		}
		return nil
	}))
	w.await("its redelivery", func() bool { return after.Len() == 1 })
	check.Equal(w.T, after.All()[0].ID, before.All()[0].ID)
	check.True(w.T, after.All()[0].Redelivered, "the repeat is not marked")
}

func poisonMessage(w *world) {
	sender := w.withJobs("sender")
	if !sender.CountsCrashes {
		w.Skip("it is declared not to count crashes")
	}
	var deaths atomic.Int64
	var got check.Log[int]
	for start := 0; ; start++ {
		n, before := w.withJobs("a"), deaths.Load()
		ref, err := actors.Subscribe(n.System, "log", func(ctx context.Context, j job) error {
			if j.N != 0 {
				got.Add(j.N)
				return nil
			}
			deaths.Add(1)
			<-ctx.Done()
			return ctx.Err()
		})
		if check.OK(w.T, err); start == 0 {
			sender.publish(0, 1)
		}
		w.await("a death or a dead letter", func() bool { return deaths.Load() > before || ref.Stats().Dead > 0 })
		if ref.Stats().Dead > 0 {
			break
		} else if start > 6 {
			w.Fatal("the message goes on killing its process")
		}
		time.Sleep(200 * time.Millisecond) // a crash as MQTT's driver passes the message on would make two of it
		n.die()
	}
	check.True(w.T, deaths.Load() <= 5 && deaths.Load() > 2, "it became a dead letter after %d deaths", deaths.Load())
	check.Equal[any](w.T, sender.letters(1)[0].Message, job{0})
	sender.publish(1, 3)
	w.gets(&got, 1, 2)
}

func workOutlastsTheDeadline(w *world) {
	var calls, done check.Log[int]
	long := w.AckDeadline * 5 / 2
	var a *node
	for _, name := range []string{"a", "b"} {
		a = w.withJobs(name)
		w.ok(actors.Subscribe(a.System, "log", func(ctx context.Context, j job) error {
			if calls.Add(j.N); j.N == 1 && actors.MessageOf(ctx).Attempt == 1 {
				return supervisor.RetryAfter(errBoom, long)
			} else if j.N == 0 {
				time.Sleep(long)
			}
			done.Add(j.N)
			return ctx.Err()
		}, actors.WithMailbox(mailbox.Concurrent(4))))
	}
	time.Sleep(w.AckDeadline) // for the members to settle
	a.publish(0, 2)
	w.gets(&done, 0, 1)
	w.quiet()
	check.Equal(w.T, sorted(calls.All()), []int{0, 1, 1})
}

func drain(w *world) {
	sender, a := w.withJobs("sender"), w.withJobs("a")
	var started, later check.Log[int]
	release := make(chan struct{})
	ref, err := actors.Subscribe(a.System, "log", blocked(&started, release), actors.Prefetch(5))
	check.OK(w.T, err)
	sender.publish(0, 20)
	w.await("its share", func() bool { return ref.Stats().Pending == 5 })
	stopped := make(chan error)
	go func() { stopped <- a.stop(patience) }()
	time.Sleep(w.AckDeadline * 3 / 2) // a drain may outlast the deadline too
	close(release)
	check.OK(w.T, <-stopped)
	check.Equal(w.T, ref.Stats(), actors.Stats{Accepted: 5, Handled: 5})

	w.ok(actors.Subscribe(w.withJobs("a2").System, "log", record(&later)))
	w.await("the rest", func() bool { return later.Len() >= 15 })
	w.quiet()
	check.Equal(w.T, sorted(started.All(), later.All()), upTo(0, 20))
}

func shutdownGivesBack(w *world) {
	sender, a := w.withJobs("sender"), w.withJobs("a")
	var started, later check.Log[int]
	ref, err := actors.Subscribe(a.System, "log", blocked(&started, nil), actors.Prefetch(3))
	check.OK(w.T, err)
	sender.publish(0, 6)
	w.await("its share", func() bool { return ref.Stats().Pending == 3 && started.Len() == 1 })
	_ = a.stop(100 * time.Millisecond) // it may name the handler that it cancelled
	check.Equal(w.T, ref.Stats(), actors.Stats{Accepted: 3, Released: 3})
	w.ok(actors.Subscribe(w.withJobs("a2").System, "log", func(ctx context.Context, j job) error {
		check.Equal(w.T, actors.MessageOf(ctx).Attempt, 1)
		later.Add(j.N)
		return nil
	}))
	w.gets(&later, upTo(0, 6)...)
	sender.letters(0)
}

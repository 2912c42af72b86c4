package cluster_test

import (
	"context"
	"encoding/json"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/decorators"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
)

// A stock is one type in two builds. The old one has no Locale.
type (
	stock struct {
		Counts map[string]int
		Locale string
	}
	oldStock struct{ Counts map[string]int }
)

func stockOf(n int) stock { return stock{map[string]int{"left": n}, "fr"} }

// spoiler changes its message, and then fails until it is mended.
type spoiler struct {
	seen   *check.Log[int]
	mended *atomic.Bool
	panics bool
}

func (s *spoiler) Receive(_ context.Context, m stock) error {
	s.seen.Add(m.Counts["left"])
	m.Counts["left"]--
	switch {
	case s.mended.Load():
		return nil
	case s.panics:
		panic(errBoom)
	}
	return errBoom
}

func TestEachAttemptGetsWhatCame(t *testing.T) {
	thrice := supervisor.Retry(3, supervisor.Delays(0))
	inline := decorators.For[stock]().Retry(3, supervisor.Delays(0))
	key := func(stock) string { return "k" }
	for name, listen := range map[string]func(*actors.System, *spoiler) error{
		"retried": func(sys *actors.System, s *spoiler) error {
			return check.Err(actors.Handle(sys, "stock", s.Receive, actors.WithSupervisor(thrice)))
		},
		"parked": func(sys *actors.System, s *spoiler) error {
			return check.Err(actors.Handle(sys, "stock", s.Receive, actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Park), thrice)))
		},
		"restarted": func(sys *actors.System, s *spoiler) error {
			s.panics = true
			return check.Err(actors.Entities(sys, "stock", key, func(context.Context, string) (*spoiler, error) { return s, nil }, actors.WithSupervisor(thrice)))
		},
		"retried by a stage": func(sys *actors.System, s *spoiler) error {
			return check.Err(actors.Handle(sys, "stock", inline.MustBuild(s.Receive)))
		},
	} {
		virtual(t, name, func(t *testing.T) {
			a, b := newCluster(t).pair()
			s := &spoiler{seen: new(check.Log[int]), mended: new(atomic.Bool)}
			check.OK(t, listen(b.System, s))
			check.OK(t, actors.Send(bg, a.System, stockOf(9)))
			eventually(t, func() int { return len(b.letters()) }, 1)
			check.Equal[any](t, b.letters()[0].Message, stockOf(9))
			b.letters()[0].Message.(stock).Counts["left"] = 0 // nor does a reader change the letter

			check.Must(b.DeadLetters().Replay(bg, actors.Filter{}))
			eventually(t, func() bool { return s.seen.Len() == 6 && len(b.letters()) == 1 }, true)
			s.mended.Store(true)
			check.Must(b.DeadLetters().Replay(bg, actors.Filter{}))
			eventually(t, s.seen.Len, 7)
			check.Equal(t, s.seen.All(), slices.Repeat([]int{9}, 7))
		})
	}
}

func TestAStageRetriesWhatAnEarlierOneMade(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		var seen check.Log[int]
		double := actors.Around(func(ctx context.Context, m stock, next func(context.Context, stock) error) error {
			m.Counts["left"] *= 2
			return next(ctx, m)
		})
		check.Must(actors.Handle(b.System, "stock", func(_ context.Context, m stock) error { seen.Add(m.Counts["left"]); return errBoom },
			actors.WithStages(double), actors.WithStages(decorators.For[stock]().Retry(2, supervisor.Delays(0)).Build)))
		check.Says(t, actors.Send(bg, a.System, stockOf(9), actors.Confirm()), "boom")
		check.Equal(t, seen.All(), []int{18, 18})
	})
}

func TestEachLetterOfAStreamHasItsOwnBytes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count = 300
		a, b := newCluster(t).pair()
		check.OK(t, actors.Register[stock](a.System, "stock"))
		check.OK(t, actors.Register[oldStock](b.System, "stock"))
		old := check.Must(actors.Subscribe(b.System, "audit", func(_ context.Context, m oldStock) error { clear(m.Counts); return errBoom }))
		var want []stock
		for n := range count {
			want = append(want, stockOf(n))
			check.OK(t, actors.Publish(bg, a.System, stockOf(n)))
		}
		eventually(t, func() int64 { return old.Stats().Dead }, count)
		for n, l := range b.letters() {
			var kept stock
			check.Equal[any](t, l.Message, oldStock{want[n].Counts})
			check.OK(t, json.Unmarshal(l.Payload.Body, &kept))
			check.Equal(t, kept, want[n])
		}
	})
}

func TestASendersLetterIsWhatItSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		check.Must(actors.Handle(b.System, "stock", nothing[stock]))
		sent := stockOf(9)
		check.OK(t, actors.Send(bg, a.System, sent, actors.After(time.Hour)))
		clear(sent.Counts)
		_ = a.Close() // its error lists the letter
		check.Equal[any](t, a.letters()[0].Message, stockOf(9))
	})
}

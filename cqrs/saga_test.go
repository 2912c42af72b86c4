//go:build unix

package cqrs_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cqrs"
	"github.com/mailroom/mailroom/internal/check"
)

var sagaCases = map[string]journalCase{"SagaState": sagaState, "SagaTimeouts": sagaTimeouts, "ReadSaga": readingASaga}

type progress struct{ Steps int }

// journey is a saga whose key is its events' Name. It reports each step to a context that logs it.
func journey(log *check.Log[string], then func(ctx context.Context, s *cqrs.Instance[progress], step string) error) []cqrs.Declaration {
	advance := func(ctx context.Context, s *cqrs.Instance[progress], step string) error {
		s.State.Steps++
		if err := s.Send(ctx, "log", Create{s.Key, fmt.Sprint(s.Key, " ", s.State.Steps, " ", step)}); err != nil {
			return err
		}
		return then(ctx, s, step)
	}
	return append(items(),
		cqrs.Context("log", cqrs.Accepts("lines", create), cqrs.Handle(func(_ context.Context, _ *cqrs.Scope, c Create) error { log.Add(c.Name); return nil })),
		cqrs.Saga("journey", cqrs.Listens("items", "events", created, noted), cqrs.Sends("log", "lines", create),
			cqrs.Route("events", cqrs.RouteConfig{Concurrent: 8}), cqrs.Redelivery(1000, 20*time.Millisecond),
			cqrs.Begin(func(e Created) string { return e.Name }, func(ctx context.Context, s *cqrs.Instance[progress], _ cqrs.Event[Created]) error {
				return advance(ctx, s, "begun")
			}),
			cqrs.Continue(func(e Noted) string { return e.Name }, func(ctx context.Context, s *cqrs.Instance[progress], _ cqrs.Event[Noted]) error {
				return advance(ctx, s, "noted")
			}),
			cqrs.OnTimeout(advance)))
}

func sagaState(t *testing.T, where string) {
	var got, failures check.Log[string]
	const steps = 12
	n := start(t, where, journey(&got, func(_ context.Context, s *cqrs.Instance[progress], _ string) error {
		if time.Sleep(time.Millisecond); s.State.Steps == 3 && failures.Add("") == 1 {
			return errBoom // so its command must not go out
		} else if s.State.Steps == steps {
			s.End()
		}
		return nil
	})...)
	want := []string{"k 1 begun"}
	for i := 2; i <= steps; i++ { // half before the event that begins it, and with keys that let them race
		n.emit(Noted{fmt.Sprint(i), "k"})
		if want = append(want, fmt.Sprint("k ", i, " noted")); i == steps/2 {
			n.emit(Noted{"1", ""}, Created{"2", "k"})
		}
	}
	gets(t, &got, want...)
	n.emit(Created{"1", "k"}, Created{"1", "other"})
	gets(t, &got, append(want, "other 1 begun")...)
	check.Equal(t, len(n.letters()), 0)
}

func sagaTimeouts(t *testing.T, where string) {
	var got check.Log[string]
	began := time.Now()
	n := start(t, where, journey(&got, func(_ context.Context, s *cqrs.Instance[progress], step string) error {
		switch step {
		case "begun":
			s.SetTimeout("first", 100*time.Millisecond)
			s.SetTimeout("cancelled", 2*time.Second)
			s.SetTimeout("moved", 2*time.Second)
			s.SetTimeout("outlived", time.Hour)
		case "first":
			s.CancelTimeout("cancelled")
			s.SetTimeout("moved", 2200*time.Millisecond)
		case "moved":
			check.True(t, time.Since(began) > 2300*time.Millisecond, "it came after %v", time.Since(began))
			s.End()
		}
		return nil
	})...)
	n.emit(Created{"1", "k"})
	gets(t, &got, "k 1 begun", "k 2 first", "k 3 moved")
	check.OK(t, n.stop())
}

func sagaThroughARestart(t *testing.T, where string) {
	var got check.Log[string]
	declarations := journey(&got, func(_ context.Context, s *cqrs.Instance[progress], step string) error {
		if step == "begun" {
			s.SetTimeout("late", time.Second)
		}
		return nil
	})
	n := start(t, where, declarations...)
	n.emit(Created{"1", "k"})
	check.Await(t, "the condition", func() bool { return got.Len() > 0 })
	check.OK(t, n.stop())
	start(t, where, declarations...)
	gets(t, &got, "k 1 begun", "k 2 late")
}

func commandWaitsForItsContext(t *testing.T, where string) {
	sender := start(t, where, cqrs.DefaultRouting(cqrs.Sends("items", "commands", create, rename)))
	check.OK(t, sender.Send(t.Context(), "items", Create{"1", "a"}))
	check.OK(t, sender.Send(t.Context(), "items", Rename{"1", "b"}))
	n := start(t, where, items()...)
	check.OK(t, sender.Send(t.Context(), "items", Create{"1", "c"}, actors.Confirm()))
	check.Equal(t, n.namesOf("1"), []string{"a", "b", "c"})
}

func TestEventsWaitForTheirSagaToBegin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var got check.Log[string]
		n := start(t, "", journey(&got, func(context.Context, *cqrs.Instance[progress], string) error { return nil })...)
		n.emit(Noted{"1", "soon"}, Noted{"1", "late"}, Created{"1", "soon"})
		time.Sleep(time.Hour)
		check.Equal(t, len(n.letters()), 1)
		check.Is(t, n.letters()[0].Err, cqrs.ErrNotBegun)
		check.Says(t, n.letters()[0].Err, `"journey/late"`)
		n.emit(Created{"1", "late"})
		gets(t, &got, "soon 1 begun", "soon 2 noted", "late 1 begun", "late 2 noted")
	})
}

package actors_test

import (
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/scope"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

// carrier is a fake cluster, store or broker, which logs the calls of its receipts.
type carrier struct {
	calls     check.Log[string]
	takesBack bool          // on Defer
	lag       time.Duration // of each call
	during    func()
}

type receipt struct {
	*carrier
	msg string
}

// carry gives msg to an actor as a transport does.
func carry[T any](ctx context.Context, ref *actors.Ref[T], msg T, m transport.Message, r transport.Receipt) (transport.Held, error) {
	m.Type, m.Body, m.KeyIsFinal = transport.NameOf(reflect.TypeFor[T]()), check.Must(json.Marshal(msg)), true
	return ref.Consumer().Deliver(ctx, &m, r, transport.Block)
}

func (c *carrier) deliver(t *testing.T, ref *actors.Ref[string], msg string, m transport.Message) transport.Held {
	t.Helper()
	held, err := carry(bg, ref, msg, m, receipt{c, msg})
	check.OK(t, err)
	return held
}

// attempts returns those of each dead letter.
func attempts(sys *actors.System) (list []int) {
	for _, l := range letters(sys) {
		list = append(list, l.Attempts)
	}
	return list
}

func (r receipt) note(ctx context.Context, call string) error {
	if r.during != nil {
		r.during()
	}
	time.Sleep(r.lag)
	r.calls.Add(call)
	return ctx.Err()
}

func (r receipt) Settle(ctx context.Context, result transport.Result) error {
	switch {
	case result.DeadLettered:
		return r.note(ctx, "bury "+r.msg)
	case result.Err != nil:
		return r.note(ctx, "fail "+r.msg)
	case result.Reply != nil:
		return r.note(ctx, fmt.Sprintf("reply %s %s", r.msg, result.Reply.Body))
	}
	return r.note(ctx, "settle "+r.msg)
}

func (r receipt) Defer(ctx context.Context, until time.Time, attempts int) (bool, error) {
	return r.takesBack, r.note(ctx, fmt.Sprint("defer ", r.msg, " ", attempts, " ", time.Until(until).Round(time.Minute)))
}

func (r receipt) Release(ctx context.Context) error { return r.note(ctx, "release "+r.msg) }

func TestACarriedMessageIsSettledWithItsOutcome(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var c carrier
		ref := check.Must(actors.Respond(sys, "r", func(ctx context.Context, msg string) (string, error) {
			if m := actors.MessageOf(ctx); msg == "ok" {
				return fmt.Sprint(m.ID, m.Attempt, m.Redelivered), nil
			}
			return "", errBoom
		}))
		c.deliver(t, ref, "ok", transport.Message{Want: transport.Reply, GivenID: "id", Attempts: 2, Redelivered: true})
		c.deliver(t, ref, "awaited", transport.Message{Want: transport.Outcome})
		c.deliver(t, ref, "unawaited", transport.Message{})
		pass(0)
		c.deliver(t, ref, "killer", transport.Message{Crashes: 5})
		check.Equal(t, c.calls.All(), []string{`reply ok "id3 true"`, "fail awaited", "bury unawaited", "bury killer"})
		check.Equal(t, attempts(sys), []int{1, 0})
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 4, Handled: 1, Failed: 1, Dead: 2})
	})
}

func TestReceiptsAreCalledOutsideTheLockWithTheKeyHeld(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		c := carrier{lag: time.Second}
		ref := check.Must(actors.Subscribe(sys, "s", func(_ context.Context, msg string) error {
			c.calls.Add("run " + msg)
			return nil
		}, actors.WithMailbox(mailbox.OrderedBy(prefix), mailbox.Concurrent(2))))
		c.during = func() { check.True(t, ref.Stats().Pending > 0, "it was counted before it was settled") }
		c.deliver(t, ref, "a1", transport.Message{})
		c.deliver(t, ref, "a2", transport.Message{})
		pass(time.Minute)
		check.Equal(t, c.calls.All(), []string{"run a1", "settle a1", "run a2", "settle a2"})
	})
}

func TestAttemptsSurviveATripThroughTheCarrier(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		c := carrier{takesBack: true}
		ref := check.Must(actors.Subscribe(sys, "s", fail[string], actors.WithSupervisor(
			supervisor.Retry(2, supervisor.Delays(time.Hour)), supervisor.Retry(2, supervisor.Delays(time.Minute)))))
		for attempt := 1; attempt <= 4; attempt++ {
			c.deliver(t, ref, "m", transport.Message{Durable: true, Attempts: attempt - 1})
			pass(0)
		}
		check.Equal(t, c.calls.All(), []string{"defer m 1 1m0s", "defer m 2 1h0m0s", "defer m 3 1m0s", "bury m"})
		check.Equal(t, attempts(sys), []int{4})
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 4, Released: 3, Dead: 1})
	})
}

func TestADurableMessageGetsTenAttemptsByDefault(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var c carrier
		c.deliver(t, check.Must(actors.Subscribe(sys, "s", fail[string])), "m", transport.Message{Durable: true})
		pass(6 * time.Minute) // nine waits add up to between 383 s and 511 s
		check.Equal(t, letters(sys), nil)
		pass(3 * time.Minute)
		check.Equal(t, c.calls.All()[9:], []string{"bury m"})
		check.Equal(t, attempts(sys), []int{10})
	})
}

func TestARevokedMessageIsRemovedOrCancelled(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var c carrier
		ref := check.Must(actors.Subscribe(sys, "s", func(ctx context.Context, msg string) error {
			c.calls.Add("run " + msg)
			<-ctx.Done()
			return nil
		}))
		running := c.deliver(t, ref, "running", transport.Message{Durable: true})
		c.deliver(t, ref, "queued", transport.Message{Durable: true}).Revoke()
		pass(0)
		running.Revoke()
		pass(0)
		check.Equal(t, c.calls.All(), []string{"run running"})
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 2, Released: 2})
	})
}

func TestStopReleasesCarriedMessages(t *testing.T) {
	inBareSystem(t, func(t *testing.T, sys *actors.System) {
		var c carrier
		ref := check.Must(actors.Subscribe(sys, "s", func(ctx context.Context, _ string) error {
			<-ctx.Done()
			return ctx.Err()
		}))
		c.deliver(t, ref, "running", transport.Message{Durable: true})
		c.deliver(t, ref, "queued", transport.Message{Durable: true})
		check.Says(t, ref.Stop(within(t, time.Second)), "still running")
		check.Equal(t, c.calls.All(), []string{"release running", "release queued"})
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 2, Released: 2})
		check.Is(t, check.Err(carry(bg, ref, "late", transport.Message{}, receipt{&c, "late"})), actors.ErrStopped)
	})
}

func TestNoOverflowRuleDropsACarriedMessage(t *testing.T) {
	for _, rule := range []mailbox.Overflow{mailbox.Reject, mailbox.DropOldest, mailbox.DropNewest} {
		inSystem(t, func(t *testing.T, sys *actors.System) {
			var c carrier
			ref := check.Must(actors.Subscribe(sys, "s", nothing[string], actors.Paused(),
				actors.WithMailbox(mailbox.Capacity(1), mailbox.WhenFull(rule))))
			c.deliver(t, ref, "first", transport.Message{})
			check.Equal(t, ref.Tell(bg, "local") != nil, rule == mailbox.Reject)
			time.AfterFunc(time.Hour, ref.Resume)
			c.deliver(t, ref, "second", transport.Message{})
			pass(0)
			check.Equal(t, c.calls.All(), []string{"settle first", "settle second"})
		})
	}
}

func TestACarriedDuplicateSharesTheOutcome(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var c carrier
		ref := check.Must(actors.Subscribe(sys, "s", nothing[string], actors.Paused(), actors.WithMailbox(mailbox.Distinct(prefix, time.Hour))))
		tell(t, ref, "a1")
		c.deliver(t, ref, "a2", transport.Message{})
		pass(time.Minute)
		check.Equal(t, c.calls.Len(), 0)
		ref.Resume()
		pass(0)
		c.deliver(t, ref, "a3", transport.Message{})
		check.Equal(t, c.calls.All(), []string{"settle a2", "settle a3"})
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 3, Handled: 1, Dropped: 2})
	})
}

func TestASuspectRunsAlone(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var c carrier
		var starts check.Log[string]
		begin := time.Now()
		ref := check.Must(actors.Subscribe(sys, "s", func(_ context.Context, msg string) error {
			starts.Add(fmt.Sprint(msg, time.Since(begin)))
			time.Sleep(time.Second)
			return nil
		}, actors.WithMailbox(mailbox.Concurrent(8))))
		c.deliver(t, ref, "before ", transport.Message{})
		c.deliver(t, ref, "suspect ", transport.Message{Crashes: 1})
		c.deliver(t, ref, "after ", transport.Message{})
		pass(time.Minute)
		check.Equal(t, starts.All(), []string{"before 0s", "suspect 1s", "after 2s"})
	})
}

func TestDetachedWorkDelaysTheAcknowledgementAndShutdown(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var c carrier
		ref := check.Must(actors.Subscribe(sys, "s", func(ctx context.Context, msg string) error {
			ctx, done := scope.From(ctx).Detach()
			go func() {
				time.Sleep(time.Duration(len(msg)) * time.Second)
				if c.calls.Add("did " + msg); msg == "bad" {
					done(errBoom)
				} else {
					done(ctx.Err())
				}
			}()
			return nil
		}))
		c.deliver(t, ref, "good", transport.Message{})
		c.deliver(t, ref, "bad", transport.Message{})
		tell(t, ref, "local")
		check.OK(t, sys.Close())
		check.Equal(t, c.calls.All(), []string{"did bad", "bury bad", "did good", "settle good", "did local"})
	})
}

func TestAHandlersContextCanPauseAndEndItsSubscription(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var got check.Log[string]
		begin := time.Now()
		ref := check.Must(actors.Subscribe(sys, "s", func(ctx context.Context, n int) error {
			switch got.Add(fmt.Sprint(n, actors.MessageOf(ctx).Attempt, time.Since(begin))) {
			case 1:
				time.AfterFunc(time.Second, scope.From(ctx).Pause())
				return &scope.NotNow{}
			case 2:
				scope.From(ctx).End()
				return nil
			}
			return scope.ErrFinished
		}))
		tell(t, ref, 1, 2)
		pass(0)
		ref.Resume() // the user's Resume does not undo a decorator's pause
		<-ref.Done()
		check.Equal(t, got.All(), []string{"1 1 0s", "1 1 1s"})
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 2, Handled: 1, Dropped: 1})
	})
}

func TestDetachedWorkDoesNotHoldUpTheMailbox(t *testing.T) {
	inBareSystem(t, func(t *testing.T, sys *actors.System) {
		ref := check.Must(actors.Subscribe(sys, "s", func(ctx context.Context, n int) error {
			if n == 1 {
				_, done := scope.From(ctx).Detach()
				time.AfterFunc(time.Hour, func() { done(nil) })
			}
			return nil
		}))
		check.Must(carry(bg, ref, 1, transport.Message{}, receipt{new(carrier), ""}))
		pass(time.Second)
		tell(t, ref, 2)
		pass(time.Minute)
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 2, Handled: 1, Pending: 1})
		pass(time.Hour)
	})
}

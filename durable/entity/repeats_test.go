//go:build unix

package entity_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
)

// These are of commands that come again, with the same ID, after a first that had no effect.
func TestRepeats(t *testing.T) {
	tests := map[string]func(*testing.T, string){
		"OutliveAnImpatientFirst":   outliveAnImpatientFirst,
		"AReplayThatFailsFreesNoID": aReplayThatFailsFreesNoID,
		"AReplayNeedsNoReply":       aReplayNeedsNoReply,
	}
	for name, directive := range map[string]supervisor.Directive{"Parked": supervisor.Park, "DeadLetter": supervisor.DeadLetter} {
		tests[name+"ThenReplayedAndResent"] = replayAndResend(directive, false)
		tests[name+"ThenResentAndReplayed"] = replayAndResend(directive, true)
	}
	onBothDatabases(t, tests)
}

func replayAndResend(directive supervisor.Directive, resendsFirst bool) func(*testing.T, string) {
	return func(t *testing.T, where string) {
		n := open(t, where)
		var isMended atomic.Bool
		set := n.own(func(context.Context, *tally, add) error {
			if !isMended.Load() {
				return errRefused
			}
			return nil
		}, actors.WithSupervisor(supervisor.On(supervisor.Any(), directive)))
		ask := func() (int, error) { return n.ask(add{"a", 7}, actors.ID("once")) }
		check.Is(t, check.Err(ask()), errRefused)
		isMended.Store(true)
		if resendsFirst {
			check.OK(t, actors.Send(t.Context(), n.System, add{"a", 7}, actors.ID("once")))
		}
		check.Equal(t, check.Must(n.DeadLetters().Replay(t.Context(), actors.Filter{})), 1)
		n.awaitIdle()
		if !resendsFirst {
			check.Equal(t, check.Must(ask()), 7)
		}
		check.Equal(t, read(t, set, "a").Seen, []int{7})
	}
}

var buriesAll = actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.DeadLetter))

func (n *node) replayOne() {
	n.t.Helper()
	n.awaitIdle()
	check.Equal(n.t, check.Must(n.DeadLetters().Replay(n.t.Context(), actors.Filter{})), 1)
	n.awaitIdle()
}

func aReplayThatFailsFreesNoID(t *testing.T, where string) {
	n := open(t, where)
	var runs atomic.Int32
	set := n.host(nil, buriesAll, actors.WithStages(actors.Around(func(ctx context.Context, msg any, next func(context.Context, any) error) error {
		if runs.Add(1)%2 == 1 {
			return errRefused
		}
		return next(ctx, msg)
	})))
	check.Is(t, check.Err(n.ask(add{"a", 7}, actors.ID("once"))), errRefused)
	check.Equal(t, check.Must(n.ask(add{"a", 7}, actors.ID("once"))), 7)
	n.replayOne()
	n.replayOne()
	check.Equal(t, runs.Load(), 4)
	check.Equal(t, read(t, set, "a").Seen, []int{7})
}

func aReplayNeedsNoReply(t *testing.T, where string) {
	n := open(t, where)
	var hasFailed atomic.Bool
	set := check.Must(entity.Start(n.System, entity.Config{Name: "tallies", Store: n.store, Options: []actors.Option{buriesAll}},
		entity.Respond(func(s *tally, _ context.Context, c add) (string, error) {
			if s.Sum += c.N; !hasFailed.Swap(true) {
				return "", errRefused
			}
			return "\xff is no text for JSON", nil
		})))
	n.send("a", 7)
	n.replayOne()
	check.Equal(t, read(t, set, "a").Sum, 7)
}

func outliveAnImpatientFirst(t *testing.T, where string) {
	owner, other := open(t, where), open(t, where)
	started, goOn := make(chan struct{}), make(chan struct{})
	set := owner.own(func(_ context.Context, _ *tally, c add) error {
		if c.N == 1 {
			close(started)
			<-goOn
		}
		return nil
	})
	other.send("a", 1)
	<-started
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	reply := make(chan int, 1)
	go func() {
		defer close(reply)
		check.Await(t, "the first to be stored", func() bool { return other.queues()["handler:add"] == 2 || ctx.Err() != nil })
		sum, err := other.ask(add{"a", 2}, actors.ID("again"))
		check.OK(t, err)
		reply <- sum
	}()
	check.Is(t, check.Err(actors.Request[int](ctx, other.System, add{"a", 2}, actors.ID("again"))), context.DeadlineExceeded)
	time.Sleep(500 * time.Millisecond) // its deadline at the owner is later by the time that it took to store
	close(goOn)
	check.Equal(t, <-reply, 3)
	check.Equal(t, read(t, set, "a").Seen, []int{1, 2})
}

package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

// It is a race between busy goroutines, and so runs in real time.
func TestEachInstanceOfASharedSubscriptionSeesASendersOrder(t *testing.T) {
	const each = 200_000
	a, b := newCluster(t).pair()
	var handled, late atomic.Int64
	for _, n := range []*node{a, b} {
		last := map[string]int{}
		check.Must(actors.Subscribe(n.System, "shared", func(_ context.Context, m numbered) error {
			if m.N < last[m.Key] {
				late.Add(1)
			}
			last[m.Key] = max(m.N, last[m.Key])
			handled.Add(1)
			return nil
		}))
	}
	publish := func(from *node) func() error {
		return inBackground(func() (err error) {
			for i := 0; i < each && err == nil; i++ {
				err = actors.Publish(bg, from.System, numbered{from.Name(), i})
			}
			return err
		})
	}
	fromA, fromB := publish(a), publish(b)
	check.OK(t, errors.Join(fromA(), fromB()))
	eventually(t, handled.Load, 2*each)
	check.Equal(t, late.Load(), 0)
}

func TestMessagesWaitForASubscriptionThatIsRemembered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		check.Must(actors.Subscribe(b.System, "audit", nothing[int]))
		check.OK(t, b.Close())
		const window = 10_000
		for i := range 70 * 500 {
			began := time.Now()
			err := actors.Publish(within(t, time.Second), a.System, i)
			if i < window {
				check.OK(t, err)
			} else if !errors.Is(err, actors.ErrMailboxFull) || !strings.Contains(err.Error(), "audit") || time.Since(began) > 0 {
				t.Fatalf("message %d, which is past the window, got %v after %v", i, err, time.Since(began))
			}
			time.Sleep(2 * time.Millisecond)
		}
		var got check.Log[int]
		check.Must(actors.Subscribe(c.start("b").System, "audit", record(&got)))
		eventually(t, a.settled, true)
		check.Equal(t, got.All(), upTo(window))
		check.Equal(t, len(a.letters()), 0)
	})
}

// It compares the quickest of many requests, which a busy machine does not change.
func TestMessagesForAnAbsentSubscriptionSlowNoOthers(t *testing.T) {
	c := newCluster(t)
	a, b := c.pair()
	away := c.start("away")
	answerName[string](b)
	check.Must(actors.Subscribe(away.System, "audit", nothing[int]))
	check.OK(t, away.Close())
	quickest := func() time.Duration {
		best := time.Hour
		for range 500 {
			began := time.Now()
			check.Equal(t, ask(a, ""), "b")
			best = min(best, time.Since(began))
		}
		return best
	}
	before := quickest()
	check.Must(actors.PublishAll(bg, a.System, upTo(9999)))
	after := quickest()
	check.True(t, after < 5*before, "a request took %v, and %v once messages waited", before, after)
}

func TestAskingForTheWrongReplyIsRefusedBeforeTheHandlerRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		var runs atomic.Int64
		check.Must(actors.Respond(b.System, "charge", func(context.Context, int) (string, error) { runs.Add(1); return "done", nil }))
		check.Is(t, check.Err(actors.Request[numbered](bg, a.System, 1)), actors.ErrNoReply)
		time.Sleep(time.Second)
		check.Equal(t, runs.Load(), 0)
	})
}

// warnings is the lines of a log.
type warnings struct{ check.Log[string] }

func (w *warnings) Write(line []byte) (int, error) {
	w.Add(string(line))
	return len(line), nil
}

func TestThePeersThatDoNotKnowYetAreNamed(t *testing.T) {
	for _, call := range []string{"Join", "Subscribe"} {
		virtual(t, call, func(t *testing.T) {
			c, log := newCluster(t), new(warnings)
			c.start("seed")
			c.start("laggard")
			check.OK(t, c.start("a").Close()) // so that the network knows the name
			a := c.system("a", actors.WithLogger(slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelWarn}))))
			subscribe := func() { check.Must(actors.Subscribe(a.System, "news", nothing[int])) }
			first, second := subscribe, func() { c.join(a) }
			if call == "Subscribe" {
				first, second = second, first
			}
			first()
			c.Cut("a", "laggard")
			second()
			synctest.Wait()
			said := fmt.Sprint(log.All())
			check.True(t, strings.Contains(said, "laggard"), "the warnings are %s", said)
			check.Says(t, a.Health(bg), "laggard")
			c.Heal()
			eventually(t, func() error { return a.Health(bg) }, nil)
		})
	}
}

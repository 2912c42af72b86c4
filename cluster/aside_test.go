package cluster_test

import (
	"context"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

// knock is for a gate, which stashes those with a number until one with none opens it.
type knock struct {
	Gate string
	N    int
}

type gate struct {
	isOpen bool
	passed *check.Log[knock]
}

func (g *gate) Receive(ctx context.Context, k knock) error {
	switch {
	case k.N == 0:
		g.isOpen = true
		return actors.Unstash(ctx)
	case !g.isOpen:
		return actors.Stash(ctx)
	}
	g.passed.Add(k)
	return actors.Reply(ctx, k.N)
}

func TestAStashFollowsItsKeyToTheNextOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		var passed check.Log[knock]
		runGates := func(n *node) *node {
			check.Must(actors.Entities(n.System, "gates", func(k knock) string { return k.Gate },
				func(context.Context, string) (*gate, error) { return &gate{passed: &passed}, nil }))
			return n
		}
		client, first := c.start("client"), runGates(c.start("first"))
		const gates = 20
		var askers sync.WaitGroup
		for g := range gates {
			key := strconv.Itoa(g)
			check.OK(t, actors.Send(bg, first.System, knock{key, 1}))
			check.OK(t, actors.Send(bg, client.System, knock{key, 2}))
			check.OK(t, actors.Send(bg, client.System, knock{key, 3}))
			askers.Go(func() {
				reply, err := actors.Request[int](within(t, time.Minute), client.System, knock{key, 4})
				check.True(t, reply == 4 && err == nil, "got %d, %v", reply, err)
			})
		}
		time.Sleep(time.Second)
		runGates(c.start("second")) // which takes some of the keys
		time.Sleep(10 * time.Second)
		check.Equal(t, passed.Len(), 0)
		for g := range gates {
			check.OK(t, actors.Send(bg, client.System, knock{Gate: strconv.Itoa(g)}))
		}
		askers.Wait()
		time.Sleep(time.Second)
		latest := map[string]int{}
		for _, k := range passed.All() {
			if k.N > 1 {
				check.True(t, k.N > latest[k.Gate], "%v passed after %d", k, latest[k.Gate])
				latest[k.Gate] = k.N
			}
		}
		check.Equal(t, passed.Len(), 4*gates)
		check.Equal(t, len(first.letters())+len(client.letters()), 0)
	})
}

func TestADeferredReplyCrossesNodes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		var givenUp check.Log[time.Duration]
		var answering sync.WaitGroup
		defer answering.Wait()
		check.Must(actors.Respond(b.System, "slow", func(ctx context.Context, wait time.Duration) (string, error) {
			answer, err := actors.DeferReply[string](ctx)
			answering.Go(func() {
				select {
				case <-time.After(wait):
					answer(wait.String(), nil)
				case <-ctx.Done():
					givenUp.Add(wait)
				}
			})
			return "", err
		}))
		var askers sync.WaitGroup
		began := time.Now()
		for _, wait := range []time.Duration{3 * time.Second, 2 * time.Second, time.Second} {
			askers.Go(func() { check.Equal(t, check.Must(actors.Request[string](bg, a.System, wait)), wait.String()) })
		}
		askers.Wait()
		check.True(t, time.Since(began) < 4*time.Second, "they took %v, so one waited for another", time.Since(began))

		ctx, cancel := context.WithCancel(bg)
		time.AfterFunc(time.Second, cancel)
		check.Is(t, check.Err(actors.Request[string](ctx, a.System, time.Hour)), context.Canceled)
		time.Sleep(time.Second)
		check.Equal(t, givenUp.All(), []time.Duration{time.Hour})

		askers.Go(func() {
			check.Says(t, check.Err(actors.Request[string](bg, a.System, time.Minute)), "ended before it gave the reply")
		})
		time.Sleep(time.Second)
		check.OK(t, b.Close())
		askers.Wait()
	})
}

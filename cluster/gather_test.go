package cluster_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

type census struct{ Fails string }

func answerCensus(n *node) {
	check.Must(actors.Respond(n.System, "census", func(_ context.Context, q census) (string, error) {
		time.Sleep(time.Second)
		if q.Fails == n.Name() {
			return "", errBoom
		}
		return "from " + n.Name(), nil
	}))
}

func TestGatherAsksEveryNodeThatRunsTheHandlerAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		idle := c.start("idle")
		check.Is(t, check.Err(actors.Gather[string](bg, a.System, census{})), actors.ErrNoHandler)
		answerCensus(a)
		answerCensus(b)
		for _, from := range []*node{a, idle} {
			replies := check.Must(actors.Gather[string](within(t, 1500*time.Millisecond), from.System, census{}))
			check.Equal(t, replies, map[string]string{"a": "from a", "b": "from b"})
		}
		replies, err := actors.Gather[string](bg, a.System, census{Fails: "b"})
		check.Equal(t, replies, map[string]string{"a": "from a"})
		check.Says(t, err, `node "b"`, "boom")
		check.Is(t, check.Err(actors.Gather[string](bg, a.System, census{}, actors.To("b"))), actors.ErrInvalid)
	})
}

func TestGatherNamesTheNodesBeyondAPartition(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t)
		a, b := c.pair()
		cut := c.start("cut")
		for _, n := range []*node{a, b, cut} {
			answerCensus(n)
		}
		time.Sleep(10 * time.Second)
		c.Partition("cut")
		replies, err := actors.Gather[string](within(t, 2*time.Second), a.System, census{})
		check.Equal(t, replies, map[string]string{"a": "from a", "b": "from b"})
		check.Says(t, err, `node "cut"`)

		time.Sleep(time.Minute) // the larger side has removed it, but it still counts them
		check.Equal(t, len(check.Must(actors.Gather[string](bg, a.System, census{}))), 2)
		replies, err = actors.Gather[string](bg, cut.System, census{})
		check.Equal(t, replies, map[string]string{"cut": "from cut"})
		check.Says(t, err, `node "a"`, `node "b"`)
		c.Heal()
	})
}

package cluster_test

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
)

// fussy is an entity that fails until it is mended.
type fussy struct {
	isMended *atomic.Bool
	handled  *atomic.Int64
}

func (f *fussy) Receive(context.Context, numbered) error {
	if !f.isMended.Load() {
		return errors.New("not yet")
	}
	f.handled.Add(1)
	return nil
}

func TestAParkedLetterIsReplayedAfterItsKeyHasMoved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, f := newCluster(t), &fussy{new(atomic.Bool), new(atomic.Int64)}
		host := func(name string) *node {
			n := c.start(name)
			check.Must(actors.Entities(n.System, "fussy", keyOf, func(context.Context, string) (*fussy, error) { return f, nil },
				actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Park))))
			return n
		}
		a := host("a")
		for key := range someKeys {
			check.OK(t, actors.Send(bg, a.System, numbered{Key: strconv.Itoa(key)}))
		}
		eventually(t, func() int { return len(a.letters()) }, someKeys)
		b := host("b")
		time.Sleep(10 * time.Second)
		f.isMended.Store(true)
		replayed := check.Must(a.DeadLetters().Replay(bg, actors.Filter{}))
		time.Sleep(time.Minute)
		check.True(t, f.handled.Load() == someKeys, "%d replayed, %d handled, %d letters left", replayed, f.handled.Load(), len(a.letters())+len(b.letters()))
	})
}

func TestMessagesBehindAParkFollowTheirKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, f := newCluster(t), &fussy{new(atomic.Bool), new(atomic.Int64)}
		host := func(name string) *node {
			n := c.start(name)
			check.Must(actors.Entities(n.System, "fussy", keyOf, func(context.Context, string) (*fussy, error) { return f, nil },
				actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Park))))
			return n
		}
		sendAll := func(from *node) {
			for key := range someKeys {
				check.OK(t, actors.Send(bg, from.System, numbered{Key: strconv.Itoa(key)}))
			}
			time.Sleep(time.Minute)
		}
		a := host("a")
		sendAll(a)
		f.isMended.Store(true)
		sendAll(a)
		b := host("b")
		time.Sleep(time.Minute)
		earlier := f.handled.Load()
		sendAll(b)
		// Either a park moves with its key, or it ends, and those behind it go to the new owner.
		check.True(t, f.handled.Load() == 2*earlier, "%d from behind parks were handled, and %d later ones", earlier, f.handled.Load()-earlier)
	})
}

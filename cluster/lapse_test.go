package cluster_test

import (
	"context"
	"log/slog"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

// stuckLog is one whose writes wait until it is closed.
type stuckLog chan struct{}

func (s stuckLog) Write(line []byte) (int, error) {
	<-s
	return len(line), nil
}

// writing is an entity that passes its context to a long write.
type writing struct{ running *atomic.Int64 }

func (w *writing) Receive(ctx context.Context, _ numbered) error {
	w.running.Add(1)
	defer w.running.Add(-1)
	select {
	case <-ctx.Done():
	case <-time.After(time.Minute):
	}
	return nil
}

func TestALapseEndsContextsWhileTheLoggerIsSlow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, log, w := newCluster(t), make(stuckLog), &writing{new(atomic.Int64)}
		defer close(log)
		c.pair()
		c.start("other")
		d := c.join(c.system("d", actors.WithLogger(slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelWarn})))))
		check.Must(actors.Entities(d.System, "writing", keyOf, func(context.Context, string) (*writing, error) { return w, nil }))
		c.Kill("other") // which d logs
		time.Sleep(15 * time.Second)
		check.OK(t, actors.Send(bg, d.System, numbered{Key: strconv.Itoa(0)}))
		eventually(t, w.running.Load, 1)
		c.Partition("d")
		time.Sleep(30 * time.Second)
		check.Equal(t, w.running.Load(), 0)
	})
}

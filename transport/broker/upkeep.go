package broker

import (
	"context"
	"log/slog"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
)

// Upkeep is for a driver that must do what its broker does not, such as removing what
// has expired. It runs task now, and again after each interval, until the Broker is
// closed. A failure is logged with what, such as "removing old queues".
func (b *Broker) Upkeep(what string, interval time.Duration, task func(context.Context) error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() != nil {
		return
	}
	b.tasks.Go(func() {
		for {
			pause := interval
			err := task(b.ctx)
			if err != nil && b.ctx.Err() == nil {
				b.log(slog.LevelWarn, what+" failed; trying again", "error", err)
			}
			if err != nil {
				pause = min(interval, time.Minute)
			}
			if wait.For(b.ctx, pause) != nil {
				return
			}
		}
	})
}

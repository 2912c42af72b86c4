//go:build unix

package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"time"

	"github.com/mailroom/mailroom/actors"
)

// exposed is how long a counter waits between checking its context and writing, so that a fault may find it there.
const exposed = 100 * time.Millisecond

const (
	createCounters = "CREATE TABLE counters (key TEXT PRIMARY KEY, epoch BIGINT NOT NULL, value BIGINT NOT NULL)"
	// Loading raises the fence, or the last owner could still write between this one's load and its first save.
	loadCounter = `INSERT INTO counters VALUES ($1, $2, 0)
		ON CONFLICT (key) DO UPDATE SET epoch = $2 WHERE counters.epoch <= $2 RETURNING value`
	// The value is overwritten, not added to, so a second owner would lose an update.
	saveCounter = `WITH saved AS (UPDATE counters SET value = $3 WHERE key = $1 AND epoch <= $2 RETURNING 1)
		INSERT INTO history (event) SELECT unnest(ARRAY[$4::text, $5::text]) FROM saved RETURNING 1`
)

var errFenced = errors.New("a later owner has the counter")

// counter is an entity that keeps its value in memory, and saves it on each message. It reaches the database
// through no proxy and never abandons a statement, so it always knows whether it has saved.
type counter[M interface{ content() note }] struct {
	w     *worker
	key   string
	value int
}

func loadCounterOf[M interface{ content() note }](ctx context.Context, w *worker, key string) (*counter[M], error) {
	c := &counter[M]{w: w, key: key}
	e, err := c.begin(ctx, loaded)
	if err != nil {
		return nil, err
	} else if err := c.fenced(ctx, e, &c.value, loadCounter); err != nil {
		return nil, err
	}
	e.Value = c.value
	w.history.add(e)
	return c, nil
}

func (c *counter[M]) Receive(ctx context.Context, m M) error {
	handling, err := attempt(ctx, m.content())
	if err != nil {
		return err
	}
	e, err := c.begin(ctx, saved)
	if err != nil {
		return err
	}
	for time.Sleep(exposed); c.w.order.Load().Linger; {
		time.Sleep(workTime)
	}
	e.Value, handling.By, handling.At = c.value+1, e.By, time.Now()
	first, firstErr := json.Marshal(e)
	second, secondErr := json.Marshal(handling)
	if err := errors.Join(firstErr, secondErr); err != nil {
		return err
	} else if err := c.fenced(ctx, e, new(int), saveCounter, e.Value, string(first), string(second)); err != nil {
		return err
	}
	c.value++
	return nil
}

// begin checks the context. The event says that this process owned the key at some moment between its two times.
func (c *counter[M]) begin(ctx context.Context, kind what) (event, error) {
	e := event{What: kind, By: c.w.Name, note: note{Key: c.key}, Epoch: actors.Self(ctx).Epoch(), Since: time.Now()}
	err := ctx.Err()
	e.At = time.Now()
	return e, err
}

// fenced runs a statement that returns no row if a later owner has loaded the counter.
func (c *counter[M]) fenced(ctx context.Context, e event, into *int, statement string, args ...any) error {
	err := c.w.counters.QueryRowContext(context.WithoutCancel(ctx), statement, append([]any{c.key, e.Epoch}, args...)...).Scan(into)
	if errors.Is(err, sql.ErrNoRows) {
		e.What = fenced
		c.w.history.add(e)
		return errFenced
	} else if err != nil {
		c.w.history.add(event{What: broken, Text: "the counters' database: " + err.Error()})
	}
	return err
}

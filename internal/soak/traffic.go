//go:build unix

package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/supervisor"
)

const (
	burst    = 4 // messages of one key, back to back, so that they could overtake each other
	keys     = 8
	workTime = 15 * time.Millisecond
	sendTime = 10 * time.Second
)

var (
	errPoisoned = errors.New("poisoned")
	errFlaky    = errors.New("flaky")
	errUndone   = errors.New("rolled back on purpose")
)

// produce sends on one path until ctx ends. It finishes the send that it is in.
func (w *worker) produce(ctx context.Context, p path, send sendFunc, r *rand.Rand) {
	gap := w.Gap
	if p.usesStore() {
		gap *= 3
	} else if p.counted {
		gap /= 3 // so that a pause finds a counter at work
	}
	for n := (note{Path: p.name, From: w.Name}); sleep(ctx, gap/2+time.Duration(r.Int64N(int64(gap)))); {
		if pick := r.IntN(keys * workers); p.counted {
			n.Key = strconv.Itoa(pick) // enough for every worker to own some
		} else if p.keyed {
			n.Key = strconv.Itoa(pick % keys)
		} else if p.style == targeted {
			members := w.members()
			n.Key = members[pick%len(members)]
		}
		for i := 0; i < burst && ctx.Err() == nil; i++ {
			n.N++
			w.sendOne(p, send, n)
		}
	}
}

func (w *worker) sendOne(p path, send sendFunc, n note) {
	ctx, cancel := context.WithTimeout(context.Background(), sendTime)
	defer cancel()
	e := event{What: accepted, note: n, Since: time.Now()}
	var err error
	switch {
	case p.outbox:
		if err = w.post(ctx, send, n); err == nil {
			return // the database says what was committed
		}
	case p.counted && n.N%burst == 0: // the others do not wait, so that they could overtake each other
		e.Confirmed, err = true, send(ctx, nil, n, actors.Confirm())
	case p.style == targeted:
		e.Nodes, err = []string{n.Key}, send(ctx, nil, n, actors.To(n.Key))
	case p.style == broadcast:
		before := w.members()
		err = send(ctx, nil, n)
		e.Nodes = slices.DeleteFunc(w.members(), func(node string) bool { return !slices.Contains(before, node) })
	default:
		err = send(ctx, nil, n)
	}
	switch {
	case err == nil:
	case errors.Is(err, errPoisoned):
		e.What = answered
	case errors.Is(err, actors.ErrOutcomeUnknown), p.style == broadcast: // some nodes may have it
		e.What, e.Text = unsure, err.Error()
	default:
		e.What, e.Text = refused, err.Error()
	}
	w.history.add(e)
}

// post sends through the outbox, and notes that in the same transaction.
func (w *worker) post(ctx context.Context, send sendFunc, n note) error {
	tx, err := w.store.DB().BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // after a commit it does nothing
	if err := w.record(ctx, tx, event{What: accepted, note: n, Since: time.Now()}); err != nil {
		return err
	}
	if err := send(ctx, tx, n); err != nil {
		return err
	}
	if n.N%13 == 6 {
		return errUndone
	}
	if err := tx.Commit(); err != nil {
		return errors.Join(actors.ErrOutcomeUnknown, err)
	}
	return nil
}

// record adds an event to the history if tx commits.
func (w *worker) record(ctx context.Context, tx *sql.Tx, e event) error {
	e.By, e.At = w.Name, time.Now()
	line, err := json.Marshal(e)
	if err == nil {
		_, err = tx.ExecContext(ctx, "INSERT INTO history (event) VALUES ($1)", string(line))
	}
	return err
}

// attempt returns the event of a handler's success, and the error that it is to return.
func attempt(ctx context.Context, n note) (event, error) {
	m := actors.MessageOf(ctx)
	e := event{What: handled, note: n, ID: m.ID, Attempt: m.Attempt, Redelivered: m.Redelivered}
	switch {
	case n.poisoned():
		return e, supervisor.Permanent(errPoisoned)
	case n.flaky() && m.Attempt == 1:
		return e, errFlaky
	}
	return e, nil
}

// handle takes a varying time before its effect and some after, so that faults find it at both stages.
func (w *worker) handle(ctx context.Context, n note) error {
	time.Sleep(workTime * time.Duration(burst-n.N%burst) / 2)
	e, err := attempt(ctx, n)
	if err == nil {
		w.history.add(e)
		time.Sleep(workTime)
	}
	return err
}

// handleIn has its effect before it fails, so a failure must undo it.
func (w *worker) handleIn(ctx context.Context, tx *sql.Tx, n note) error {
	e, failure := attempt(ctx, n)
	if err := w.record(ctx, tx, e); err != nil {
		return err
	}
	time.Sleep(workTime)
	return failure
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

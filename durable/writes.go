package durable

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/mailroom/mailroom/actors"
)

// write is a send, a save, a post or other work, whose caller waits for the commit.
type write struct {
	parcel   *parcel
	commit   *commit
	post     *post
	work     func(*txn)
	isChore  bool // see do
	isFenced bool // by the session, whose lock it needs
	company  int  // the most writes that its transaction may have
	since    time.Time
	done     chan error
}

var errClosed = fmt.Errorf("%w: the store is closed", actors.ErrStopped)

// commit returns once w is synced. If ctx ends first, w is not written, unless it is too late for that.
//
// One that must wait for a handler's transaction does so here. Each try holds up the keeper for a moment, so those take turns.
func (k *keeper) commit(ctx context.Context, w *write) error {
	w.company = maxBatch
	err := k.commitOnce(ctx, w)
	for isBlocked(err) && !errors.Is(err, actors.ErrOutcomeUnknown) {
		select {
		case k.blocked <- struct{}{}:
		case <-ctx.Done():
			return fmt.Errorf("mailroom: nothing was stored, since an open transaction has the same ID: %w", ctx.Err())
		}
		w.company = 1
		if err = k.commitOnce(ctx, w); isBlocked(err) {
			time.Sleep(blockedPause)
		}
		<-k.blocked
	}
	return err
}

func (k *keeper) commitOnce(ctx context.Context, w *write) error {
	w.since, w.done = time.Now(), make(chan error, 1)
	k.mu.Lock()
	switch {
	case k.store.ctx.Err() != nil:
		k.mu.Unlock()
		return errClosed
	case len(k.writes) >= maxWrites:
		k.mu.Unlock()
		return fmt.Errorf("%w: %d sends are waiting for the store", actors.ErrMailboxFull, maxWrites)
	}
	k.writes = append(k.writes, w)
	k.startSideWriter()
	k.mu.Unlock()
	k.poke()
	select {
	case err := <-w.done:
		return err
	case <-ctx.Done():
	}
	k.mu.Lock()
	i := slices.Index(k.writes, w)
	if i >= 0 {
		k.writes = slices.Delete(k.writes, i, i+1)
	}
	k.mu.Unlock()
	if i >= 0 {
		return fmt.Errorf("mailroom: nothing was stored: %w", ctx.Err())
	}
	select { // a commit takes a moment, and its answer is better than none
	case err := <-w.done:
		return err
	case <-time.After(100 * time.Millisecond):
		return fmt.Errorf("%w: gave up during the commit: %w", actors.ErrOutcomeUnknown, ctx.Err())
	}
}

// do runs work in the keeper's next transaction, which then has read the clock and has the lock of chores.
func (s *Store) do(ctx context.Context, work func(*txn)) error {
	return s.write(ctx, &write{work: work, isChore: true})
}

func (s *Store) write(ctx context.Context, w *write) error {
	if txOf(ctx, s) != nil || commandOf(ctx, s) != nil {
		return invalidf("this call cannot be part of a handler's commit; make it after the handler has returned")
	}
	return s.keeper.commit(ctx, w)
}

// later is for work that nobody waits for, and that may be lost.
func (k *keeper) later(work func(*txn)) {
	k.mu.Lock()
	if len(k.writes) < maxWrites && k.store.ctx.Err() == nil {
		k.writes, k.check = append(k.writes, &write{work: work, company: maxBatch, since: time.Now(), done: make(chan error, 1)}), true
	}
	k.mu.Unlock()
	k.poke()
}

// failWrites fails the writes that have waited for so long.
func (k *keeper) failWrites(err error, waited time.Duration) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for len(k.writes) > 0 && time.Since(k.writes[0].since) >= waited {
		k.writes[0].done <- err
		k.writes = k.writes[1:]
	}
}

// health fails while writes do, as on a full disk, where reads go on. It tries one itself, since a node that is not ready gets no more.
func (k *keeper) health(ctx context.Context) error {
	k.mu.Lock()
	fault, size := k.fault, k.faultSize
	k.mu.Unlock()
	if fault == nil {
		return nil
	}
	return k.store.do(ctx, func(t *txn) {
		id := digest("health", nil)
		t.run(`INSERT INTO @results (id, expires, ending) VALUES (?, 0, ?) ON CONFLICT DO NOTHING`, id, make([]byte, size+healthBytes))
		t.run(`DELETE FROM @results WHERE id = ?`, id)
	})
}

// takeWrites returns the first that one transaction can have. It needs the lock.
func (k *keeper) takeWrites(mayTake func(*write) bool) []*write {
	n, limit := 0, maxBatch
	for size := 0; n < len(k.writes) && size < maxBatchBytes; n++ {
		w := k.writes[n]
		if limit = min(limit, w.company); n >= limit || !mayTake(w) {
			break
		} else if w.parcel != nil {
			size += len(w.parcel.body)
		}
	}
	taken := slices.Clone(k.writes[:n])
	k.writes = slices.Delete(k.writes, 0, n)
	return taken
}

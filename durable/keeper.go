package durable

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
)

const (
	maxBatch      = 1000 // writes in one transaction
	maxBatchBytes = 16 << 20
	maxWrites     = 100_000          // that wait for one
	writeLimit    = 10 * time.Second // for a write to get into a transaction, and for that to end
	pollEvery     = 250 * time.Millisecond
	quickPoll     = 5 * time.Millisecond
	healthBytes   = 16 << 10 // beyond a failed message, so that the write of a health check needs new pages
	blockedPause  = 100 * time.Millisecond
)

// keeper is the one goroutine that writes. Each of its rounds is one transaction
// with all that is waiting: sends, outcomes, timers, a renewal and claims. So
// concurrent sends share a commit.
type keeper struct {
	store   *Store
	writer  writer
	wake    chan struct{}
	blocked chan struct{} // the turn of a write that waits for a transaction
	checker checker

	needsSync atomic.Bool // the members may be out of date

	mu                   sync.Mutex
	writes               []*write
	outcomes             []outcome
	sources              map[*source]struct{}
	direct               map[string]*asker // by ticket; the sources' room limits them
	session              session
	consumed             []string // see consumedQueues
	look                 bool     // another process may have written
	check                bool     // that the holds still have their rows
	owesNotice           bool     // of a handler's transaction
	hasSyncFailed        bool
	nextSync             time.Time
	expectedAt, noticeAt time.Time // see expectCommit
	draining             bool
	inRound              bool
	changed              chan struct{} // closed at the end of a round

	isFar                bool // see farRound
	sideWriters          int
	isSideWriterStarting bool

	// No other process can take a row while a handler's transaction is the database's one writer. So
	// the session is not given up from when that begins until the round that follows it has renewed that.
	soleWriterSince time.Time
	isSoleWriter    bool

	fault     error // of the last write, if that failed
	faultSize int   // of the largest message in it

	// The goroutine's own:
	nextDue, nextPoll, nextClean time.Time
	epoch                        micros // at the last census
	timers                       timerFront
	cleaned                      cleaning
	failing                      bool
	owesRound                    bool // with no writes, since one of those has failed the last for all
}

func (k *keeper) init(s *Store) {
	k.store, k.writer.store, k.wake, k.sources = s, s, make(chan struct{}, 1), map[*source]struct{}{}
	k.blocked, k.direct = make(chan struct{}, 1), map[string]*asker{}
	k.checker = checker{keeper: k, reader: writer{store: s, needsNoMoment: true}, wake: make(chan struct{}, 1)}
}

func (k *keeper) poke() { wait.Poke(k.wake) }

// hear is called when another process has committed something.
func (k *keeper) hear() {
	k.mu.Lock()
	k.look = true
	k.mu.Unlock()
	k.poke()
	wait.Poke(k.store.waiters.wake)
}

// announce is called when a handler's transaction has committed some sends.
func (k *keeper) announce() {
	k.mu.Lock()
	k.look, k.owesNotice = true, true
	k.mu.Unlock()
	k.poke()
}

func broadcast(ch *chan struct{}) {
	if *ch != nil {
		close(*ch)
		*ch = nil
	}
}

func subscribe(ch *chan struct{}) <-chan struct{} {
	if *ch == nil {
		*ch = make(chan struct{})
	}
	return *ch
}

func (k *keeper) run() {
	defer k.writer.disconnect()
	defer k.failWrites(errClosed, 0)
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-k.wake:
		case <-timer.C:
		case <-k.store.ctx.Done():
			return
		}
		syncErr := k.syncIfDue()
		if p, err := k.round(); isBlocked(err) || isOwnFault(err) && len(p.writes) > 0 || p.mayBlameDirect(err) {
			k.owesRound = true
			k.hear()
		} else if err = cmp.Or(err, syncErr); err != nil {
			k.pause(err)
		} else if k.failing {
			k.failing = false
			k.store.log(slog.LevelInfo, "the store is back")
		}
		timer.Reset(min(time.Until(k.nextPoll), time.Until(k.nextDue), time.Until(k.nextClean)))
	}
}

func (k *keeper) pause(err error) {
	if !k.failing && k.store.ctx.Err() == nil {
		k.failing = true
		k.store.log(slog.LevelError, "the store is unavailable, and will be tried again", "error", err)
	}
	select {
	case <-time.After(50 * time.Millisecond):
	case <-k.store.ctx.Done():
	}
	k.hear()
}

// setSoleWriter is called as a handler's transaction begins and ends.
func (k *keeper) setSoleWriter(is bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.isSoleWriter = is; is && k.soleWriterSince.IsZero() {
		k.soleWriterSince = time.Now()
	}
}

// takeTurn waits for this process's other writers, if the database has only one.
func (s *Store) takeTurn(ctx context.Context) (release func(), err error) {
	if !s.dialect.OneWriter {
		return func() {}, nil
	}
	select {
	case s.turn <- struct{}{}:
		return func() { <-s.turn }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// noticeEvery is how often a user's transaction may have a notice in it. PostgreSQL commits those one at a time.
const noticeEvery = 20 * time.Millisecond

// expectCommit reports whether a user's transaction that has written to the outbox is to give notice of its commit. If not, the keeper polls quickly for a while.
func (k *keeper) expectCommit() (notifies bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	now := time.Now()
	if k.store.dialect.Notify != "" && now.Sub(k.noticeAt) >= noticeEvery {
		k.noticeAt = now
		return true
	}
	if now.Sub(k.expectedAt) > 2*quickPoll {
		k.look = true
		k.poke()
	}
	k.expectedAt = now
	return false
}

// await waits for cond, which is looked at under the lock after each round.
func (k *keeper) await(ctx context.Context, cond func() bool) error {
	for {
		k.mu.Lock()
		done, changed := cond(), subscribe(&k.changed)
		k.mu.Unlock()
		if done {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		case <-k.store.ctx.Done():
			return errClosed
		}
	}
}

func (k *keeper) stopClaiming() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.draining = true
	k.wantSync()
}

// flush is called once the actors have stopped. It waits until every outcome is recorded, and
// every shard is free. If an entity is stuck or the database lost, those stay until the session runs out.
func (k *keeper) flush(ctx context.Context) error {
	k.mu.Lock()
	for s := range k.sources {
		s.stop()
	}
	k.mu.Unlock()
	err := k.await(ctx, func() bool {
		isIdle := !k.inRound && !k.needsSync.Load()
		return (isIdle || k.hasSyncFailed) && k.sideWriters+len(k.writes)+len(k.allHolds()) == 0
	})
	if err != nil {
		return fmt.Errorf("some outcomes were not stored, so their messages will come again: %w", err)
	}
	return nil
}

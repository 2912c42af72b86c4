package durable

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/transport"
)

const (
	relayAtOnce  = 64
	relayCrashes = 5 // with one message, before it is a dead letter

	// startFor is how long a new system's relay waits for the subscribers that a row
	// had. They start one by one, and the first would otherwise settle it for all.
	startFor = time.Minute
)

// relay forwards the outbox. Only the head of each key is claimed, so each row
// can have a goroutine.
type relay struct {
	store   *Store
	started time.Time
	ctx     context.Context // ends when the system drains
	stop    context.CancelFunc

	mu      sync.Mutex
	stalled map[string]stalledRow // the latest of each type
}

// stalledRow is a row that the relay could not forward, and will try again.
type stalledRow struct {
	seq   int64
	cause error
}

func newRelay(s *Store) *relay {
	r := &relay{store: s, stalled: map[string]stalledRow{}}
	r.ctx, r.stop = context.WithCancel(s.ctx)
	return r
}

func (r *relay) source() *source {
	r.started = time.Now()
	return &source{queue: outboxQueue, base: relayAtOnce, interrupt: r.stop, deliver: func(_ context.Context, h *hold) (transport.Held, error) {
		// A deadline, or the wait for its handlers would have the usual 10 s.
		ctx, cancel := context.WithTimeout(r.ctx, century)
		r.store.tasks.Go(func() {
			defer cancel()
			r.forward(ctx, h)
		})
		return forwarding(cancel), nil
	}}
}

type forwarding context.CancelFunc

func (forwarding) Abandon()  {}
func (f forwarding) Revoke() { f() }

func (r *relay) forward(ctx context.Context, h *hold) {
	a, m := r.store.attach.Load(), h.message()
	conn := a.conn
	to := cmp.Or(h.stored.GetTarget().Address(), new(transport.Address))
	value, err := conn.Types().Decode(&m.Payload)
	hopeless := err != nil && (m.Type == "" || !errors.Is(err, actors.ErrNoHandler)) // another node may know its type
	switch m.Value = value; {
	case err != nil:
	case m.Crashes >= relayCrashes: // a handler in memory dies with its relay
		hopeless, err = true, fmt.Errorf("mailroom: %d relays died while they had the message", m.Crashes)
	case time.Since(r.started) < startFor && h.stored.GetWriter() != a.sys.ID() && conn.Audience(value) < int(h.stored.GetAudience()):
		err = errors.New("mailroom: some of its subscribers have yet to start")
	default:
		if err = conn.Forward(ctx, *to, m); h.stored.GetOptional() && errors.Is(err, actors.ErrNoHandler) {
			err = nil
		}
		// An operator can mend a broker's set-up, so that is no fault of the message.
		hopeless = (errors.Is(err, actors.ErrInvalid) || errors.Is(err, actors.ErrTooLarge)) && !errors.Is(err, transport.ErrSetUp)
	}
	switch {
	case hopeless && r.deadLetter(ctx, to, m, err) == nil, err == nil:
		_ = h.Settle(ctx, transport.Result{})
	case ctx.Err() != nil:
		_ = h.Release(ctx)
	default:
		r.noteStall(h.seq, m.Type, err)
		const warnAt = 10
		if h.attempts == warnAt {
			r.store.log(slog.LevelWarn, "a message is waiting in the outbox", "id", m.ID(), "type", m.Type, "error", err)
		}
		_, _ = h.Defer(ctx, time.Now().Add(min(20*time.Millisecond<<min(h.attempts, 10), 5*time.Second)), h.attempts+1)
	}
}

// noteStall keeps, for Health, a cause that will not pass by itself.
func (r *relay) noteStall(seq int64, typ string, err error) {
	switch {
	case errors.Is(err, transport.ErrSetUp):
		err = fmt.Errorf("the outbox cannot relay a %q, and will try again: %w", typ, err)
	case errors.Is(err, actors.ErrNoHandler):
		err = waitingf("the outbox has a %q that nothing takes; start a build that does, or call RetireType with durable.Outbox: %w", typ, err)
	default:
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stalled[typ] = stalledRow{seq, err}
}

// stalledRows returns the causes of the stalled rows that no node has relayed since.
func (r *relay) stalledRows(ctx context.Context) (causes []error, err error) {
	r.mu.Lock()
	stalled := maps.Clone(r.stalled)
	r.mu.Unlock()
	for _, typ := range slices.Sorted(maps.Keys(stalled)) {
		row, remains := stalled[typ], false
		err := r.store.read(ctx, `SELECT 1 FROM @messages WHERE seq = ?`, []any{row.seq}, func(scanner) { remains = true })
		if err != nil {
			return nil, err
		} else if remains {
			causes = append(causes, row.cause)
			continue
		}
		r.mu.Lock()
		if r.stalled[typ].seq == row.seq {
			delete(r.stalled, typ)
		}
		r.mu.Unlock()
	}
	return causes, nil
}

// deadLetter stores one, with the bytes that were written. If that fails, the row stays.
func (r *relay) deadLetter(ctx context.Context, to *transport.Address, m *transport.Message, cause error) error {
	l := actors.DeadLetter{
		Serial: newID(), Actor: outboxQueue, Message: m.Payload, ID: m.ID(), Source: m.Source, Key: m.Key, Headers: m.Headers.Map(), Sender: m.Sender,
		Priority: m.Priority, Err: cause, Attempts: m.Attempts + 1, Time: time.Now(), To: to,
	}
	err := letters{r.store}.Put(ctx, []actors.DeadLetter{l})
	if err == nil {
		r.store.log(slog.LevelError, "dead letter", "actor", outboxQueue, "id", l.ID, "error", cause)
	}
	return err
}

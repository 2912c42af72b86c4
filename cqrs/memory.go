package cqrs

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/journal"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wire"
)

const (
	maxInMemory   = 10_000_000 // events and instances of sagas
	maxRemembered = 500_000    // messages that were committed, and sagas that have ended: at least so many
)

// memory is a journal.Journal that ends with its process.
type memory struct {
	memoryCheckpoints
	engine *Engine
	outbox *actors.Ref[*outgoing]
	turn   chan struct{} // to commit

	mu               sync.RWMutex
	log              []journal.Event // at their positions, from 1
	streams          map[string]*memoryStream
	sagas            map[string]journal.Saga
	seen, seenBefore map[string]bool
}

type memoryStream struct {
	events   []journal.Event
	commits  map[string]bool
	snapshot journal.Snapshot
}

func newMemory(e *Engine) (m *memory, err error) {
	m = &memory{engine: e, turn: make(chan struct{}, 1), streams: map[string]*memoryStream{}, sagas: map[string]journal.Saga{}, seen: map[string]bool{}}
	m.outbox, err = startOutbox(e)
	return m, keep(e, m.outbox, err)
}

func (m *memory) Commit(ctx context.Context, c *journal.Commit) error {
	sent, err := m.commit(ctx, c)
	for i := 0; i < len(sent) && c.Carried && err == nil; i++ { // or a crash would lose them, and not repeat their cause
		select {
		case <-sent[i].done:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return err
}

func (m *memory) commit(ctx context.Context, c *journal.Commit) ([]*outgoing, error) {
	select {
	case m.turn <- struct{}{}:
		defer func() { <-m.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	fresh, repeat, err := m.check(c)
	if err != nil || repeat {
		return nil, err
	}
	// The outbox takes the messages first, since that can fail, and sends them once they are written.
	v := &verdict{known: make(chan struct{})}
	defer close(v.known)
	messages := outgoingOf(c, fresh, v)
	for _, out := range messages {
		if err := m.outbox.Tell(ctx, out); err != nil {
			return nil, err
		}
	}
	m.write(c, fresh)
	v.written = true
	return messages, nil
}

func (m *memory) check(c *journal.Commit) (fresh []*journal.Append, repeat bool, err error) {
	if e := m.engine; (len(c.Appends) > 0 || c.Saga != nil && !c.IsFailure) && !e.config.OneNode && e.conn.IsClustered() { // it has joined since Start
		return nil, false, sentinel.Invalidf("cqrs: %w", errUnsharedState)
	}
	m.mu.RLock()
	defer m.mu.RUnlock()
	if c.Once != "" && m.hasSeen("once/"+c.Once) {
		return nil, true, nil
	}
	size := len(m.log) + len(m.sagas)
	for _, a := range c.Appends {
		if s := m.stream(a.Stream); s.commits[a.CommitID] {
			continue
		} else if version := int64(len(s.events)); version != a.Expected {
			return nil, false, &ConflictError{Stream: a.Stream, Expected: a.Expected, Actual: version}
		}
		fresh, size = append(fresh, a), size+len(a.Events)
	}
	if s := c.Saga; s != nil && m.saga(s.ID).Version != s.Version {
		return nil, false, &ConflictError{Stream: s.ID, Expected: s.Version, Actual: m.saga(s.ID).Version}
	} else if size > maxInMemory {
		return nil, false, fmt.Errorf("%w: memory keeps %d events and sagas; give the engine a Store", actors.ErrMailboxFull, maxInMemory)
	}
	return fresh, len(fresh) == 0 && len(c.Appends) > 0, nil
}

func (m *memory) write(c *journal.Commit, fresh []*journal.Append) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if c.Once != "" {
		m.remember("once/" + c.Once)
	}
	for _, a := range fresh {
		s := m.stream(a.Stream)
		if m.streams[a.Stream] = s; s.commits == nil {
			s.commits = map[string]bool{}
		}
		for _, e := range a.Events {
			e.Position = int64(len(m.log)) + 1
			m.log, s.events = append(m.log, e), append(s.events, e)
		}
		if s.commits[a.CommitID] = true; a.Snapshot != nil {
			s.snapshot = *a.Snapshot
		}
	}
	if s := c.Saga; s != nil {
		for name, token := range m.sagas[s.ID].GetTimeouts() {
			if s.Ended || s.GetTimeouts()[name] != token {
				m.engine.timers.stop(token)
			}
		}
		if m.sagas[s.ID] = (journal.Saga{Saga: s.Saga, ID: s.ID, Version: s.Version + 1}); s.Ended {
			delete(m.sagas, s.ID)
			m.remember("saga/" + s.ID)
		}
	}
}

func (m *memory) stream(name string) *memoryStream {
	if s := m.streams[name]; s != nil {
		return s
	}
	return new(memoryStream)
}

func (m *memory) hasSeen(id string) bool { return m.seen[id] || m.seenBefore[id] }

func (m *memory) remember(id string) {
	if m.seen[id] = true; len(m.seen) >= maxRemembered {
		m.seen, m.seenBefore = map[string]bool{}, m.seen
	}
}

func (m *memory) saga(id string) journal.Saga {
	if s, ok := m.sagas[id]; ok {
		return s
	} else if m.hasSeen("saga/" + id) {
		return journal.Saga{Saga: new(wire.Saga), ID: id, Version: -1, Ended: true}
	}
	return journal.Saga{Saga: new(wire.Saga), ID: id}
}

func (m *memory) Saga(_ context.Context, id string) (journal.Saga, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	s := m.saga(id)
	s.Saga = proto.CloneOf(s.Saga)
	return s, nil
}

func (m *memory) Seen(_ context.Context, once string) (bool, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.hasSeen("once/" + once), nil
}

func (*memory) Transact(context.Context, func(*sql.Tx) ([]string, error)) error {
	return errors.ErrUnsupported // Start refuses a projection that would ask
}

func (m *memory) Stream(_ context.Context, stream string, after int64, limit int) ([]journal.Event, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	events := m.stream(stream).events[after:]
	return events[:min(len(events), limit)], nil
}

func (m *memory) Snapshot(_ context.Context, stream string) (journal.Snapshot, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.stream(stream).snapshot, nil
}

func (m *memory) Head(context.Context) (int64, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return int64(len(m.log)), nil
}

func (m *memory) Read(_ context.Context, q journal.Query) (events []journal.Event, reached int64, err error) {
	m.mu.RLock()
	log := m.log[q.After:q.UpTo]
	m.mu.RUnlock()
	for _, e := range log {
		if slices.Contains(q.Kinds, e.Kind) && e.Envelope.GetUnixMicros() >= q.SinceMicros {
			if events = append(events, e); len(events) == q.Limit {
				return events, e.Position, nil
			}
		}
	}
	return events, q.UpTo, nil
}

// memoryCheckpoints is journal.Checkpoints for one process.
type memoryCheckpoints struct {
	mu     sync.Mutex
	byName map[string]journal.Checkpoint
}

func (m *memoryCheckpoints) Checkpoint(_ context.Context, name string) (journal.Checkpoint, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.byName[name]
	if c.Checkpoint == nil {
		c.Checkpoint = new(wire.Checkpoint)
	}
	return c, nil
}

// Move runs work before it takes its turn. With no transaction, no user code is in that.
func (m *memoryCheckpoints) Move(_ context.Context, name string, turn int64, hold time.Duration, work func(*sql.Tx) (*wire.Checkpoint, error)) error {
	to, err := work(nil)
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case err != nil:
		return err
	case m.byName[name].Turn != turn:
		return journal.ErrOvertaken
	case m.byName == nil:
		m.byName = map[string]journal.Checkpoint{}
	}
	m.byName[name] = journal.Checkpoint{Checkpoint: to, Turn: turn + 1, Held: hold > 0}
	return nil
}

package durable

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/inspect"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/transport"
)

var (
	// ErrUnknownFuture says that no future has the ID, or that its result is no longer kept.
	ErrUnknownFuture = errors.New("mailroom: unknown future")
	// ErrCancelled is the error of a future that was cancelled.
	ErrCancelled = errors.New("mailroom: the future was cancelled")
	// ErrFinished says that it is too late to cancel a future.
	ErrFinished = errors.New("mailroom: the future has finished")
)

// State is how far a future has got.
type State string

// The states of a future.
const (
	Pending   State = "pending" // not yet due, or waiting for a worker or a retry
	Running   State = "running" // a worker has it
	Succeeded State = "succeeded"
	Failed    State = "failed"
	Cancelled State = "cancelled"
)

// Future is the state of one submitted call.
type Future struct {
	State    State
	Attempts int   // that have ended
	Err      error // if it failed or was cancelled

	reply   any // a *transport.Payload if it is stored
	replied bool
}

// FutureConfig is the settings of [NewFutures]. The zero value is the defaults.
type FutureConfig struct {
	// Store keeps the futures, so that any node can run them and look them up. Their
	// types must be registered with actors.Via(Store). With none, they are kept in
	// memory, run by this process's handlers, and become dead letters at Shutdown.
	Store *Store
	// Attempts and Wait apply where the handler has no Retry policy. The defaults
	// are 11 attempts, 20 s apart.
	Attempts int
	Wait     time.Duration
	// Keep is how long a result can be looked up. The default is 7 days.
	Keep time.Duration
}

// Futures arranges calls of the handlers that are registered with
// actors.Respond or actors.Handle. They run in no particular order.
type Futures struct {
	cfg  FutureConfig
	conn *router.System
	book futureBook
}

// futureBook is where futures are kept.
type futureBook interface {
	add(ctx context.Context, m *transport.Message, via transport.Transport) error
	lookup(ctx context.Context, id string) (Future, error)
	wait(ctx context.Context, id string) (Future, error)
	cancel(ctx context.Context, id string) (bool, error)
}

// NewFutures returns the futures of a system.
func NewFutures(sys *actors.System, cfg FutureConfig) (*Futures, error) {
	if sys == nil || cfg.Attempts < 0 || cfg.Wait < 0 || cfg.Keep < 0 {
		return nil, invalidf("NewFutures: the system is nil, or a setting is negative")
	}
	cfg.Attempts, cfg.Wait, cfg.Keep = cmp.Or(cfg.Attempts, 11), cmp.Or(cfg.Wait, 20*time.Second), cmp.Or(cfg.Keep, 7*24*time.Hour)
	f := &Futures{cfg: cfg, conn: (*router.System)(sys)}
	if cfg.Store == nil {
		book := newMemoryBook(f)
		f.book = book
		if err := sys.Extend(context.Background(), actors.Extension{Name: inspect.FuturesName + " " + newID(), Flush: book.close, Inspect: book.inspect}); err != nil {
			return nil, err
		}
		return f, nil
	}
	if a, err := cfg.Store.system(); err != nil || a.sys != sys {
		return nil, invalidf("NewFutures: the store is not this system's; give it to NewSystem with WithStore")
	}
	f.book = storedBook{f, cfg.Store}
	return f, nil
}

// Submit arranges a call with req, now or at actors.After or actors.At, and
// returns its ID once that is recorded.
//
// With actors.ID, submitting it again does nothing while it is pending or running,
// nor, if it succeeded, for Keep after it was due. So a handler that submits
// itself needs a new ID each time, or none.
func Submit[Q any](ctx context.Context, f *Futures, req Q, opts ...actors.SendOption) (string, error) {
	id := ""
	err := f.conn.Prepare(ctx, req, opts, func(ctx context.Context, m transport.Message, to transport.Address, via transport.Transport) error {
		if to != (transport.Address{}) || m.Want != transport.Nothing {
			return invalidf("a future takes none of To, OnlyFor, OnTopic and Confirm")
		}
		m.Want, m.Retry, id = transport.AnyReply, transport.Retry{Attempts: f.cfg.Attempts, Wait: f.cfg.Wait}, m.ID()
		return f.book.add(ctx, &m, via)
	})
	if err == nil && id == "" {
		err = invalidf("an interceptor stopped the future")
	}
	if err != nil {
		return "", err
	}
	return id, nil
}

// Lookup returns a future's state.
func (f *Futures) Lookup(ctx context.Context, id string) (Future, error) {
	return f.book.lookup(ctx, id)
}

// Cancel ends a future. If it is running, its handler is cancelled and its result ignored.
func (f *Futures) Cancel(ctx context.Context, id string) error {
	if cancelled, err := f.book.cancel(ctx, id); cancelled || err != nil {
		return err
	}
	future, err := f.Lookup(ctx, id)
	if err != nil || future.State == Cancelled {
		return err
	}
	return ErrFinished
}

// Await waits, for as long as ctx lasts, for a future's result or error. For a
// handler that gives no result, R is struct{}.
func Await[R any](ctx context.Context, f *Futures, id string) (result R, err error) {
	future, err := f.book.wait(ctx, id)
	if err = cmp.Or(err, future.Err); err != nil || reflect.TypeFor[R]() == reflect.TypeFor[struct{}]() {
		return result, err
	}
	if !future.replied {
		return result, fmt.Errorf("%w: the future's handler gives no result; await a struct{}", actors.ErrNoReply)
	}
	if f.cfg.Store != nil {
		payload, _ := future.reply.(*transport.Payload)
		return router.DecodeReply[R](f.conn, payload)
	}
	result, ok := future.reply.(R)
	if payload, isRaw := future.reply.(transport.Payload); isRaw && !ok { // from an entity of another node
		return router.DecodeReply[R](f.conn, &payload)
	}
	if !ok && (future.reply != nil || reflect.TypeFor[R]().Kind() != reflect.Interface) {
		return result, fmt.Errorf("%w: the result is a %T, not a %v", actors.ErrNoReply, future.reply, reflect.TypeFor[R]())
	}
	return result, nil
}

type storedBook struct {
	*Futures
	store *Store
}

// encode refuses a type whose handlers do not listen on this store.
func (s *Store) encode(m *transport.Message, via transport.Transport) (err error) {
	if via != transport.Transport(s) {
		return invalidf("a %T is not routed here; Register it with actors.Via(store)", m.Value)
	}
	m.Payload, err = s.attach.Load().conn.Encode(m.Value, true)
	return err
}

func (b storedBook) add(ctx context.Context, m *transport.Message, via transport.Transport) error {
	if err := b.store.encode(m, via); err != nil {
		return err
	}
	p := newParcel(m, transport.Address{Kind: transport.Handler})
	p.stored.KeepNanos = int64(b.cfg.Keep)
	return b.store.put(ctx, p)
}

func (b storedBook) lookup(ctx context.Context, id string) (Future, error) {
	p, isKnown, err := b.store.progressOf(ctx, futureTicket([]byte(id)))
	if err != nil || !isKnown {
		return Future{}, cmp.Or(err, ErrUnknownFuture)
	}
	return b.future(p), nil
}

func (b storedBook) future(p progress) Future {
	e := p.ending
	switch {
	case e == nil && (p.state == leased || p.state == committed):
		return Future{State: Running, Attempts: p.attempts}
	case e == nil:
		return Future{State: Pending, Attempts: p.attempts}
	case e.GetCancelled():
		return Future{State: Cancelled, Attempts: int(e.GetAttempts()), Err: ErrCancelled}
	case e.GetError() != nil:
		return Future{State: Failed, Attempts: int(e.GetAttempts()), Err: b.conn.Types().DecodeError(e.GetError().Remote(e.GetNode()))}
	}
	return Future{State: Succeeded, Attempts: int(e.GetAttempts()), reply: e.GetReply().Payload(), replied: e.GetReply() != nil}
}

func (b storedBook) wait(ctx context.Context, id string) (Future, error) {
	ending, err := b.store.waiters.await(ctx, futureTicket([]byte(id)))
	if err != nil {
		return Future{}, err
	}
	return b.future(progress{ending: ending}), nil
}

func (b storedBook) cancel(ctx context.Context, id string) (bool, error) {
	cancelled := false
	if err := b.store.do(ctx, func(t *txn) { cancelled = t.cancel(hasTicket(futureTicket([]byte(id))), b.cfg.Keep) }); err != nil {
		return false, err
	}
	b.store.keeper.later(func(*txn) {}) // which checks the holds, and so finds it gone if it runs here
	return cancelled, nil
}

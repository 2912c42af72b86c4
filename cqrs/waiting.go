package cqrs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/scope"
)

// offerEvery is how often a message that waits for another build is offered again, to any node.
const offerEvery = time.Second

func waitingf(format string, args ...any) error {
	return fmt.Errorf("%w: %w", actors.ErrWaiting, fmt.Errorf(format, args...))
}

// lackError is a wait that any message can meet in a build which lacks the same thing.
type lackError struct {
	error
	what string
}

func (e lackError) Unwrap() error { return e.error }

// handover is a broker's receipt. A store needs none, since any node can claim what was put back.
type handover interface{ LeaveToAnotherBuild(lack string) }

// putBacks has, for each actor, why it last put a message back for another build.
type putBacks struct {
	mu      sync.Mutex
	byActor map[string]putBack
}

type putBack struct {
	cause error
	at    time.Time
}

// leaveForAnotherBuild turns a handler's error that matches actors.ErrWaiting into one that
// puts its message back, ahead of the rest of its aggregate and with no attempt used.
func (e *Engine) leaveForAnotherBuild(ctx context.Context, err error) error {
	if !errors.Is(err, actors.ErrWaiting) {
		return err
	}
	if receipt, ok := e.conn.ReceiptOf(ctx).(handover); ok {
		lack, _ := errors.AsType[lackError](err)
		receipt.LeaveToAnotherBuild(lack.what)
	}
	e.putBacks.note(ctx, err)
	return &scope.NotNow{Wait: offerEvery}
}

// note records why the handler that was given ctx puts its message back.
func (p *putBacks) note(ctx context.Context, cause error) {
	actor := actors.Self(ctx).Name()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.byActor == nil {
		p.byActor = map[string]putBack{}
	}
	p.byActor[actor] = putBack{cause, time.Now()}
}

// recent returns the causes of the messages that still come back. A node is not told when another has handled one.
func (p *putBacks) recent() (causes []error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, actor := range slices.Sorted(maps.Keys(p.byActor)) {
		if last := p.byActor[actor]; time.Since(last.at) < 5*offerEvery {
			causes = append(causes, fmt.Errorf("actor %q: %w", actor, last.cause))
		}
	}
	return causes
}

// health reports what waits for another build.
func (e *Engine) health(context.Context) error {
	if !e.ready.Load() {
		return nil
	}
	causes := e.putBacks.recent()
	for _, f := range e.followers {
		if cause := f.waiting.Load(); cause != nil {
			causes = append(causes, *cause)
		}
	}
	return errors.Join(causes...)
}

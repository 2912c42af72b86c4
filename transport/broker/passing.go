package broker

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
)

// ErrPassing marks an error of a [Session] that has cost it none of its messages, such
// as a refusal by a busy server. The session goes on: the Broker backs off and repeats
// the call, and Health fails until that succeeds. A driver that returns it from Keep
// must call Lose for each message whose lock runs out meanwhile.
var ErrPassing = errors.New("a call to the broker failed, and is being repeated")

// The calls of a session that can fail apart from each other.
const (
	receiveCall = iota
	ackCall
	keepCall
	sessionCalls
)

// retrying is a Session that repeats the calls which fail with ErrPassing.
type retrying struct {
	Session
	feed            *feed
	life            context.Context // of the session
	receiveFailures int             // in a row

	mu       sync.Mutex
	failures [sessionCalls]error
	shown    *error // as the feed's trouble
}

// passes records the outcome of a call, and reports whether to repeat it.
func (r *retrying) passes(call int, err error) bool {
	isPassing := errors.Is(err, ErrPassing)
	if !isPassing {
		err = nil
	}
	if r.record(call, err) {
		r.feed.log(slog.LevelWarn, "a call failed; trying again", "error", err)
	}
	return isPassing
}

// record reports whether err is the first of a run of failures.
func (r *retrying) record(call int, err error) (isFirst bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil && r.shown == nil {
		return false
	}
	r.failures[call] = err
	var next *error
	if all := errors.Join(r.failures[:]...); all != nil {
		next = &all
	}
	r.feed.trouble.CompareAndSwap(r.shown, next) // or else the session has ended, and that is the trouble
	isFirst = r.shown == nil
	r.shown = next
	return isFirst
}

func (r *retrying) Receive(ctx context.Context, limit int) ([]Delivery, error) {
	if r.receiveFailures > 0 && !backOff(ctx, r.receiveFailures-1) {
		return nil, ctx.Err()
	}
	deliveries, err := r.Session.Receive(ctx, limit)
	if r.passes(receiveCall, err) {
		r.receiveFailures++
		return deliveries, nil
	}
	r.receiveFailures = 0
	return deliveries, err
}

// Ack goes on for as long as the session does. Keep holds the messages meanwhile.
func (r *retrying) Ack(ctx context.Context, tokens []any) error {
	err := r.Session.Ack(ctx, tokens)
	for failures := 0; r.passes(ackCall, err) && backOff(r.life, failures); failures++ {
		try, cancel := context.WithTimeout(r.feed.ctx, r.feed.broker.deadline)
		err = r.Session.Ack(try, tokens)
		cancel()
	}
	return err
}

// Keep goes on until the next call is due, which also has the messages that have come since.
func (r *retrying) Keep(ctx context.Context, tokens []any) error {
	deadline := r.feed.broker.deadline
	next := time.Now().Add(keepInterval(deadline))
	for {
		err := r.Session.Keep(ctx, tokens)
		if !r.passes(keepCall, err) {
			return err
		}
		if wait.For(ctx, min(deadline/30, time.Second)) != nil || time.Now().After(next) {
			return nil
		}
	}
}

func (r *retrying) Close(ctx context.Context, tokens []any) error {
	for call := range sessionCalls {
		r.record(call, nil)
	}
	return r.Session.Close(ctx, tokens)
}

// keepInterval is the time between two calls of a session's Keep.
func keepInterval(deadline time.Duration) time.Duration { return min(deadline/3, 5*time.Second) }

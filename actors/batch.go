package actors

import (
	"context"
	"errors"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/scope"
)

// SubscribeBatch is [Subscribe] for a handler that takes up to size messages at
// once. A batch starts when it is full, when its oldest message has waited for
// wait, or when the subscription drains. The handler may keep the slice.
//
// An error fails every message of the batch, unless it is [Results]. Each
// message has its own attempts, and counts by itself against a Throughput.
func SubscribeBatch[T any](s *System, name string, size int, wait time.Duration, h func(context.Context, []T) error, opts ...Option) (*Ref[T], error) {
	opts = append(withCode(opts, h), func(sp *router.Spec) {
		sp.Require(size > 0 && wait >= 0, "a batch of %d within %v: give a size of at least 1, and a wait of 0 or more", size, wait)
		sp.Mailbox.BatchSize, sp.Mailbox.BatchWait = size, wait
	})
	return start(s, nil, name, router.Subscription, h != nil, router.Code[T]{HandleBatch: withVerdict(h)}, opts)
}

// Results is the error with which a batch handler gives each message its own
// result: one entry for each, in order, and nil for those that succeeded.
type Results []error

func (r Results) Error() string {
	if err := errors.Join(r...); err != nil {
		return err.Error()
	}
	return "every message of the batch succeeded"
}

// withVerdict keeps stages from taking Results for a failure of the whole batch,
// and running its successes again.
func withVerdict[T any](h func(context.Context, []T) error) func(context.Context, []T) error {
	return func(ctx context.Context, batch []T) error {
		err := h(ctx, batch)
		results, ok := err.(Results) //nolint:errorlint // a wrapped one may be of another batch
		switch {
		case !ok:
			return err
		case len(results) == len(batch) && errors.Join(results...) == nil:
			return nil
		}
		checked := make(Results, len(results))
		for i, err := range results {
			checked[i] = guard.Checked(err)
		}
		return &scope.Verdict{Answer: checked, Results: checked}
	}
}

// BatchOf describes each message of the batch whose handler was given ctx.
func BatchOf(ctx context.Context) (batch []Message) {
	if c := message.From(ctx); c != nil {
		for _, member := range c.Batch() {
			batch = append(batch, describe(router.Passage{Meta: member.Meta, Attempt: member.Attempt}))
		}
	}
	return batch
}

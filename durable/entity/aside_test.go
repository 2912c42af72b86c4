//go:build unix

package entity_test

import (
	"context"
	"errors"
	"testing"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
)

type stasher struct{ refused func(error) }

func (s stasher) Receive(ctx context.Context, _ added) error {
	s.refused(actors.Stash(ctx))
	s.refused(check.Err(actors.DeferReply[int](ctx)))
	return nil
}

func TestWhatAStoreCannotKeepIsRefused(t *testing.T) {
	t.Parallel()
	n := open(t, newFile(t))
	var errs check.Log[error]
	refused := func(err error) { errs.Add(err) }
	n.host(func(ctx context.Context, _ *tally, _ add) error { return stasher{refused}.Receive(ctx, added{}) })
	check.Equal(t, check.Must(n.ask(add{"a", 1})), 1)

	check.Must(actors.Entities(n.System, "plain", func(c added) string { return c.Key },
		func(context.Context, string) (stasher, error) { return stasher{refused}, nil }))
	check.OK(t, actors.Send(t.Context(), n.System, added{"a", 1}, actors.Confirm()))
	refused(check.Err(actors.Gather[int](t.Context(), n.System, add{"a", 1})))

	check.Equal(t, errs.Len(), 5)
	for _, err := range errs.All() {
		check.Is(t, err, errors.ErrUnsupported)
	}
	for _, err := range errs.All()[:4] {
		check.True(t, supervisor.IsPermanent(err), "a handler that returned this would be retried: %v", err)
	}
}

package actors_test

import (
	"context"
	"testing"

	"go.opentelemetry.io/otel/trace"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

func TestAHandlerThatDropsItsSpanIsStillTheSender(t *testing.T) {
	sys := check.Must(actors.NewSystem())
	defer sys.Close()
	got := make(chan string, 1)
	check.Must(actors.Handle(sys, "second", func(ctx context.Context, _ string) error { got <- actors.MessageOf(ctx).Sender; return nil }))
	check.Must(actors.Handle(sys, "first", func(ctx context.Context, _ int) error {
		return actors.Send(trace.ContextWithSpan(ctx, nil), sys, "a")
	}))
	check.OK(t, actors.Send(t.Context(), sys, 1))
	check.Equal(t, <-got, "first")
}

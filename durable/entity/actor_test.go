//go:build unix

package entity_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

func TestATraceGoesThroughACommandToItsSends(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := open(t, newFile(t))
		var traces check.Log[trace.TraceID]
		note := func(ctx context.Context) { traces.Add(actors.MessageOf(ctx).Trace.TraceID()) }
		check.Must(actors.Handle(n.System, "stored", func(ctx context.Context, _ added) error { note(ctx); return nil }))
		check.Must(actors.Handle(n.System, "in-memory", func(ctx context.Context, _ noted) error { note(ctx); return nil }))
		n.own(func(ctx context.Context, _ *tally, c add) error {
			note(ctx)
			check.OK(t, actors.Send(ctx, n.System, added(c)))
			return actors.Send(ctx, n.System, noted(c))
		})
		in := func(id trace.TraceID) context.Context {
			return trace.ContextWithSpanContext(t.Context(), trace.NewSpanContext(trace.SpanContextConfig{TraceID: id, SpanID: trace.SpanID{1}}))
		}
		asked, sent := trace.TraceID{1}, trace.TraceID{2}
		check.Must(actors.Request[int](in(asked), n.System, add{"a", 1}))
		n.awaitIdle()
		check.OK(t, actors.Send(in(sent), n.System, add{"a", 1}))
		n.awaitIdle()
		check.Equal(t, traces.All(), []trace.TraceID{asked, asked, asked, sent, sent, sent})
		n.stop()
	})
}

func TestAMailboxLimitsTheRateOfCommands(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := open(t, newFile(t))
		set := n.host(nil, actors.WithMailbox(mailbox.Throughput(2, 10*time.Second)))
		n.send("a", upTo(5)...)
		for _, count := range []int{2, 4, 5} {
			time.Sleep(9 * time.Second)
			check.Equal(t, read(t, set, "a").Seen, upTo(count))
		}
		n.stop()
	})
}

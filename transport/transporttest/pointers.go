package transporttest

import (
	"context"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

func pointerCases() []testCase {
	return []testCase{{"APointerDoesNotSkipTheCarrier", aPointerDoesNotSkipTheCarrier}}
}

type (
	labelled interface{ label() string }

	carriedValue   struct{ Text string }
	carriedPointer struct{ Text string }
	copiedValue    struct{ Text string }
)

func (m carriedValue) label() string   { return m.Text }
func (m carriedPointer) label() string { return m.Text }
func (m copiedValue) label() string    { return m.Text }

// An interface takes both T and *T, and only one of them is registered.
func aPointerDoesNotSkipTheCarrier(w *world) {
	n, ctx := w.start("a"), w.Context()
	check.OK(w.T, actors.Register[carriedValue](n.System, w.name("value"), actors.Via(n.Carrier)))
	check.OK(w.T, actors.Register[*carriedPointer](n.System, w.name("pointer"), actors.Via(n.Carrier)))
	check.OK(w.T, actors.Register[copiedValue](n.System, w.name("copied"), actors.AlsoTo(n.Carrier)))
	var got check.Log[string]
	take := func(_ context.Context, m labelled) error { got.Add(m.label()); return nil }
	check.Must(actors.Handle(n.System, "handler", take))
	check.Must(actors.Subscribe(n.System, "log", take))

	pointer := &carriedValue{"lost"}
	for _, err := range []error{
		actors.Send(ctx, n.System, pointer),
		actors.Send[labelled](ctx, n.System, pointer),
		actors.Publish(ctx, n.System, pointer),
		actors.Publish(ctx, n.System, &pointer),
		check.Err(actors.PublishAll(ctx, n.System, []labelled{pointer})),
		check.Err(actors.Request[int](ctx, n.System, pointer)),
		actors.Send(ctx, n.System, carriedPointer{"lost"}),
		actors.Publish(ctx, n.System, carriedPointer{"lost"}),
		actors.Publish(ctx, n.System, &copiedValue{"lost"}),
	} {
		check.Is(w.T, err, actors.ErrInvalid)
		check.Says(w.T, err, "would skip the store or broker", "send that", "Register")
	}

	check.OK(w.T, actors.Register[*carriedValue](n.System, w.name("own"), actors.InMemory()))
	check.OK(w.T, actors.Send(ctx, n.System, &carriedValue{"in memory"}, actors.Confirm()))
	check.Equal(w.T, got.All(), []string{"in memory"})
}

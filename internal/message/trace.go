package message

import (
	"cmp"
	"context"

	"go.opentelemetry.io/otel/trace"
)

// Trace is the part of a sender's context that travels. It never changes.
type Trace struct {
	Span   trace.SpanContext
	others context.Context // has what a propagator carries beside that, such as baggage; nil if there is nothing
}

// Context returns one that has it all. It is made when it is asked for, since most handlers never do.
func (t *Trace) Context() context.Context {
	ctx := cmp.Or(t.others, context.Background())
	if t.Span.IsValid() {
		return trace.ContextWithSpanContext(ctx, t.Span)
	}
	return ctx
}

func (t *Trace) value(key any) any {
	if key == spanKey {
		return t.Context().Value(key)
	} else if t.others != nil {
		return t.others.Value(key)
	}
	return nil
}

// spanKey is the key under which OpenTelemetry keeps a context's span. It is found by watching a lookup.
var spanKey = func() any {
	watched := &keyWatcher{Context: context.Background()}
	trace.SpanFromContext(watched)
	return watched.key
}()

type keyWatcher struct {
	context.Context
	key any
}

func (w *keyWatcher) Value(key any) any {
	w.key = key
	return nil
}

// withoutSpan shows a propagator the rest of a context, and has room for the headers that it writes.
type withoutSpan struct {
	context.Context
	headers Headers
}

func (w *withoutSpan) Value(key any) any {
	if key == spanKey {
		return nil
	}
	return w.Context.Value(key)
}

package message

import (
	"context"
	"reflect"
	"slices"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/mailroom/mailroom/internal/guard"
)

// Propagator takes a sender's trace, and whatever else OpenTelemetry is set to carry, to the handler.
// A panic in the user's propagator is passed over, since the message matters more than its telemetry.
type Propagator struct {
	given propagation.TextMapPropagator
	unset propagation.TextMapPropagator // what OpenTelemetry gives when it has none
}

// NewPropagator uses OpenTelemetry's global propagator if given is nil.
func NewPropagator(given propagation.TextMapPropagator) Propagator {
	p := Propagator{given: given}
	if global := otel.GetTextMapPropagator(); reflect.ValueOf(global).Kind() == reflect.Pointer && len(global.Fields()) == 0 {
		p.unset = global
	}
	return p
}

// configured returns nil if there is none.
func (p *Propagator) configured() propagation.TextMapPropagator {
	if p.given != nil {
		return p.given
	} else if global := otel.GetTextMapPropagator(); global != p.unset {
		return global
	}
	return nil
}

// Capture returns m with the part of a sender's context that travels.
func (p *Propagator) Capture(ctx context.Context, m *Meta) *Meta {
	if c, ok := ctx.(*Context); ok && c.WaiterValues() == nil { // it has only what came with its message
		return m.WithTrace(c.Meta.Trace())
	}
	var others context.Context
	if configured := p.configured(); configured != nil {
		others = throughHeaders(ctx, configured)
	}
	if span := ctx.Value(spanKey); span != nil || others != nil {
		return m.withSpan(others, span)
	}
	return m
}

func (m *Meta) withSpan(others context.Context, value any) *Meta {
	t := Trace{others: others}
	if span, ok := value.(trace.Span); ok {
		t.Span = span.SpanContext()
	}
	if t.others == nil && !t.Span.IsValid() {
		return m
	}
	return with(m, t)
}

// throughHeaders returns what p carries apart from the span, or nil. It uses headers in memory too, so that all routes agree.
func throughHeaders(ctx context.Context, p propagation.TextMapPropagator) (carried context.Context) {
	_ = guard.Call(func() error {
		view := &withoutSpan{Context: ctx}
		p.Inject(view, &view.headers)
		if len(view.headers) > 0 {
			carried = p.Extract(context.Background(), &view.headers)
		}
		return nil
	})
	return carried
}

// Inject returns a message's headers, with what its Trace carries. Without withSpan, the span is left out.
func (p *Propagator) Inject(m *Meta, withSpan bool) Headers {
	t := m.Trace()
	if t == nil || !withSpan && t.others == nil {
		return m.Headers()
	}
	all, ctx := slices.Clone(m.Headers()), t.others
	if withSpan {
		ctx = t.Context()
		propagation.TraceContext{}.Inject(ctx, &all)
	}
	if configured := p.configured(); configured != nil {
		_ = guard.Call(func() error { configured.Inject(ctx, &all); return nil })
	}
	return all
}

// Extract is the inverse of Inject. It returns the trace, which may be nil, with what the headers carry.
func (p *Propagator) Extract(headers Headers, t *Trace) *Trace {
	if len(headers) == 0 {
		return t
	}
	configured := p.configured()
	if configured == nil && headers.Get("traceparent") == "" {
		return t
	}
	none, carrier := context.Background(), new(headers)
	carried := propagation.TraceContext{}.Extract(none, carrier)
	if configured != nil {
		_ = guard.Call(func() error { carried = configured.Extract(carried, carrier); return nil })
	}
	switch {
	case carried == none:
		return t
	case t != nil:
		return &Trace{Span: t.Span, others: carried}
	}
	return &Trace{Span: trace.SpanContextFromContext(carried), others: carried}
}

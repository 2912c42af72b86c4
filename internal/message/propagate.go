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

// Capture returns m with the part of a sender's context that travels. m may be nil, and is not changed.
func (p *Propagator) Capture(ctx context.Context, m *Meta) *Meta {
	if c, ok := ctx.(*Context); ok && c.WaiterValues() == nil { // it has only what came with its message
		if c.Meta != nil && c.Meta.Trace != nil {
			m = m.Copy()
			m.Trace = c.Meta.Trace
		}
		return m
	}
	var carried context.Context
	if configured := p.configured(); configured != nil {
		carried = throughHeaders(ctx, configured)
	}
	if span := ctx.Value(spanKey); span != nil || carried != nil {
		return m.withTrace(carried, span)
	}
	return m
}

// withTrace is Copy, with the trace in the same allocation.
func (m *Meta) withTrace(carried context.Context, value any) *Meta {
	both := new(struct {
		meta  Meta
		trace Trace
	})
	if span, ok := value.(trace.Span); ok {
		both.trace.Span = span.SpanContext()
	}
	if carried == nil && !both.trace.Span.IsValid() {
		return m
	} else if m != nil {
		both.meta = *m
	}
	both.trace.others, both.meta.Trace = carried, &both.trace
	return &both.meta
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
	if m.Trace == nil || !withSpan && m.Trace.others == nil {
		return m.Headers
	}
	all, ctx := slices.Clone(m.Headers), m.Trace.others
	if withSpan {
		ctx = m.Trace.Context()
		propagation.TraceContext{}.Inject(ctx, &all)
	}
	if configured := p.configured(); configured != nil {
		_ = guard.Call(func() error { configured.Inject(ctx, &all); return nil })
	}
	return all
}

// Extract is the inverse of Inject. It adds to m's Trace what its Headers carry.
func (p *Propagator) Extract(m *Meta) {
	if len(m.Headers) == 0 {
		return
	}
	none := context.Background()
	carried := propagation.TraceContext{}.Extract(none, &m.Headers)
	if configured := p.configured(); configured != nil {
		_ = guard.Call(func() error { carried = configured.Extract(carried, &m.Headers); return nil })
	}
	if carried == none {
		return
	}
	found := &Trace{Span: trace.SpanContextFromContext(carried), others: carried}
	if m.Trace != nil {
		found.Span = m.Trace.Span
	}
	m.Trace = found
}

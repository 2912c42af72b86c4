// Package message holds what every part of the engine says of one message: its
// metadata, its handler's context, and where its outcome goes.
package message

import (
	"cmp"
	"slices"
)

// Meta is what travels with a message: a list of facts, the latest first. So a key, an ID, a header
// or a trace costs only its own memory, and a message with none has a nil Meta, on which every method works.
// It never changes, so messages can share one, or the end of one.
type Meta struct {
	fact any
	rest *Meta
}

// The facts, beside a *Trace, a *Lease, *Headers and an Origin.
type (
	id          string
	source      string
	key         string
	sender      string
	oneHeader   [1]Header
	redelivered bool
)

// Origin is how a message reached this process, if it came from another or from a store.
type Origin interface {
	// Decode makes a new value from the bytes that came, or returns nil if there were none. It runs user code.
	Decode() (any, error)
	// ID returns the one that its transport has given it, or "".
	ID() string
	// IsKept reports whether a store or broker has it.
	IsKept() bool
	// Sink returns an instant one that must hear of the outcome, or nil. A
	// message that has one and succeeds needs no other record in its mailbox.
	Sink() Sink
}

// with adds a fact, in one allocation.
func with[F any](m *Meta, fact F) *Meta {
	both := &struct {
		Meta
		own F
	}{own: fact}
	both.fact, both.rest = &both.own, m
	return &both.Meta
}

func withText[F ~string](m *Meta, text F) *Meta {
	if text == "" {
		return m
	}
	return with(m, text)
}

// latest returns nil if m has no such fact.
func latest[F any](m *Meta) (fact *F) {
	for ok := false; m != nil && !ok; m = m.rest {
		fact, ok = m.fact.(*F)
	}
	return fact
}

// Fetch reads the first links, so that the processor has them when they are needed. Its result means nothing.
func (m *Meta) Fetch() bool { return m != nil && m.rest != nil && m.rest.fact != nil }

// WithID adds the sender's ID, and the other program within which that is unique if there is one.
func (m *Meta) WithID(given, by string) *Meta { return withText(withText(m, id(given)), source(by)) }

// WithKey adds a key.
func (m *Meta) WithKey(text string) *Meta { return withText(m, key(text)) }

// WithSender adds the name of the actor that sends it.
func (m *Meta) WithSender(name string) *Meta { return withText(m, sender(name)) }

// WithHeader adds a header.
func (m *Meta) WithHeader(name, value string) *Meta { return with(m, oneHeader{{name, value}}) }

// WithHeaders adds some, and keeps the list.
func (m *Meta) WithHeaders(list Headers) *Meta {
	if len(list) == 0 {
		return m
	}
	return with(m, list)
}

// WithTrace adds a trace, unless that is nil.
func (m *Meta) WithTrace(t *Trace) *Meta {
	if t == nil {
		return m
	}
	return &Meta{t, m}
}

// WithLease adds the one under which it is let in, or takes that away if it is nil.
func (m *Meta) WithLease(l *Lease) *Meta {
	if m == nil && l != nil {
		return &l.alone
	} else if l == m.Lease() {
		return m
	}
	return &Meta{l, m}
}

// WithOrigin adds one. It uses the memory of room, unless that is nil.
func (m *Meta) WithOrigin(o Origin, room *Meta) *Meta {
	if room == nil {
		room = new(Meta)
	}
	room.fact, room.rest = o, m
	return room
}

// AsRedelivered adds that its carrier may have delivered it before.
func (m *Meta) AsRedelivered() *Meta { return with(m, redelivered(true)) }

// Key returns the one that it was sent with, or "".
func (m *Meta) Key() string {
	if k := latest[key](m); k != nil {
		return string(*k)
	}
	return ""
}

// Trace returns nil if it has none.
func (m *Meta) Trace() *Trace { return latest[Trace](m) }

// Lease returns nil unless it is for an entity that other processes could run.
func (m *Meta) Lease() *Lease { return latest[Lease](m) }

// Origin returns nil for a message that has never left this process.
func (m *Meta) Origin() Origin {
	for ; m != nil; m = m.rest {
		if o, ok := m.fact.(Origin); ok {
			return o
		}
	}
	return nil
}

// Sink returns that of its Origin, or nil.
func (m *Meta) Sink() Sink {
	if o := m.Origin(); o != nil {
		return o.Sink()
	}
	return nil
}

// IsKept reports whether a store or broker has it.
func (m *Meta) IsKept() bool {
	o := m.Origin()
	return o != nil && o.IsKept()
}

// Fresh returns a value of the message that no handler has had, or nil if it was never encoded.
func (m *Meta) Fresh() (any, error) {
	if o := m.Origin(); o != nil {
		return o.Decode()
	}
	return nil, nil
}

// Headers returns them all, oldest first, in a list that must not be changed.
func (m *Meta) Headers() (all Headers) {
	var few [4]Headers
	lists := few[:0]
	for ; m != nil; m = m.rest {
		switch f := m.fact.(type) {
		case *oneHeader:
			lists = append(lists, f[:])
		case *Headers:
			lists = append(lists, *f)
		}
	}
	if len(lists) == 1 {
		return lists[0]
	}
	slices.Reverse(lists)
	return slices.Concat(lists...)
}

// Envelope is the text of a Meta, but for its headers.
type Envelope struct {
	ID, Source, Key, Sender string
	Redelivered             bool
}

// Envelope gathers it.
func (m *Meta) Envelope() (e Envelope) {
	for at := m; at != nil; at = at.rest {
		switch f := at.fact.(type) {
		case *id:
			e.ID = cmp.Or(e.ID, string(*f))
		case *source:
			e.Source = cmp.Or(e.Source, string(*f))
		case *key:
			e.Key = cmp.Or(e.Key, string(*f))
		case *sender:
			e.Sender = cmp.Or(e.Sender, string(*f))
		case *redelivered:
			e.Redelivered = true
		}
	}
	if o := m.Origin(); e.ID == "" && o != nil {
		e.ID = o.ID()
	}
	return e
}

// Package message holds what every part of the engine says of one message: its
// metadata, its handler's context, and where its outcome goes.
package message

import (
	"slices"
	"strconv"
)

// Meta is what travels with a message. It is nil when there is nothing, and it never
// changes once a mailbox has it, so messages can share one.
type Meta struct {
	ID          string
	Serial      uint64 // if not 0, ID is only the origin; see [Meta.FullID]
	Source      string // the other program that gave the ID
	Key         string
	Sender      string
	Headers     Headers
	Trace       *Trace
	Lease       *Lease // under which it was let in, if it is for an entity that other processes could run
	Origin      Origin // nil unless the message came from another process or from a store
	Redelivered bool
	IsKept      bool // by a store or broker
	// HasSink says that the Origin is an instant [Sink], which must hear of the outcome.
	// A message that has one and succeeds needs no other record in its mailbox.
	HasSink bool
}

// Origin is how a message reached this process.
type Origin interface {
	// Decode makes a new value from the bytes that came, or returns nil if there were none. It runs user code.
	Decode() (any, error)
}

// Copy returns a Meta that can be changed. m may be nil.
func (m *Meta) Copy() *Meta {
	if m == nil {
		return new(Meta)
	}
	return new(*m)
}

// FullID returns the message's ID. Most are never read, so they are not put together until then.
func (m *Meta) FullID() string {
	if m.Serial == 0 || m.ID == "" {
		return m.ID
	}
	return m.ID + "-" + strconv.FormatUint(m.Serial, 10)
}

// Fresh returns a value of the message that no handler has had, or nil if it was never encoded. m may be nil.
func (m *Meta) Fresh() (any, error) {
	if m == nil || m.Origin == nil {
		return nil, nil
	}
	return m.Origin.Decode()
}

// Header returns the value of a header, or "". m may be nil.
func (m *Meta) Header(name string) string {
	if m == nil {
		return ""
	}
	return m.Headers.Get(name)
}

// Sink returns the Origin as one, if it HasSink. m may be nil.
func (m *Meta) Sink() Sink {
	if m == nil || !m.HasSink {
		return nil
	}
	return m.Origin.(Sink) //nolint:forcetypeassert // see HasSink
}

// OwnLease returns the Lease. m may be nil.
func (m *Meta) OwnLease() *Lease {
	if m == nil {
		return nil
	}
	return m.Lease
}

// Header is text that travels with a message.
type Header struct{ Name, Value string }

// Headers is a list, since a message has few and most are never read. Of two with one name, the later counts.
type Headers []Header

// Get returns the value of a header, or "".
func (list Headers) Get(name string) string {
	for _, h := range slices.Backward(list) {
		if h.Name == name {
			return h.Value
		}
	}
	return ""
}

// Set adds or replaces a header. With Get and Keys, it lets a propagator use the list.
func (list *Headers) Set(name, value string) {
	*list = append(slices.DeleteFunc(*list, func(h Header) bool { return h.Name == name }), Header{name, value})
}

// Keys returns the names.
func (list Headers) Keys() (names []string) {
	for _, h := range list {
		names = append(names, h.Name)
	}
	return names
}

// HeadersOf is the inverse of [Headers.Map].
func HeadersOf(headers map[string]string) Headers {
	if len(headers) == 0 {
		return nil
	}
	list := make(Headers, 0, len(headers))
	for name, value := range headers {
		list = append(list, Header{name, value})
	}
	return list
}

// Map returns a new map, or nil if there are no headers.
func (list Headers) Map() map[string]string {
	if len(list) == 0 {
		return nil
	}
	headers := make(map[string]string, len(list))
	for _, h := range list {
		headers[h.Name] = h.Value
	}
	return headers
}

// CopyWithRoom is Copy, with room for a header in the same allocation. m has none.
func (m *Meta) CopyWithRoom() *Meta {
	both := new(struct {
		meta Meta
		room [1]Header
	})
	if m != nil {
		both.meta = *m
	}
	both.meta.Headers = both.room[:0]
	return &both.meta
}

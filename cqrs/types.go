package cqrs

import (
	"fmt"
	"reflect"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/transport"
)

// Message is a command or an event. Those with the same AggregateID are handled in
// order, one at a time. One that is about no aggregate returns "".
type Message interface{ AggregateID() string }

// MessageType is a type of command or event, for use in declarations.
type MessageType struct {
	name     string
	typ      reflect.Type
	codec    transport.Codec // of its stored events, whatever carries it
	register func(*actors.System, ...actors.TypeOption) error
	decode   func([]byte) (Message, error)

	// These are for the notices of a command; see noticeOf.
	registerNotice func(*actors.System, ...actors.TypeOption) error
	newNotice      func(notice) anyNotice
}

// Type describes T. The engine registers it under this wire name, with these
// options, its key and its endpoint.
func Type[T Message](wireName string, opts ...actors.TypeOption) *MessageType {
	t := &MessageType{name: wireName, typ: reflect.TypeFor[T](), codec: transport.CodecFor(reflect.TypeFor[T]())}
	t.register = func(sys *actors.System, more ...actors.TypeOption) error {
		return actors.Register[T](sys, wireName, append(append(more, opts...), actors.Key(func(m T) string { return m.AggregateID() }))...)
	}
	t.decode = func(body []byte) (Message, error) {
		var value T
		err := t.codec.Unmarshal(body, &value)
		return value, err
	}
	t.registerNotice = func(sys *actors.System, route ...actors.TypeOption) error {
		return actors.Register[noticeOf[T]](sys, noticePrefix+wireName, append(route, actors.Key(noticeOf[T].AggregateID))...)
	}
	t.newNotice = func(n notice) anyNotice { return noticeOf[T]{n} }
	return t
}

// upcast turns an old type of event into a later one.
type upcast struct {
	from  *MessageType
	to    reflect.Type
	apply func(Message) Message
}

// Upcast makes an event of an old type, which is stored or on its way under oldName,
// arrive as a New. That may be the Old of another Upcast. Give it to [Start].
func Upcast[Old, New Message](oldName string, convert func(Old) New) Declaration {
	return func(m *model) {
		m.require(convert != nil, "Upcast(%q): the function is nil", oldName)
		from := Type[Old](oldName)
		m.require(m.upcasts[from.typ] == nil, "%v has two Upcasts", from.typ)
		m.addTypes(from)
		m.upcasts[from.typ] = &upcast{from, reflect.TypeFor[New](), func(old Message) Message { return convert(old.(Old)) }} //nolint:forcetypeassert // found by its type
	}
}

// latest returns the type that typ is upcast to, or nil if its Upcasts go round.
func (m *model) latest(typ reflect.Type) reflect.Type {
	for range len(m.upcasts) + 1 {
		u := m.upcasts[typ]
		if u == nil {
			return typ
		}
		typ = u.to
	}
	return nil
}

// versions returns a type, and the old ones that become it.
func (m *model) versions(t *MessageType) []*MessageType {
	all := []*MessageType{t}
	for _, old := range m.types {
		if old.typ != t.typ && m.latest(old.typ) == t.typ {
			all = append(all, old)
		}
	}
	return all
}

func (m *model) upcast(event Message) (Message, error) {
	for len(m.upcasts) > 0 {
		u := m.upcasts[reflect.TypeOf(event)]
		if u == nil {
			break
		}
		if err := guard.Call(func() error { event = u.apply(event); return nil }); err != nil {
			return nil, fmt.Errorf("mailroom: upcasting a %s: %w", u.from.name, err)
		}
	}
	return event, nil
}

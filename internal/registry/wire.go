package registry

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// Wire is how a type looks outside the process.
type Wire struct {
	Go          reflect.Type
	Settings    *Settings // that it was made from; nil if the type is not registered
	Name        string
	ContentType string
	Lossy       error   // why its values would not come back whole
	Copies      []*Wire // as it is encoded for each carrier of AlsoTo

	of        *Type
	codec     transport.Codec
	target    reflect.Type // of the variable that the codec fills in
	isProto   bool
	isClaimed atomic.Bool // its default name
}

// Wire returns the type as it is on its own route.
func (t *Type) Wire() *Wire {
	s := t.Settings()
	if w := t.wire.Load(); w != nil && w.Settings == s {
		return w
	}
	var w *Wire
	if s == nil {
		w = newWire(t.Go, transport.NameOf(t.Go), nil)
	} else {
		w = s.WireOn(s.Via)
		for _, also := range s.AlsoTo {
			w.Copies = append(w.Copies, s.WireOn(also))
		}
	}
	w.of = t
	t.wire.Store(w)
	return w
}

// WireOf returns the Wire of a message's type.
func (r *Registry) WireOf(msg any) *Wire { return r.Type(reflect.TypeOf(msg)).Wire() }

// WireOn returns the type as it is on a carrier, which may be nil.
func (s *Settings) WireOn(c transport.Carrier) *Wire {
	codec := s.Codec
	if service, ok := c.(transport.Service); ok && codec == nil {
		codec = service.Codec()
	}
	w := newWire(s.Go, s.Name, codec)
	w.Settings = s
	return w
}

func newWire(typ reflect.Type, name string, codec transport.Codec) *Wire {
	w := &Wire{Go: typ, Name: name, codec: cmp.Or(codec, transport.CodecFor(typ))}
	_, w.isProto = w.codec.(transport.Protobuf)
	if err := guard.Call(func() error { w.ContentType = w.codec.ContentType(); return w.codec.Check(typ) }); err != nil {
		w.Lossy = sentinel.Invalidf("%v cannot leave the process whole: %w; change it, give it a marshaler or a codec, or make its receiver Local()", typ, err)
	}
	if w.target = typ; w.isProto && w.Lossy == nil {
		w.target = typ.Elem() // its values are pointers already
	}
	return w
}

// Registry returns the one that the type is in.
func (w *Wire) Registry() *Registry { return w.of.registry }

// IsNamed reports whether a wire name means the type.
func (w *Wire) IsNamed(name string) bool {
	return w.Name == name || w.Settings != nil && slices.Contains(w.Settings.Aliases, name)
}

// Encode returns a value as at most limit bytes. If it came in bytes that will serve, it returns those.
// It may use the memory of buffer. That and from may be nil.
func (w *Wire) Encode(value any, from *Received, limit int, buffer *[]byte) (transport.Payload, error) {
	p := transport.Payload{Type: w.Name, ContentType: w.ContentType}
	if w.Lossy != nil {
		return p, w.Lossy
	} else if err := w.ClaimName(); err != nil {
		return p, err
	}
	if from != nil && from.Wire != nil && (from.Wire == w || reflect.ValueOf(w.codec).Comparable() && from.Wire.codec == w.codec) {
		p.Body = from.Body
	} else if err := guard.Call(func() (err error) { p.Body, err = w.marshal(value, buffer); return err }); err != nil {
		return p, sentinel.Invalidf("encoding a %v: %w", w.Go, err)
	}
	if len(p.Body) > limit {
		return p, fmt.Errorf("%w: a %v is %d bytes over the limit; see MaxMessageSize", sentinel.ErrTooLarge, w.Go, len(p.Body)-limit)
	}
	return p, nil
}

func (w *Wire) marshal(value any, buffer *[]byte) (_ []byte, err error) {
	if buffer == nil || !w.isProto {
		return w.codec.Marshal(value)
	}
	*buffer, err = transport.Protobuf{}.Append((*buffer)[:0], value)
	return *buffer, err
}

// Decode returns a new value of the type.
func (w *Wire) Decode(p *transport.Payload) (any, error) {
	if p.ContentType != w.ContentType && p.ContentType != "" { // another program may name none
		return nil, fmt.Errorf("mailroom: decoding a %s: it came as %q, but is %q here; give it the same codec everywhere", w.Name, p.ContentType, w.ContentType)
	}
	made := reflect.New(w.target)
	pointer := made.Interface()
	if err := guard.Call(func() error { return w.codec.Unmarshal(p.Body, pointer) }); err != nil {
		return nil, fmt.Errorf("mailroom: decoding a %s: %w", w.Name, err)
	} else if w.isProto && w.Lossy == nil {
		return pointer, nil
	}
	return made.Elem().Interface(), nil
}

// Decode returns the value of a payload, by its wire name.
func (r *Registry) Decode(p *transport.Payload) (any, error) {
	w, err := r.Find(p.Type)
	if err != nil {
		return nil, err
	}
	return w.Decode(p)
}

// Received is the message.Origin of a message that came as bytes. Later attempts, dead letters and replays are
// made from those, since a decoded value lacks the fields that this build does not know, and a handler may have changed it.
type Received struct {
	transport.Payload
	Wire *Wire // nil if this process cannot decode it
	Kept *Kept // if a store or broker has it
}

// Kept is where a store or broker has a message.
type Kept struct {
	Address  transport.Address // by which a replay gets back there
	Priority int               // its sender's, which the mailbox may have no level for
	Receipt  transport.Receipt
}

// Decode implements message.Origin.
func (r *Received) Decode() (msg any, err error) {
	if r != nil && r.Wire != nil {
		err = guard.Isolate(func() (err error) { msg, err = r.Wire.Decode(&r.Payload); return err })
	}
	return msg, err
}

// ID implements message.Origin.
func (*Received) ID() string { return "" }

// IsKept implements message.Origin. It is false, since bytes alone are those of a copy.
func (*Received) IsKept() bool { return false }

// Sink implements message.Origin.
func (*Received) Sink() message.Sink { return nil }

// ReceivedOf returns how a message came, or nil.
func ReceivedOf(m *message.Meta) *Received {
	if origin, ok := m.Origin().(interface{ Received() *Received }); ok {
		return origin.Received()
	}
	return nil
}

// Received returns r. Another kind of message.Origin can have the same method, and make one when it is asked.
func (r *Received) Received() *Received { return r }

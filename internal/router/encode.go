package router

import (
	"context"
	"reflect"

	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/transport"
)

// encoded is a message as it leaves the process, but for what each queue adds.
type encoded struct {
	value   any
	payload transport.Payload
	serial  uint64
	buffer  *[]byte // that has the body, if it is to be used again
}

// copied is a message as it is encoded for a carrier of AlsoTo.
type copied struct {
	wire    *registry.Wire
	payload transport.Payload
}

// maxRecycled is the largest buffer that is kept for another send.
const maxRecycled = 256 << 10

// encode prepares the message for the legs that leave the process. With mayRecycle, none of them keeps its body.
func (s *sending) encode(msg any, legs []leg, mayRecycle bool) (err error) {
	s.serial, s.payload.Type = 0, ""
	for i := 0; i < len(legs) && err == nil; i++ {
		l := &legs[i]
		if l.queue != nil && s.serial == 0 {
			s.value, s.serial = msg, s.sys.serial.Add(1)
		}
		switch {
		case l.copy != nil:
			l.copy.payload, err = l.copy.wire.Encode(msg, registry.ReceivedOf(s.Meta), s.roomForBody(), nil)
		case l.queue != nil && s.payload.Type == "":
			if mayRecycle {
				s.buffer = s.sys.buffer()
			}
			s.payload, err = s.route.Wire().Encode(msg, registry.ReceivedOf(s.Meta), s.roomForBody(), s.buffer)
		}
	}
	return err
}

func (s *System) buffer() *[]byte {
	if b, ok := s.buffers.Get().(*[]byte); ok {
		return b
	}
	return new([]byte)
}

// recycle can be given nil.
func (s *System) recycle(buffer *[]byte) {
	if buffer != nil && cap(*buffer) <= maxRecycled {
		s.buffers.Put(buffer)
	}
}

// recycle is called once every leg has started.
func (s *sending) recycle() {
	s.sys.recycle(s.buffer)
	s.buffer = nil
}

func (s *sending) roomForBody() int {
	room := s.sys.types.MaxSize - len(s.key) - len(s.flowKey)
	if s.Meta != nil {
		e := s.Meta.Envelope()
		room -= len(e.ID) + len(e.Source) + len(e.Sender)
		for _, h := range s.Meta.Headers() {
			room -= len(h.Name) + len(h.Value)
		}
	}
	return room
}

// put gives the message to a leg's queue.
func (s *sending) put(ctx context.Context, l *leg) {
	var m transport.Message
	_, isCarrier := s.via.(transport.Carrier)
	s.fill(ctx, &m, isCarrier || l.copy != nil)
	if l.copy != nil {
		m.Want, m.Payload = transport.Nothing, l.copy.payload
	}
	l.sending, l.err = l.queue.Put(m)
}

// fill makes m the message as a store or broker takes it, or else as a cluster does.
func (s *sending) fill(ctx context.Context, m *transport.Message, isForCarrier bool) {
	m.Payload, m.Value, m.Origin, m.Serial, m.Key = s.payload, s.value, s.sys.id, s.serial, s.key
	m.FlowKey = s.flowKey
	m.Priority, m.Want, m.At, m.Repeat, m.IsAccepted = s.Priority, s.want, s.address.at, s.address.isRepeat, s.address.isStray
	if meta := s.Meta; meta != nil {
		e := meta.Envelope()
		m.GivenID, m.Source, m.Sender, m.Headers = e.ID, e.Source, e.Sender, s.sys.propagator.Inject(meta, isForCarrier)
		if !isForCarrier {
			m.Trace = meta.Trace()
		}
	}
	if s.Due != 0 {
		m.Due = s.sys.env.Clock.Calendar(s.Due)
	}
	if s.want == transport.Reply {
		if m.Deadline, _ = ctx.Deadline(); m.Deadline.IsZero() {
			m.TimeLimit = s.timeLimit()
		}
	}
	if s.want == transport.Reply && !isForCarrier {
		m.Askers = s.sys.askersBehind(s.From)
		if s.reply != nil && s.reply.Kind() != reflect.Interface {
			m.ReplyType = s.sys.Route(s.reply).Wire().Name
		}
	}
}

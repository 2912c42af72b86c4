package wire

import (
	"strings"

	"github.com/mailroom/mailroom/transport"
)

// EnvelopeOf returns the envelope of m, with no deadline.
func EnvelopeOf(m *transport.Message) *Envelope {
	e := &Envelope{
		Type: m.Type, ContentType: m.ContentType, Id: []byte(m.GivenID), Origin: m.Origin, Key: []byte(m.Key), Sender: []byte(m.Sender),
		Priority: uint32(min(m.Priority, 1<<16)), Want: Envelope_Want(m.Want), Source: []byte(m.Source), FlowKey: []byte(m.FlowKey),
	}
	for _, h := range m.Headers {
		e.Headers = append(e.Headers, []byte(h.Name), []byte(h.Value))
	}
	return e
}

// Message returns a message with no body, serial or deadline.
func (e *Envelope) Message() transport.Message {
	m := transport.Message{
		Payload: transport.Payload{Type: e.GetType(), ContentType: e.GetContentType()},
		GivenID: string(e.GetId()), Origin: e.GetOrigin(), Key: string(e.GetKey()), Sender: string(e.GetSender()),
		Priority: int(e.GetPriority()), Redelivered: e.GetRedelivered(), KeyIsFinal: e.GetKeyIsFinal(), Source: string(e.GetSource()),
		FlowKey: string(e.GetFlowKey()),
	}
	if want := e.GetWant(); want > 0 && want <= Envelope_ANY_REPLY {
		m.Want = transport.Want(want)
	}
	for headers := e.GetHeaders(); len(headers) > 1; headers = headers[2:] {
		m.Headers = append(m.Headers, transport.Header{Name: string(headers[0]), Value: string(headers[1])})
	}
	return m
}

// ErrorOf converts an error, which may be nil.
func ErrorOf(e *transport.RemoteError) *Error {
	if e == nil {
		return nil
	}
	out := &Error{Text: []byte(e.Text), Type: strings.ToValidUTF8(e.Type, "?"), Permanent: e.Permanent, Code: e.Code}
	for _, name := range e.Sentinels {
		out.Sentinels = append(out.Sentinels, []byte(name))
	}
	return out
}

// Remote is the inverse of ErrorOf.
func (e *Error) Remote(node string) *transport.RemoteError {
	if e == nil {
		return nil
	}
	out := &transport.RemoteError{Node: node, Text: string(e.GetText()), Type: e.GetType(), Permanent: e.GetPermanent(), Code: e.GetCode()}
	for _, name := range e.GetSentinels() {
		out.Sentinels = append(out.Sentinels, string(name))
	}
	return out
}

// ReplyOf converts a reply, which may be nil.
func ReplyOf(p *transport.Payload) *Reply {
	if p == nil {
		return nil
	}
	return &Reply{Type: p.Type, ContentType: p.ContentType, Body: p.Body}
}

// Payload is the inverse of ReplyOf.
func (r *Reply) Payload() *transport.Payload {
	if r == nil {
		return nil
	}
	return &transport.Payload{Type: r.GetType(), ContentType: r.GetContentType(), Body: r.GetBody()}
}

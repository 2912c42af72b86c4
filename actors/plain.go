package actors

import "github.com/mailroom/mailroom/transport"

// sendPlain is the fast path of a send with no options, to no actor of this process.
// If it reports false, a dispatch is needed, which can use the body unless that is nil.
func (c *Connection) sendPlain(w *wireType, kind transport.Kind, msg any, from *meta) (body []byte, sent bool) {
	if c.express == nil || w.settings != nil && (w.settings.key != nil || w.copies != nil) || from != nil && from.trace != nil {
		return nil, false
	}
	s, sender := c.sys, ""
	if from != nil {
		sender = from.sender
	}
	m, ok := c.scratch.Get().(*transport.Plain)
	if !ok {
		m = &transport.Plain{Origin: s.id}
	}
	body, err := w.encodeBody(m.Body[:0], msg, s.maxMessage-len(sender))
	if err != nil {
		return nil, false // it is no error if nobody wants the message
	}
	m.Type, m.ContentType, m.Body, m.Serial, m.Sender, m.Value = w.name, w.contentType, body, s.serial.Add(1), sender, msg
	sent = c.express.PutPlain(kind, m)
	if m.Value = nil; !sent || w.proto == nil {
		m.Body = nil // it is the dispatch's, or the codec's
	}
	c.scratch.Put(m)
	return body, sent
}

// encodedAs spares a dispatch the encoding that sendPlain has done.
func (d *dispatch) encodedAs(w *wireType, body []byte) {
	if body != nil && d.wire == w {
		d.message.Payload = transport.Payload{Type: w.name, ContentType: w.contentType, Body: body}
	}
}

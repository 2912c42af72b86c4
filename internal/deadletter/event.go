package deadletter

import "github.com/mailroom/mailroom/transport"

// unwrapped returns a store's letter of a whole structured CloudEvent, which version 1
// could not read, as a letter of the message inside it. Any other is returned as it is.
func (b *Box) unwrapped(l *DeadLetter) *DeadLetter {
	raw, ok := l.Message.(transport.Payload)
	if !ok || l.To == nil || l.resend != nil {
		return l
	}
	for _, service := range b.config.Host.Services() {
		m := transport.Message{Payload: raw, GivenID: l.ID, Key: l.Key, Headers: transport.HeadersOf(l.Headers)}
		if reader, ok := service.(transport.EventReader); ok && reader.ReadEvent(&m) {
			inner := *l
			inner.Message, inner.ID, inner.Source, inner.Key, inner.Headers = m.Payload, m.GivenID, m.Source, m.Key, m.Headers.Map()
			return &inner
		}
	}
	return l
}

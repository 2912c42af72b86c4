package nats

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mailroom/mailroom/transport/broker"
)

// publisher matches confirmations to messages. The client's Publish would need a
// context for each to notice a disconnection, and parses each confirmation, which
// together cost more than the rest of a send.
type publisher struct {
	inbox string
	spare sync.Pool

	mu      sync.Mutex
	serial  uint64
	waiting map[string]*publication // by reply subject; one for each caller
}

// usually is how long a send waits for its confirmation alone, before it also watches for
// a cancellation or a disconnection. All senders would contend for the locks of those two.
const usually = 10 * time.Millisecond

// publication is what a send needs, and the next can use again.
type publication struct {
	natsgo.Msg
	values []string // of its headers
	answer chan *natsgo.Msg
	timer  *time.Timer
}

func (p *publisher) listen(conn *natsgo.Conn) error {
	p.inbox, p.waiting = conn.NewInbox()+".", map[string]*publication{}
	p.spare.New = func() any {
		return &publication{Msg: natsgo.Msg{Header: natsgo.Header{}}, answer: make(chan *natsgo.Msg, 1), timer: time.NewTimer(tryLimit)}
	}
	_, err := conn.Subscribe(p.inbox+"*", func(answer *natsgo.Msg) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if m := p.waiting[answer.Subject]; m != nil {
			delete(p.waiting, answer.Subject)
			m.answer <- answer
		}
	})
	return err
}

// prepare returns a message for publish.
func (p *publisher) prepare(subject string, r broker.Record) *publication {
	m := p.spare.Get().(*publication) //nolint:forcetypeassert // see listen
	m.Subject, m.Data = subject, r.Body
	for name, value := range r.Headers {
		m.set(name, value)
	}
	if r.ContentType != "" {
		m.set(contentTypeHeader, r.ContentType)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.serial++
	var digits [16]byte
	m.Reply = p.inbox + string(strconv.AppendUint(digits[:0], p.serial, 36))
	p.waiting[m.Reply] = m
	return m
}

func (m *publication) set(name, value string) {
	m.values = append(m.values, value)
	m.Header[name] = slices.Clip(m.values[len(m.values)-1:])
}

// publish returns once a stream has confirmed the message, which must not be used again.
func (l *link) publish(ctx context.Context, m *publication) error {
	subject, during := m.Subject, l.epoch.Load()
	answer, err := l.exchange(ctx, during, m)
	if err != nil {
		l.publisher.mu.Lock()
		delete(l.publisher.waiting, m.Reply)
		l.publisher.mu.Unlock()
		return l.explain(during, err)
	}
	clear(m.Header)
	m.Data, m.values = nil, m.values[:0]
	l.publisher.spare.Put(m)

	if err = refusalOf(answer); errors.Is(err, jetstream.ErrNoStreamResponse) { // which a stream with no leader gives too
		return l.call(ctx, during, func(ctx context.Context) error {
			if _, lookup := l.js.StreamNameBySubject(ctx, subject); isAbsent(lookup) {
				return lookup
			}
			return err
		})
	}
	return classify(err)
}

func (l *link) exchange(ctx context.Context, during *epoch, m *publication) (*natsgo.Msg, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	} else if err := l.conn.PublishMsg(&m.Msg); err != nil {
		return nil, err
	}
	defer m.timer.Stop()
	if deadline, ok := ctx.Deadline(); !ok || time.Until(deadline) > usually {
		m.timer.Reset(usually)
		select {
		case answer := <-m.answer:
			return answer, nil
		case <-m.timer.C:
		}
	}
	m.timer.Reset(tryLimit)
	select {
	case answer := <-m.answer:
		return answer, nil
	case <-m.timer.C:
		return nil, natsgo.ErrTimeout
	case <-during.Done():
		return nil, errDisconnected
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// refusalOf is nil for a confirmation.
func refusalOf(answer *natsgo.Msg) error {
	if bytes.HasPrefix(answer.Data, []byte(`{"stream":"`)) && !bytes.Contains(answer.Data, []byte(`"error"`)) {
		return nil
	} else if answer.Header.Get(statusHeader) == "503" {
		return jetstream.ErrNoStreamResponse
	}
	var reply struct {
		Stream string
		Error  *jetstream.APIError
	}
	switch err := json.Unmarshal(answer.Data, &reply); {
	case err == nil && reply.Error != nil:
		return fmt.Errorf("the stream refused it: %w", reply.Error)
	case err != nil || reply.Stream == "":
		return jetstream.ErrInvalidJSAck
	}
	return nil
}

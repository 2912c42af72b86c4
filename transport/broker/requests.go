package broker

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

const (
	maxRequests   = 100_000 // that wait for their replies
	replyPrefetch = 1024

	// The types of the replies that have no body:
	typeOutcome = "mailroom.outcome"
	typeNil     = "mailroom.nil"
)

// requests is the sends that wait for an answer. Answers come to a queue of this
// node's own, which is made for the first of them.
type requests struct {
	turn wait.Turn // to make the queue

	mu        sync.Mutex
	listening bool
	serial    uint64
	waiting   map[string]chan transport.Result
}

// expect gives a send its reply address, and a place for its answer.
func (b *Broker) expect(ctx context.Context, s *sending) error {
	r := &b.requests
	if err := b.listenForReplies(ctx); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.waiting) >= maxRequests {
		return fmt.Errorf("%w: %d requests are waiting for replies through %s", sentinel.ErrMailboxFull, maxRequests, b.Name())
	}
	r.serial++
	s.replyTo, s.correlation = b.replyQueue().Topic, b.host.Load().ID+"-"+strconv.FormatUint(r.serial, 10)
	s.answer = make(chan transport.Result, 1)
	r.waiting[s.correlation] = s.answer
	return nil
}

func (r *requests) isListening() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.listening
}

func (b *Broker) listenForReplies(ctx context.Context) error {
	r := &b.requests
	if r.isListening() {
		return nil
	}
	if err := r.turn.Take(ctx); err != nil {
		return fmt.Errorf("mailroom: the request was not sent: %w", err)
	}
	defer r.turn.Release()
	if r.isListening() {
		return nil
	}
	_, err := b.startFeed(ctx, b.replyQueue(), b.replyQueue(), fetching{prefetch: replyPrefetch}, func(_ context.Context, h *hold) error {
		e := b.unpack(&h.Delivery)
		if answer := r.take(e.correlation); answer != nil { // or it is late, or a repeat
			answer <- e.result()
		}
		return nil
	})
	if err == nil {
		r.mu.Lock()
		r.listening, r.waiting = true, map[string]chan transport.Result{}
		r.mu.Unlock()
	}
	return err
}

func (r *requests) take(correlation string) chan transport.Result {
	r.mu.Lock()
	defer r.mu.Unlock()
	answer := r.waiting[correlation]
	delete(r.waiting, correlation)
	return answer
}

func (s *sending) Outcome(ctx context.Context) (transport.Result, error) {
	b := s.broker
	defer b.requests.take(s.correlation)
	select {
	case result := <-s.answer:
		return result, nil
	case <-ctx.Done():
		return transport.Result{}, fmt.Errorf("%w: no answer to the %s came through %s: %w", sentinel.ErrOutcomeUnknown, s.Type, b.Name(), ctx.Err())
	case <-b.ctx.Done():
		return transport.Result{}, fmt.Errorf("%w: %w", sentinel.ErrOutcomeUnknown, b.errClosed())
	}
}

// result reads a reply.
func (e *envelope) result() transport.Result {
	switch ending := new(wire.Ending); {
	case decode(e.detail, ending) && ending.GetError() != nil:
		return transport.Result{Err: ending.GetError().Remote(ending.GetNode())}
	case e.failure != "":
		return transport.Result{Err: &transport.RemoteError{Text: e.failure}}
	case e.Type == typeOutcome:
		return transport.Result{}
	case e.Type == typeNil:
		return transport.Result{Reply: new(transport.Payload)}
	}
	return transport.Result{Reply: &e.Payload}
}

// asker is where the reply to a message goes.
type asker struct{ topic, correlation string }

func (e *envelope) asker() *asker { return &asker{e.replyTo, cmp.Or(e.correlation, e.ID())} }

// takesReplies reports whether a reply may go to a topic. Of the system's own, only those for replies do.
func (b *Broker) takesReplies(topic string) bool {
	return strings.HasPrefix(topic, b.prefix+".reply.") || b.checkTopics(topic) == nil
}

// reply tells a message's sender how it ended. A sender that has gone is no error.
func (b *Broker) reply(ctx context.Context, to *asker, result transport.Result) error {
	e := envelope{kind: kindReply, correlation: to.correlation}
	e.Type, e.GivenID = typeOutcome, e.correlation+"-reply"
	switch {
	case result.Err != nil:
		e.failure, e.detail = summary(result.Err.Text), encode(endingOf(result.Err, 0))
	case result.Reply != nil:
		e.Payload = *result.Reply
		e.Type = cmp.Or(e.Type, typeNil)
	}
	err := b.send(ctx, Queue{Topic: to.topic}, &e, false)
	if errors.Is(err, sentinel.ErrTooLarge) && result.Err == nil {
		return b.reply(ctx, to, transport.Result{Err: &transport.RemoteError{Node: b.host.Load().Node, Text: err.Error(), Code: transport.CodeTooLarge}})
	} else if errors.Is(err, ErrNotFound) || errors.Is(err, transport.ErrNoSubscriber) {
		return nil
	}
	return err
}

// endingOf cuts an error down to what a header can hold.
func endingOf(e *transport.RemoteError, attempts int) *wire.Ending {
	const maxText = 2 << 10
	short := *e
	short.Text = e.Text[:min(len(e.Text), maxText)]
	return &wire.Ending{Error: wire.ErrorOf(&short), Node: e.Node, Attempts: uint32(attempts)}
}

// summary returns the start of a text in a form that any header can hold.
func summary(text string) string {
	const maxText = 120
	plain := []byte(text[:min(len(text), maxText)])
	for i, c := range plain {
		if c < ' ' || c > '~' || c == '%' || c == ' ' && (i == 0 || i == len(plain)-1) {
			plain[i] = '?'
		}
	}
	return cmp.Or(string(plain), "?")
}

func encode(m proto.Message) string {
	data, _ := proto.Marshal(m) // it fails only for a node name that is not UTF-8, and then gives what it has
	return base64.RawURLEncoding.EncodeToString(data)
}

func decode(text string, into proto.Message) bool {
	data, err := base64.RawURLEncoding.DecodeString(text)
	return text != "" && err == nil && proto.Unmarshal(data, into) == nil
}

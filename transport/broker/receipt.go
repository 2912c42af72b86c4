package broker

import (
	"context"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
)

// give puts a message in the endpoint's mailbox, unless it is a request whose time has run out.
func (l *listener) give(ctx context.Context, h *hold, e *envelope) error {
	crashes := h.crashes(ctx, e)
	if h.acked != nil && (ctx.Err() != nil || h.isGone()) { // as it waited for its trial
		return ctx.Err()
	}
	m, r := &h.session.giving, &receipt{hold: h, typ: e.Type}
	*m = e.Message
	defer func() { *m = transport.Message{} }()
	m.Durable, m.Redelivered, m.Crashes, m.Accepted = true, h.Count > 1 || h.cameBefore, crashes, time.Now().Add(-h.waited())
	if e.replyTo != "" && (l.endpoint.Kind == transport.Handler || e.only != "") {
		r.asker = e.asker()
	}
	switch {
	case r.asker == nil:
		m.Want = transport.Nothing
	case e.kind == "": // another program's request
		m.Want, m.Retry = transport.AnyReply, transport.Retry{Attempts: 1}
	case e.Want != transport.Reply:
		m.Want = transport.Settlement // its sender may be long gone, so a failure is a dead letter too
	case h.hasExpired(e):
		return nil
	case e.left > 0:
		m.Deadline = m.Accepted.Add(e.left)
	}
	if r.asker == nil && h.acked == nil {
		return h.give(ctx, l, m, instant{r})
	}
	return h.give(ctx, l, m, r)
}

// receipt is one mailbox's part in a hold.
type receipt struct {
	hold  *hold
	typ   string
	asker *asker // nil if nobody wants to know the outcome
}

// instant is the receipt of a message whose settlement waits for nothing.
type instant struct{ *receipt }

func (instant) Instant() {}

// Settle acknowledges the message even if its reply cannot be sent: it has had its effect.
func (r *receipt) Settle(ctx context.Context, result transport.Result) (err error) {
	h := r.hold
	if r.asker != nil {
		err = h.session.feed.broker.reply(ctx, r.asker, result)
	}
	if h.pay(false); h.acked != nil && !h.session.feed.queue.Sole { // in an inbox, others may have it too
		select {
		case <-h.acked:
		case <-ctx.Done():
		}
	}
	if h.acked != nil {
		h.session.passTrial(ctx, h)
	}
	return err
}

// Defer leaves the wait to the mailbox, which keeps order. The session keeps the message meanwhile.
func (r *receipt) Defer(ctx context.Context, until time.Time, _ int) (bool, error) {
	h, s := r.hold, r.hold.session
	s.mu.Lock()
	if h.retryAt = until; !h.gone {
		s.room.noteRetry(&h.place)
		wait.Poke(s.changed)
	}
	s.mu.Unlock()
	if h.acked != nil {
		s.passTrial(ctx, h)
	}
	return false, nil
}

func (r *receipt) Release(context.Context) error {
	r.hold.pay(true)
	return nil
}

package mailbox

import (
	"fmt"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/supervisor"
)

// answer is how a message ends whose reply was deferred.
type answer struct {
	reply message.Reply
	err   error
}

// DeferReply sets aside the message of the handler that was given c, once that has succeeded, until give is called.
// Only the first call counts, and none once the message has ended in another way.
func (m *Mailbox[T]) DeferReply(c *message.Context) (give func(message.Reply, error), err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	a, err := m.wish("DeferReply", c, false)
	if err != nil {
		return nil, err
	}
	return func(reply message.Reply, err error) {
		m.mu.Lock()
		defer m.unlockAndAct()
		if a.place != nil {
			m.answer(a, answer{reply, err})
		} else if a.early == nil {
			a.early = &answer{reply, err}
		}
	}, nil
}

// answer ends a message that is aside. It may release the lock for a time.
// No policy sees a failure, since the actor has gone on and a retry would be out of order.
func (m *Mailbox[T]) answer(a *aside[T], given answer) {
	s := m.takeAside(a.ticket)
	t := s.ticket
	defer t.context.Cancel()
	t.phase, t.context, t.reply = running, nil, given.reply
	if t.isAbandoned(m.env.Clock) {
		m.record(&s, outcome{fate: failed, err: ErrExpired})
	} else {
		m.record(&s, m.outcomeOf(&s, supervisor.Decision{Err: given.err}))
	}
	m.hasChanged = true
}

func (m *Mailbox[T]) errUnanswered() error {
	return fmt.Errorf("%w: %w: %q ended before it gave the reply that it had deferred", sentinel.ErrOutcomeUnknown, sentinel.ErrStopped, m.name())
}

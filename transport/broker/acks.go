package broker

import (
	"context"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
)

// gatherAcks is how long an acknowledgement may wait for others, to share their write.
const gatherAcks = time.Millisecond

// queueAck is called with the lock held. An acknowledgement does not wait if its message
// is a suspect, or once those that wait take as much of the prefetch as is free.
func (s *session) queueAck(h *hold) {
	s.settled = append(s.settled, h)
	if !s.unhurried || h.acked != nil || len(s.settled) >= s.room.free() {
		wait.Poke(s.toAck)
	} else if len(s.settled) == 1 {
		s.ackTimer.Reset(gatherAcks)
	}
}

func (s *session) acknowledge() {
	for {
		select {
		case <-s.toAck:
		case <-s.ackTimer.C:
		case <-s.ctx.Done():
			return
		}
		// Not cancelled with the session, or a failure elsewhere would repeat these.
		ctx, cancel := context.WithTimeout(s.feed.ctx, s.feed.broker.deadline)
		err := s.flush(ctx)
		if cancel(); err != nil {
			s.fail(err)
		}
	}
}

// flush acknowledges what is settled, in one call.
func (s *session) flush(ctx context.Context) error {
	s.mu.Lock()
	batch := slices.DeleteFunc(s.settled, func(h *hold) bool { return h.gone })
	s.settled = nil
	s.mu.Unlock()
	if len(batch) == 0 {
		return nil
	}
	if err := s.consumer.Ack(ctx, tokensOf(batch)); err != nil {
		return err
	}
	// Its trials are about to be deleted, so a killer that came again would start afresh.
	if s.lazy != nil && slices.ContainsFunc(batch, func(h *hold) bool { return h.blame > suspectAfter }) {
		s.lazy.Commit(ctx)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, h := range batch {
		h.drop(true)
	}
	return nil
}

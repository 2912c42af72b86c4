package nats

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
)

// The server gives an ordered queue's messages to one consumer, which has the pin. But
// it may give a successor new messages before the old ones, and those in any order.
// So the successor gives out nothing until it has them all. From then on, a gap in the
// numbers of its deliveries shows that one has gone astray.
//
// Beyond pullBytes, the successor keeps only their places, and reads each again in its turn.

var (
	errGap      = errors.New("a message went astray, so the later ones must wait for it")
	errWithheld = errors.New("another consumer keeps messages that must come first")
)

// load reads a message from the stream if it is not in memory, and reports whether it still exists.
func (s *session) load(ctx context.Context, m *message) (bool, error) {
	if !m.unloaded {
		return true, nil
	}
	stored, err := s.get(ctx, s.stream.CachedInfo().Config.Name, map[string]any{"seq": m.place})
	if err != nil {
		return false, err
	}
	if stored == nil { // its last consumer's acknowledgement came late, or it was purged
		return false, s.Ack(ctx, []any{m})
	}
	m.Header, m.Data, m.unloaded = stored.Header, stored.Data, false
	return true, nil
}

// catchUp fetches every message that is not acknowledged, and puts them in order.
func (s *session) catchUp(ctx context.Context) error {
	pause, progress := s.Deadline/10, time.Now()
	for early := false; ; {
		info, err := s.info(ctx)
		if err != nil {
			return err
		}
		missing := info.NumAckPending - len(s.ahead)
		if missing <= 0 {
			slices.SortFunc(s.ahead, byPlace)
			s.caughtUp, s.serial = true, info.Delivered.Consumer
			return nil
		} else if time.Since(progress) > 3*s.Deadline {
			return errWithheld
		}
		if early { // the old ones are not due yet, and each try takes new ones in their place
			missing = 1
			if err := wait.For(ctx, pause); err != nil {
				return err
			}
		}
		had := len(s.ahead)
		for err = s.pull(min(missing, s.Prefetch), pause); err == nil && s.asked > 0; {
			err = s.await(ctx)
		}
		if err != nil {
			return err
		}
		early = false
		for _, m := range s.ahead[had:] {
			if early = m.place > info.Delivered.Stream; !early {
				progress = time.Now()
			}
		}
	}
}

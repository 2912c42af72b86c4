package broker

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
)

// A broker that is Uncounted says only that a message may have come before, and after a crash it may say
// so of a whole backlog. So before a session runs such repeats, it tells the roster which it holds. It takes
// that back before it gives them up, so only a crash leaves them there. A repeat that another node has left
// there has been through two ends, and is a suspect. A session that gets no repeats writes and reads nothing.

// repeatList is a session's entry in the roster.
type repeatList struct {
	turn   wait.Turn // to use these:
	held   []repeat
	serial string
}

type repeat struct {
	*hold
	name uint32
}

func (s *session) isUncounted() bool { return s.feed.broker.profile.Uncounted }

// noteRepeats finds the suspects among messages that have just come, and records the other repeats.
// It reports whether there were any of either. No mailbox has them yet.
func (s *session) noteRepeats(ctx context.Context, holds []*hold) bool {
	f := s.feed
	isReplies := f.queue.Temporary && f.queue.Sole // which no handler gets
	if !s.isUncounted() || isReplies || !slices.ContainsFunc(holds, func(h *hold) bool { return h.Count > 1 }) {
		return false
	}
	wasHeld, err := f.broker.roster.HeldByOthers(ctx, f.rosterQueue(), holds[0].at)
	var added []repeat
	for _, h := range holds {
		if h.Count <= 1 {
			continue
		}
		if name := h.delivery(h.Count); wasHeld(name) {
			h.suspect()
		} else {
			added = append(added, repeat{h, name})
		}
	}
	if err == nil {
		err = s.recordRepeats(ctx, added)
	}
	if err != nil && ctx.Err() == nil && !f.broker.lacksRoster(err) {
		f.log(slog.LevelWarn, "the roster was not told of messages that came again, so a crash would not count against them", "error", err)
	}
	return true
}

func (h *hold) suspect() {
	h.session.mu.Lock()
	defer h.session.mu.Unlock()
	if !h.gone {
		h.acked = make(chan struct{})
	}
}

// recordRepeats adds some to the session's entry, and takes out those that have gone.
func (s *session) recordRepeats(ctx context.Context, added []repeat) (err error) {
	list, r, q := &s.repeats, s.feed.broker.roster, s.feed.rosterQueue()
	if err := list.turn.Take(ctx); err != nil {
		return err
	}
	defer list.turn.Release()
	had := len(list.held)
	s.mu.Lock()
	list.held = slices.DeleteFunc(append(list.held, added...), func(one repeat) bool { return one.gone })
	s.mu.Unlock()
	if len(added) == 0 && len(list.held) == had && (had > 0 || list.serial == "") {
		return nil
	}
	names := make([]uint32, len(list.held))
	for i, one := range list.held {
		names[i] = one.name
	}
	list.serial, err = r.Hold(ctx, q, names, list.serial)
	return err
}

// gatherLimit is how long a session that is getting repeats may wait for more room.
const gatherLimit = time.Second

// gatherRoom lets many repeats share a write to the roster. Most of a prefetch is at work meanwhile.
func (s *session) gatherRoom(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, gatherLimit)
	defer cancel()
	wait.Until(ctx, &s.mu, s.changed, func() bool { return s.room.free() >= s.room.prefetch/4 })
}

// disown takes what the session no longer holds out of the roster. It is called before another consumer can get that.
func (s *session) disown(ctx context.Context) {
	if !s.isUncounted() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, closeLimit/2) // the rest is for giving them back
	defer cancel()
	s.passTrial(ctx, nil)
	if err := s.recordRepeats(ctx, nil); err != nil && !s.feed.broker.lacksRoster(err) {
		s.feed.log(slog.LevelWarn, "the roster was not told of messages that go back, so they may run one at a time", "error", err)
	}
}

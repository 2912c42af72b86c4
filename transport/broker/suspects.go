package broker

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"
)

// A broker counts deliveries, and not crashes. It counts them for all that a consumer had
// fetched, and most count a message that a clean stop gives back. So a message that has
// come often is only a suspect. It runs alone, and is acknowledged before the next starts.
//
// A session that ends cleanly tells the roster which deliveries it gives back, and the next
// delivery of each is no suspect. A crash tells nothing, so the one after that is.
//
// The first of a run of suspects is also on trial: the roster has an entry for it while it
// runs, which only a crash leaves behind. Those entries are what it is blamed for.
//
// Where the broker is Uncounted, repeats.go finds the suspects and docket.go tries them.
const (
	suspectAfter = 2 // deliveries
	suspectGap   = 10 * time.Second
)

// digest identifies the message in its queue.
func (h *hold) digest(e *envelope) *xxhash.Digest {
	digest := xxhash.New()
	_, _ = digest.WriteString(h.session.feed.queue.String() + e.ID()) // it cannot fail
	_, _ = digest.Write(h.Body)
	return digest
}

// delivery identifies the message's delivery with that count.
func (h *hold) delivery(count int) uint32 {
	e, _ := h.session.feed.broker.read(&h.Delivery)
	digest := h.digest(&e)
	_, _ = digest.WriteString(strconv.Itoa(count))
	return uint32(digest.Sum64()) //nolint:gosec // half is enough, and keeps the entry small
}

// excuse clears a suspect whose last delivery ended cleanly. It is called in the session's turn, before any mailbox has it.
func (h *hold) excuse(ctx context.Context) {
	s := h.session
	if h.acked == nil || !s.feed.broker.profile.Features.CountsCrashes || s.isUncounted() {
		return
	}
	if s.returns.Has(ctx, s.feed.broker.roster, s.feed.rosterQueue(), h.delivery(h.Count-1), h.at) {
		s.mu.Lock()
		defer s.mu.Unlock()
		h.acked = nil
	}
}

// vouchFor keeps the messages that a session gives back from becoming suspects by that. Those that are suspects stay so.
func (s *session) vouchFor(ctx context.Context, left []*hold) {
	if s.isUncounted() {
		s.disown(ctx)
		return
	}
	f, cause := s.feed, context.Cause(s.ctx)
	if isClean := errors.Is(cause, errGivenBack) || f.ctx.Err() != nil; !isClean || f.queue.Temporary || !f.broker.profile.Features.CountsCrashes {
		return
	}
	var deliveries []uint32
	for _, h := range left {
		if h.Count >= suspectAfter && h.acked == nil && len(deliveries) < maxHeld {
			deliveries = append(deliveries, h.delivery(h.Count))
		}
	}
	if len(deliveries) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, closeLimit/2) // the rest is for giving them back
	defer cancel()
	if err := f.broker.roster.Return(ctx, f.rosterQueue(), deliveries); err != nil && !f.broker.lacksRoster(err) {
		f.log(slog.LevelWarn, "the roster was not told of messages that go back, so they may run one at a time", "error", err)
	}
}

// crashes returns how many deaths the message is blamed for. It is called in the session's turn.
func (h *hold) crashes(ctx context.Context, e *envelope) int {
	if h.acked == nil || h.blame > 0 {
		return h.blame
	}
	s := h.session
	if s.isUncounted() {
		h.blame = suspectAfter + h.standTrial(ctx)
		return h.blame
	}
	b, isFirst := s.feed.broker, h.at.Sub(s.lastSuspect) > suspectGap
	h.blame, s.lastSuspect = 1, time.Now()
	if !isFirst || !b.profile.Features.CountsCrashes {
		return h.blame
	}
	deaths, err := h.try(ctx, e)
	h.blame = min(h.Count-1, suspectAfter+deaths)
	if b.lacksRoster(err) {
		h.blame = h.Count - 1
	}
	return h.blame
}

// try puts the message on trial until it has gone, and returns how many of its earlier trials ended in a death.
func (h *hold) try(ctx context.Context, e *envelope) (deaths int, err error) {
	s := h.session
	deaths, end, err := s.feed.broker.roster.Try(ctx, strconv.FormatUint(h.digest(e).Sum64(), 36))
	s.mu.Lock()
	defer s.mu.Unlock()
	h.endTrial = end
	if h.gone {
		end(false)
	}
	return deaths, err
}

package broker

import (
	"context"
	"fmt"
	"strconv"

	"github.com/google/uuid"
)

// No driver can say that a queue is empty, and a broker keeps order only within a key. So the
// messages of an ordered side queue have one of a few keys, its tracks, and a fence goes down each
// track in turn. Once it has passed the last, all that was copied before it was sent is settled.
const (
	tracks = 16

	fenceType   = "application/vnd.mailroom.fence"
	fenceFormat = "%s %d"
)

// fence ends a diversion. A second one for the same does no harm.
type fence struct {
	diversion string // its serial
	track     uint64
}

func trackKey(n uint64) string { return strconv.FormatUint(n%tracks, 10) }

func (b *Broker) sendFence(ctx context.Context, side Queue, f fence) error {
	out := Outgoing{To: side, ID: uuid.NewString(), Key: trackKey(f.track), Record: Record{ContentType: fenceType, Body: fmt.Appendf(nil, fenceFormat, f.diversion, f.track)}}
	return b.persist(ctx, side, true, func(ctx context.Context) error { return b.driver.Send(ctx, out) })
}

// fenceOldest sends a fence for the queue's oldest diversion, in case its writer did not.
func (s *session) fenceOldest(ctx context.Context) (err error) {
	f := s.feed
	if serial := f.broker.roster.Latest().OldestDiversion(f.rosterQueue()); serial != "" && serial != s.fenced {
		if err = f.broker.sendFence(ctx, f.orderedSide, fence{diversion: serial}); err == nil {
			s.fenced = serial
		}
	}
	return err
}

// asFence reports whether the message is one.
func (h *hold) asFence() (f fence, ok bool) {
	if h.ContentType != fenceType || !h.session.feed.isSide() {
		return f, false
	}
	_, err := fmt.Sscanf(string(h.Body), fenceFormat, &f.diversion, &f.track)
	return f, err == nil
}

// passFence is a fence's try.
func (h *hold) passFence(ctx context.Context, f fence) error {
	side := h.session.feed
	if h.awaits(f.diversion) {
		return errFenced
	} else if f.track++; f.track < tracks {
		return unsure(side.broker.sendFence(ctx, side.source, f))
	}
	return unsure(side.broker.roster.EndDiversion(ctx, f.diversion))
}

// awaits reports whether the session has a message of a diversion, or may have given one back with h.
func (h *hold) awaits(diversion string) bool {
	s := h.session
	s.mu.Lock()
	defer s.mu.Unlock()
	for other := range s.holds {
		if other.diversion == diversion {
			return true
		}
	}
	return h.gone
}

package broker

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/transport/internal/roster"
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
	isScout   bool   // see scout.go
	held      []byte // the hashes of the lanes that a scout has found unsettled
}

func trackKey(n uint64) string { return strconv.FormatUint(n%tracks, 10) }

func (b *Broker) sendFence(ctx context.Context, side Queue, f fence) error {
	out := Outgoing{To: side, ID: uuid.NewString(), Key: trackKey(f.track), Record: Record{ContentType: fenceType, Body: fmt.Appendf(nil, fenceFormat, f.diversion, f.track)}}
	if f.isScout {
		out.Body = append(append(out.Body, '\n'), f.held...)
	}
	return b.persist(ctx, side, true, func(ctx context.Context) error { return b.driver.Send(ctx, out) })
}

// fenceOverdue sends fences in case their writers did not: for the queue's oldest
// diversion, and for the others too if messages may be waiting for them.
func (s *session) fenceOverdue(ctx context.Context) error {
	f := s.feed
	if !f.canDivert() {
		return nil
	}
	overdue := f.broker.roster.Latest().OverdueDiversions(f.rosterQueue())
	s.turn.Lock()
	if s.waiting.divertible.count == 0 {
		overdue = overdue[:min(len(overdue), 1)]
	}
	s.turn.Unlock()
	for _, serial := range overdue {
		if slices.Contains(s.fenced, serial) {
			continue
		} else if err := f.broker.sendFence(ctx, f.chain.next, fence{diversion: serial}); err != nil {
			return err
		}
		s.fenced = append(s.fenced[max(len(s.fenced)-roster.MaxDiversions+1, 0):], serial)
	}
	return nil
}

// asFence reports whether the message is one.
func (h *hold) asFence() (f fence, ok bool) {
	if h.ContentType != fenceType || !h.session.feed.isSide() {
		return f, false
	}
	line, held, isScout := bytes.Cut(h.Body, []byte("\n"))
	f.held, f.isScout = held, isScout
	_, err := fmt.Sscanf(string(line), fenceFormat, &f.diversion, &f.track)
	return f, err == nil
}

// passFence is a fence's try.
func (h *hold) passFence(ctx context.Context, f fence) error {
	side := h.session.feed
	if f.isScout {
		return h.passScout(ctx, f)
	} else if awaits, isSpare := h.awaits(f.diversion); isSpare {
		return nil
	} else if awaits {
		h.sendScout(ctx, f.diversion)
		return errFenced
	} else if f.track++; f.track < tracks {
		return unsure(side.broker.sendFence(ctx, side.source, f))
	}
	return unsure(side.broker.roster.EndDiversion(ctx, f.diversion))
}

// awaits reports whether the session has a message of a diversion, or may have given one back with h.
// h is spare if the session has the same fence from before.
func (h *hold) awaits(diversion string) (awaits, isSpare bool) {
	s := h.session
	s.mu.Lock()
	defer s.mu.Unlock()
	for other := range s.holds {
		awaits = awaits || other.diversion == diversion
		isSpare = isSpare || other.serial < h.serial && other.ContentType == fenceType && bytes.Equal(other.Body, h.Body)
	}
	return awaits || h.gone, isSpare
}

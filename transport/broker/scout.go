package broker

import (
	"context"
	"encoding/binary"
	"time"
)

// A fence may wait for long, for a type whose build has not come back or for a stuck key. The other
// keys of its diversion must not wait with it. So it sends a scout: a fence that waits for
// nothing, and notes the lanes that are unsettled on each track. The diversion is narrowed to those.

// scouting is a fence's last look at its diversion. The session's turn guards it.
type scouting struct {
	after time.Duration // the fence's arrival
	lanes int           // that the session held
}

// heldLanes returns the hashes of the diversion's lanes of which the session has messages, and whether it still has h.
func (h *hold) heldLanes(diversion string) (lanes map[uint64]bool, isHeld bool) {
	s, lanes := h.session, map[uint64]bool{}
	s.mu.Lock()
	defer s.mu.Unlock()
	for other := range s.holds {
		if other.diversion == diversion {
			lanes[other.laneHash] = true
		}
	}
	return lanes, !h.gone
}

// sendScout sends one for a fence that waits, if that could free a key. It does so at most once in a deadline,
// and ever more rarely while nothing changes here, since other consumers may have the rest.
func (h *hold) sendScout(ctx context.Context, diversion string) {
	side, waited := h.session.feed, time.Since(h.at)
	if waited-h.scouted.after < side.broker.deadline {
		return
	}
	lanes, _ := h.heldLanes(diversion)
	if len(lanes) == h.scouted.lanes && waited < 2*h.scouted.after || !side.broker.roster.Latest().CanNarrow(diversion, lanes) {
		return
	}
	h.scouted = scouting{waited, len(lanes)}
	_ = side.broker.sendFence(ctx, side.source, fence{diversion: diversion, isScout: true}) // or a later one will do
}

// passScout is a scout's try.
func (h *hold) passScout(ctx context.Context, f fence) error {
	const hashSize = 8
	side := h.session.feed
	lanes, isHeld := h.heldLanes(f.diversion)
	if !isHeld {
		return errFenced
	}
	held := append([]byte(nil), f.held...)
	for hash := range lanes {
		if hash%tracks == f.track {
			held = binary.BigEndian.AppendUint64(held, hash)
		}
	}
	if f.held, f.track = held, f.track+1; f.track < tracks {
		return unsure(side.broker.sendFence(ctx, side.source, f))
	}
	for clear(lanes); len(held) >= hashSize; held = held[hashSize:] {
		lanes[binary.BigEndian.Uint64(held)] = true
	}
	return unsure(side.broker.roster.Narrow(ctx, f.diversion, lanes))
}

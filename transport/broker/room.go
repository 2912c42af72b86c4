package broker

import (
	"fmt"

	"github.com/mailroom/mailroom/internal/sentinel"
)

// What a session may hold unacknowledged, however many of its messages are stuck.
const (
	maxHeld      = 10_000 // or its prefetch, if that is more
	maxHeldBytes = 64 << 20
)

// room decides how many more messages a session may fetch. The prefetch counts only
// those that can be expected to run soon, so that stuck ones do not shut out the rest.
// The session's lock guards it.
type room struct {
	fetching
	held, counted, bytes int
	keys                 map[string]*keyShare

	isGiving bool // the pump is putting a message in a mailbox, and waits if that is full
	hasMoved bool // a message has come or gone since the last look
}

// place is a message's part of the room.
type place struct {
	size      int
	uncounted bool
	share     *keyShare // if it has a key, and is in a mailbox
}

// keyShare is the messages of one key. The oldest are the ones that are not counted.
type keyShare struct {
	key           string
	held, counted int
	isStuck       bool // until one of them goes
	hasMoved      bool // since the last look
}

func (r *room) limit() int { return max(r.prefetch, maxHeld) }

func (r *room) isFull() bool { return r.held >= r.limit() || r.bytes >= maxHeldBytes }

func (r *room) free() int {
	if r.isFull() {
		return 0
	}
	return min(r.prefetch-r.counted, r.limit()-r.held)
}

func (r *room) add(p *place) {
	r.hasMoved = true
	r.held++
	r.counted++
	r.bytes += p.size
}

// addToKey notes that a message has gone to a mailbox, where it may wait behind its key.
func (r *room) addToKey(p *place, key string) {
	if key == "" || p.share != nil || r.isStrict {
		return
	}
	share := r.keys[key]
	if share == nil {
		share = &keyShare{key: key, hasMoved: true}
		r.keys[key] = share
	}
	if share.isStuck {
		r.uncount(p)
	}
	p.share = share
	share.held++
	if !p.uncounted {
		share.counted++
	}
}

func (r *room) remove(p *place) {
	r.hasMoved = true
	r.held--
	r.bytes -= p.size
	share := p.share
	if share == nil {
		r.uncount(p)
		return
	}
	share.held--
	share.isStuck, share.hasMoved = false, true
	r.countAtMost(share, share.held)
	if share.held == 0 {
		delete(r.keys, share.key)
	}
}

// uncount leaves a message out of the prefetch, unless its key decides that.
func (r *room) uncount(p *place) {
	if p.share == nil && !p.uncounted {
		p.uncounted = true
		r.counted--
	}
}

func (r *room) countAtMost(share *keyShare, n int) {
	if share.counted > n {
		r.counted -= share.counted - n
		share.counted = n
	}
}

// noteRetry leaves out a message that waits for a retry, and those behind it in its key.
func (r *room) noteRetry(p *place) {
	switch {
	case r.isStrict:
	case p.share == nil:
		r.uncount(p)
	default:
		p.share.isStuck = true
		r.countAtMost(p.share, 0)
	}
}

// noteStillKeys finds the keys that have not moved since its last call, such as one that is
// parked. Each still counts once, since the cause may be a mailbox that runs no key at all.
func (r *room) noteStillKeys() {
	for _, share := range r.keys {
		if !share.hasMoved {
			share.isStuck = true
			r.countAtMost(share, 1)
		}
		share.hasMoved = false
	}
}

// noteStop reports whether stuck messages have taken all the room, the driver's or the mailbox's, since its last call.
func (r *room) noteStop(isDriverFull bool) bool {
	isStill := !r.hasMoved
	r.hasMoved = false
	return isStill && r.held > r.counted && (r.free() <= 0 || r.isGiving || isDriverFull)
}

func (s *session) isFull() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.room.isFull()
}

// stoppedError is what Health says of such a queue. It matches ErrWaiting, since to take the node out of service would not help.
type stoppedError struct{ queue Queue }

func (e stoppedError) Error() string {
	return fmt.Sprintf("%v: all of %s waits, since its consumer or mailbox is full of messages that are stuck; it goes on once their handler succeeds or gives them up",
		sentinel.ErrMailboxFull, e.queue)
}

func (stoppedError) Unwrap() []error { return []error{sentinel.ErrMailboxFull, sentinel.ErrWaiting} }

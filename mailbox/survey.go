package mailbox

import (
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
)

// Cause is what keeps a mailbox's messages from starting. The Owner gives the first four, as State.Held.
type Cause uint8

// The causes. The zero value is none.
const (
	Paused Cause = iota + 1
	Unhealthy
	Restarting
	Stopping
	ParkedKey
	Retrying
	RateLimited
	BusyWorkers
	FillingBatch
	Delaying
	RunningKey
)

// Survey is what an operator wants to know of a mailbox.
type Survey struct {
	Ledger                          Ledger
	Running, Parked, Later, Senders int
	Oldest                          time.Duration // the age of the oldest message that is due, since a Survey first saw it

	Cause Cause         // if messages are waiting
	Key   string        // that a retry, a park or a running message holds
	For   time.Duration // until the wait ends by itself, if it will
}

// census is what a visit to every message finds.
type census struct {
	oldest            uint64 // the sequence number of the first that is unfinished, or 0
	inHandlers        int
	retrying, delayed int
	retryAt           clock.Time
	retryKey          string
	parkedKey         string
	parkHolds         bool
	runningKey        string // of the running message that another has waited behind for longest
}

func (c *census) see(seq uint64) {
	if c.oldest == 0 || seq < c.oldest {
		c.oldest = seq
	}
}

// Survey visits the messages that wait.
func (m *Mailbox[T]) Survey() Survey {
	m.mu.Lock()
	defer m.mu.Unlock()
	pending := m.pending()
	s := Survey{Ledger: m.ledger, Running: len(m.handlers()), Senders: len(m.waitingSenders())}
	s.Ledger.Pending = pending
	if pending == 0 && m.more == nil {
		return s
	}
	x, now, c := m.extras(), m.env.Clock.Now(), m.takeCensus()
	s.Parked, s.Later, s.Oldest = len(x.parks), x.nScheduled, x.sightings.age(now, c.oldest, m.seq)

	until, canStart := clock.Never, m.countReady() > 0 && m.lineHolds == 0
	isThrottled := false
	for i := range x.windows {
		isThrottled = isThrottled || x.windows[i].Free(now) == 0
	}
	switch {
	case int(m.size) <= max(c.inHandlers, s.Running):
	case m.state.Held != 0:
		s.Cause = m.state.Held
	case canStart && isThrottled:
		s.Cause, until = RateLimited, m.nextStart(true)
	case canStart && s.Running >= int(m.maxWorkers):
		s.Cause = BusyWorkers
	case c.parkHolds:
		s.Cause, s.Key = ParkedKey, c.parkedKey
	case c.retrying > 0:
		s.Cause, s.Key, until = Retrying, c.retryKey, c.retryAt
	case len(x.limited) > 0:
		s.Cause, until = RateLimited, m.nextUnlimited()
	case m.countReady() > 0 && m.config.BatchSize > 0:
		s.Cause, until = FillingBatch, m.nextStart(false)
	case c.delayed > 0:
		s.Cause, until = Delaying, m.heldUntil()
	case m.countReady() == 0 && c.runningKey != "":
		s.Cause, s.Key = RunningKey, c.runningKey
	}
	if until != clock.Never && until > now {
		s.For = time.Duration(until - now)
	}
	return s
}

func (m *Mailbox[T]) takeCensus() census {
	x, c := m.more, census{retryAt: clock.Never}
	see := func(s *slot[T]) {
		if !s.isRemoved() {
			c.see(s.rank.seq())
		}
	}
	if m.config.isSerial() && m.config.Levels == 1 && m.ready.line.length > 0 && x.removedReady == 0 {
		see(m.ready.peek()) // the others came after it
	} else {
		m.ready.each(see)
	}
	for _, waiting := range x.limited {
		see(&waiting.slot)
	}
	x.held.each(func(s *slot[T]) {
		see(s)
		switch {
		case s.isRemoved():
		case s.ticket == nil || s.ticket.phase == delayed:
			c.delayed++
		default:
			c.retrying++
			if s.at < c.retryAt {
				c.retryAt, c.retryKey = s.at, m.undelivered(s, nil).Key
			}
		}
	})
	var longest uint64
	for w := m.workers; w != nil; w = w.next {
		c.inHandlers += len(w.taken)
		for _, s := range w.taken {
			c.see(s.rank.seq())
			if l := s.lane; l != nil && l.waiting > 0 && (longest == 0 || m.firstBehind(l).rank.seq() < longest) {
				longest, c.runningKey = m.firstBehind(l).rank.seq(), l.Name
			}
		}
	}
	c.parkHolds = m.lineHolds > 0 && len(x.parks) > 0
	for _, p := range x.parks {
		if l := p.place.lane; l != nil && l.waiting > 0 {
			c.see(m.firstBehind(l).rank.seq())
			c.parkHolds, c.parkedKey = true, max(c.parkedKey, l.Name) // the same one each time
		}
	}
	return c
}

// sightings is when a mailbox's messages were first seen, so that a send need not read the clock.
type sightings []sighting

type sighting struct {
	upTo uint64 // the sequence number of the newest message then
	at   clock.Time
}

const maxSightings = 64

func (list *sightings) age(now clock.Time, oldest, newest uint64) time.Duration {
	s := slices.DeleteFunc(*list, func(s sighting) bool { return oldest == 0 || s.upTo < oldest })
	if len(s) >= maxSightings { // join the closest two
		closest := 1
		for i := range s[1:] {
			if s[i+1].at-s[i].at < s[closest].at-s[closest-1].at {
				closest = i + 1
			}
		}
		s[closest-1].upTo = s[closest].upTo
		s = slices.Delete(s, closest, closest+1)
	}
	if oldest != 0 && (len(s) == 0 || s[len(s)-1].upTo < newest) {
		s = append(s, sighting{newest, now})
	}
	*list = s
	if len(s) == 0 {
		return 0
	}
	return time.Duration(now - s[0].at)
}

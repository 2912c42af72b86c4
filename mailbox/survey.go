package mailbox

import (
	"cmp"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/rate"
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
	NoSlot // under a limit, by key or shared, on what runs together
	Debouncing
	InStash
	Unanswered
)

// Survey is what an operator wants to know of a mailbox.
type Survey struct {
	Ledger                          Ledger
	Running, Parked, Later, Senders int
	Stashed, Unanswered             int
	Oldest                          time.Duration // the age of the oldest message that is due, since a Survey first saw it

	Cause Cause         // if messages are waiting
	Key   string        // that a retry, a park, a limit or a running message holds
	Limit string        // that they wait for
	For   time.Duration // until the wait ends by itself, if it will
}

// census is what a visit to every message finds.
type census struct {
	oldest            uint64 // the sequence number of the first that is unfinished, or 0
	inHandlers        int
	retrying, delayed int
	debouncing        int
	heldAt            *flowKey // the key that most messages wait for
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
	if x.asides != nil {
		s.Stashed, s.Unanswered = x.asides.stashed, x.asides.unanswered
	}

	until, canStart := clock.Never, m.countReady() > 0 && m.lineHolds == 0
	throttle := slices.IndexFunc(x.windows, func(w rate.Window) bool { return w.Free(now) == 0 })
	switch {
	case int(m.size) <= max(c.inHandlers, s.Running):
	case m.state.Held != 0:
		s.Cause = m.state.Held
	case canStart && throttle >= 0:
		s.Cause, until = RateLimited, m.nextStart(true)
		s.Limit = Quota{N: x.windows[throttle].N, Per: x.windows[throttle].Per}.String()
	case canStart && s.Running >= int(m.maxWorkers):
		s.Cause = BusyWorkers
	case c.parkHolds:
		s.Cause, s.Key = ParkedKey, c.parkedKey
	case c.heldAt != nil:
		until = describeHeld(&s, c.heldAt, now)
	case c.retrying > 0:
		s.Cause, s.Key, until = Retrying, c.retryKey, c.retryAt
	case len(x.limited) > 0:
		s.Cause, until = RateLimited, m.nextUnlimited()
	case m.countReady() > 0 && m.config.BatchSize > 0:
		s.Cause, until = FillingBatch, m.nextStart(false)
	case c.debouncing > 0:
		s.Cause, until = Debouncing, m.heldUntil()
	case c.delayed > 0:
		s.Cause, until = Delaying, m.heldUntil()
	case m.countReady() == 0 && c.runningKey != "":
		s.Cause, s.Key = RunningKey, c.runningKey
	case m.countReady() == 0 && s.Stashed > 0:
		s.Cause = InStash
	case m.countReady() == 0 && s.Unanswered > 0:
		s.Cause = Unanswered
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
	if m.config.isSerial() && m.config.Levels == 1 && m.ready.line.length > 0 && x.removedReady == 0 && !m.hasFlows {
		see(m.ready.peek()) // the others came after it
	} else {
		m.eachReady(see)
	}
	if m.hasFlows {
		for key := range x.flows.heldKeys {
			turnsOf[T](key.Data.held).each(see)
			if h := key.Data.held; h.waiting > 0 && !h.waitsOnward() && (c.heldAt == nil || isMoreWaitedFor(key, c.heldAt)) {
				c.heldAt = key
			}
		}
	}
	if x.asides != nil {
		for _, a := range x.asides.byTicket {
			see(&a.slot)
		}
	}
	for _, waiting := range x.limited {
		see(&waiting.slot)
	}
	x.held.each(func(s *slot[T]) {
		see(s)
		switch {
		case s.isRemoved():
		case m.hasFlows && s.ticket.flow.burst != nil:
			c.debouncing++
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

// isMoreWaitedFor breaks a tie in the same way each time.
func isMoreWaitedFor(a, b *flowKey) bool {
	return cmp.Or(cmp.Compare(a.Data.held.waiting, b.Data.held.waiting), cmp.Compare(a.Name, b.Name)) > 0
}

// describeHeld returns when the key next has a permit.
func describeHeld(s *Survey, key *flowKey, now clock.Time) clock.Time {
	rule := key.Data.held.rule
	if s.Cause, s.Limit = NoSlot, rule.String(); key.IsRate() {
		s.Cause = RateLimited
	}
	if rule.hasKeys {
		s.Key = key.Name
	}
	return key.NextFree(now)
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

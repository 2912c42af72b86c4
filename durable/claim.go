package durable

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// claim is one source's look at its queue, in one round.
type claim struct {
	source       *source
	intake       *intake
	stay         *transport.Lease // of its home
	room         int
	isIdle       bool // its source holds nothing
	isHungry     bool // its queue may have had ready rows before the round
	isCareful    bool // it looks at what is there before it takes any
	hasLooked    bool
	hasSuspects  bool
	hasMarks     bool
	isUnfinished bool // there may be more
	holds        []*hold
	bytes        int
}

const (
	anySuspect = `EXISTS (SELECT 1 FROM @messages WHERE queue = ? AND state = 5)`
	anyMarked  = `EXISTS (SELECT 1 FROM @messages WHERE queue = ? AND state = 4 AND priority < 0)`
	nextReady  = `state = 4 AND priority > 0`
)

// claim leases ready rows. A suspect goes first and alone, so that if it kills the process again, no other
// message is blamed. Those that were set aside go next. Either is rare, so unless the last look found
// one, it waits for no answer, and takes nothing if there is.
func (t *txn) claim(c *claim) {
	queue := c.source.queue
	c.hasLooked = true
	t.ask(`SELECT `+anySuspect+`, `+anyMarked, []any{queue, queue}, func(scan scanner) { scan(&c.hasSuspects, &c.hasMarks) })
	if !c.isCareful {
		t.lease(c, c.room, nextReady+` AND NOT `+anySuspect+` AND NOT `+anyMarked, queue, queue)
		return
	}
	t.flush()
	switch {
	case c.hasSuspects && !c.isIdle: // drop will look again
		return
	case c.hasSuspects:
		c.room = 1
		t.lease(c, 1, `state = 5`)
	default:
		if c.hasMarks && c.intake != nil {
			for _, mark := range t.ownMarks(queue, c.intake) {
				t.lease(c, c.room-len(c.holds), `state = 4 AND priority BETWEEN ? AND ?`, mark, mark) // a range, so that it reads the index of ready rows
				t.flush()
			}
		}
		t.lease(c, c.room-len(c.holds), nextReady)
	}
	if c.intake != nil {
		t.flush()
		c.isUnfinished = c.isFull()
		c.holds = t.setAside(queue, c.intake, c.holds)
	}
}

func (c *claim) isFull() bool { return len(c.holds) >= c.room || c.bytes >= maxBatchBytes }

// lease takes up to so many rows. It stops at a batch's worth of bytes, so that a run of large bodies does not all come into memory.
func (t *txn) lease(c *claim, limit int, which string, args ...any) {
	order := `priority, seq`
	if c.hasSuspects {
		order = `seq`
	}
	lease := 1 + rand.Int64N(1<<62)
	picked := `SELECT seq FROM (SELECT seq, sum(size) OVER (ORDER BY ` + order + `) - size AS ahead FROM (
		SELECT seq, priority, coalesce(length(body), 0) AS size FROM @messages WHERE queue = ? AND ` + which + ` ORDER BY ` + order + ` LIMIT ? {skip locked}
		) AS locked) AS sized WHERE ahead < ?`
	t.ask(`UPDATE @messages SET state = 2, lease = ?, due = {now} + ? WHERE seq `+t.among(picked)+`
		RETURNING seq, priority, line, ticket, created, {now}, attempts, crashes, envelope, body`,
		slices.Concat([]any{lease, t.store.lease.Microseconds(), c.source.queue}, args, []any{limit, maxBatchBytes - c.bytes}), func(scan scanner) {
			h := &hold{source: c.source, fence: fence{lease: lease}, suspect: c.hasSuspects && c.isCareful}
			var created, now micros
			scan(&h.seq, &h.priority, &h.line, &h.ticket, &created, &now, &h.attempts, &h.crashes, &h.envelope, &h.body)
			h.accepted = c.source.clock.localTime(created, now)
			c.holds, c.bytes = append(c.holds, h), c.bytes+len(h.body)
		})
}

// storeClock turns the store's times into this process's. Each reading is late by its own delay, so
// one serves for a while: otherwise the rows of two claims could swap as they wait out a mailbox's Delay.
type storeClock struct {
	there micros
	here  time.Time

	latest     micros // that it has turned, and what that became
	latestHere time.Time
}

func (c *storeClock) localTime(t, now micros) time.Time {
	const tolerance = 100 * time.Millisecond
	convert := func(t micros) time.Time { return c.here.Add(time.Duration(t-c.there) * time.Microsecond) }
	if c.here.IsZero() || time.Since(convert(now)).Abs() > tolerance {
		c.there, c.here = now, time.Now()
	}
	local := convert(t)
	if t >= c.latest {
		if local.Before(c.latestHere) { // by a new reading
			local = c.latestHere
		}
		c.latest, c.latestHere = t, local
	}
	return local
}

// conclude gives the source what was claimed, once that is committed. It needs the keeper's lock.
func (c *claim) conclude(validUntil time.Time) {
	s := c.source
	if !c.hasLooked {
		return
	}
	s.isCareful = c.hasSuspects || c.hasMarks
	s.maybe = s.maybe || c.isUnfinished || c.isFull() || s.isCareful && !c.isCareful
	slices.SortFunc(c.holds, func(a, b *hold) int { return cmp.Or(cmp.Compare(a.priority, b.priority), cmp.Compare(a.seq, b.seq)) })
	for _, h := range c.holds {
		h.validUntil, h.stay = validUntil, c.stay
		if !c.isCareful && c.intake != nil && c.intake.lacks(h.decode().GetEnvelope().GetType()) {
			s.isCareful = true // so that it is set aside next time
			s.giveBack(h)
		} else {
			s.add(h)
		}
	}
}

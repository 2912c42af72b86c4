package durable

import (
	"database/sql"
	"slices"
	"time"
)

// claim is one source's part in one round: it leases ready rows and the next of its lines, and reads what has come.
// It has a copy of what it needs of the source, since a transaction runs without the keeper's lock.
type claim struct {
	source    *source
	intake    *intake
	queues    []string
	own       []string // those of them whose ready rows it takes
	shards    shardSet
	fronts    fronts
	cause     cause
	room      int
	isIdle    bool // its source holds nothing
	isCareful bool // it looks at what is there before it takes any
	isPeeking bool // it goes on with a peek, where it would begin one only in a round that is needed anyway
	firsts    []lineRow
	isLoaded  []int64 // see [source.alreadyLoaded]
	scan      *scan   // nil if it has no shards
	turns     *turns  // nil if it has no flows

	// What came of it:
	holds        []*hold
	bytes        int
	hasLeased    bool
	hasLooked    bool // for ready rows
	hasScanned   bool
	hasSuspects  bool
	hasSetAside  bool
	setAsideKeys []int64 // whose lines it has blocked
	movedFronts  fronts
}

// newClaim needs the keeper's lock.
func newClaim(s *source, room int, isIdle bool) *claim {
	c := &claim{source: s, intake: s.intake, queues: s.queues, own: s.ownQueues(), shards: s.serving, fronts: s.fronts, cause: s.mayHave, room: room, isIdle: isIdle}
	c.isCareful = s.isCareful || s.hasSuspects || s.keeper.store.dialect.OneWriter // with which an answer costs nothing
	s.mayHave = 0                                                                  // or what a side writer adds meanwhile would be forgotten
	if fs := s.flows; fs != nil {
		if c.cause&readyRows != 0 {
			fs.wake()
		}
		c.turns, c.firsts = fs.take(s.lines, s.allowance())
		c.room = c.turns.total + c.turns.fresh
	} else if c.shards != 0 && !s.hasSuspects {
		c.firsts = s.lines.take(room)
	}
	if c.shards != 0 {
		if s.set != nil {
			c.isLoaded = s.alreadyLoaded(c.firsts)
		}
		c.scan = newScan(s.lines, c.roomForNew() > 0 && !s.hasSuspects)
		c.scan.peek = newPeek(s.lines, c.own)
		c.isPeeking = s.lines.isPeeking()
	}
	return c
}

// roomForNew returns how many rows it takes that its source does not know of yet.
func (c *claim) roomForNew() int {
	if c.turns != nil {
		return c.turns.fresh
	}
	return c.room - len(c.firsts)
}

// needsLook reports whether it looks for ready rows. Flows are looked for even with no room, since a new one is given some.
func (c *claim) needsLook() bool {
	if ts := c.turns; ts != nil {
		return c.cause&readyRows != 0 || len(ts.asks) > 0 || ts.maySearch && (ts.toSearch != nil || c.cause&lostFlows != 0)
	}
	return c.room > 0 && c.cause&readyRows != 0
}

// isNeeded reports whether it is worth a round of its own.
func (c *claim) isNeeded() bool {
	return len(c.firsts) > 0 || c.needsLook() || c.needsScan() || c.isPeeking
}

func (c *claim) needsScan() bool {
	return c.scan != nil && (c.scan.toFill != nil || c.scan.page > 0 && c.cause&(keyedRows|endedBlocks) != 0)
}

func (t *txn) claim(c *claim) {
	for _, queue := range c.queues {
		c.cause |= t.causeIn(queue, c.shards)
	}
	c.hasLooked, c.hasScanned = c.needsLook(), c.needsScan() || c.scan != nil && c.scan.peek != nil
	if c.hasLooked || len(c.firsts) > 0 || c.mayStartLines() {
		t.leaseFor(c)
	}
	if c.hasLooked && c.turns != nil {
		t.findFlows(c)
	}
	if c.hasScanned {
		t.scan(c.scan, c.queues, c.shards, c.cause&endedBlocks != 0)
	}
}

// mayStartLines reports whether it leases the first rows of keys that are new to it, without waiting for its scan to tell of them.
func (c *claim) mayStartLines() bool {
	return c.scan != nil && c.scan.known != nil && c.cause&keyedRows != 0
}

// sized is the columns by which rows are picked.
const sized = `seq, priority, coalesce(length(body), 0) AS size`

// leaseFor takes a suspect first and alone, so that if it kills the process again, no other message is blamed.
// That is rare, so unless the last claim found one, it waits for no answer, and takes nothing if there is.
func (t *txn) leaseFor(c *claim) {
	mayTake := sqlf(`1 = 1`)
	if c.source.tenure != nil {
		mayTake = sqlf(`(key_hash IS NULL OR ?)`, c.shards.holds())
	}
	suspects := sqlf(`FROM @messages WHERE queue IN (?) AND state = 5 AND ?`, listOf(c.own), mayTake)
	if c.source.debounces() {
		suspects = sqlf(`? AND (priority < 0 OR ?)`, suspects, c.shards.holdsHash(`flow_key`))
	}
	if c.hasLooked {
		t.send(sqlf(`SELECT EXISTS (SELECT 1 ?)`, suspects), func(scan scanner) { scan(&c.hasSuspects) })
	}
	if c.isCareful {
		t.flush()
	}
	movesFronts := c.hasLooked && c.turns == nil && !t.store.dialect.OneWriter
	if movesFronts && !c.fronts.since.isTaken() {
		c.fronts = t.findFronts(c.own)
	}
	var parts []query
	switch {
	case c.hasSuspects && !c.isIdle: // drop will look again
		return
	case c.hasSuspects:
		c.room, parts = 1, []query{sqlf(`SELECT `+sized+` ? ORDER BY seq LIMIT 1 {skip locked}`, suspects)}
	default:
		c.hasLeased, parts = true, t.candidates(c, mayTake)
	}
	if parts == nil {
		return
	}
	picked := sqlf(`? ORDER BY priority, seq LIMIT ?`, unionOf(parts), c.room)
	if c.hasLooked && !c.isCareful {
		picked = sqlf(`SELECT * FROM (?) AS picked WHERE NOT EXISTS (SELECT 1 ?)`, picked, suspects)
	}
	t.lease(c, picked)
	if c.isCareful && c.intake != nil {
		t.flush()
		t.setAside(c)
	}
	if movesFronts {
		t.moveFronts(c.fronts, c.own, &c.movedFronts)
	}
}

// candidates returns queries for the rows whose turn it is, and for the ready ones. Those that were set aside come first.
func (t *txn) candidates(c *claim, mayTake query) (parts []query) {
	if len(c.firsts) > 0 {
		seqs := make([]int64, len(c.firsts))
		for i, row := range c.firsts {
			seqs[i] = row.seq
		}
		parts = append(parts, sqlf(`SELECT `+sized+` FROM @messages AS m WHERE ?`, t.isFirstInLine(seqs, c.queues)))
	}
	if c.mayStartLines() {
		newLines := t.selectNewLines(c.scan, c.queues, c.shards)
		if c.turns != nil {
			newLines = sqlf(`? ORDER BY priority, seq LIMIT ?`, newLines, c.turns.fresh)
		}
		parts = append(parts, newLines)
	}
	if c.hasLooked && c.turns != nil {
		parts = append(parts, t.selectTurns(c, mayTake)...)
	} else if c.hasLooked {
		for _, queue := range c.own {
			parts = append(parts, t.selectReady(c.fronts, queue, c.intake.marks(), mayTake, c.room)...)
		}
	}
	return parts
}

// isFirstInLine is a condition for the rows of m, among those that lines has given, that are still to run.
func (t *txn) isFirstInLine(seqs []int64, queues []string) query {
	return sqlf(`seq ? AND state + 0 = 6 AND NOT ?`, t.store.amongNumbers(seqs), isBlockedIn(queues, `m.key_hash`))
}

// lease stops at a batch's worth of bytes, so that a run of large bodies does not all come into memory.
func (t *txn) lease(c *claim, picked query) {
	fitting := sqlf(`SELECT seq FROM (SELECT seq, sum(size) OVER (ORDER BY priority, seq) - size AS ahead FROM (?) AS picked) AS sized WHERE ahead < ?`, picked, maxBatchBytes)
	due, state := int64(0), sqlf(`CAST(NULL AS {bytes})`)
	if set := c.source.set; set != nil {
		due, state = -c.source.id, sqlf(`CASE WHEN seq NOT IN (?) THEN (SELECT entity FROM @entities AS e WHERE e.name || '' = ? AND e.key_hash = @messages.key_hash) END`,
			t.store.selectNumbers(c.isLoaded), set.name)
	}
	t.send(sqlf(`UPDATE @messages SET state = 2, lease = ?, holder = ?, due = ?, written = 0 WHERE seq ? AND state + 0 BETWEEN 4 AND 6 AND ?
		RETURNING seq, queue, priority, key_hash, flow_key, ticket, created, {now}, attempts, crashes, envelope, body,
		key_hash IS NOT NULL AND (SELECT 1 FROM @blocks AS b WHERE b.seq = @messages.seq) IS NOT NULL, ?`,
		t.claims.lease, t.claims.id, due, t.store.among(fitting), t.claims.isValid(), state), func(scan scanner) {
		h := &hold{source: c.source, fence: fence{lease: t.claims.lease}, suspect: c.hasSuspects && c.isCareful}
		var key sql.NullInt64
		var created, now micros
		var entity []byte
		scan(&h.seq, &h.queue, &h.priority, &key, &h.flow, &h.ticket, &created, &now, &h.attempts, &h.crashes, &h.envelope, &h.body, &h.isBlocking, &entity)
		h.id, h.key, h.accepted = h.seq, key.Int64, c.source.clock.localTime(created, now)
		if h.isPipelined() {
			h.decode() // now, since other goroutines read it through the cell
			if _, isLoaded := slices.BinarySearch(c.isLoaded, h.seq); !isLoaded {
				h.loaded = loadCell(entity)
			}
		}
		c.holds, c.bytes = append(c.holds, h), c.bytes+len(h.body)
	})
}

func (c *claim) isFull() bool { return len(c.holds) >= c.room || c.bytes >= maxBatchBytes }

// undo follows a round that the database has refused. It needs the keeper's lock.
func (c *claim) undo() {
	c.source.mayHave |= c.cause
	for _, row := range c.firsts {
		c.source.lines.putBack(row)
	}
	c.endTurns()
}

// endTurns needs the keeper's lock.
func (c *claim) endTurns() {
	if s := c.source; c.turns != nil && s.flows.end(c.turns) {
		s.mayHave |= lostFlows
	}
}

// conclude gives the source what was claimed, once that is committed. It needs the keeper's lock.
func (c *claim) conclude(seen snapshot, now time.Time) {
	s := c.source
	if c.hasScanned {
		for _, h := range c.holds {
			c.scan.pass(h.seq)
		}
		c.cause = c.scan.apply(s.lines, seen, c.cause)
	}
	if c.hasLooked {
		// A row that was given back comes again only in its flow's turn.
		s.isCareful, s.hasSuspects = c.hasSetAside || c.turns != nil && now.Sub(s.hadForeign) < busyFor, c.hasSuspects
		if (c.turns != nil || !c.isFull()) && !c.hasSetAside && (c.isCareful || !c.hasSuspects) {
			c.cause &^= readyRows
		}
		if c.turns != nil {
			c.noteFronts(seen)
		} else if c.hasLeased || len(c.holds) > 0 {
			s.fronts, s.fronts.since = c.movedFronts, seen
		}
	}
	if s.mayHave |= c.cause; c.shards == 0 {
		s.mayHave &= readyRows | lostFlows
	}
	slices.SortFunc(c.holds, func(a, b *hold) int { return a.place().compare(b.place()) })
	if c.endFirsts(); s.debounces() {
		c.noteMore()
	}
	for _, h := range c.holds {
		if h.key != 0 && !h.isBlocking && !h.isInLine {
			s.lines.start(h.key)
			h.isInLine = true
		}
		if h.claimedAt = now; h.isInLine {
			s.hadKeyed = now
		} else {
			s.hadReady = now
		}
		if s.tenure != nil && h.key != 0 {
			h.stay = s.tenure.shards[shardOf(h.key)].lease
		}
		switch {
		case h.isSetAside:
			h.leaveLine(false)
		case h.isPipelined() && !h.joinCell(), s.keeper.hasLapsed():
			s.giveBack(outcome{hold: h})
		case slices.Contains(s.foreign, h.queue):
			s.giveBack(h.leaveToAnotherBuild())
		case !c.isCareful && c.intake.lacks(h.decode().GetEnvelope().GetType()):
			s.isCareful, s.hadForeign = true, now // so that it is set aside next time
			s.giveBack(outcome{hold: h})
		default:
			s.add(h)
		}
	}
	for _, key := range c.setAsideKeys {
		s.lines.reread(key)
	}
	c.endTurns()
}

// endFirsts matches the first rows of its lines with the rows that were leased. One that was passed over, and not for want of room, has gone or is blocked.
func (c *claim) endFirsts() {
	ls := c.source.lines
	for _, row := range c.firsts {
		at, isLeased := slices.BinarySearchFunc(c.holds, row.place, func(h *hold, p place) int { return h.place().compare(p) })
		switch {
		case isLeased && !c.holds[at].isBlocking:
			c.holds[at].isInLine = true
		case !c.hasLeased || c.hasSuspects || c.isFull() && at == len(c.holds):
			ls.putBack(row)
		default:
			ls.reread(row.key)
			ls.end(row.key, false)
		}
	}
}

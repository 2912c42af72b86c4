package durable

import (
	"hash/fnv"
	"math"
	"slices"
)

// A row whose type this build does not take is set aside. It becomes ready and blocks its line, but its priority becomes a negative
// mark that stands for its type. A node claims only the marks of its own types, and the index of ready rows keeps them apart.

func markOf(wireName string) int64 {
	sum := fnv.New32a()
	_, _ = sum.Write([]byte(wireName))
	return -1 - int64(sum.Sum32()>>2)
}

const belowEveryMark = math.MinInt32

// intake is what a subscription or a lane takes in this build. It never changes. One that is nil takes all that its queue has.
type intake struct {
	subscription string
	general      bool     // it takes an interface, so it may yet gain any type
	types        []string // and their aliases
}

func (in *intake) lacks(typ string) bool {
	return in != nil && typ != "" && !slices.Contains(in.types, typ)
}

func (in *intake) marks() (marks []int64) {
	if in != nil {
		for _, typ := range in.types {
			marks = append(marks, markOf(typ))
		}
	}
	return marks
}

// setAside does so with the claimed rows that are for another build. If there are any, it
// also does it with those that are next, so that a backlog of them costs few transactions.
func (t *txn) setAside(c *claim) {
	waits, aside := map[string]bool{}, map[int64][]int64{}
	isForAnother := func(seq int64, typ string) bool {
		if !c.intake.lacks(typ) {
			return false
		}
		if _, known := waits[typ]; !known {
			waits[typ] = c.intake.general || t.has(`SELECT 1 FROM @subscriptions WHERE type = ? AND name = ?`, typ, c.intake.subscription)
		}
		if waits[typ] {
			aside[markOf(typ)] = append(aside[markOf(typ)], seq)
		}
		return waits[typ]
	}
	for _, h := range c.holds {
		h.isSetAside = isForAnother(h.seq, h.decode().GetEnvelope().GetType())
	}
	if c.hasSetAside = len(aside) > 0; !c.hasSetAside {
		return
	}
	for _, r := range t.nextRows(c) {
		if isForAnother(r.seq, r.typ) && r.state == inLine {
			c.setAsideKeys = append(c.setAsideKeys, r.key)
		}
	}
	for mark, seqs := range aside {
		these := sqlf(`seq ?`, t.store.amongNumbers(seqs))
		t.block(these)
		t.send(sqlf(`UPDATE @messages SET state = 4, lease = 0, holder = 0, written = {txid}, priority = ? WHERE ?`, mark, these), nil)
	}
	t.touch(c.queues[0])
}

type nextRow struct {
	seq, key int64
	state    int
	typ      string
}

// nextRows locks and returns some that a claim with more room would have taken.
func (t *txn) nextRows(c *claim) (rows []nextRow) {
	k := c.source.keeper
	k.mu.Lock()
	soon := c.source.lines.next.soon(step)
	if ts := c.turns; ts != nil {
		for _, f := range ts.flows {
			soon = append(soon, f.lines.soon(step/len(ts.flows))...)
		}
	}
	k.mu.Unlock()
	parts := []query{sqlf(`SELECT `+sized+` FROM @messages AS m WHERE ? {skip locked}`, t.isFirstInLine(soon, c.queues))}
	if ts := c.turns; ts != nil && len(ts.asks) > 0 {
		parts = append(parts, t.selectAsked(ts, sqlf(`priority + 0 > 0`), step/len(ts.asks)))
	} else if ts == nil && c.hasLooked {
		parts = append(parts, t.selectReady(c.fronts, c.queues[0], nil, sqlf(`1 = 1`), step)...)
	}
	next := t.store.among(sqlf(`SELECT seq FROM (?) AS parts`, unionOf(parts)))
	t.send(sqlf(`SELECT seq, coalesce(key_hash, 0), state, envelope FROM @messages WHERE seq ?`, next), func(scan scanner) {
		var r nextRow
		var envelope []byte
		scan(&r.seq, &r.key, &r.state, &envelope)
		r.typ = decodeStored(envelope).GetEnvelope().GetType()
		rows = append(rows, r)
	})
	t.flush()
	return rows
}

//go:build unix

package main

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// trail is all that the histories say of one message.
type trail struct {
	note
	send                        *event // nil if its sender was killed before it could say
	handlings, letters, notices []*event
}

// examine checks events, which are in order of time.
func examine(events []*event) *verdict {
	v := &verdict{tallies: map[string]*tally{}}
	var samples, counters, transfers []*event
	var trails []*trail
	byNote := map[note]*trail{}
	for _, e := range events {
		if e.Path == transferPath {
			transfers = append(transfers, e)
			continue
		}
		switch e.What {
		case faulted:
			v.faults = append(v.faults, e)
		case sampled:
			samples = append(samples, e)
		case loaded, saved, fenced:
			counters = append(counters, e)
		case broken:
			v.fail(wrong, "%s: %s", e.By, e.Text)
		case ran:
			v.length = e.At.Sub(e.Since)
		default:
			if byNote[e.note] == nil {
				byNote[e.note] = &trail{note: e.note}
				trails = append(trails, byNote[e.note])
			}
			byNote[e.note].add(e)
		}
	}
	byPath := map[string][]*trail{}
	for _, t := range trails {
		byPath[t.Path] = append(byPath[t.Path], t)
	}
	for _, p := range paths() {
		v.checkPath(p, byPath[p.name])
		delete(byPath, p.name)
	}
	for name, strays := range byPath {
		v.fail(wrong, "%d messages are of the unknown path %q", len(strays), name)
	}
	for _, kind := range faultKinds() {
		if v.count(kind) == 0 {
			v.fail(tooLittle, "there was no fault of the kind %q", kind)
		}
	}
	if v.length == 0 {
		v.fail(tooLittle, "the run did not finish")
	}
	v.checkCounters(counters)
	v.checkTransfers(transfers)
	v.checkLevel(samples)
	return v
}

func (t *trail) add(e *event) {
	switch e.What {
	case handled:
		t.handlings = append(t.handlings, e)
	case dead:
		t.letters = append(t.letters, e)
	case buried:
		t.notices = append(t.notices, e)
	case unsure:
		t.send = cmp.Or(t.send, e) // the database knows better
	default:
		t.send = e
	}
}

func (t *trail) was(w what) bool { return t.send != nil && t.send.What == w }

// copies groups the handlings that should each be one: by node for a broadcast.
func (t *trail) copies(p path) map[string][]*event {
	copies := map[string][]*event{}
	for _, e := range t.handlings {
		node := ""
		if p.style == broadcast {
			node = nodeOf(e.By)
		}
		copies[node] = append(copies[node], e)
	}
	return copies
}

func (v *verdict) checkPath(p path, trails []*trail) {
	n := new(tally)
	v.tallies[p.name] = n
	for _, t := range trails {
		v.checkSend(p, t, n)
		v.checkLetters(p, t, n)
		if t.was(accepted) {
			n.accepted++
			v.checkOutcome(p, t, n)
		}
		for _, handlings := range t.copies(p) {
			v.checkHandlings(p, t, handlings, n)
		}
	}
	if p.ordered() {
		v.checkOrder(p, trails, n)
	}
	least := max(40, int(v.length/time.Second))
	if n.accepted < least || n.handled < least || n.retried == 0 || n.poisoned == 0 || p.ordered() && n.inOrder < least/2 {
		v.fail(tooLittle, "%s needs %d messages accepted and handled, half as many in order, a retry and a failure; it has %+v", p.name, least, *n)
	}
}

// checkSend requires a reason for a send that failed, and that it had no effect.
func (v *verdict) checkSend(p path, t *trail, n *tally) {
	switch {
	case t.was(answered):
		n.poisoned++
	case t.was(refused), t.was(unsure):
		n.failed++
		if t.send.Text != errUndone.Error() && !v.faults.near(t.send.Since, t.send.At, p.harms) && !v.faults.excusesTimeout(t) {
			v.fail(wrong, "%v failed at %s with no fault to explain it: %s", t.note, clock(t.send), t.send.Text)
		}
	}
	if len(t.handlings) > 0 && (t.was(refused) || !t.was(accepted) && p.outbox || t.send == nil && !v.faults.killed(t.From)) {
		v.fail(wrong, "%v was handled at %s, and never accepted", t.note, clock(t.handlings[0]))
	}
}

// checkLetters requires a reason for a dead letter, or burying everything would pass.
func (v *verdict) checkLetters(p path, t *trail, n *tally) {
	if len(t.letters) == 0 {
		return
	}
	if l := t.letters[0]; t.poisoned() {
		n.poisoned++
	} else if n.dead++; !v.faults.near(l.At, l.At, p.harms) {
		v.fail(wrong, "%v became a dead letter at %s with no fault to explain it: %s", t.note, clock(l), l.Text)
	}
}

// checkOutcome requires that an accepted message was handled, or is a dead letter.
func (v *verdict) checkOutcome(p path, t *trail, n *tally) {
	if t.send.Confirmed {
		v.counts.confirmed++
		if len(t.handlings) == 0 || t.handlings[0].At.After(t.send.At) {
			v.fail(loss, "%v was confirmed at %s, and had not been saved", t.note, clock(t.send))
		}
		return
	}
	nodes, copies := []string{""}, t.copies(p)
	if p.style == broadcast {
		nodes = t.send.Nodes
	}
	for _, node := range nodes {
		isLetter := slices.ContainsFunc(t.letters, func(l *event) bool {
			isOwn := strings.HasPrefix(l.Text, `on node "`+node+`"`) // its mailbox made the letter, which so has no address
			return node == "" || len(l.Nodes) == 0 && (t.poisoned() || isOwn) || slices.Contains(l.Nodes, node)
		})
		switch {
		case len(copies[node]) > 0 || isLetter:
		case p.style != requested && v.faults.excusesLoss(p, t, node):
			n.excused++
		default:
			v.fail(loss, "%v was accepted at %s, and has no outcome %s", t.note, clock(t.send), node)
		}
	}
}

func (v *verdict) checkHandlings(p path, t *trail, handlings []*event, n *tally) {
	first := handlings[0]
	if n.handled++; first.Attempt > 1 {
		n.retried++
	}
	if t.poisoned() || t.flaky() && first.Attempt == 1 {
		v.fail(wrong, "%v had its effect at %s, though its handler failed", t.note, clock(first))
	}
	if p.style == targeted && nodeOf(first.By) != t.Key || p.carrier == inMemory && first.By != t.From {
		v.fail(wrong, "%v was handled by %s", t.note, first.By)
	}
	unmarked := !first.Redelivered // a stale worker may finish the first delivery last
	for i, again := range handlings[1:] {
		n.repeats++
		switch before := handlings[i]; {
		case !v.faults.excusesRepeat(p, before, again):
			v.fail(repeat, "%v was handled by %s at %s and by %s at %s, and no fault allows that", t.note, before.By, clock(before), again.By, clock(again))
		case again.ID != first.ID || again.ID == "":
			v.fail(repeat, "%v came with the ID %q, and again with %q", t.note, first.ID, again.ID)
		case unmarked && !again.Redelivered && !p.outbox: // the relay sends afresh
			v.fail(repeat, "%v came again at %s, not marked as redelivered", t.note, clock(again))
		}
		unmarked = unmarked || !again.Redelivered
	}
}

// checkOrder requires that the messages of one sender and key were first handled in
// the order of their sends. No fault excuses that. A message that its sender gave up
// on, or buried, has left the line, and may still be handled.
func (v *verdict) checkOrder(p path, trails []*trail, n *tally) {
	type line struct{ from, key, node string }
	latest := map[line]*event{}
	slices.SortFunc(trails, func(a, b *trail) int { return cmp.Compare(a.N, b.N) })
	for _, t := range trails {
		turns, letters := t.copies(p), slices.Concat(t.notices, t.letters)
		if !t.was(accepted) || slices.ContainsFunc(letters, func(l *event) bool { return !strings.HasSuffix(l.Text, errPoisoned.Error()) }) {
			continue
		} else if len(letters) > 0 && p.style != broadcast { // its failure was its turn
			turns[""] = []*event{slices.MinFunc(letters, func(a, b *event) int { return a.At.Compare(b.At) })}
		}
		for node, handlings := range turns {
			l, e := line{t.From, t.Key, node}, handlings[0]
			if before := latest[l]; before != nil && e.At.Before(before.At) {
				v.fail(disorder, "%v was handled by %s at %s, before #%d by %s at %s", t.note, e.By, clock(e), before.N, before.By, clock(before))
			} else if before != nil {
				n.inOrder++
			}
			latest[l] = e
		}
	}
}

func clock(e *event) string { return e.At.Format("15:04:05.000") }

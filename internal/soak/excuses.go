//go:build unix

package main

import (
	"slices"
	"time"
)

const (
	inFlight  = 2 * time.Second  // before a fault, in which a message may not have been settled
	aftermath = 12 * time.Second // after one, in which nodes may still be finding out
)

// faults are the events of what was done to the workers. Their methods say what
// docs/guarantees.md allows because of them.
type faults []*event

// near reports whether a fault that match accepts could have touched something between two times.
func (fs faults) near(from, to time.Time, match func(*event) bool) bool {
	return slices.ContainsFunc(fs, func(f *event) bool {
		return to.After(f.Since.Add(-inFlight)) && from.Before(f.At.Add(aftermath)) && match(f)
	})
}

func (e *event) is(kinds ...faultKind) bool { return slices.Contains(kinds, e.Fault) }

// silences reports whether a fault makes a process seem dead to all.
func silences(f *event) bool { return f.is(kill, longPause, frozen) }

// harms reports whether a fault may make a send fail, or a sound message a dead letter.
func (p path) harms(f *event) bool {
	return silences(f) ||
		p.carrier == byCluster && (f.is(longSplit) || p.pinned() && f.is(restart)) ||
		(p.usesStore() || p.style == requested) && f.is(storeStall, storeCut) ||
		p.carrier == byBroker && f.is(brokerStall, brokerCut)
}

// diedWith reports whether a process was killed while it may have held a message
// that it took at a time: just before, or while earlier faults held things up.
func (fs faults) diedWith(p path, process string, at time.Time) bool {
	i := fs.killOf(process)
	if i < 0 {
		return false
	}
	last := fs[i].Since.Add(-inFlight)
	return at.After(last) || fs.near(at, at, func(f *event) bool {
		holdsUp := silences(f) || f.is(longSplit, storeStall, storeCut) // a dead letter waits for the store
		return f != fs[i] && holdsUp && (p.carrier == byCluster || f.By == process) && f.At.Add(aftermath).After(last)
	})
}

// excusesLoss reports whether a message may have had no outcome, on a node if it is a broadcast.
func (fs faults) excusesLoss(p path, t *trail, node string) bool {
	at := t.send.At
	if p.volatile() && fs.diedWith(p, t.From, at) {
		return true
	}
	// A letter that the store could not take is in memory, and dies with its process.
	for _, l := range t.notices {
		if p.volatile() && fs.killed(l.By) && fs.near(l.At, l.At, func(f *event) bool { return f.By == l.By && f.is(storeStall, storeCut, longPause, frozen) }) {
			return true
		}
	}
	// A node that is leaving is still a member, but no longer subscribed.
	return p.style == broadcast && slices.ContainsFunc(fs, func(f *event) bool {
		return f.Fault == restart && nodeOf(f.By) == node && at.After(f.Since) && t.send.Since.Before(f.At)
	})
}

// excusesTimeout reports whether a confirmed send may have given up behind a
// message that failed, which holds its key while its dead letter waits for the store.
func (fs faults) excusesTimeout(t *trail) bool {
	return t.send.Confirmed && t.was(unsure) && t.send.At.Sub(t.send.Since) >= sendTime-time.Second &&
		fs.near(t.send.Since, t.send.At, func(f *event) bool { return f.is(storeStall, storeCut) })
}

// killOf returns the index of the fault that killed a process, or -1.
func (fs faults) killOf(process string) int {
	return slices.IndexFunc(fs, func(f *event) bool { return f.Fault == kill && f.By == process })
}

func (fs faults) killed(process string) bool { return fs.killOf(process) >= 0 }

// excusesRepeat reports whether a fault lies between two handlings of a message, or just
// before them, that could have kept the first from being settled. A graceful restart
// or a short fault cannot, and nor can a fault of a process that had no part in it.
func (fs faults) excusesRepeat(p path, first, again *event) bool {
	if p.carrier == inMemory || p.transactional || p.pinned() || p.style == requested {
		return false
	}
	return fs.near(first.At, first.At, func(f *event) bool {
		consumer, sender := f.By == first.By || f.By == again.By, f.By == first.From
		switch {
		case again.At.Before(f.Since):
			return false
		case p.outbox: // any process may be the relay, which a shutdown interrupts
			return p.harms(f) || f.is(restart)
		case p.carrier == byCluster:
			return f.is(longSplit) || silences(f) && (consumer || sender)
		case p.carrier == byStore:
			return consumer && p.harms(f)
		default: // when a dead letter cannot be stored, all that is unordered goes back with it
			return (consumer || sender) && p.harms(f) || !p.keyed && f.By == first.By && f.is(storeStall, storeCut)
		}
	})
}

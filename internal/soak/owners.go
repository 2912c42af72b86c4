//go:build unix

package main

import (
	"cmp"
	"maps"
	"slices"
)

// counts sums up the counters.
type counts struct {
	saves, confirmed, owners int
	fenced                   int // loads and saves that the database refused
}

// checkCounters takes their loads, saves and refusals, in order of time.
func (v *verdict) checkCounters(events []*event) {
	byKey := map[string][]*event{}
	for _, e := range events {
		byKey[e.Key] = append(byKey[e.Key], e)
	}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		v.checkOwners(byKey[key])
		v.checkValues(slices.DeleteFunc(byKey[key], func(e *event) bool { return e.What != saved }))
	}
	if n := v.counts; n.saves == 0 || n.confirmed < 10 || n.owners <= len(byKey) {
		v.fail(tooLittle, "the counters need 10 confirmed updates and a change of owner; they have %+v", n)
	}
}

// checkOwners requires that an epoch is one process's, and that nothing begins under it once
// something has under a higher one. The fence would hide that, and no fault excuses it.
func (v *verdict) checkOwners(events []*event) {
	owners := map[uint64]string{}
	var firsts []*event // of each epoch
	for _, e := range events {
		if owners[e.Epoch] == "" {
			owners[e.Epoch], firsts = e.By, append(firsts, e)
		}
		if e.Epoch == 0 || owners[e.Epoch] != e.By {
			v.fail(twoOwners, "counter %q had the epoch %d on %s at %s, which is none or that of %s", e.Key, e.Epoch, e.By, clock(e), owners[e.Epoch])
		}
		if i := slices.IndexFunc(firsts, func(f *event) bool { return f.Epoch > e.Epoch && f.At.Before(e.Since) }); i >= 0 {
			v.fail(twoOwners, "counter %q ran on %s at %s with the epoch %d, after %s at %s with %d", e.Key, e.By, clock(e), e.Epoch, firsts[i].By, clock(firsts[i]), firsts[i].Epoch)
		}
		if e.What != fenced {
			continue
		}
		v.counts.fenced++
		if !v.faults.near(e.At, e.At, func(f *event) bool { return f.is(longSplit) || silences(f) && f.By == e.By }) {
			v.fail(twoOwners, "counter %q was taken from %s while it wrote, at %s, with no fault to explain it", e.Key, e.By, clock(e))
		}
	}
	v.counts.owners += len(owners)
}

// checkValues requires that each save built on the one before.
func (v *verdict) checkValues(saves []*event) {
	v.counts.saves += len(saves)
	slices.SortStableFunc(saves, func(a, b *event) int { return cmp.Compare(a.Value, b.Value) })
	before := new(event)
	for _, e := range saves {
		if e.Value != before.Value+1 {
			v.fail(loss, "counter %q was saved as %d by %s at %s, after %d by %s", e.Key, e.Value, e.By, clock(e), before.Value, before.By)
		} else if e.Epoch < before.Epoch {
			v.fail(twoOwners, "counter %q was saved as %d with the epoch %d, after a save with %d", e.Key, e.Value, e.Epoch, before.Epoch)
		}
		before = e
	}
}

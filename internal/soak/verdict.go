//go:build unix

package main

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
)

type problemKind string

const (
	loss      problemKind = "loss"
	disorder  problemKind = "order"
	repeat    problemKind = "repeat"
	twoOwners problemKind = "owners"
	growth    problemKind = "growth"
	tooLittle problemKind = "too little"
	wrong     problemKind = "wrong"
)

type problem struct {
	kind problemKind
	text string
}

// tally counts the messages of a path.
type tally struct {
	accepted, handled, retried, inOrder, repeats int

	failed   int // sends
	poisoned int // that became dead letters, or errors for their requesters
	dead     int // other dead letters
	excused  int // losses that the guarantees allow
}

// verdict is what the checker found. A run passes if it has no problems.
type verdict struct {
	length    time.Duration
	faults    faults
	tallies   map[string]*tally
	counts    counts
	transfers transferTally
	levels    []string
	problems  []problem
}

func (v *verdict) fail(kind problemKind, format string, args ...any) {
	v.problems = append(v.problems, problem{kind, fmt.Sprintf(format, args...)})
}

func (v *verdict) count(kind faultKind) (n int) {
	for _, f := range v.faults {
		if f.Fault == kind {
			n++
		}
	}
	return n
}

func (v *verdict) print(out io.Writer) {
	fmt.Fprintf(out, "\n%v of traffic, with these faults:", v.length.Round(time.Second))
	for _, kind := range faultKinds() {
		fmt.Fprintf(out, " %s %d;", kind, v.count(kind))
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\n\npath\taccepted\thandled\tin order\tretried\tpoisoned\tother letters\tfailed sends\tallowed losses\trepeats")
	for _, p := range paths() {
		n := v.tallies[p.name]
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\n", p.name, n.accepted, n.handled, n.inOrder, n.retried, n.poisoned, n.dead, n.failed, n.excused, n.repeats)
	}
	_ = table.Flush()
	fmt.Fprintf(out, "\ncounters: %d saves by %d owners, %d updates confirmed, %d writes refused by the fence\n", v.counts.saves, v.counts.owners, v.counts.confirmed, v.counts.fenced)
	n := v.transfers
	fmt.Fprintf(out, "transfers: %d paid, %d refused, %d poisoned, %d tries failed, %d answered again\n", n.paid, n.refused, n.poisoned, n.failedTries, n.repeats)
	fmt.Fprintf(out, "\n%s\n\n", strings.Join(v.levels, "\n"))
	const most = 30
	shown := map[problemKind]int{}
	for _, p := range v.problems {
		if shown[p.kind]++; shown[p.kind] <= most {
			fmt.Fprintf(out, "%s: %s\n", p.kind, p.text)
		}
	}
	if len(v.problems) == 0 {
		fmt.Fprintln(out, "passed")
	}
}

//go:build unix

package main

import (
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/mailroom/mailroom/internal/check"
)

// story is a made-up history that passes. On every path, w1.1 sends one message
// a second and w2.1 handles it. Each kind of fault comes long afterwards.
type story struct {
	path   path
	events []*event
}

func second(n float64) time.Time {
	return time.Unix(1e9, 0).Add(time.Duration(n * float64(time.Second)))
}

func newStory(p path) *story {
	s := &story{path: p, events: []*event{{What: ran, Since: second(0), At: second(60)}}}
	for i := range 100 {
		at := float64(i)
		s.events = append(s.events, &event{What: sampled, By: "w0.1", At: second(at), Usage: usage{5000 + i%7*100, 60 + i%5, 20 + i%3}})
		for _, p := range paths() {
			n := note{Path: p.name, From: "w1.1", N: i, Key: "w2"}
			send := &event{What: accepted, By: n.From, note: n, Since: second(at), At: second(at), Nodes: []string{"w2"}}
			end := &event{What: handled, By: "w2.1", note: n, At: second(at + 0.1), ID: strconv.Itoa(i), Attempt: 2, Nodes: send.Nodes}
			if p.carrier == inMemory {
				end.By = n.From
			}
			if n.poisoned() {
				end.What, end.Text = dead, errPoisoned.Error()
			}
			if p.counted && i%burst == 0 {
				send.Confirmed, send.At = true, second(at+0.2)
			}
			s.events = append(s.events, send, end)
		}
		owner := 1 + i/50
		s.events = append(s.events, &event{What: saved, By: nodeName(owner) + ".1", note: note{Key: "k"}, Since: second(at), At: second(at), Epoch: uint64(owner), Value: i + 1})
	}
	for _, kind := range faultKinds() {
		s.fault(kind, "w4.1", 1000)
	}
	s.addTransfers()
	return s
}

// addTransfers moves 5 cents a second from wallet a to wallet b, and asks for the last transfer twice.
func (s *story) addTransfers() {
	paid := 0
	for i := range 100 {
		n, at, r := note{Path: transferPath, From: "w1.1", N: i, Key: "a"}, second(float64(i)), receipt{}
		if !n.poisoned() {
			paid++
			r = receipt{Paid: true, Serial: paid}
		}
		s.events = append(s.events, &event{What: asked, note: n, At: at, Payment: payment{"b", 5}}, &event{What: answered, note: n, At: at, Receipt: r})
	}
	again := *s.events[len(s.events)-1]
	s.events = append(s.events, &again,
		&event{What: audited, note: note{Path: transferPath, Key: "a"}, At: second(100), Wallet: wallet{Cents: -5 * paid, Transfers: paid}},
		&event{What: audited, note: note{Path: transferPath, Key: "b", N: 1}, At: second(100), Wallet: wallet{Cents: 5 * paid, Deposits: paid}})
}

func (s *story) fault(kind faultKind, victim string, at float64) {
	s.events = append(s.events, &event{What: faulted, Fault: kind, By: victim, Since: second(at), At: second(at + 1)})
}

func (s *story) find(w what, n int) *event {
	return s.events[slices.IndexFunc(s.events, func(e *event) bool { return e.What == w && e.Path == s.path.name && e.N == n })]
}

func (s *story) drop(e *event) {
	s.events = slices.DeleteFunc(s.events, func(other *event) bool { return other == e })
}

// repeat has message 50 handled again.
func (s *story) repeat() *event {
	again := *s.find(handled, 50)
	again.At, again.Redelivered = second(60), true
	s.events = append(s.events, &again)
	return &again
}

func (s *story) problems() (kinds []problemKind) {
	slices.SortStableFunc(s.events, func(a, b *event) int { return a.At.Compare(b.At) })
	for _, p := range examine(s.events).problems {
		kinds = append(kinds, p.kind)
	}
	return slices.Compact(kinds)
}

func TestPlantedFaultsAreFound(t *testing.T) {
	const (
		all      = "."
		none     = "^$"
		mayAgain = "cluster-(publish|keyed|counter)|store-keyed|outbox-cluster|broker-(un)?keyed"
	)
	for _, c := range []struct {
		name    string
		plant   func(*story)
		want    problemKind
		allowed string // matches the paths on which it is no problem
	}{
		{"nothing", func(*story) {}, "", all},
		{"a loss", func(s *story) { s.drop(s.find(handled, 50)) }, loss, none},
		{"a lost dead letter", func(s *story) { s.drop(s.find(dead, 46)) }, loss, none},
		{"a loss as the consumer dies", func(s *story) { s.drop(s.find(handled, 50)); s.fault(kill, "w2.1", 50.5) }, loss, none},
		{"a loss as the sender dies", func(s *story) { s.drop(s.find(handled, 50)); s.fault(kill, "w1.1", 50.5) }, loss, "local|^cluster-[pktbc]"},
		{"a loss long before the sender dies", func(s *story) { s.drop(s.find(handled, 50)); s.fault(kill, "w1.1", 60) }, loss, none},
		{"a loss as the sender restarts", func(s *story) { s.drop(s.find(handled, 50)); s.fault(restart, "w1.1", 50.5) }, loss, none},
		{"a reordering", func(s *story) { s.find(handled, 50).At = second(52); s.fault(kill, "w2.1", 50.5) }, disorder, "publish|request|unkeyed"},
		{"a failure out of turn", func(s *story) { s.find(dead, 46).At = second(48) }, disorder, "publish|request|unkeyed|broadcast"},
		{"a repeat", func(s *story) { s.repeat() }, repeat, none},
		{"a repeat as the consumer dies", func(s *story) { s.repeat(); s.fault(kill, "w2.1", 50.5) }, repeat, mayAgain},
		{"a repeat as another dies", func(s *story) { s.repeat(); s.fault(kill, "w3.1", 50.5) }, repeat, "outbox-cluster"},
		{"a repeat at a restart", func(s *story) { s.repeat(); s.fault(restart, "w2.1", 50.5) }, repeat, "outbox-cluster"},
		{"a repeat at a broken connection", func(s *story) { s.repeat(); s.fault(shortSplit, "w2.1", 50.5) }, repeat, none},
		{"a repeat of what was long settled", func(s *story) { s.repeat(); s.fault(kill, "w2.1", 58) }, repeat, none},
		{"a repeat with another ID", func(s *story) { s.repeat().ID = "new"; s.fault(kill, "w2.1", 50.5) }, repeat, none},
		{"an unmarked repeat", func(s *story) { s.repeat().Redelivered = false; s.fault(kill, "w2.1", 50.5) }, repeat, "outbox-cluster"},
		{"a needless dead letter", func(s *story) { s.find(handled, 50).What = dead }, wrong, none},
		{"a needless error", func(s *story) { s.find(accepted, 50).What = unsure }, wrong, none},
		{"a message that was never accepted", func(s *story) { s.drop(s.find(accepted, 50)) }, wrong, none},
		{"the effect of a failure", func(s *story) { s.find(dead, 46).What = handled }, wrong, none},
		{"little traffic", func(s *story) {
			s.events = slices.DeleteFunc(s.events, func(e *event) bool { return e.Path == s.path.name && e.N > 30 })
		}, tooLittle, none},
	} {
		for _, p := range paths() {
			t.Run(c.name+"/"+p.name, func(t *testing.T) {
				s, want := newStory(p), []problemKind{c.want}
				if c.plant(s); regexp.MustCompile(c.allowed).MatchString(p.name) {
					want = nil
				}
				check.Equal(t, s.problems(), want)
			})
		}
	}
}

func TestPlantedFaultsOfCountersAreFound(t *testing.T) {
	save := func(s *story, value int) *event {
		return s.events[slices.IndexFunc(s.events, func(e *event) bool { return e.What == saved && e.Value == value })]
	}
	// stale has the first owner find that the second, which began at 50 s, has raised the fence.
	stale := func(s *story, checked float64) {
		s.events = append(s.events, &event{What: fenced, By: "w1.1", note: note{Key: "k"}, Since: second(checked), At: second(checked), Epoch: 1})
	}
	for name, c := range map[string]struct {
		plant func(*story)
		want  []problemKind
	}{
		"an overwritten update":                 {func(s *story) { save(s, 100).Value = 99 }, []problemKind{loss}},
		"a confirmed loss as the sender dies":   {func(s *story) { s.drop(s.find(handled, 48)); s.fault(kill, "w1.1", 48.5) }, []problemKind{loss}},
		"a confirmation before the save":        {func(s *story) { s.find(accepted, 48).At = second(48) }, []problemKind{loss}},
		"an epoch that falls":                   {func(s *story) { save(s, 99).Epoch = 3 }, []problemKind{twoOwners}},
		"an epoch of two processes":             {func(s *story) { save(s, 70).By = "w3.1" }, []problemKind{twoOwners}},
		"no epoch":                              {func(s *story) { save(s, 1).Epoch = 0 }, []problemKind{twoOwners}},
		"a needless refusal":                    {func(s *story) { stale(s, 49.5) }, []problemKind{twoOwners}},
		"a pause between the check and a write": {func(s *story) { stale(s, 49.5); s.fault(longPause, "w1.1", 49.6) }, nil},
		"a check that passes after a pause":     {func(s *story) { stale(s, 51); s.fault(longPause, "w1.1", 49.6) }, []problemKind{twoOwners}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStory(paths()[slices.IndexFunc(paths(), func(p path) bool { return p.counted })])
			c.plant(s)
			check.Equal(t, s.problems(), c.want)
		})
	}
}

func TestPlantedFaultsOfTransfersAreFound(t *testing.T) {
	failedTry := func(s *story) {
		s.events = append(s.events, &event{What: unsure, note: s.find(asked, 50).note, Since: second(50), At: second(50)})
	}
	for name, c := range map[string]struct {
		plant func(*story)
		want  []problemKind
	}{
		"a lost deposit":                 {func(s *story) { s.find(audited, 1).Wallet.Cents -= 5; s.fault(kill, "w2.1", 50.5) }, []problemKind{loss}},
		"a transfer that was made twice": {func(s *story) { s.find(audited, 0).Wallet.Cents -= 5; s.find(audited, 1).Wallet.Cents += 5 }, []problemKind{loss}},
		"a refusal that was paid":        {func(s *story) { s.find(answered, 50).Receipt.Paid = false }, []problemKind{loss}},
		"a wallet that is gone":          {func(s *story) { s.drop(s.find(audited, 1)) }, []problemKind{loss}},
		"no answer":                      {func(s *story) { s.drop(s.find(answered, 46)) }, []problemKind{loss}},
		"another reply to a repeat":      {func(s *story) { s.find(answered, 99).Receipt.Serial++ }, []problemKind{repeat}},
		"two transfers from one state":   {func(s *story) { s.find(answered, 50).Receipt.Serial++ }, []problemKind{twoOwners}},
		"a receipt for a failure":        {func(s *story) { s.find(answered, 46).Receipt.Paid = true }, []problemKind{wrong}},
		"a needless error":               {failedTry, []problemKind{wrong}},
		"an error at a cut":              {func(s *story) { failedTry(s); s.fault(storeCut, "w1.1", 50) }, nil},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStory(path{name: transferPath})
			c.plant(s)
			check.Equal(t, s.problems(), c.want)
		})
	}
}

func TestLeaksAreFound(t *testing.T) {
	for name, leak := range map[string]func(u *usage, age int){
		"heap":       func(u *usage, age int) { u.HeapKiB += 25 * age },
		"goroutines": func(u *usage, age int) { u.Goroutines += age / 3 },
		"files":      func(u *usage, age int) { u.Files += age / 6 },
	} {
		t.Run(name, func(t *testing.T) {
			s := newStory(path{})
			for _, e := range s.events {
				leak(&e.Usage, int(e.At.Sub(second(0)).Seconds()))
			}
			check.Equal(t, s.problems(), []problemKind{growth})
		})
	}
}

func TestARunThatLacksSomethingProvesNothing(t *testing.T) {
	for _, lacking := range []what{faulted, sampled, ran, saved} {
		s := newStory(path{})
		s.events = slices.DeleteFunc(s.events, func(e *event) bool { return e.What == lacking })
		check.Equal(t, s.problems(), []problemKind{tooLittle})
	}
}

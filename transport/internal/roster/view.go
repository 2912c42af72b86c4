package roster

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// View is one reading of the roster. It never changes.
type View struct {
	began   time.Time // it shows all that was written before then
	took    time.Duration
	entries map[string]*entry
	facts   map[Queue]map[Claim]fact
	self    *member            // nil until this node's entry has been read back
	others  map[string]*member // that are not known to have died
	round   int                // the latest roll call
	silent  map[string]silence // the members that have not answered it
	// answered is a time before which no node can have found this one silent at its round.
	answered time.Time

	retirements []retirement // of the others

	diversions map[Queue][]*entry // in order of serial
	narrowed   map[string]*entry  // the shortest list of each, by its serial
}

type fact struct {
	version
	since time.Time // when this node first read that version
}

// silence is how long a member has stayed at a round that is not the latest.
type silence struct {
	round int
	since time.Time
}

// newView merges entries. The last view gives the times at which things were first seen.
func newView(self string, began time.Time, entries map[string]*entry, last *View) *View {
	v := &View{began: began, took: time.Since(began), entries: entries, facts: map[Queue]map[Claim]fact{}, others: map[string]*member{}, silent: map[string]silence{}}
	v.diversions, v.narrowed = map[Queue][]*entry{}, map[string]*entry{}
	for _, serial := range slices.Sorted(maps.Keys(entries)) {
		e := entries[serial]
		if d := e.Diversion; d != nil && d.Narrows == "" {
			v.diversions[d.Queue] = append(v.diversions[d.Queue], e)
		} else if d != nil && (v.narrowed[d.Narrows] == nil || len(d.Hashes) < len(v.narrowed[d.Narrows].Diversion.Hashes)) {
			v.narrowed[d.Narrows] = e
		}
		if e.Record != nil {
			v.merge(e, last)
		}
		if m := e.Member; m != nil && (v.others[m.ID] == nil || v.others[m.ID].Revision < m.Revision) {
			v.others[m.ID] = m
			v.round = max(v.round, m.Round)
		}
	}
	v.self = v.others[self]
	delete(v.others, self)
	switch {
	case v.self == nil:
	case v.self.Round == v.round:
		v.answered = began
	case last.self != nil && last.self.Round == v.self.Round:
		v.answered = last.answered
	default: // its answer has been written since the last reading began
		v.answered = last.began
	}
	for id, m := range v.others {
		if m.Round == v.round {
			continue
		}
		s, wasSilent := last.silent[id]
		if !wasSilent || s.round != m.Round {
			s = silence{m.Round, time.Now()}
		}
		v.silent[id] = s
		if began.Sub(s.since) > m.Deadline {
			delete(v.others, id)
		}
	}
	for _, m := range v.others {
		v.retirements = append(v.retirements, m.Retiring...)
	}
	return v
}

func (v *View) merge(e *entry, last *View) {
	q := e.Record.Queue
	if v.facts[q] == nil {
		v.facts[q] = map[Claim]fact{}
	}
	for _, c := range e.Record.Claims {
		if f, has := v.facts[q][c.Claim]; has && f.version >= c.Version {
			continue
		}
		f, had := last.facts[q][c.Claim]
		if !had || f.version != c.Version {
			f = fact{c.Version, time.Now()}
		}
		v.facts[q][c.Claim] = f
	}
}

// Takes reports whether some build takes c from q, running or not.
func (v *View) Takes(q Queue, c Claim) bool {
	for recorded, f := range v.facts[q] {
		if f.isTaken() && recorded.Matches(c) {
			return true
		}
	}
	return false
}

// Knows reports whether some build has recorded c for q, as taken or not.
func (v *View) Knows(q Queue, c Claim) bool { return slices.ContainsFunc(v.Known(q), c.Matches) }

// Known returns all that has been recorded for q.
func (v *View) Known(q Queue) []Claim { return slices.Collect(maps.Keys(v.facts[q])) }

// Taken returns all that some build takes from q, in order.
func (v *View) Taken(q Queue) []Claim {
	claims := slices.DeleteFunc(v.Known(q), func(c Claim) bool { return !v.facts[q][c].isTaken() })
	slices.SortFunc(claims, CompareClaims)
	return claims
}

// Queues returns those that have a record, in order.
func (v *View) Queues() []Queue { return slices.SortedFunc(maps.Keys(v.facts), compareQueues) }

// IsServed reports whether another running node takes c from q.
func (v *View) IsServed(q Queue, c Claim) bool {
	return v.anyOther(func(m *member) bool { return m.takes(q, c) })
}

func (v *View) anyOther(match func(*member) bool) bool {
	for _, m := range v.others {
		if match(m) {
			return true
		}
	}
	return false
}

// isFreshFor reports whether v shows every type that q was for when a message was
// received. A build that adds one waits out the lease of each member that lacks it,
// but not of one that it takes for dead.
func (v *View) isFreshFor(q Queue, received time.Time) bool {
	age := received.Sub(v.began)
	if age <= 0 && !v.began.IsZero() {
		return true
	}
	return v.self != nil && age < v.self.Lease && v.self.partIn(q) != nil && received.Sub(v.answered) < v.self.Deadline
}

// knownToAll returns when no member can still pass over these claims of q.
func (v *View) knownToAll(q Queue, claims []Claim) (at time.Time) {
	for _, m := range v.others {
		for _, c := range claims {
			if lapse := v.facts[q][c].since.Add(m.Lease); lapse.After(at) && m.partIn(q) != nil && !m.takes(q, c) {
				at = lapse
			}
		}
	}
	return at
}

func compareQueues(a, b Queue) int {
	return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Name, b.Name))
}

// CompareClaims gives claims an order.
func CompareClaims(a, b Claim) int {
	return cmp.Or(cmp.Compare(a.Type, b.Type), cmp.Compare(a.Actor, b.Actor), cmp.Compare(a.AliasOf, b.AliasOf))
}

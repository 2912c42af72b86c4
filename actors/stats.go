package actors

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/mailbox"
)

// Stats is a ledger. Accepted is always the sum of the other six. A send that
// fails before it is accepted counts nowhere.
type Stats struct {
	Accepted int64
	Handled  int64
	Failed   int64 // the error went to a waiting sender or a listener's Ref, or the request expired
	Dropped  int64 // by dedup, an overflow rule, an Ignore policy or a listener's end
	Dead     int64 // became dead letters
	Released int64 // given back to their carrier
	Pending  int64 // queued, held or running
}

// Balanced reports whether Accepted is the sum of the others.
func (s Stats) Balanced() bool {
	return s.Accepted == s.Handled+s.Failed+s.Dropped+s.Dead+s.Released+s.Pending
}

func (s Stats) String() string {
	return fmt.Sprintf("accepted %d = handled %d + failed %d + dropped %d + dead %d + released %d + pending %d",
		s.Accepted, s.Handled, s.Failed, s.Dropped, s.Dead, s.Released, s.Pending)
}

// SystemStats is the ledger of a whole system.
type SystemStats struct {
	Ledger   Stats // the sum over all its actors, past and present
	Unrouted int64 // messages published with no subscriber
	Evicted  int64 // dead letters that memory had no room for
}

// Stats adds up the ledgers. It visits every actor.
func (s *System) Stats() SystemStats {
	_, sum := s.listenerGroups()
	living, ended := s.core().Tree().Directory.All()
	for _, g := range ended {
		sum.Add(g.Ledger)
	}
	for _, p := range living {
		sum.Add(router.Of(p).Mailbox().Ledger())
	}
	return SystemStats{Stats(sum), s.core().Unrouted(), s.core().Letters().Evicted()}
}

// Group is the sum of some actors, past and present, for a metric. A subscription,
// handler or Entities is a group by its name, and spawned actors are one by their
// type of message. The first 200 groups have their names, and the rest are "other".
// The listeners of each type are one more.
type Group struct {
	Name     string
	Actors   int // now
	Stats    Stats
	Later    int // of the pending messages, those that are not yet due
	Restarts int64
	Oldest   time.Duration
}

// Groups returns the system's groups, in order of name. It visits every actor.
func (s *System) Groups() []Group {
	living, ended := s.core().Tree().Directory.All()
	groups, places := make([]Group, len(ended)), map[string]*Group{}
	for i, g := range ended {
		groups[i], places[g.Name] = Group{Name: g.Name, Stats: Stats(g.Ledger), Restarts: g.Restarts}, &groups[i]
	}
	for _, p := range living {
		g, info := places[p.GroupName()], describeActor(router.Of(p))
		g.Actors, g.Restarts, g.Later, g.Oldest = g.Actors+1, g.Restarts+info.Restarts, g.Later+info.Later, max(g.Oldest, info.Oldest)
		(*mailbox.Ledger)(&g.Stats).Add(mailbox.Ledger(info.Stats))
	}
	listeners, _ := s.listenerGroups()
	groups = append(groups, listeners...)
	slices.SortFunc(groups, func(a, b Group) int { return cmp.Compare(a.Name, b.Name) })
	return groups
}

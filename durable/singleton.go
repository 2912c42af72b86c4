package durable

import (
	"context"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/transport"
)

// candidacy is the listener of a singleton. Its source is a member like that of an Entities,
// but claims no rows, and only the first shard is ever owned. Its queue is a name that no row has.
type candidacy struct {
	listener
	candidate router.Candidate
	lease     atomic.Pointer[transport.Lease]
}

func (s *Store) listenForSingleton(e transport.Endpoint, candidate router.Candidate) *candidacy {
	c := &candidacy{listener: listener{store: s}, candidate: candidate}
	c.sources = []*source{{wanted: []string{e.Name}, candidacy: c, tenure: &tenure{name: e.Name, entities: candidate, onFree: s.keeper.wantSync}}}
	s.keeper.consume(c.sources[0])
	return c
}

func (*candidacy) SetTypes(context.Context, []string) error {
	return invalidf("a singleton takes no messages")
}

func (c *candidacy) Lease() *transport.Lease { return c.lease.Load() }

func (c *candidacy) Review() { c.store.keeper.wantSync() }

// isStandingDown reports whether it is a singleton's, and that would not run here. c may be nil.
func (c *candidacy) isStandingDown() bool { return c != nil && !c.candidate.IsReady() }

// singletonShare is shareOf for a singleton, which stays where it is. Its member leaves as
// soon as it stands down, so that it moves while the rest of its node is still draining.
func (r roster) singletonShare(m member) int {
	if m.GetLeaving() || r.shards() != 0 {
		return 0
	}
	return 1
}

// announce tells the singleton of a new lease. It needs the keeper's lock. c may be nil.
func (c *candidacy) announce(t *tenure) {
	if c == nil {
		return
	}
	if lease := t.shards[0].lease; c.lease.Swap(lease) != lease {
		c.store.tasks.Go(c.candidate.Rebalance)
	}
}

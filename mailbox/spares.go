package mailbox

import "sync"

// spares keeps what a busy mailbox has used and will soon need again. Its lock guards it. Workers free what senders
// take, mostly on other cores, and a sync.Pool is slow at that. So the pool gets only the whole list, once the mailbox is idle.
type spares[X any] struct{ list *[]*X }

// take returns a zero X.
func (s *spares[X]) take(pool *sync.Pool) *X {
	if s.list == nil {
		s.list = fromPool[[]*X](pool)
	}
	last := len(*s.list) - 1
	if last < 0 {
		return new(X)
	}
	x := (*s.list)[last]
	(*s.list)[last], *s.list = nil, (*s.list)[:last]
	return x
}

// put is given a zero X. The list holds no more than the mailbox has had in use at one time.
func (s *spares[X]) put(x *X, pool *sync.Pool) {
	if s.list == nil {
		s.list = fromPool[[]*X](pool)
	}
	*s.list = append(*s.list, x)
}

func (s *spares[X]) release(pool *sync.Pool) {
	if s.list != nil {
		pool.Put(s.list)
		s.list = nil
	}
}

// releaseSpares is called as the last worker leaves.
func (m *Mailbox[T]) releaseSpares() {
	if x := m.more; x != nil {
		x.spareLinks.release(&m.pools.links)
		x.spareLanes.release(&m.pools.lanes)
		x.spareTickets.release(&m.pools.tickets)
	}
}

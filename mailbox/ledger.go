package mailbox

// Ledger counts a mailbox's messages. Accepted is always the sum of the others.
type Ledger struct{ Accepted, Handled, Failed, Dropped, Dead, Released, Pending int64 }

// Add adds another ledger to l.
func (l *Ledger) Add(o Ledger) {
	*l = Ledger{
		l.Accepted + o.Accepted, l.Handled + o.Handled, l.Failed + o.Failed, l.Dropped + o.Dropped,
		l.Dead + o.Dead, l.Released + o.Released, l.Pending + o.Pending,
	}
}

// fate is the column of the ledger in which a message ends.
type fate uint8

const (
	handled fate = iota
	failed
	dropped
	dead
	released
)

func (l *Ledger) count(f fate) {
	*[...]*int64{&l.Handled, &l.Failed, &l.Dropped, &l.Dead, &l.Released}[f]++
}

// countPassing counts a message that ends as it is accepted.
func (l *Ledger) countPassing(f fate) {
	l.Accepted++
	l.count(f)
}

// Ledger returns the counts, all from one instant.
func (m *Mailbox[T]) Ledger() Ledger {
	m.mu.Lock()
	defer m.mu.Unlock()
	pending := m.pending()
	l := m.ledger
	l.Pending = pending
	return l
}

// TryPending returns the ledger's Pending, unless that would mean waiting for the lock.
func (m *Mailbox[T]) TryPending() (int64, bool) {
	if !m.mu.TryLock() {
		return 0, false
	}
	defer m.mu.Unlock()
	return m.pending(), true
}

func (m *Mailbox[T]) pending() int64 {
	m.collectSpan()
	if m.more == nil {
		return int64(m.size)
	}
	return int64(m.size) + int64(m.more.nScheduled)
}

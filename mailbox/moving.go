package mailbox

// IsMoving reports whether a carried message is running, or needs only its turn. One that waits for
// a retry, a delay or a pause is not moving, and nor is one behind a message that is not running.
func (t *Ticket) IsMoving() bool { return t.mailbox != nil && t.mailbox.isMoving(t) }

func (m *Mailbox[T]) isMoving(t *Ticket) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	canStart := m.state.Held != Paused && m.state.Held != Unhealthy && (m.lineHolds == 0 || t.holdsLine)
	switch t.phase {
	case running:
		return true
	case ready, held, awaitingLimit:
		return canStart
	case behind:
		l, _ := t.lane.(*lane[T])
		return canStart && l.running > 0
	default:
		return false
	}
}

package mailbox

// isDuplicate reports whether a message is one, or is dropped by a filter. It returns the original if that is unfinished.
func (m *Mailbox[T]) isDuplicate(a *Arrival) (original *Ticket, is bool) {
	key := a.keys.dedup
	if !key.IsSet() || a.IsRepeat {
		return nil, a.keys.isUnwanted
	}
	claims := m.more.claims
	if t, ok := claims.Owner(key); ok {
		return t, true
	}
	return nil, claims.Remembers(key, m.env.Clock)
}

// dropDuplicate has whoever follows the duplicate follow the original. Either may be nil.
func (m *Mailbox[T]) dropDuplicate(original, duplicate *Ticket) error {
	m.ledger.countPassing(dropped)
	if original == nil {
		duplicate.end(&m.mu, nil)
		if duplicate != nil && duplicate.Sink != nil {
			return ErrRemembered
		}
		return nil
	}
	if duplicate == nil || !duplicate.IsRequest {
		original.isReliedOn = true // by somebody who will not be waiting
	}
	if duplicate != nil {
		original.isPrivate = false
		original.addWaiter(duplicate.own)
		if duplicate.Sink != nil {
			original.otherSinks = append(original.otherSinks, duplicate.Sink)
		}
		duplicate.own = nil
		duplicate.end(&m.mu, nil)
	}
	return nil
}

// claim makes later messages with t's dedup key its duplicates, unless it is a repeat and another has the key.
func (m *Mailbox[T]) claim(t *Ticket, isRepeat bool) {
	if !t.dedupKey.IsSet() {
		return
	}
	if isRepeat {
		if _, isTaken := m.more.claims.Owner(t.dedupKey); isTaken {
			return
		}
	}
	m.more.claims.Claim(t.dedupKey, t)
	t.hasClaim = true
}

func (m *Mailbox[T]) disclaim(t *Ticket) {
	if t.hasClaim {
		t.hasClaim = false
		m.more.claims.Release(t.dedupKey)
	}
}

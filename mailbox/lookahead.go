package mailbox

// With thousands of keys, what a message needs of its key has left the processor's cache by the time that its turn
// comes, and to wait for memory is most of what it costs. The processor can wait for many reads at once, if none
// depends on another. So a worker makes those of the next few messages together, one step for all at a time.

// lookAhead is how many those are. It divides chunkSize.
const lookAhead = 16

// fetchAhead is called with the lock held, before a worker takes a message. It changes nothing that counts.
func (m *Mailbox[T]) fetchAhead() {
	x, line := m.more, &m.ready.line
	if x == nil || line.length < 2 || line.first%lookAhead != 0 {
		return
	}
	slots := line.head.slots[line.first:][:min(line.length, lookAhead)]
	var sum uint64
	for i := range slots {
		s := &slots[i]
		if s.isRemoved() { // its lane may be another mailbox's by now
			continue
		}
		if s.lane != nil {
			sum += uint64(len(s.lane.Name)) + uint64(s.lane.delayed) // its two ends
		}
		if s.ticket != nil && s.ticket.dedupKey.IsSet() {
			sum += x.claims.Fetch(s.ticket.dedupKey)
		}
		if s.meta.Fetch() {
			sum++
		}
	}
	for i := range slots {
		l := slots[i].lane
		if l == nil || slots[i].isRemoved() || l.running > 0 { // a handler may be changing its owner
			continue
		}
		if l.head != nil {
			sum += uint64(l.head.rank)
		}
		if l.Owner != nil {
			l.Owner.Fetch()
		}
	}
	x.fetched = sum
}

package transport

import (
	"time"

	"github.com/mailroom/mailroom/internal/message"
)

// An entity's key has one owner. A transport that decides which process that is gives each
// message for a Keyed endpoint a lease, through a [LeasedReceipt] or a [Stay]. Then:
//
//   - a message starts only while its lease is held, and is otherwise released;
//   - an entity serves one lease, and stops with it;
//   - once the lease's term is over, the contexts of its entities have an error.
//
// To hand keys over, call GiveUp and [Consumer.Rebalance], and let the next owner start once the lease IsFree.

type (
	// Lease is the right to run the entities of some keys. Keys that come back do so under a new one.
	Lease = message.Lease
	// Term is the time for which no other process can take a lease's keys, by this process's monotonic clock.
	Term = message.Term
)

// NewTerm returns one that lasts until then, unless it is renewed.
func NewTerm(until time.Time) *Term { return message.NewTerm(until) }

// NewLease returns one that calls onFree, unless that is nil, once it has been given up and its entities have stopped.
// onFree must not block. The epoch must be above that of any earlier lease on those keys, in any process.
func NewLease(epoch uint64, term *Term, onFree func()) *Lease {
	return message.NewLease(epoch, term, onFree)
}

// LeasedReceipt is the Receipt of a message for a Keyed endpoint.
type LeasedReceipt interface {
	Receipt
	// Lease returns that under which the message may run, or nil if this process does not own its key.
	Lease(key string) *Lease
}

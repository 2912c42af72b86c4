package permits

import (
	"context"
	"time"

	"github.com/mailroom/mailroom/internal/message"
)

// Boards is a cluster, or a store's listener: a place where the nodes that share a limit say what they hold of it.
type Boards interface {
	// NewBoard returns one mailbox's. It may call wake, which does not block, when a Read would have news.
	NewBoard(wake func()) Board
}

// Board decides nothing. It promises only that a Read sees every Post, by any node, that was begun and
// made before its own mailbox's last Post: so of two that post at once, at least one sees the other.
//
// One goroutine calls Post and Read, but Term may be called beside those. Its mailbox withdraws each claim before it ends, if it can.
type Board interface {
	// Holder returns the number by which its claims are known to the others. It never changes.
	Holder() uint64
	// Term returns the time for which no other node will take its claims for ended, or nil if there is none now. It does not block.
	Term() *message.Term
	// Post replaces its claims with these IDs, under a term. If it fails, it may or may not have done so.
	//
	// Once that term has ended for the others, a claim's Held permits count as spent for one Per, or until its holder posts it
	// again. A claim that only withdraws, with no Held or Needs, can be posted under any term or none.
	Post(ctx context.Context, term *message.Term, claims []Claim) error
	// Read returns how some IDs stand. It adds up to MaxBatch of those on which its own claim is not
	// contested and another's is, and may add others on which it has a claim.
	Read(ctx context.Context, ids []ID) (View, error)
}

// MaxBatch is the most claims or IDs that one call is given.
const MaxBatch = 1000

// ID is a hash of an actor's name, one of its limits and a key.
type ID [16]byte

// Claim is what one mailbox has of one ID.
type Claim struct {
	ID          ID
	Per         time.Duration // of a rate; 0 for a limit on how many run at once
	Held        int           // it may use so many permits
	Needs       int           // and could use so many now
	IsContested bool          // it knows that there are too few for all
	// Spent is added to what the board has. Those permits are no longer any node's, and the
	// board keeps them until they are free. It may round that time up by Per/Steps.
	Spent []Spent
}

// IsEmpty reports whether a board need keep nothing of it but its Spent.
func (c *Claim) IsEmpty() bool { return c.Held == 0 && c.Needs == 0 }

// Steps is how many different times, within one period, the spent permits of a rate are kept under.
const Steps = 64

// Spent is permits of a rate that have been used, and are free again after a time.
type Spent struct {
	Count  int
	FreeIn time.Duration
}

// View is the result of a Read. An ID that it lacks has no other claim, and nothing spent.
type View struct {
	Now       int64 // in microseconds, by a clock on which all the nodes roughly agree
	Standings map[ID]Standing
}

// Standing is all that a board has of one ID, but for the reader's own claim.
type Standing struct {
	Rivals []Rival
	Spent  int           // by any node, the reader included
	FreeIn time.Duration // until the first of those is free
}

// Rival is another mailbox's claim, under a term that has not ended.
type Rival struct {
	Holder      uint64
	Held, Needs int
}

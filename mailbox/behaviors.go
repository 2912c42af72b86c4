package mailbox

import (
	"math"
	"time"

	"github.com/mailroom/mailroom/internal/rate"
)

// Behavior is one rule of a mailbox. It holds no state, so it can be given to any number of actors.
type Behavior func(*Config)

// Capacity limits how many messages may be queued, held or running. The
// default is 10,000. Memory is taken as it is needed.
func Capacity(n int) Behavior {
	return func(c *Config) {
		c.Require(n > 0, "Capacity(%d): give at least 1, or use Unbounded", n)
		c.Capacity = n
	}
}

// Unbounded lifts the capacity. A handler that falls behind then costs memory without limit.
func Unbounded() Behavior { return Capacity(math.MaxInt) }

// Overflow is what a full mailbox does with one more message.
type Overflow uint8

const (
	// Wait makes the sender wait for room. It is the default.
	Wait Overflow = iota
	// Reject fails the send with actors.ErrMailboxFull.
	Reject
	// DropOldest drops the oldest message that has not started, or the new one if there is none.
	DropOldest
	// DropNewest drops the new message.
	DropNewest
)

// WhenFull sets the overflow rule. A sender that waits for a dropped message
// gets actors.ErrMailboxFull. A message from a cluster, store or broker is
// never dropped or rejected: it waits.
//
// A listener differs: its rule holds for messages from other nodes too, and
// its default is Reject, which ends the listener; see actors.Listen.
func WhenFull(rule Overflow) Behavior {
	return func(c *Config) {
		c.Require(rule <= DropNewest, "WhenFull(%d): give Wait, Reject, DropOldest or DropNewest", rule)
		c.Overflow = rule
	}
}

// MaxScheduled limits how many messages sent with actors.After or actors.At may
// wait for their time; one more is refused at once. They take no capacity until
// they are due. The default is 1,000,000.
func MaxScheduled(n int) Behavior {
	return func(c *Config) {
		c.Require(n > 0, "MaxScheduled(%d): give at least 1", n)
		c.MaxScheduled = n
	}
}

// Concurrent runs up to n messages at once. For any n it gives up their order,
// except per key under [OrderedBy], so a retry wait holds up nothing else.
func Concurrent(n int) Behavior {
	return func(c *Config) {
		c.Require(n > 0, "Concurrent(%d): give at least 1", n)
		c.Workers = n
	}
}

// OrderedBy runs the messages of one key one at a time and in order. A retry
// wait holds up only its own key. Add [Concurrent] to run keys in parallel.
func OrderedBy[T any](key func(T) string) Behavior {
	return func(c *Config) {
		c.Require(key != nil, "OrderedBy: the key function is nil")
		c.Require(c.OrderKey == nil, "OrderedBy: given twice; combine the keys in one function")
		c.OrderKey = key
	}
}

// Throughput allows n starts, retries included, in any span of length per. The
// first n may start at once. Several limits can be stacked.
func Throughput(n int, per time.Duration) Behavior {
	return func(c *Config) {
		limit := rate.Limit{N: n, Per: per}
		err := limit.Check()
		c.Require(err == nil, "%w", err)
		c.Rates = append(c.Rates, limit)
	}
}

// Delay holds each message for d after it is accepted, and keeps their order.
func Delay(d time.Duration) Behavior {
	return func(c *Config) {
		c.Require(d >= 0, "Delay(%v): the delay cannot be negative", d)
		c.Delay = d
	}
}

// Priorities gives the mailbox strict levels, from 1, which goes first, to
// levels. A message with no actors.Priority, or a larger one, takes the last
// level. The order of a key outranks priority.
func Priorities(levels int) Behavior {
	return func(c *Config) {
		c.Require(levels > 0 && levels <= math.MaxUint8, "Priorities(%d): give 1 to %d levels", levels, math.MaxUint8)
		c.Levels = levels
	}
}

// NoDuplicates drops a message whose key is queued, held or running. A
// duplicate needs no room, and a sender that waits for it gets the outcome of
// the first.
func NoDuplicates[T any](key func(T) string) Behavior {
	return func(c *Config) {
		c.Require(key != nil, "NoDuplicates or Distinct: the key function is nil")
		c.Require(c.DedupKey == nil, "NoDuplicates or Distinct: give only one; Distinct includes NoDuplicates")
		c.DedupKey = key
	}
}

// Forever is the window of a [Distinct] key that time does not expire, and a wait that only a [Limit] ends.
const Forever time.Duration = math.MaxInt64

// Distinct is [NoDuplicates] that also remembers a key for window after its
// message succeeds. See [MaxRemembered].
func Distinct[T any](key func(T) string, window time.Duration) Behavior {
	return func(c *Config) {
		NoDuplicates(key)(c)
		c.Require(window > 0, "Distinct(key, %v): give a positive window, or mailbox.Forever", window)
		c.Remember = window
	}
}

// MaxRemembered limits how many keys [Distinct] remembers; past it, the oldest
// is forgotten. It also limits the idle keys whose starts [ThroughputBy] remembers;
// past it, a new key waits until the oldest has expired. The default is 1,000,000.
func MaxRemembered(n int) Behavior {
	return func(c *Config) {
		c.Require(n > 0, "MaxRemembered(%d): give at least 1", n)
		c.MaxRemembered = n
	}
}

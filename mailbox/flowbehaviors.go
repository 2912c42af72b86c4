package mailbox

import (
	"fmt"
	"math"
	"reflect"
	"time"

	"github.com/mailroom/mailroom/internal/rate"
)

// AtOnce is the period of a [LimitBy] that limits how many messages run together.
const AtOnce time.Duration = 0

// LimitBy is a limit of your own for each key, such as one that follows a tenant's plan. limitOf returns a
// message's key and that key's limit: n starts in any span of length per or, with [AtOnce], n running together.
//
// A key that is at its limit holds up no other, and may take no more of the mailbox than it leaves free. A message
// takes the permits of all its limits together, or none. A key has the limit that its latest message gave.
// A limit on what runs together implies [Concurrent], for 10,000 messages unless that is given.
func LimitBy[T any](limitOf func(T) (key string, n int), per time.Duration) Behavior {
	return func(c *Config) {
		c.Require(limitOf != nil, "LimitBy: the function is nil")
		c.Require(per >= 0, "LimitBy(limitOf, %v): give a positive period, or mailbox.AtOnce", per)
		c.Quotas = append(c.Quotas, Quota{Of: limitOf, Per: per})
	}
}

// ThroughputBy is [Throughput] for each key. See [LimitBy].
func ThroughputBy[T any](key func(T) string, n int, per time.Duration) Behavior {
	return func(c *Config) {
		c.Require(key != nil, "ThroughputBy: the key function is nil")
		c.Require(n > 0 && per > 0, "ThroughputBy(key, %d, %v): give at least 1 start in a positive period", n, per)
		limitAllBy(c, key, n, max(per, 1))
	}
}

// ConcurrentBy runs up to n messages of each key at once. See [LimitBy].
func ConcurrentBy[T any](key func(T) string, n int) Behavior {
	return func(c *Config) {
		c.Require(key != nil, "ConcurrentBy: the key function is nil")
		c.Require(n > 0, "ConcurrentBy(key, %d): give at least 1", n)
		limitAllBy(c, key, n, AtOnce)
	}
}

func limitAllBy[T any](c *Config, key func(T) string, n int, per time.Duration) {
	LimitBy(func(msg T) (string, int) { return key(msg), n }, per)(c)
	c.Quotas[len(c.Quotas)-1].N = n
}

// FairBy has the keys that have work take turns, a message each, so a new key waits about one round whatever the
// backlog. Priority comes first. A key may take no more of the mailbox than it leaves free. The empty key takes turns too.
func FairBy[T any](key func(T) string) Behavior {
	return func(c *Config) {
		c.Require(key != nil, "FairBy: the key function is nil")
		c.Require(c.FairKey == nil, "FairBy: given twice; combine the keys in one function")
		c.FairKey = key
	}
}

// Debounce holds a message until its key has been quiet for so long, or until atMost after the first of its burst, which may
// be [Forever]. A newer message takes its place, and needs no room unless other senders are waiting for some. The one that is replaced counts as dropped, and
// a sender that waits for it gets the outcome of the one that runs. A stop ends the wait of those that no store has.
func Debounce[T any](key func(T) string, quiet, atMost time.Duration) Behavior {
	return func(c *Config) {
		c.Require(key != nil, "Debounce: the key function is nil")
		c.Require(c.DebounceKey == nil, "Debounce: given twice; combine the keys in one function")
		c.DebounceKey, c.Debounce = key, rate.Debounce{Quiet: quiet, AtMost: atMost}
		err := c.Debounce.Check()
		c.Require(err == nil, "%w", err)
	}
}

// Shared makes some limits hold for all the nodes that run an actor of this name: [Throughput], [Concurrent],
// [ThroughputBy], [ConcurrentBy] and [LimitBy]. The nodes share them through the store if the actor's
// type is stored, and otherwise through the cluster. With neither, they are local.
//
// A node that loses its lease starts nothing. Under a limit on what runs together, it also cancels
// its handlers, and their messages run again with no attempt used.
func Shared(limits ...Behavior) Behavior {
	return func(c *Config) {
		var given Config
		given.Add(limits...)
		quotas := given.Quotas
		for _, limit := range given.Rates {
			quotas = append(quotas, Quota{N: limit.N, Per: limit.Per})
		}
		if given.Workers > 0 {
			quotas = append(quotas, Quota{N: given.Workers})
		}
		for _, q := range quotas {
			q.IsShared = true
			c.Quotas = append(c.Quotas, q)
		}
		c.problems = append(c.problems, given.problems...)
		given.Quotas, given.Rates, given.Workers, given.problems = nil, nil, 0, nil
		c.Require(len(limits) > 0 && reflect.ValueOf(given).IsZero(),
			"Shared: give it one or more of Throughput, Concurrent, ThroughputBy, ConcurrentBy and LimitBy, and put other behaviours beside it")
	}
}

// Quota is a limit that is for each key, or shared, or both.
type Quota struct {
	Of       any // a func(T) (string, int); nil if it is for the whole mailbox
	N        int // in place of the one from Of, unless it is 0
	Per      time.Duration
	IsShared bool
}

// String names the behaviour that made it.
func (q Quota) String() string {
	var name string
	switch {
	case q.N == 0 && q.Per == AtOnce:
		name = "LimitBy(AtOnce)"
	case q.N == 0:
		name = fmt.Sprintf("LimitBy(%v)", q.Per)
	case q.Of == nil && q.Per == AtOnce:
		name = fmt.Sprintf("Concurrent(%d)", q.N)
	case q.Of == nil:
		name = fmt.Sprintf("Throughput(%d, %v)", q.N, q.Per)
	case q.Per == AtOnce:
		name = fmt.Sprintf("ConcurrentBy(%d)", q.N)
	default:
		name = fmt.Sprintf("ThroughputBy(%d, %v)", q.N, q.Per)
	}
	if q.IsShared {
		return "Shared(" + name + ")"
	}
	return name
}

// impliedWorkers returns the concurrency of a mailbox that was not given Concurrent, or 0 if it has none.
func (c *Config) impliedWorkers() int {
	const most = 10_000
	workers := math.MaxInt
	for _, q := range c.Quotas {
		if q.Per == AtOnce && q.Of == nil {
			workers = min(workers, q.N)
		} else if q.Per == AtOnce {
			workers = min(workers, most)
		}
	}
	if workers == math.MaxInt {
		return 0
	}
	return workers
}

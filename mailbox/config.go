package mailbox

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/keyset"
	"github.com/mailroom/mailroom/internal/rate"
)

// Config is what a list of behaviours adds up to. It does not change once a mailbox has it.
type Config struct {
	Capacity      int
	MaxScheduled  int
	Overflow      Overflow
	Levels        int
	Workers       int // 0 where Concurrent was not asked for
	Delay         time.Duration
	Rates         []rate.Limit
	OrderKey      any // a func(T) string
	DedupKey      any // a func(T) string
	Remember      time.Duration
	MaxRemembered int
	Limits        []any // each a func() Limit[T]
	Quotas        []Quota
	FairKey       any // a func(T) string
	DebounceKey   any // a func(T) string
	Debounce      rate.Debounce

	// These follow from the kind of actor:
	BatchSize    int // 0 for single messages
	BatchWait    time.Duration
	HasEntities  bool // each key has an owner, and may fill only a share of the mailbox
	IsStateful   bool // a panic leaves the actor in need of fresh state
	IsListener   bool // it makes no dead letter unless a policy asks for one
	GivesReplies bool
	Filters      []HeaderFilter

	problems []error
}

// HeaderFilter drops the messages whose header does not match.
type HeaderFilter struct {
	Name  string
	Match func(value string) bool
}

// NewConfig returns that of a mailbox with these behaviours.
func NewConfig(behaviors ...Behavior) Config {
	c := Config{Capacity: 10_000, MaxScheduled: 1_000_000, Levels: 1, MaxRemembered: keyset.DefaultLimit}
	c.Add(behaviors...)
	return c
}

// Add applies more behaviours.
func (c *Config) Add(behaviors ...Behavior) {
	for _, apply := range behaviors {
		c.Require(apply != nil, "WithMailbox: a behaviour is nil")
		if apply != nil {
			apply(c)
		}
	}
}

// Require records a bad setting unless ok.
func (c *Config) Require(ok bool, format string, args ...any) {
	if !ok {
		c.problems = append(c.problems, fmt.Errorf(format, args...))
	}
}

// Check completes a Config, and returns every bad setting of a mailbox for messages of type T.
func Check[T any](c *Config) error {
	c.Workers = cmp.Or(c.Workers, c.impliedWorkers())
	checkType := func(setting string, given any, ok bool) {
		c.Require(ok || given == nil, "%s is a %T, but the messages are %v", setting, given, reflect.TypeFor[T]())
	}
	_, ok := c.OrderKey.(func(T) string)
	checkType("OrderedBy: the key function", c.OrderKey, ok)
	_, ok = c.DedupKey.(func(T) string)
	checkType("NoDuplicates or Distinct: the key function", c.DedupKey, ok)
	_, ok = c.FairKey.(func(T) string)
	checkType("FairBy: the key function", c.FairKey, ok)
	_, ok = c.DebounceKey.(func(T) string)
	checkType("Debounce: the key function", c.DebounceKey, ok)
	for _, q := range c.Quotas {
		_, ok = q.Of.(func(T) (string, int))
		c.Require(ok || q.Of == nil, "%v: the key function does not take the messages, which are %v", q, reflect.TypeFor[T]())
	}
	const maxQuotas = 100
	c.Require(len(c.Quotas) <= maxQuotas, "a mailbox can have at most %d limits that are shared or by key", maxQuotas)
	for _, limit := range c.Limits {
		_, ok = limit.(func() Limit[T])
		checkType("Custom: the function", limit, ok)
	}
	c.Require(c.BatchSize <= c.Capacity, "a batch of %d does not fit in Capacity(%d)", c.BatchSize, c.Capacity)
	c.Require(c.BatchSize == 0 || c.Limits == nil, "Custom: a limit is for single messages, and not for batches")
	return errors.Join(c.problems...)
}

// AtOnce returns how many messages can run together.
func (c *Config) AtOnce() int {
	return min(min(max(c.Workers, 1), 1<<20)*min(max(c.BatchSize, 1), 1<<20), c.Capacity)
}

// HasFlowKeys reports whether it limits, debounces or takes turns by key.
func (c *Config) HasFlowKeys() bool {
	return c.FairKey != nil || c.DebounceKey != nil || slices.ContainsFunc(c.Quotas, func(q Quota) bool { return q.Of != nil })
}

// IsShared reports whether any of its limits is.
func (c *Config) IsShared() bool {
	return slices.ContainsFunc(c.Quotas, func(q Quota) bool { return q.IsShared })
}

// JoinsMessages reports whether one message's sender may come to wait for another, whose deadline is then not the only one.
func (c *Config) JoinsMessages() bool { return c.DedupKey != nil || c.DebounceKey != nil }

// isSerial reports whether the whole mailbox is one ordered line.
func (c *Config) isSerial() bool { return c.Workers == 0 && c.OrderKey == nil }

package mailbox

import (
	"fmt"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/keyset"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// A flow key is one that promises no order. FairBy and each Quota keep a table of theirs, and a message has a
// record of its own keys from when it is accepted until it ends. This file keeps those; see also turns.go, quotas.go and debounce.go.

// flows is the state of a mailbox that has any such behaviour.
type flows[T any] struct {
	rules  []*rule                 // FairBy's first, if it is given
	keysOf []func(T) (string, int) // by rule; nil where that has no keys
	isFair bool
	turns  turns[T] // in place of the line of ready messages, under FairBy

	heldKeys         map[*flowKey]struct{} // that messages wait for
	timers           keyTimers
	heldBackInMemory int // of those messages, the ones that no store has
	overdrawn        int // see [Mailbox.lacksFlowShare]
	sharer           *permits.Sharer[keyState]
	sharesRunning    bool // a limit on what runs together is shared

	debounceKey func(T) string
	bursts      keyset.Map[*burst]
	endedBursts keyset.Map[*burst] // until their messages have ended; by the keys of bursts
	replaced    []message.Sink     // of the messages that newer ones have replaced, to be told so
	isTelling   bool

	names        sync.Pool // of *flowNames
	spareRecords spares[flow]
	spareTurns   spares[turn[T]]
	sweeper      *time.Timer
	sweepAt      clock.Time // zero if that is not set
}

// The types that follow are not generic, so that a program has one copy of package permits.

// rule is FairBy, or a Quota.
type rule struct {
	Quota
	hasKeys bool // or else it is for the whole mailbox
	table   *permits.Table[keyState]
	isFair  bool
}

type flowKey = permits.Key[keyState]

// keyState is what a mailbox keeps for a flow key.
type keyState struct {
	load int32     // its messages that take room
	turn any       // a *turn[T]: of a key of FairBy, one of those that it has
	held *heldBack // while messages wait for its limit, or have been woken from that
}

// flow is a message's record.
type flow struct {
	keys   []*flowKey // by rule; nil where it has none
	few    [2]*flowKey
	heldBy int        // the rule that it waits for or has been woken by, from 1
	sentBy int        // the rule from which it has gone onward to that, from 1
	level  int        // at which it was woken
	tookAt clock.Time // its permits

	debounceKey keyset.Key
	burst       *burst // while it is the newest of one

	takesRoom, isOverdrawn bool
	isWoken, hasPermits    bool
	isSuperseded           bool // a later burst of its key has ended while it ran, so it gets no retry
	awaitsRetry            bool // see [Mailbox.holdBackRetry]
	isExempt               bool // its entity has moved, so it starts only to be handed back
}

// flowNames is what the user's functions say of a message.
type flowNames struct {
	byRule   []flowName
	debounce keyset.Key
}

type flowName struct {
	text  string
	hash  keyset.Key // not set if the rule leaves the message alone
	limit int
}

// noKey stands for the empty key, where that is counted.
const noKey = "\x00"

func newFlows[T any](m *Mailbox[T]) *flows[T] {
	c := m.config
	f := &flows[T]{heldKeys: map[*flowKey]struct{}{}, bursts: keyset.NewMap[*burst]()}
	f.debounceKey, _ = c.DebounceKey.(func(T) string)
	if key, ok := c.FairKey.(func(T) string); ok {
		f.keysOf = append(f.keysOf, func(msg T) (string, int) { return key(msg), 1 })
		f.isFair, f.rules = true, append(f.rules, &rule{hasKeys: true, table: permits.NewTable[keyState](0, 1), isFair: true})
	}
	alike := map[string]int{}
	for _, q := range c.Quotas {
		r := &rule{Quota: q, hasKeys: q.Of != nil, table: permits.NewTable[keyState](q.Per, c.MaxRemembered)}
		keyOf, _ := q.Of.(func(T) (string, int))
		f.rules, f.keysOf = append(f.rules, r), append(f.keysOf, keyOf)
		if !q.IsShared {
			continue
		} else if f.sharer == nil {
			f.sharer = permits.NewSharer((*sharerHost[T])(m), m.env.Clock, c.AtOnce())
		}
		// Builds agree on this name whatever their numbers, and however they order limits of different kinds.
		kind := fmt.Sprintf("%q %d %t", m.name(), q.Per, q.Of != nil)
		alike[kind]++
		f.sharer.Add(r.table, fmt.Sprint(kind, " ", alike[kind]))
		f.sharesRunning = f.sharesRunning || q.Per == AtOnce
	}
	return f
}

// findNames runs user code. Give its result to releaseNames, unless the sender has to wait.
func (f *flows[T]) findNames(msg T, a *Arrival) (*flowNames, error) {
	names := fromPool[flowNames](&f.names)
	names.byRule, names.debounce = names.byRule[:0], keyset.Key{}
	for i, r := range f.rules {
		var name flowName
		if r.hasKeys {
			name.text, name.limit = f.keysOf[i](msg)
		}
		if r.N > 0 {
			name.limit = r.N
		}
		if name.text == "" && (r.isFair || !r.hasKeys) {
			name.text = noKey
		} else if name.text != "" && name.limit < 1 {
			return nil, sentinel.Invalidf("LimitBy: key %q was given a limit of %d; give at least 1", name.text, name.limit)
		}
		name.hash = r.table.KeyOf(name.text)
		names.byRule = append(names.byRule, name)
	}
	if f.debounceKey != nil && !a.IsRepeat && a.Ticket.attempts() == 0 && !a.Ticket.runsAlone() { // one that comes again is older than any that waits
		names.debounce = f.bursts.KeyOf(f.debounceKey(msg))
	}
	return names, nil
}

func (m *Mailbox[T]) releaseNames(a *Arrival) {
	if names := a.keys.flow; names != nil {
		a.keys.flow = nil
		m.more.flows.names.Put(names)
	}
}

// FlowKey returns a message's key by FairBy or, without that, by the first limit that has keys. It runs user code.
func (m *Mailbox[T]) FlowKey(msg any) string {
	if typed, ok := msg.(T); ok && m.hasFlows {
		for _, keyOf := range m.more.flows.keysOf {
			if keyOf != nil {
				key, _ := keyOf(typed)
				return key
			}
		}
	}
	return ""
}

// joinFlows gives an arriving message its record.
func (m *Mailbox[T]) joinFlows(t *Ticket, k *keys) {
	all := m.more.flows
	f := all.spareRecords.take(&m.pools.flows)
	f.keys, f.debounceKey, f.isOverdrawn = f.few[:0], k.flow.debounce, k.isOverdrawn
	for i, name := range k.flow.byRule {
		var key *flowKey
		if name.hash.IsSet() {
			key = all.rules[i].table.Use(name.text, name.hash, name.limit)
		}
		f.keys = append(f.keys, key)
	}
	t.flow = f
}

// leaveFlows is called as a message ends, wherever it was.
func (m *Mailbox[T]) leaveFlows(t *Ticket) {
	all, f := m.more.flows, t.flow
	m.forgetBurst(t, f)
	m.stopWaiting(t, f)
	if f.takesRoom {
		m.countLoad(f, -1)
	}
	for _, key := range f.keys {
		if key != nil {
			m.leaveKey(key)
		}
	}
	t.flow = nil
	*f = flow{}
	all.spareRecords.put(f, &m.pools.flows)
}

// sweepEvery is the shortest time between two sweeps that have caught up.
const sweepEvery = 100 * time.Millisecond

func (m *Mailbox[T]) leaveKey(key *flowKey) {
	if key.Leave(m.env.Clock) {
		m.sweepBy(m.env.Clock.Now().Add(sweepEvery))
	}
}

func (m *Mailbox[T]) sweepBy(at clock.Time) {
	switch f := m.more.flows; {
	case at == clock.Never || m.state.IsClosed || f.sweepAt != 0 && f.sweepAt <= at:
	case f.sweeper == nil:
		f.sweeper, f.sweepAt = time.AfterFunc(m.env.Clock.Until(at), m.sweepKeys), at
	default:
		f.sweeper.Reset(m.env.Clock.Until(at))
		f.sweepAt = at
	}
}

// sweepKeys frees the keys that are idle.
func (m *Mailbox[T]) sweepKeys() {
	m.mu.Lock()
	defer m.mu.Unlock()
	f, now := m.more.flows, m.env.Clock.Now()
	f.sweepAt = 0
	for _, r := range f.rules {
		if next := r.table.Sweep(now); next <= now {
			m.sweepBy(now)
		} else {
			m.sweepBy(max(next, now.Add(sweepEvery)))
		}
	}
}

// trimFlows is called as the last worker leaves.
func (m *Mailbox[T]) trimFlows() {
	f := m.more.flows
	f.spareRecords.release(&m.pools.flows)
	f.spareTurns.release(&m.pools.turns)
	f.bursts.Trim()
	f.endedBursts.Trim()
	for _, r := range f.rules {
		r.table.Trim()
	}
}

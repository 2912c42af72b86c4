package permits

import (
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/keyset"
	"github.com/mailroom/mailroom/internal/rate"
)

// Table is the keys of one limit. It has a key while that is in use, and then until its last start has expired.
// D is what its owner keeps for each. The owner's lock guards it, but for KeyOf.
type Table[D any] struct {
	per        time.Duration
	maxResting int
	keys       keyset.Map[*Key[D]]
	resting    []rest[D] // the keys that have fallen idle with starts to remember, by time
	spare      []*Key[D]

	sharer *Sharer[D] // nil unless the limit is shared
	name   string     // by which other nodes know it
}

type rest[D any] struct {
	key   *Key[D]
	until clock.Time
}

const maxSpare = 256

// NewTable returns one that counts the starts in any span of length per or, if that is 0, what is running.
// While it remembers the starts of maxIdle keys that are not in use, no new key can start.
func NewTable[D any](per time.Duration, maxIdle int) *Table[D] {
	return &Table[D]{per: per, maxResting: maxIdle, keys: keyset.NewMap[*Key[D]]()}
}

// Key is the permits of one key.
type Key[D any] struct {
	Data D
	Name string

	table     *Table[D]
	hash      keyset.Key
	starts    rate.Window // its N is the key's limit, also where it counts what is running
	running   int32
	uses      int32
	isResting bool
	share     *share // while it has, or wants, a claim
}

// KeyOf hashes a name that is not empty.
func (t *Table[D]) KeyOf(name string) keyset.Key { return t.keys.KeyOf(name) }

// Get returns nil if the table lacks the key.
func (t *Table[D]) Get(hash keyset.Key) *Key[D] { return t.keys.Get(hash) }

// IsFull reports whether it remembers all the idle keys that it may.
func (t *Table[D]) IsFull() bool { return len(t.resting) >= t.maxResting }

// Trim gives back the memory of keys that have gone.
func (t *Table[D]) Trim() { t.keys.Trim() }

// Use returns a key, which it keeps until Leave, and sets its limit.
func (t *Table[D]) Use(name string, hash keyset.Key, limit int) *Key[D] {
	k := t.keys.Get(hash)
	if k == nil {
		if last := len(t.spare) - 1; last >= 0 {
			k, t.spare = t.spare[last], t.spare[:last]
		} else {
			k = new(Key[D])
		}
		k.Name, k.table, k.hash, k.starts.Per = name, t, hash, t.per
		t.keys.Put(hash, k)
	}
	k.uses++
	k.starts.N = limit
	return k
}

// Keep is another Use of a key that is in use.
func (k *Key[D]) Keep() { k.uses++ }

// Leave undoes a Use. It reports whether the table now has something for Sweep to do, and had nothing before.
func (k *Key[D]) Leave(clk *clock.Clock) (needsSweep bool) {
	if k.uses--; k.uses > 0 || k.isResting {
		return false
	}
	t := k.table
	if k.starts.Len() == 0 {
		t.remove(k)
		return false
	}
	return t.retire(k, clk.Now()) && len(t.resting) == 1
}

// retire removes an idle key, or else has it rest and reports true.
func (t *Table[D]) retire(k *Key[D], now clock.Time) bool {
	expiries := k.starts.Expiries(now)
	if len(expiries) == 0 {
		t.remove(k)
		return false
	}
	until := expiries[len(expiries)-1]
	if n := len(t.resting); n > 0 {
		until = max(until, t.resting[n-1].until)
	}
	k.isResting, t.resting = true, append(t.resting, rest[D]{k, until})
	return true
}

func (t *Table[D]) remove(k *Key[D]) {
	t.keys.Remove(k.hash)
	if *k = (Key[D]{}); len(t.spare) < maxSpare {
		t.spare = append(t.spare, k)
	}
}

// sweepStep bounds the time for which a Sweep has its owner's lock.
const sweepStep = 4096

// Sweep frees idle keys whose starts have expired. It returns when to call it next, or Never.
func (t *Table[D]) Sweep(now clock.Time) clock.Time {
	for i := 0; i < sweepStep && len(t.resting) > 0 && t.resting[0].until <= now; i++ {
		k := t.resting[0].key
		t.resting[0].key, t.resting = nil, t.resting[1:]
		if k.isResting = false; k.uses == 0 {
			t.retire(k, now)
		}
	}
	t.Trim()
	if len(t.resting) == 0 {
		t.resting = nil
		return clock.Never
	}
	return t.resting[0].until
}

// Limit returns the key's, for all nodes if it is shared.
func (k *Key[D]) Limit() int { return k.starts.N }

// Running returns how many permits have been taken and not finished, if it is no rate.
func (k *Key[D]) Running() int { return int(k.running) }

// allowed returns how many permits this node may use.
func (k *Key[D]) allowed() int {
	switch t := k.table; {
	case t.sharer.IsSharing():
		return t.sharer.allowed(k)
	case t.IsFull() && !k.isResting && k.starts.Len() == 0:
		return 0
	}
	return k.starts.N
}

// busy returns how many it is using.
func (k *Key[D]) busy(now clock.Time) int { return int(k.running) + len(k.starts.Expiries(now)) }

// Free returns how many more could start at now.
func (k *Key[D]) Free(now clock.Time) int { return k.allowed() - k.busy(now) }

// IsFree reports whether one more could start. It reads the clock only if it must.
func (k *Key[D]) IsFree(clk *clock.Clock) bool {
	allowed := k.allowed()
	return int(k.running)+k.starts.Len() < allowed || k.starts.Len() > 0 && k.busy(clk.Now()) < allowed
}

// NextFree returns when time alone next frees a permit, or Never.
func (k *Key[D]) NextFree(now clock.Time) clock.Time {
	t := k.table
	if expiries := k.starts.Expiries(now); len(expiries) > 0 {
		return expiries[0]
	} else if t.IsFull() && !t.sharer.IsSharing() { // then a Sweep makes room for it
		return t.resting[0].until
	}
	return clock.Never
}

// IsRate reports whether it counts starts, and so needs the time in Take.
func (k *Key[D]) IsRate() bool { return k.table.per > 0 }

// Take uses a permit that is free.
func (k *Key[D]) Take(now clock.Time) {
	if k.IsRate() {
		k.starts.Free(now)
		k.starts.Take(now)
	} else {
		k.running++
	}
	if k.share != nil {
		k.table.sharer.noteTaken(k)
	}
}

// Finish is called once for each Take, when its message is no longer running. It reports whether that frees a permit.
func (k *Key[D]) Finish() (isFreed bool) {
	if k.IsRate() {
		return false
	}
	if k.running--; k.share != nil {
		k.table.sharer.noteFinished(k)
	}
	return true
}

// GiveBack undoes the Take, at that time, of a rate's permit.
func (k *Key[D]) GiveBack(taken clock.Time) { k.starts.GiveBack(taken) }

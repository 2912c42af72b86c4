package keyset

import "math/bits"

// table maps Keys to values. They are hashes already, so it hashes nothing, and a lookup reads one place in memory.
// Each entry is at the first free index from the one that its key's highest bits give.
type table[V any] struct {
	entries []entry[V] // its length is a power of two
	count   int
}

type entry[V any] struct {
	value V
	key   Key // zero if the entry is free
}

func (t *table[V]) home(key Key) int {
	index, _ := bits.Mul64(key.a, uint64(len(t.entries)))
	return int(index)
}

// index returns that of the key's entry, or of the free one that it would take.
func (t *table[V]) index(key Key) int {
	i := t.home(key)
	for t.entries[i].key != key && t.entries[i].key.IsSet() {
		i = (i + 1) & (len(t.entries) - 1)
	}
	return i
}

func (t *table[V]) get(key Key) (value V, ok bool) {
	if t.count == 0 {
		return value, false
	}
	e := &t.entries[t.index(key)]
	return e.value, e.key.IsSet()
}

// put reports whether the key is new.
func (t *table[V]) put(key Key, value V) (isNew bool) {
	if t.count >= len(t.entries)*5/8 {
		t.resize(max(2*len(t.entries), 8))
	}
	e := &t.entries[t.index(key)]
	if isNew = !e.key.IsSet(); isNew {
		t.count++
	}
	e.key, e.value = key, value
	return isNew
}

func (t *table[V]) resize(size int) {
	old := t.entries
	t.entries = make([]entry[V], size)
	for _, e := range old {
		if e.key.IsSet() {
			t.entries[t.index(e.key)] = e
		}
	}
}

// remove closes the gap with the entries that had to pass it.
func (t *table[V]) remove(key Key) {
	if t.count == 0 {
		return
	}
	gap, mask := t.index(key), len(t.entries)-1
	if !t.entries[gap].key.IsSet() {
		return
	}
	for i := (gap + 1) & mask; t.entries[i].key.IsSet(); i = (i + 1) & mask {
		if (i-t.home(t.entries[i].key))&mask >= (i-gap)&mask {
			t.entries[gap], gap = t.entries[i], i
		}
	}
	t.entries[gap] = entry[V]{}
	t.count--
}

package keyset

// Map finds a value by a Key. With many keys it is quicker than Go's own, since a lookup reads one place
// in memory and not the key's text, and its caller can do the hashing before it takes a lock.
// The zero Map is empty, and cannot hash. It is not safe for concurrent use, but for KeyOf.
type Map[V any] struct {
	hasher
	table table[V]
}

// NewMap returns an empty one.
func NewMap[V any]() Map[V] { return Map[V]{hasher: newHasher()} }

// Get returns the zero value if there is none.
func (m *Map[V]) Get(key Key) V {
	value, _ := m.table.get(key)
	return value
}

// Find is Get by the key's text.
func (m *Map[V]) Find(key string) V { return m.Get(m.KeyOf(key)) }

// Put adds or replaces a value.
func (m *Map[V]) Put(key Key, value V) { m.table.put(key, value) }

// Remove does nothing if the key has no value.
func (m *Map[V]) Remove(key Key) { m.table.remove(key) }

// Len returns the number of values.
func (m *Map[V]) Len() int { return m.table.count }

// Values yields them in no order. The Map must not change meanwhile.
func (m *Map[V]) Values(yield func(V) bool) {
	for i := range m.table.entries {
		if e := &m.table.entries[i]; e.key.IsSet() && !yield(e.value) {
			return
		}
	}
}

// Trim gives back the memory of a Map that has lost most of its values.
func (m *Map[V]) Trim() {
	const smallest = 1024
	size := len(m.table.entries)
	for size > smallest && m.table.count < size/8 {
		size /= 2
	}
	if size < len(m.table.entries) {
		m.table.resize(size)
	}
}

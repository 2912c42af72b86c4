package session

// ring is a queue whose items are found by their numbers, which count from 0. To drop the oldest, raise first.
type ring[T any] struct {
	items      []T // its length is a power of two
	first, end uint64
}

func (r *ring[T]) has(number uint64) bool { return r.first <= number && number < r.end }
func (r *ring[T]) at(number uint64) *T    { return &r.items[number&uint64(len(r.items)-1)] }
func (r *ring[T]) isFull() bool           { return r.end-r.first == uint64(len(r.items)) }

// last returns nil if the ring is empty.
func (r *ring[T]) last() *T {
	if r.first == r.end {
		return nil
	}
	return r.at(r.end - 1)
}

// add returns the place of a new item, as the last to have it left it.
func (r *ring[T]) add() *T {
	if r.isFull() {
		r.grow()
	}
	r.end++
	return r.at(r.end - 1)
}

func (r *ring[T]) grow() {
	old := *r
	r.items = make([]T, max(2*len(r.items), 16))
	for number := r.first; number < r.end; number++ {
		*r.at(number) = *old.at(number)
	}
}

package session

import (
	"encoding/binary"
	"slices"
	"sync"
	"sync/atomic"
)

// frame is one as it goes on the wire. It is also the record of its messages, at both ends, until they are settled.
type frame struct {
	bytes []byte
	users atomic.Int32 // its channel, and its unsettled messages as one

	unsettled int    // an Inbound's messages, or an Outbound's runs
	endTag    uint64 // of an Outbound's: after that of its last message
	isLent    bool   // of an Inbound's: its messages are among its users
}

// capacities are the sizes of frames that are recycled. So a frame holds at most 12 times what it needs, or 1 KiB.
var capacities = [...]int{1 << 10, 12 << 10, frameTarget + 16<<10}

// Buffers recycles the memory of a node's frames.
type Buffers struct{ pools [len(capacities)]sync.Pool }

// get returns an empty frame with room for so many bytes of items, and one user.
func (s *Buffers) get(size int) (f *frame) {
	size += headerSize
	if class, _ := slices.BinarySearch(capacities[:], size); class < len(capacities) {
		f, _ = s.pools[class].Get().(*frame)
		size = capacities[class]
	}
	if f == nil {
		f = &frame{bytes: make([]byte, 0, size)}
	}
	f.bytes, f.isLent = f.bytes[:headerSize], false
	f.users.Store(1)
	return f
}

// release takes away a user.
func (s *Buffers) release(f *frame) {
	if class := slices.Index(capacities[:], cap(f.bytes)); f.users.Add(-1) == 0 && class >= 0 {
		s.pools[class].Put(f)
	}
}

// backlog is the frames that wait to be written.
type backlog struct {
	spare  *Buffers
	frames []*frame
}

// last returns the frame to append an item to, which has room for about so many bytes.
func (b *backlog) last(size int) *frame {
	if len(b.frames) == 0 {
		b.frames = append(b.frames, b.spare.get(size))
	}
	f := b.frames[len(b.frames)-1]
	switch needed := len(f.bytes) + size; {
	case len(f.bytes) >= frameTarget || needed > max(cap(f.bytes), capacities[len(capacities)-1]):
		f = b.spare.get(max(size, frameTarget))
		b.frames = append(b.frames, f)
	case needed > cap(f.bytes):
		larger := b.spare.get(needed - headerSize)
		smaller := f.bytes
		f.bytes = larger.bytes[:len(smaller)]
		copy(f.bytes, smaller)
		larger.bytes = smaller
		b.spare.release(larger)
	}
	return f
}

// take returns the first frame, or nil.
func (b *backlog) take() *frame {
	if len(b.frames) == 0 {
		return nil
	}
	first := b.frames[0]
	b.frames = slices.Delete(b.frames, 0, 1)
	return first
}

// addNumbers appends an item that has only numbers.
func (b *backlog) addNumbers(kind byte, numbers ...uint64) {
	f := b.last(1 + binary.MaxVarintLen64*len(numbers))
	f.bytes = appendItem(f.bytes, kind, numbers...)
}

package session

import (
	"maps"
	"slices"
)

// unsettled finds messages by their tags. Most end nearly in order, and are in a ring, with their records in
// the frames that carried them. One that the others have left far behind moves to a map, with its own copy.
type unsettled[M any] struct {
	spare      *Buffers
	ring       []inRing[M] // its length is a power of two
	first, end uint64
	count      int // in the ring
	stragglers map[uint64]*straggler[M]
}

type inRing[M any] struct {
	msg       M
	frame     *frame // nil once it has ended
	end, size int32  // of its record there
}

type straggler[M any] struct {
	msg    M
	record Record
}

func (u *unsettled[M]) at(tag uint64) *inRing[M] { return &u.ring[tag&uint64(len(u.ring)-1)] }

// add copies a message whose record is the last size bytes of f.
func (u *unsettled[M]) add(msg *M, f *frame, size int) (tag uint64) {
	if u.end-u.first == uint64(len(u.ring)) {
		u.makeRoom()
	}
	if f.unsettled == 0 {
		f.users.Add(1)
	}
	f.unsettled++
	added := u.at(u.end)
	added.msg, added.frame, added.end, added.size = *msg, f, int32(len(f.bytes)), int32(size)
	u.count++
	u.end++
	return u.end - 1
}

func (u *unsettled[M]) makeRoom() {
	if tag := u.first; 2*u.count < len(u.ring) {
		if u.stragglers == nil {
			u.stragglers = map[uint64]*straggler[M]{}
		}
		u.remove(tag, func(msg *M, record Record) { u.stragglers[tag] = &straggler[M]{*msg, record.Clone()} })
		return
	}
	old := *u
	u.ring = make([]inRing[M], max(2*len(u.ring), 16))
	for tag := u.first; tag < u.end; tag++ {
		*u.at(tag) = *old.at(tag)
	}
}

// shrink frees a ring that is empty.
func (u *unsettled[M]) shrink() {
	if u.count == 0 {
		u.ring = nil
	}
}

// remove lends a message to use, which must not add one, and forgets it. It reports false if it has no such message.
func (u *unsettled[M]) remove(tag uint64, use func(*M, Record)) bool {
	if tag < u.first || tag >= u.end {
		s := u.stragglers[tag]
		if delete(u.stragglers, tag); s != nil {
			use(&s.msg, s.record)
		}
		return s != nil
	}
	found := u.at(tag)
	f := found.frame
	if f == nil {
		return false
	}
	use(&found.msg, Record{head: f.bytes[found.end-found.size : found.end]})
	*found = inRing[M]{}
	u.count--
	if f.unsettled--; f.unsettled == 0 {
		u.spare.release(f)
	}
	for u.first < u.end && u.at(u.first).frame == nil {
		u.first++
	}
	return true
}

// tags returns, in order, some that include those of all its messages.
func (u *unsettled[M]) tags() []uint64 {
	tags := slices.Sorted(maps.Keys(u.stragglers))
	for tag := u.first; tag < u.end; tag++ {
		tags = append(tags, tag)
	}
	return tags
}

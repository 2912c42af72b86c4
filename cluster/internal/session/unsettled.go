package session

import (
	"maps"
	"slices"
)

// unsettled finds messages by their tags. Their records are in the frames that carried them, and those that follow
// one another there with an equal M share it, as a run. What is kept for each message has no pointer for the collector to follow.
//
// Most messages end nearly in order. One that the others have left far behind moves to a map, with its own copy of the record.
type unsettled[M comparable] struct {
	spare      *Buffers
	marks      ring[mark] // by tag
	runs       ring[run[M]]
	count      int // of the marks that have not ended
	stragglers map[uint64]*straggler[M]
}

// mark says where a message's record is.
type mark struct {
	run       uint64
	order     uint64
	end, size int32 // end is 0 once the message has ended
}

type run[M any] struct {
	msg   M
	frame *frame // nil once all its messages have ended
	left  int
}

type straggler[M any] struct {
	msg    M
	record Record
}

// nextTag returns that of the next message to be added.
func (u *unsettled[M]) nextTag() uint64 { return u.marks.end }

// add copies a message whose record is the last size bytes of f.
func (u *unsettled[M]) add(msg *M, f *frame, size int, order uint64) (tag uint64) {
	if u.marks.isFull() && 2*u.count < len(u.marks.items) {
		u.setAsideFirst()
	}
	r := u.runs.last()
	if r == nil || r.frame != f || r.msg != *msg {
		r = u.runs.add()
		r.msg, r.frame = *msg, f
		if f.unsettled++; f.unsettled == 1 {
			f.users.Add(1)
		}
	}
	r.left++
	u.count++
	*u.marks.add() = mark{u.runs.end - 1, order, int32(len(f.bytes)), int32(size)}
	return u.marks.end - 1
}

func (u *unsettled[M]) setAsideFirst() {
	if u.stragglers == nil {
		u.stragglers = map[uint64]*straggler[M]{}
	}
	tag := u.marks.first
	u.remove(tag, func(msg *M, record Record) { u.stragglers[tag] = &straggler[M]{*msg, record.Clone()} })
}

// shrink frees the rings if they are empty.
func (u *unsettled[M]) shrink() {
	if u.count == 0 {
		u.marks.items, u.runs.items = nil, nil
	}
}

// remove lends a message to use, which must not add one, and forgets it. It reports false if it has no such message.
func (u *unsettled[M]) remove(tag uint64, use func(*M, Record)) bool {
	if !u.marks.has(tag) {
		s := u.stragglers[tag]
		if delete(u.stragglers, tag); s != nil {
			use(&s.msg, s.record)
		}
		return s != nil
	}
	m := u.marks.at(tag)
	if m.end == 0 {
		return false
	}
	r := u.runs.at(m.run)
	use(&r.msg, Record{head: r.frame.bytes[m.end-m.size : m.end], Order: m.order})
	m.end = 0
	u.leaveRun(r, 1)
	return true
}

// removeSome is remove for as many messages, from tag up to end, as share one M. It returns how many those were.
func (u *unsettled[M]) removeSome(tag, end uint64, use func(msg *M, count, bytes int)) (count int) {
	if !u.marks.has(tag) {
		u.remove(tag, func(msg *M, record Record) {
			count = 1
			use(msg, 1, record.Size())
		})
		return count
	}
	number, bytes := u.marks.at(tag).run, 0
	for end = min(end, u.marks.end); tag < end; tag++ {
		m := u.marks.at(tag)
		if m.end == 0 || m.run != number {
			break
		}
		count, bytes, m.end = count+1, bytes+int(m.size), 0
	}
	if count > 0 {
		r := u.runs.at(number)
		use(&r.msg, count, bytes)
		u.leaveRun(r, count)
	}
	return count
}

// leaveRun forgets so many messages of a run, whose marks have ended.
func (u *unsettled[M]) leaveRun(r *run[M], count int) {
	u.count -= count
	if r.left -= count; r.left == 0 {
		if r.frame.unsettled--; r.frame.unsettled == 0 {
			u.spare.release(r.frame)
		}
		*r = run[M]{}
	}
	for u.marks.has(u.marks.first) && u.marks.at(u.marks.first).end == 0 {
		u.marks.first++
	}
	for u.runs.has(u.runs.first) && u.runs.at(u.runs.first).left == 0 {
		u.runs.first++
	}
}

// tags returns, in order, some that include those of all its messages.
func (u *unsettled[M]) tags() []uint64 {
	tags := slices.Sorted(maps.Keys(u.stragglers))
	for tag := u.marks.first; tag < u.marks.end; tag++ {
		tags = append(tags, tag)
	}
	return tags
}

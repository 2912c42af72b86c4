// Package room is the line in which senders wait for room in a bounded queue: a mailbox,
// or the window to another node. It is first come, first served, and shares the room between keys.
//
// A key may take no more than it leaves free. So one that is stuck stops at half of
// the queue, the next at half of the rest, and so on, and none shuts out the others.
package room

import (
	"container/list"
	"math"
	"slices"
)

// Shortage is why a message cannot be accepted yet.
type Shortage uint8

// The shortages.
const (
	None    Shortage = iota
	OfRoom           // the queue is full, or others came first
	OfShare          // its key has taken all that one key may
)

// Space is the queue that senders wait for. Both figures have one unit, of its own choice.
type Space interface {
	FreeRoom() int
	LoadOf(key string) int
}

// Sender is one that waits.
type Sender[W any] struct {
	Who W
	Key string // whose share it lacks; Admit may change it
	// Admit accepts or refuses its message, or else says what it must wait for.
	Admit func() (Shortage, error)

	number uint64
	lack   Shortage
	line   *list.List
	place  *list.Element
}

// Lack returns what it waits for.
func (s *Sender[W]) Lack() Shortage { return s.lack }

// Line has a line for room, and one for each key that has its share. The queue's lock guards it.
type Line[W any] struct {
	forRoom   list.List // of *Sender
	byKey     map[string]*list.List
	count     uint64     // of those that have ever waited
	leastLoad int        // no key in byKey has less
	admitting *Sender[W] // whose Admit is running
}

func (l *Line[W]) at(e *list.Element) *Sender[W] { return e.Value.(*Sender[W]) } //nolint:forcetypeassert // the lines hold nothing else

// IsEmpty reports whether nobody waits.
func (l *Line[W]) IsEmpty() bool { return l.forRoom.Len() == 0 && len(l.byKey) == 0 }

// HasKeys reports whether any sender waits for its key's share.
func (l *Line[W]) HasKeys() bool { return len(l.byKey) > 0 }

// IsAhead reports whether others have waited longer for room than the sender who asks.
func (l *Line[W]) IsAhead() bool { return l.admitting == nil && l.forRoom.Len() > 0 }

// LacksShare reports whether the sender who asks must wait for its key, which has this load.
func (l *Line[W]) LacksShare(key string, load, free int) bool {
	if load >= free || len(l.byKey) == 0 {
		return load >= free
	}
	line := l.byKey[key]
	return line != nil && (l.admitting == nil || l.admitting.number > l.at(line.Front()).number)
}

// Add puts a sender at the back of the line for what it lacks.
func (l *Line[W]) Add(s *Sender[W], lack Shortage, space Space) {
	l.count++
	s.number = l.count
	l.insert(s, lack, space)
}

// insert keeps each line in order of arrival.
func (l *Line[W]) insert(s *Sender[W], lack Shortage, space Space) {
	s.lack, s.line = lack, &l.forRoom
	if lack == OfShare {
		l.leastLoad = min(l.leastLoad, space.LoadOf(s.Key))
		if l.byKey == nil {
			l.byKey = map[string]*list.List{}
		}
		if l.byKey[s.Key] == nil {
			l.byKey[s.Key] = list.New()
		}
		s.line = l.byKey[s.Key]
	}
	if last := s.line.Back(); last == nil || l.at(last).number < s.number {
		s.place = s.line.PushBack(s)
		return
	}
	later := s.line.Front()
	for l.at(later).number < s.number {
		later = later.Next()
	}
	s.place = s.line.InsertBefore(s, later)
}

// Remove takes a sender out of its line.
func (l *Line[W]) Remove(s *Sender[W]) {
	s.line.Remove(s.place)
	if s.lack == OfShare && s.line.Len() == 0 {
		delete(l.byKey, s.Key)
	}
}

func (l *Line[W]) move(s *Sender[W], lack Shortage, space Space) {
	l.Remove(s)
	l.insert(s, lack, space)
}

// Admit lets in those for whom there is room, and calls done for each that leaves the line.
func (l *Line[W]) Admit(space Space, done func(W, error)) {
	for l.forRoom.Len() > 0 || l.recall(space) {
		s := l.at(l.forRoom.Front())
		l.admitting = s
		lack, err := s.Admit()
		l.admitting = nil
		switch lack {
		case OfRoom:
			return
		case OfShare:
			l.move(s, lack, space)
		case None:
			l.Remove(s)
			done(s.Who, err)
		}
	}
}

// recall puts in line for room a sender whose key's share has grown, if there is one.
func (l *Line[W]) recall(space Space) bool {
	free, least := space.FreeRoom(), math.MaxInt
	if free <= l.leastLoad {
		return false
	}
	for key, line := range l.byKey {
		load := space.LoadOf(key)
		if load < free {
			l.move(l.at(line.Front()), OfRoom, space)
			return true
		}
		least = min(least, load)
	}
	l.leastLoad = least
	return false
}

// MessageEnded has the first sender of a key try again at the next Admit. If no
// message of the key is left, whose end would do that for the next, it has them all.
func (l *Line[W]) MessageEnded(key string, space Space) {
	if len(l.byKey) == 0 || l.byKey[key] == nil {
		return
	}
	line, load := l.byKey[key], space.LoadOf(key)
	l.leastLoad = min(l.leastLoad, load)
	for load == 0 && line.Len() > 1 {
		l.move(l.at(line.Back()), OfRoom, space)
	}
	l.move(l.at(line.Front()), OfRoom, space)
}

// All returns those that wait, in order of arrival.
func (l *Line[W]) All() (all []*Sender[W]) {
	add := func(line *list.List) {
		for e := line.Front(); e != nil; e = e.Next() {
			all = append(all, l.at(e))
		}
	}
	add(&l.forRoom)
	for _, line := range l.byKey {
		add(line)
	}
	slices.SortFunc(all, func(a, b *Sender[W]) int { return int(a.number - b.number) })
	return all
}

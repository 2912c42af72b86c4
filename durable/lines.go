package durable

import (
	"cmp"
	"container/heap"
	"slices"
)

const (
	maxLines  = 100_000 // keys of one consumer whose order it knows; the rest wait in the store
	maxPlaces = 1 << 18 // shared out among those, to say how many of each one's rows it knows
	maxDepth  = 256     // of one
)

// place is where a row stands among those of its queue.
type place struct {
	priority int
	seq      int64
	flow     int64
}

func (p place) compare(q place) int {
	return cmp.Or(cmp.Compare(p.priority, q.priority), cmp.Compare(p.seq, q.seq))
}

// lineRow is a row of a line.
type lineRow struct {
	place
	key int64
}

// line is the rows of one key. They run in the order of their seq.
type line struct {
	key      int64
	rows     []place
	unread   int64 // unless 0, the store may have more from this seq on; rows has all before it
	running  int
	mayRun   int   // at once
	priority int   // of the last that it gave
	index    int   // in its heap, or -1
	flow     *flow // whose heap that is, if it is not that of the lines
}

// lines is the order of the keys that one consumer owns. It is only what the store has said, so it can be dropped and read again.
// It does no input or output, and the keeper's lock guards it.
type lines struct {
	byKey  map[int64]*line
	next   lineHeap // those whose first row can run, unless there are flows
	flows  *flows
	toRead map[int64]*line
	mayRun int // rows of one key at once, at most

	cursor     int64 // every row up to this seq has been added, but for those that since could not see
	since      snapshot
	sweptSince snapshot // of the blocks that had ended
	isBehind   bool     // the last scan read a whole page
	lastPeek   peek
}

func newLines(mayRun int, fs *flows) *lines {
	return &lines{byKey: map[int64]*line{}, toRead: map[int64]*line{}, mayRun: mayRun, flows: fs}
}

func (ls *lines) isFull() bool { return len(ls.byKey) >= maxLines }

// depth is how many rows of a line are kept.
func (ls *lines) depth() int { return min(max(maxPlaces/(len(ls.byKey)+1), 2), maxDepth) }

// change applies an edit to a key's line, and then files the line by what it has become.
func (ls *lines) change(key int64, edit func(*line)) {
	l := ls.byKey[key]
	if l == nil {
		l = &line{key: key, mayRun: ls.mayRun, index: -1}
		ls.byKey[key] = l
	}
	edit(l)
	// A claim may be cut short by priority, and must then still have the first rows of each line.
	switch canRun := len(l.rows) > 0 && (l.running == 0 || l.running < l.mayRun && l.rows[0].priority >= l.priority); {
	case ls.flows != nil:
		ls.flows.fileLine(l, canRun)
	case canRun && l.index < 0:
		heap.Push(&ls.next, l)
	case canRun:
		heap.Fix(&ls.next, l.index)
	case l.index >= 0:
		heap.Remove(&ls.next, l.index)
	}
	if len(l.rows) == 0 && l.unread != 0 {
		ls.toRead[key] = l
		return
	}
	if delete(ls.toRead, key); len(l.rows)+l.running == 0 {
		delete(ls.byKey, key)
	}
}

func (l *line) find(seq int64) (at int, isKnown bool) {
	return slices.BinarySearchFunc(l.rows, seq, func(p place, seq int64) int { return cmp.Compare(p.seq, seq) })
}

// has reports whether a row is known to wait in a key's line.
func (ls *lines) has(key, seq int64) (isKnown bool) {
	if l := ls.byKey[key]; l != nil {
		_, isKnown = l.find(seq)
	}
	return isKnown
}

// add notes a row. It may have been added before.
func (ls *lines) add(t lineRow) {
	ls.change(t.key, func(l *line) {
		at, isKnown := l.find(t.seq)
		if isKnown || l.unread != 0 && t.seq >= l.unread {
			return
		}
		if l.rows = slices.Insert(l.rows, at, t.place); len(l.rows) > ls.depth() {
			last := len(l.rows) - 1
			l.rows, l.unread = l.rows[:last], l.rows[last].seq
		}
	})
}

// fill gives a line the first of its unread rows. If there are as many as the limit, there may be more.
func (ls *lines) fill(key int64, rows []place, limit int) {
	slices.SortFunc(rows, func(a, b place) int { return cmp.Compare(a.seq, b.seq) })
	ls.change(key, func(l *line) {
		if l.rows, l.unread = rows, 0; len(rows) >= limit {
			l.rows, l.unread = rows[:limit], rows[limit-1].seq+1
		}
	})
}

// reread forgets a line's rows, since another transaction has changed it.
func (ls *lines) reread(key int64) {
	ls.change(key, func(l *line) { l.rows, l.unread, l.mayRun = nil, 1, 1 })
}

// start counts a row of a key as running.
func (ls *lines) start(key int64) { ls.change(key, func(l *line) { l.running++ }) }

// startAlone is start for a request that has no row. No row of its key is given until it has ended.
func (ls *lines) startAlone(key int64) {
	ls.change(key, func(l *line) { l.running, l.mayRun = l.running+1, 1 })
}

// hasRows reports whether some of a key's are known or thought to wait.
func (ls *lines) hasRows(key int64) bool {
	l := ls.byKey[key]
	return l != nil && (len(l.rows) > 0 || l.unread != 0)
}

// end undoes a start. Each row that is done lets one more of its key run at once.
func (ls *lines) end(key int64, isDone bool) {
	ls.change(key, func(l *line) {
		if l.running--; isDone {
			l.mayRun = min(l.mayRun+1, ls.mayRun)
		}
	})
}

// take starts up to so many rows, the most urgent first.
func (ls *lines) take(limit int) (rows []lineRow) {
	for len(rows) < limit && len(ls.next) > 0 {
		rows = append(rows, ls.takeFirst(ls.next[0]))
	}
	return rows
}

// takeFirst starts the first row of a line that can run.
func (ls *lines) takeFirst(l *line) lineRow {
	row := lineRow{l.rows[0], l.key}
	ls.change(l.key, func(l *line) {
		l.priority, l.rows = row.priority, l.rows[1:]
		l.running++
	})
	return row
}

// putBack undoes take for a row that was not leased.
func (ls *lines) putBack(t lineRow) {
	ls.add(t)
	ls.end(t.key, false)
}

type lineHeap []*line

// soon returns up to so many of the rows that would be taken early.
func (h lineHeap) soon(limit int) (seqs []int64) {
	for _, l := range h[:min(len(h), limit)] {
		seqs = append(seqs, l.rows[0].seq)
	}
	return seqs
}

func (h lineHeap) Len() int           { return len(h) }
func (h lineHeap) Less(i, j int) bool { return h[i].rows[0].compare(h[j].rows[0]) < 0 }

func (h lineHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *lineHeap) Push(x any) {
	l := x.(*line) //nolint:forcetypeassert // it holds nothing else
	l.index, *h = len(*h), append(*h, l)
}

func (h *lineHeap) Pop() any {
	last := len(*h) - 1
	l := (*h)[last]
	(*h)[last], *h, l.index = nil, (*h)[:last], -1
	return l
}

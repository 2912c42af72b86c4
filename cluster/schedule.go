package cluster

import (
	"cmp"
	"container/heap"
	"fmt"
	"slices"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/room"
	"github.com/mailroom/mailroom/transport"
)

const maxScheduled = 1_000_000

// schedule holds messages that are not yet due. They wait at their sender, outside
// the windows, and go to whichever node has their key when the time comes.
type schedule struct {
	entries byDue
	count   int // those, and the ones that are due and wait for a window
	timer   *time.Timer
}

type dueEntry struct {
	*entry
	due time.Time
}

// byDue is a heap.
type byDue []dueEntry

func compareDue(a, b dueEntry) int {
	return cmp.Or(a.due.Compare(b.due), cmp.Compare(a.record.Order, b.record.Order))
}

func (h byDue) Len() int           { return len(h) }
func (h byDue) Less(i, j int) bool { return compareDue(h[i], h[j]) < 0 }

func (h byDue) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *byDue) Push(x any) {
	e := x.(dueEntry) //nolint:forcetypeassert // container/heap
	e.index, *h = len(*h), append(*h, e)
}

func (h *byDue) Pop() any {
	*h = slices.Delete(*h, len(*h)-1, len(*h))
	return nil
}

func (n *Node) schedule(e *entry, due time.Time) error {
	s := &n.later
	switch {
	case n.self.leaving:
		return fmt.Errorf("%w: the node is leaving, and takes no message for later", actors.ErrStopped)
	case s.count >= maxScheduled:
		return fmt.Errorf("%w: this node holds %d messages for later", actors.ErrMailboxFull, maxScheduled)
	}
	n.accept(e)
	n.order++
	e.record.Order, e.isLater, e.keyState = n.order, true, nil
	s.count++
	if heap.Push(&s.entries, dueEntry{e, due}); e.index == 0 {
		n.wakeAt(due)
	}
	return nil
}

func (n *Node) wakeAt(due time.Time) {
	if n.later.timer == nil {
		n.later.timer = time.AfterFunc(time.Until(due), n.sendDue)
	} else {
		n.later.timer.Reset(time.Until(due))
	}
}

func (n *Node) sendDue() {
	n.mu.Lock()
	defer n.unlockAndMove()
	s, now := &n.later, time.Now()
	for len(s.entries) > 0 && !s.entries[0].due.After(now) {
		e := s.entries[0].entry
		s.remove(e)
		n.regroup(e)
		e.group.flows.noteDue(e)
		e.group.block(e, room.OfRoom)
		n.stir(e.group)
	}
	if len(s.entries) > 0 {
		n.wakeAt(s.entries[0].due)
	}
}

// regroup finds the present group of a message whose own may have been replaced while it waited.
func (n *Node) regroup(e *entry) {
	g := e.group
	if g.pinned == nil {
		e.group = cmp.Or(n.routes.groups[g.groupName], g)
	} else if p := n.byName[g.pinned.peer.name]; g.pinned.gone && p != nil && g.pinned.kind != transport.Actor {
		for _, inst := range p.instances {
			if inst.name == g.name && inst.kind == g.pinned.kind {
				e.group = inst.ownGroup(n)
			}
		}
	}
}

func (s *schedule) remove(e *entry) { heap.Remove(&s.entries, e.index) }

// dueAfter reports whether everything that is left is due after t.
func (s *schedule) dueAfter(t time.Time) bool {
	return s.count == len(s.entries) && s.entries[0].due.After(t)
}

func (s *schedule) takeAll() []dueEntry {
	all := s.entries
	if s.entries = nil; s.timer != nil {
		s.timer.Stop()
	}
	slices.SortFunc(all, compareDue)
	return all
}

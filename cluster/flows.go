package cluster

// flow exists while a flow key has messages in a window. It limits their share of that, and keeps no order.
type flow struct {
	key  string
	load load
	line string // the name of its senders' line, once that has been needed
}

// flows is those of one window.
type flows struct {
	byKey   map[string]*flow
	lastDue map[string]*entry // by their keys, of the messages that have fallen due and wait for room
}

// find returns nil if the flow key has nothing in the window.
func (f *flows) find(key string) *flow {
	if key == "" {
		return nil
	}
	return f.byKey[key]
}

// noteDue has a message that has fallen due count in the same flow as the one before it
// of its key, if that still waits. In another flow's line it could overtake that one.
func (f *flows) noteDue(e *entry) {
	if last := f.lastDue[e.key]; last != nil {
		e.flowKey = last.flowKey
	}
	if e.key == "" || e.flowKey == "" {
		return
	} else if f.lastDue == nil {
		f.lastDue = map[string]*entry{}
	}
	f.lastDue[e.key] = e
}

// forgetDue is called as a message that was accepted for later stops waiting.
func (f *flows) forgetDue(e *entry) {
	if f.lastDue[e.key] != e {
		return
	}
	if delete(f.lastDue, e.key); len(f.lastDue) == 0 {
		f.lastDue = nil
	}
}

// flowLinePrefix keeps the lines of flow keys apart from those of keys, none of which begins with it.
func (g *group) flowLinePrefix() string { return g.node.self.id }

func (g *group) lineOfFlow(f *flow) string {
	if f.line == "" {
		f.line = g.flowLinePrefix() + f.key
	}
	return f.line
}

// lineOf returns the name of the line in which a message waits, if shortage has just found that it lacks a share.
func (g *group) lineOf(e *entry) string {
	if e.waitsForFlow {
		return g.lineOfFlow(e.flow)
	}
	return e.key
}

// weighFlow may be given nil.
func (g *group) weighFlow(f *flow) int {
	if f == nil {
		return 0
	}
	return g.weigh(f.load, false)
}

func (g *group) lacksFlowShare(f *flow) bool {
	if g.senders.IsEmpty() {
		return g.weighFlow(f) >= g.FreeRoom()
	}
	return g.senders.LacksShare(g.lineOfFlow(f), g.weighFlow(f), g.FreeRoom())
}

// occupyFlow counts a message whose flow has been looked for.
func (g *group) occupyFlow(e *entry) {
	if e.flow == nil {
		if g.flows.byKey == nil {
			g.flows.byKey = map[string]*flow{}
		}
		e.flow = &flow{key: e.flowKey}
		g.flows.byKey[e.flowKey] = e.flow
	}
	e.flow.load.add(e.load(), 1)
	e.keyState.flow = e.flow
}

func (g *group) vacateFlow(f *flow, l load) {
	if f.load.add(l, -1); f.load.count == 0 {
		delete(g.flows.byKey, f.key)
	}
	if !g.senders.IsEmpty() {
		g.senders.MessageEnded(g.lineOfFlow(f), g)
	}
}

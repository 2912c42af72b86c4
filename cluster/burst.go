package cluster

import (
	"bytes"
	"runtime"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// A tag is a session's slot, and then the place in that slot's burst.
const (
	placeBits  = 8
	burstLen   = 1 << placeBits
	burstBytes = 16 << 10
	maxBursts  = 256 // in a session, since one message can keep a burst's buffers
)

// burst is consecutive messages for one instance that differ only in their bodies,
// and have no key or waiting sender. They need no entries while they are simply
// sent and handled. A message that meets with anything else is given one.
type burst struct {
	envelope transport.Message
	group    *group
	instance *instance
	open     int // messages that are still its own
	serials  spans

	// By place:
	orders []uint64 // 0 once the message is settled, or has an entry
	sizes  []uint32
	values []any
	bodies []byte
}

func isPlain(m *transport.Message) bool {
	return m.Want == transport.Nothing && m.Key == "" && m.GivenID == "" && m.Headers == nil && m.Due.IsZero() && m.Priority == 0
}

func (b *burst) takes(g *group, inst *instance, m *transport.Plain) bool {
	e := &b.envelope
	return b.group == g && b.instance == inst && len(b.sizes) < burstLen && len(b.bodies)+len(m.Body) <= burstBytes &&
		e.Type == m.Type && e.ContentType == m.ContentType && e.Sender == m.Sender
}

func (c *carrier) PutPlain(kind transport.Kind, m *transport.Plain) bool {
	n := (*Node)(c)
	n.mu.Lock()
	put, gathered := n.putPlain(kind, m)
	if n.mu.Unlock(); gathered {
		runtime.Gosched() // so that the writer runs now, and on the core that has the bodies in its cache
	}
	return put
}

func (n *Node) putPlain(kind transport.Kind, m *transport.Plain) (put, gathered bool) {
	t := n.routes.lookUp(m.Type)
	if t == nil || n.routes.closed {
		return false, false
	}
	groups := make([]*group, 0, 8)
	if kind == transport.Subscription {
		groups = append(groups, t.named...)
		for _, inst := range t.broadcast {
			groups = append(groups, inst.ownGroup(n))
		}
	} else if g := t.groups[""]; g != nil {
		groups = append(groups, g)
	}
	targets := make([]*instance, 0, 8)
	for _, g := range groups {
		inst := g.burstTarget(m)
		if inst == nil || inst.listener != nil {
			return false, false
		}
		targets = append(targets, inst)
	}
	for i, g := range groups {
		gathered = g.putInBurst(targets[i], m) || gathered
	}
	return len(groups) > 0, gathered
}

// burstTarget returns where a message can go at once with no entry, or nil.
func (g *group) burstTarget(m *transport.Plain) *instance {
	if len(m.Body) > burstBytes/8 || len(g.held) > 0 || !g.hasRoom(len(m.Body)+len(m.Sender)) {
		return nil
	}
	inst := g.pick("")
	if inst == nil || inst.keyed || inst.peer.out.bursts >= maxBursts {
		return nil
	}
	return inst
}

// putInBurst accepts and places a message, and reports whether the writer was waiting for just that much.
func (g *group) putInBurst(inst *instance, m *transport.Plain) (gathered bool) {
	n, o, size := g.node, inst.peer.out, len(m.Body)+len(m.Sender)
	b := o.burstFor(g, inst, m)
	n.ledger.Accepted++
	g.turn++
	b.open, inst.unsettled, o.unsettled = b.open+1, inst.unsettled+1, o.unsettled+1
	b.orders = append(b.orders, g.occupy(size))
	b.serials = b.serials.add(m.Serial)
	b.sizes = append(b.sizes, uint32(len(m.Body)))
	b.values = append(b.values, m.Value)
	b.bodies = append(b.bodies, m.Body...)
	return o.gathered(len(m.Body) + perMessage)
}

// burstFor returns a burst at the end of the queue that takes m.
func (o *outbound) burstFor(g *group, inst *instance, m *transport.Plain) *burst {
	if last := len(o.queue) - 1; last >= 0 && o.queue[last].burst != nil && o.queue[last].burst.takes(g, inst, m) {
		return o.queue[last].burst
	}
	b, ok := o.node.routes.spareBursts.Get().(*burst)
	if !ok {
		b = new(burst)
	}
	e := &b.envelope
	b.group, b.instance, e.Type, e.ContentType, e.Origin, e.Sender = g, inst, m.Type, m.ContentType, m.Origin, m.Sender
	o.bursts++
	o.add(outgoing{burst: b})
	return b
}

func (b *burst) run(firstTag uint64) *wire.Run {
	return &wire.Run{
		Endpoint: b.instance.id, Envelope: wire.EnvelopeOf(&b.envelope),
		Tags: spans{firstTag, uint64(len(b.sizes) - 1)}, Serials: b.serials, Sizes: b.sizes,
	}
}

func (b *burst) has(place int) bool { return place < len(b.orders) && b.orders[place] != 0 }

func (b *burst) remove(place int) { b.orders[place], b.values[place], b.open = 0, nil, b.open-1 }

// settle ends handled messages from place on, up to most or the first that it does not have, and counts them.
func (b *burst) settle(place, most int) (count int) {
	size := 0
	for ; count < most && b.has(place+count); count++ {
		size += int(b.sizes[place+count])
		b.remove(place + count)
	}
	b.instance.unsettled -= count
	b.group.node.ledger.Handled += int64(count)
	b.group.vacate(count, size+count*len(b.envelope.Sender))
	return count
}

// entry takes a message out, as the placed entry that it would have been.
func (b *burst) entry(place int, written bool) *entry {
	e := &entry{
		node: b.group.node, message: b.envelope, group: b.group, instance: b.instance, order: b.orders[place],
		phase: placed, inWindow: true, written: written, sent: written,
	}
	from := uint32(0)
	for _, size := range b.sizes[:place] {
		from += size
	}
	e.message.Serial, e.message.Value, e.message.Body = b.serials.at(place), b.values[place], bytes.Clone(b.bodies[from:from+b.sizes[place]])
	b.remove(place)
	return e
}

// recycle is for a burst that has no message left.
func (o *outbound) recycle(b *burst) {
	*b = burst{serials: b.serials[:0], orders: b.orders[:0], sizes: b.sizes[:0], values: b.values[:0], bodies: b.bodies[:0]}
	o.node.routes.spareBursts.Put(b)
	o.bursts--
}

package cluster

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// This is what goes over an outbound session: messages out, and their results back.

// slot holds an entry or a burst that has been written, until it is settled.
type slot struct {
	entry *entry
	burst *burst
}

// fillFrame takes messages from the queue, up to and with the first frame of another kind.
func (o *outbound) fillFrame(f *wire.Frame) (bodies [][]byte) {
	n := o.node
	batch := o.take(f)
	o.bodies = o.bodies[:0]
	for rest := batch; len(rest) > 0; {
		o.bodies, rest = appendRun(f, o.bodies, rest)
	}
	clear(batch)
	if o.peer == n.self {
		n.mu.Lock()
		n.signal()
		n.mu.Unlock()
	}
	f.Counted = len(batch) > 0 || f.Table != nil || f.Seen > 0 || f.Cancels != nil
	return o.bodies
}

func (o *outbound) take(f *wire.Frame) []writing {
	n := o.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if o.gathering.wanted > 0 {
		return nil
	}
	batch, taken, size, streamed := o.batch[:0], 0, 0, 0
	for ; taken < len(o.queue) && size < frameTarget; taken++ {
		switch item := o.queue[taken]; {
		case item.frame != nil:
			f.Table, f.Seen, size = item.frame.GetTable(), item.frame.GetSeen(), frameTarget
		case item.cancel != nil:
			if tag := item.cancel.tag; o.slotOf(tag).entry == item.cancel {
				f.Cancels, size = []uint64{tag}, frameTarget
			}
		case item.burst != nil:
			b := item.burst
			batch = append(batch, writing{run: b.run(o.keep(slot{burst: b})), bodies: b.bodies})
			streamed += b.open
			size += len(b.bodies) + len(b.envelope.Sender) + perMessage*b.open
		case item.entry.isRequest() && !item.entry.awaited():
			o.unsettled--
			n.routes.unplace(item.entry)
			n.fail(item.entry, context.Canceled)
		default:
			batch = append(batch, o.write(item.entry))
			size += item.entry.size() + perMessage
		}
	}
	clear(o.queue[:taken])
	if taken == len(o.queue) {
		o.queue = o.queue[:0]
		o.tookAll(streamed)
	} else {
		o.queue = o.queue[taken:]
	}
	o.batch = batch
	return batch
}

// keep puts s in a free slot, and returns its first tag.
func (o *outbound) keep(s slot) (tag uint64) {
	free := len(o.freeSlots) - 1
	if free < 0 {
		o.written = append(o.written, s)
		return uint64(len(o.written)-1) << placeBits
	}
	i := o.freeSlots[free]
	o.written[i], o.freeSlots = s, o.freeSlots[:free]
	return i << placeBits
}

func (o *outbound) slotOf(tag uint64) slot {
	if i := tag >> placeBits; i < uint64(len(o.written)) {
		return o.written[i]
	}
	return slot{}
}

// write gives an entry a tag, and returns what goes on the wire for it.
func (o *outbound) write(e *entry) writing {
	e.tag, e.written, e.sent = o.keep(slot{entry: e}), true, true
	return writing{
		Message: &e.message, endpoint: e.instance.id, tag: e.tag, key: e.key, deadline: e.deadline,
		awaited: e.awaited(), keyIsFinal: e.keyIsFinal, redelivered: e.redelivered,
	}
}

func (o *outbound) handleFrame(f *wire.Frame, _ []byte) error {
	n := o.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if o.ctx.Err() != nil || n.routes.closed {
		return nil // its messages have been dealt with
	}
	defer n.moveAll()
	for first, more := range spans(f.GetHandled()).pairs() {
		if err := o.settleSpan(first, more); err != nil {
			return err
		}
	}
	for _, r := range f.GetResults() {
		e, err := o.claim(r.GetTag())
		if err != nil {
			return err
		}
		o.apply(e, r)
	}
	for id, load := range f.GetLoads() {
		if inst := o.peer.instances[id]; inst != nil {
			inst.others, inst.othersAt = int(load), time.Now()
		}
	}
	return nil
}

// settleSpan ends the handled message with this tag, and more that follow it, until one is not the peer's to settle.
func (o *outbound) settleSpan(tag, more uint64) error {
	for {
		count := 1
		if b, place := o.slotOf(tag).burst, int(tag%burstLen); b != nil && b.has(place) {
			count = b.settle(place, int(min(more, burstLen))+1)
			o.forget(tag, count)
		} else if e, err := o.claim(tag); err != nil {
			return err
		} else {
			o.node.settle(e, transport.Result{})
		}
		if uint64(count) > more {
			return nil
		}
		tag, more = tag+uint64(count), more-uint64(count)
	}
}

// claim takes a written message out of the session.
func (o *outbound) claim(tag uint64) (e *entry, _ error) {
	switch s, place := o.slotOf(tag), int(tag%burstLen); {
	case s.entry != nil && place == 0:
		e = s.entry
	case s.burst != nil && s.burst.has(place):
		e = s.burst.entry(place, true)
	default:
		return nil, errors.New("it settled a message that it did not have")
	}
	o.forget(tag, 1)
	o.node.routes.unplace(e)
	return e, nil
}

// forget frees count tags of one slot, and the slot if it has no other message.
func (o *outbound) forget(tag uint64, count int) {
	o.unsettled -= count
	i := tag >> placeBits
	if b := o.written[i].burst; b != nil {
		if b.open > 0 {
			return
		}
		o.recycle(b)
	}
	o.written[i], o.freeSlots = slot{}, append(o.freeSlots, i)
}

func (o *outbound) apply(e *entry, r *wire.Result) {
	n := o.node
	switch kind := r.GetKind(); {
	case kind == wire.Result_SETTLED:
		n.settle(e, resultFromWire(r, o.peer.name))
	case kind == wire.Result_REKEYED && !e.keyIsFinal:
		e.key, e.keyIsFinal, e.sent = string(r.GetKey()), true, e.redelivered
		n.retry(e)
	case e.isRequest() && !e.awaited():
		n.retry(e)
	default:
		e.instance.shunned, e.redelivered = time.Now().Add(shunFor), true
		n.retry(e)
	}
}

// takeAll empties the session of its messages, oldest first. Its bursts are not
// recycled, since the writer may still be reading them.
func (o *outbound) takeAll() (all []*entry) {
	add := func(e *entry, b *burst, written bool) {
		if e != nil {
			all = append(all, e)
		}
		for place := 0; b != nil && b.open > 0; place++ {
			if b.has(place) {
				all = append(all, b.entry(place, written))
			}
		}
	}
	for _, s := range o.written {
		add(s.entry, s.burst, true)
	}
	for _, item := range o.queue {
		add(item.entry, item.burst, false)
	}
	o.queue, o.written, o.freeSlots, o.unsettled, o.bursts = nil, nil, nil, 0, 0
	slices.SortFunc(all, func(a, b *entry) int { return cmp.Compare(a.order, b.order) })
	return all
}

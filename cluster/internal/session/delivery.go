package session

import (
	"bytes"
	"context"
	"time"

	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/transport"
)

// delivery is the receipt of one message.
type delivery struct {
	inbound                 router.Inbound
	stream                  *inStream
	frame                   *frame // that has its body, until it is settled; guarded by the session's lock
	tag, claim, serial      uint64
	size, bodyEnd, bodySize int32
	isAwaited               bool
}

var _ router.RecordingReceipt = (*delivery)(nil)

func (*delivery) Instant() {}

func (d *delivery) Inbound() *router.Inbound { return &d.inbound }

func (d *delivery) ID() string {
	return (&transport.Message{Origin: d.stream.Origin, Serial: d.serial}).ID()
}

func (d *delivery) Lease(key string) *transport.Lease {
	return d.stream.box.endpoint.Lease(key, d.claim)
}

func (d *delivery) Payload() (p transport.Payload, ok bool) {
	in := d.stream.box.session
	in.mu.Lock()
	defer in.mu.Unlock()
	if d.frame == nil {
		return p, false
	}
	return transport.Payload{Type: d.stream.Type, ContentType: d.stream.ContentType, Body: bytes.Clone(d.frame.bytes[d.bodyEnd-d.bodySize : d.bodyEnd])}, true
}

func (d *delivery) Settle(_ context.Context, r transport.Result) error {
	if r == (transport.Result{}) {
		d.report(nil)
	} else {
		d.report(&Result{Result: r})
	}
	return nil
}

// Defer leaves retries to the mailbox, which keeps their order.
func (*delivery) Defer(context.Context, time.Time, int) (bool, error) { return false, nil }

func (d *delivery) Release(context.Context) error {
	d.report(&Result{Ending: Released})
	return nil
}

// report queues the end of a delivery. result is nil for a plain success.
func (d *delivery) report(result *Result) {
	b, in := d.stream.box, d.stream.box.session
	in.mu.Lock()
	defer in.mu.Unlock()
	f := d.frame
	d.frame = nil
	if f.unsettled--; f.isLent && f.unsettled == 0 {
		in.lent -= cap(f.bytes)
		in.spare.release(f)
	}
	if d.isAwaited {
		delete(in.awaited, d.tag)
	}
	if in.isClosed {
		return
	} else if b.hasSettled == 0 {
		in.touched = append(in.touched, b)
	}
	b.unsettled, b.bytes, b.hasSettled = b.unsettled-1, b.bytes-int(d.size), b.hasSettled+1
	switch {
	case result != nil:
		f := in.backlog.last(result.size())
		f.bytes = appendResult(f.bytes, d.tag, result)
	case in.handled.first+in.handled.count == d.tag:
		in.handled.count++
	default:
		in.endSpan()
		in.handled = span{d.tag, 1}
	}
	in.flushed = 0
	if !in.isAwake {
		in.isAwake = true
		in.poke()
	}
}

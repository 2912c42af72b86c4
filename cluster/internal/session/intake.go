package session

import (
	"bytes"
	"errors"

	"github.com/mailroom/mailroom/transport"
)

// intake reads the frames of an Inbound. Only the reader has it, and it lies
// apart from what handlers change as they settle messages, so they share no cache line.
type intake struct {
	session *Inbound
	streams []*inStream
	boxes   map[uint64]*box
	nextTag uint64
	unused  []delivery

	// Of the frame that is being read:
	frame     *frame
	mustCopy  bool
	borrowers int
	message   transport.Message // each is read over the last

	// Consecutive messages of one stream share their Kind, and are counted together:
	stream          *inStream
	messages, bytes int
}

func (it *intake) handleFrame(f *frame) (err error) {
	in, r := it.session, reader{data: f.bytes}
	in.mu.Lock()
	it.frame, it.mustCopy = f, in.lent > maxLent
	in.mu.Unlock()
	defer it.endFrame()
	for r.left() > 0 && err == nil {
		switch r.number() {
		case itemMessage:
			err = it.receiveMessage(&r)
		case itemStream:
			it.addStream(&r)
		case itemForget:
			it.streams = nil
			clear(it.boxes)
		case itemCancel:
			in.abandon(r.number())
		case itemControl:
			err = in.receiveControl(&r)
		default:
			r.fail()
		}
	}
	return errors.Join(err, r.err(), it.count())
}

// endFrame keeps the frame if some of the messages whose bodies are in it have yet to be settled.
func (it *intake) endFrame() {
	in, f := it.session, it.frame
	in.mu.Lock()
	defer in.mu.Unlock()
	if f.unsettled += it.borrowers; f.unsettled > 0 {
		f.users.Add(1)
		f.isLent, in.lent = true, in.lent+cap(f.bytes)
	}
	it.frame, it.borrowers, it.stream, it.message = nil, 0, nil, transport.Message{}
}

func (it *intake) addStream(r *reader) {
	id := r.number()
	kind := Kind{string(r.bytes()), string(r.bytes()), string(r.bytes()), string(r.bytes())}
	if r.isBroken || len(it.streams) == maxStreams {
		r.fail()
		return
	}
	if it.boxes[id] == nil {
		it.boxes[id] = &box{session: it.session, id: id, endpoint: it.session.receiver.Endpoint(id)}
	}
	it.streams = append(it.streams, &inStream{it.boxes[id], kind})
}

// count adds the messages that have come since its last call to their endpoint's.
func (it *intake) count() error {
	if it.stream == nil {
		return nil
	}
	b := it.stream.box
	it.session.mu.Lock()
	defer it.session.mu.Unlock()
	b.unsettled, b.bytes = b.unsettled+it.messages, b.bytes+it.bytes
	it.messages, it.bytes = 0, 0
	if b.unsettled > maxUnsettled || b.bytes > maxUnsettledBytes {
		return errors.New("it sends more than any window allows")
	}
	return nil
}

func (it *intake) receiveMessage(r *reader) error {
	m, from := &it.message, r.at
	index, claim := r.readMessage(m)
	if r.isBroken || index >= uint64(len(it.streams)) {
		r.fail()
		return nil
	}
	if s := it.streams[index]; s != it.stream {
		if err := it.count(); err != nil {
			return err
		}
		it.stream, m.Type, m.ContentType, m.ReplyType, m.Origin = s, s.Type, s.ContentType, s.ReplyType, s.Origin
	}
	d := it.newDelivery()
	d.stream, d.tag, d.claim, d.serial = it.stream, it.nextTag, claim, m.Serial
	d.size, d.bodySize, d.isAwaited = int32(r.at-from), int32(len(m.Body)), m.Want != transport.Nothing
	if it.mustCopy {
		d.frame, d.bodyEnd = &frame{bytes: bytes.Clone(m.Body)}, d.bodySize
	} else {
		d.frame, d.bodyEnd = it.frame, int32(r.at)
		it.borrowers++
	}
	it.nextTag++
	it.messages, it.bytes = it.messages+1, it.bytes+int(d.size)
	it.session.deliver(m, d)
	return nil
}

// newDelivery makes several at a time, which fill a size class of the allocator.
func (it *intake) newDelivery() *delivery {
	if len(it.unused) == 0 {
		it.unused = make([]delivery, 11)
	}
	d := &it.unused[0]
	it.unused = it.unused[1:]
	return d
}

// Package session carries messages from one node to another, and their results back: once and in
// order, over however many connections that takes. Each pair of nodes has a session each way.
//
// A frame is a header and some items. The header has the items' length in 4 bytes, a byte that is 1
// if the other end should answer at once, and in 8 bytes the number of frames that have been received.
// An item is a byte for its kind, and then its fields. Numbers there are varints, and text follows its length.
//
// A writer sends what has gathered during its last write, and waits for nothing.
package session

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/internal/wire"
)

// The kinds of item.
const (
	itemControl = iota + 1 // a wire.Control

	// From the sender:
	itemStream  // the dictionary's next entry: an endpoint, and a Kind
	itemForget  // empties the dictionary
	itemMessage // see appendMessage; messages are tagged from 0, in their order
	itemCancel  // a tag whose sender has given up

	// From the receiver:
	itemHandled // a tag, and how many more follow it, that need no result
	itemResult  // see appendResult
	itemLoad    // an endpoint, and what other senders have pending there
)

const (
	headerSize    = 13
	frameTarget   = 64 << 10 // a frame takes no more once it has this many bytes
	maxFrameBytes = 72 << 20 // the largest message, with room for its envelope
)

// ErrProtocol ends a session, where any other error ends only a connection.
var ErrProtocol = errors.New("the peer broke the protocol")

func appendItem(frame []byte, kind byte, numbers ...uint64) []byte {
	frame = append(frame, kind)
	for _, n := range numbers {
		frame = binary.AppendUvarint(frame, n)
	}
	return frame
}

func appendText[T string | []byte](frame []byte, text T) []byte {
	return append(binary.AppendUvarint(frame, uint64(len(text))), text...)
}

func appendProto(frame []byte, m proto.Message) []byte {
	encoded, _ := proto.Marshal(m) // it fails only for a string that is not UTF-8, and those are refused at the door
	return appendText(frame, encoded)
}

func appendControl(frame []byte, c *wire.Control) []byte {
	return appendProto(append(frame, itemControl), c)
}

type header struct {
	isUrgent bool
	received uint64
}

func (h header) put(frame []byte) {
	binary.LittleEndian.PutUint32(frame, uint32(len(frame)-headerSize))
	frame[4] = 0
	if h.isUrgent {
		frame[4] = 1
	}
	binary.LittleEndian.PutUint64(frame[5:], h.received)
}

// readFrames gives each frame of a stream to receive, with only the items in its bytes, until either fails.
func readFrames(r io.Reader, spare *Buffers, receive func(header, *frame) error) error {
	for head := make([]byte, headerSize); ; {
		if _, err := io.ReadFull(r, head); err != nil {
			return err
		}
		size := int(binary.LittleEndian.Uint32(head))
		if size > maxFrameBytes {
			return fmt.Errorf("%w: it announces %d bytes in one frame", ErrProtocol, size)
		}
		buffer := spare.get(size)
		buffer.bytes = buffer.bytes[:size]
		_, err := io.ReadFull(r, buffer.bytes)
		if err == nil {
			err = receive(header{head[4] == 1, binary.LittleEndian.Uint64(head[5:])}, buffer)
		}
		if spare.release(buffer); err != nil {
			return err
		}
	}
}

// reader reads fields. Once one is malformed, the rest are zero.
type reader struct {
	data     []byte
	at       int // to move a slice instead would be a write that the collector has to see
	isBroken bool
}

func (r *reader) left() int { return len(r.data) - r.at }

func (r *reader) fail() { r.at, r.isBroken = len(r.data), true }

func (r *reader) err() error {
	if r.isBroken {
		return errors.New("an item is malformed")
	}
	return nil
}

func (r *reader) number() uint64 {
	if r.left() > 0 && r.data[r.at] < 0x80 { // most take one byte
		r.at++
		return uint64(r.data[r.at-1])
	}
	n, used := binary.Uvarint(r.data[r.at:])
	if used <= 0 {
		r.fail()
		return 0
	}
	r.at += used
	return n
}

// take returns a part of the frame.
func (r *reader) take(size uint64) []byte {
	if size > uint64(r.left()) {
		r.fail()
		return nil
	}
	from := r.at
	r.at += int(size)
	return r.data[from:r.at:r.at]
}

func (r *reader) bytes() []byte { return r.take(r.number()) }

// count reads the length of a list, each of whose members takes at least a byte.
func (r *reader) count() int {
	n := r.number()
	if n > uint64(r.left()) {
		r.fail()
		return 0
	}
	return int(n)
}

func (r *reader) proto(into proto.Message) {
	if proto.Unmarshal(r.bytes(), into) != nil {
		r.fail()
	}
}

package cluster

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/internal/wire"
)

const (
	frameTarget   = 128 << 10 // a frame takes no more once it has this many bytes
	perMessage    = 16        // bytes that count towards that, beside its own
	maxFrameBytes = 72 << 20  // the largest message, with room for its envelope
)

// encodeFrame returns a frame as it goes on the wire: its length, itself, and the bodies of its runs.
func encodeFrame(f *wire.Frame, bodies [][]byte, spare *buffers) *[]byte {
	size := proto.Size(f)
	total := protowire.SizeVarint(uint64(size)) + size
	for _, body := range bodies {
		total += len(body)
	}
	buffer := spare.get(total)
	// This fails only for a string that is not UTF-8, and those are refused at the door.
	frame, _ := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(protowire.AppendVarint((*buffer)[:0], uint64(size)), f)
	for _, body := range bodies {
		frame = append(frame, body...)
	}
	return buffer
}

// readFrames gives each frame of a stream to receive, which must keep neither it nor the bodies, until either fails.
func readFrames(r io.Reader, spare *buffers, receive func(f *wire.Frame, bodies []byte) error) error {
	for buffered, f := bufio.NewReader(r), new(wire.Frame); ; f.Reset() {
		if err := readFrame(buffered, spare, f); err != nil {
			return err
		}
		var size uint64
		for _, run := range f.GetRuns() {
			size += sizeOf(run)
		}
		if err := spare.read(buffered, size, func(bodies []byte) error { return receive(f, bodies) }); err != nil {
			return err
		}
	}
}

func readFrame(r *bufio.Reader, spare *buffers, f *wire.Frame) error {
	size, err := readLength(r)
	if err != nil {
		return err
	}
	return spare.read(r, size, func(encoded []byte) error {
		if err := proto.Unmarshal(encoded, f); err != nil {
			return fmt.Errorf("%w: %w", errProtocol, err)
		}
		return nil
	})
}

// readLength tells a malformed varint from a broken connection, which binary.ReadUvarint does not.
func readLength(r *bufio.Reader) (uint64, error) {
	for n := 1; n <= binary.MaxVarintLen64; n++ {
		head, err := r.Peek(n)
		if err != nil {
			return 0, err
		}
		if size, used := binary.Uvarint(head); used > 0 {
			_, err = r.Discard(used)
			return size, err
		}
	}
	return 0, fmt.Errorf("%w: the length of a frame is malformed", errProtocol)
}

// sizeOf returns the length of a run's bodies.
func sizeOf(run *wire.Run) (total uint64) {
	for _, size := range run.GetSizes() {
		total += uint64(size)
	}
	return total
}

// buffers recycles the memory of a node's frames, in three sizes. A frame that
// waits to be acknowledged thus holds at most 16 times what it needs.
type buffers [3]sync.Pool

func (s *buffers) class(size int) (pool *sync.Pool, capacity int) {
	for i := range s {
		if capacity = 3 * frameTarget / 2 >> (4 * (len(s) - 1 - i)); size <= capacity {
			return &s[i], capacity
		}
	}
	return nil, size
}

func (s *buffers) get(size int) *[]byte {
	pool, capacity := s.class(size)
	if pool != nil {
		if b, ok := pool.Get().(*[]byte); ok {
			*b = (*b)[:size]
			return b
		}
	}
	return new(make([]byte, size, capacity))
}

func (s *buffers) put(b *[]byte) {
	if pool, _ := s.class(cap(*b)); pool != nil {
		pool.Put(b)
	}
}

// read lends the next size bytes of r to use.
func (s *buffers) read(r io.Reader, size uint64, use func([]byte) error) error {
	if size > maxFrameBytes {
		return fmt.Errorf("%w: it announces %d bytes in one frame", errProtocol, size)
	}
	buffer := s.get(int(size))
	defer s.put(buffer)
	if _, err := io.ReadFull(r, *buffer); err != nil {
		return err
	}
	return use(*buffer)
}

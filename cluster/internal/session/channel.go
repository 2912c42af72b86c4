package session

import (
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/wait"
)

// answerEvery is how many frames may come before one goes back, to count them.
const answerEvery = 32

// channel is one end of a session. A frame is kept until the other end has counted it.
type channel struct {
	fill    func() *frame // returns the next frame to be written, or nil
	handle  func(*frame) error
	counted func() // if set, is called once every kept frame has been counted, after Hurry
	wake    chan struct{}
	spare   *Buffers

	progress atomic.Uint64

	mu         sync.Mutex
	kept       []*frame
	dropped    uint64 // frames sent before kept[0]
	received   uint64
	told       uint64 // the last value of received that was sent
	owesAnswer bool
	isUrgent   bool // its next frame is
	wasHurried bool
}

func (ch *channel) init(spare *Buffers, fill func() *frame, handle func(*frame) error) {
	ch.spare, ch.fill, ch.handle, ch.wake = spare, fill, handle, make(chan struct{}, 1)
}

func (ch *channel) poke() { wait.Poke(ch.wake) }

// Progress returns a number that rises while the other end shows signs of life.
func (ch *channel) Progress() uint64 { return ch.progress.Load() }

// Received returns the count of frames for a Hello.
func (ch *channel) Received() uint64 {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.received
}

// Run uses a connection until it breaks. theirs is how many frames the other end has. Only one may run at a time.
func (ch *channel) Run(c io.ReadWriteCloser, theirs uint64) error {
	defer c.Close()
	if err := ch.confirm(theirs); err != nil {
		return err
	}
	ch.progress.Add(1)
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		defer c.Close()
		ch.writeFrames(c, stop)
	}()
	err := readFrames(progressReader{c, &ch.progress}, ch.spare, ch.receive)
	close(stop)
	_ = c.Close()
	<-stopped
	return err
}

type progressReader struct {
	io.Reader
	progress *atomic.Uint64
}

func (r progressReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if n > 0 {
		r.progress.Add(1)
	}
	return n, err
}

func (ch *channel) receive(h header, f *frame) error {
	if err := ch.confirm(h.received); err != nil {
		return err
	} else if err := ch.handle(f); err != nil {
		return fmt.Errorf("%w: %w", ErrProtocol, err)
	}
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.received++
	if h.isUrgent || ch.received-ch.told >= answerEvery {
		ch.owesAnswer = true
		ch.poke()
	}
	return nil
}

// confirm lets go of the frames that the other end has counted.
func (ch *channel) confirm(theirs uint64) error {
	ch.mu.Lock()
	n := theirs - min(theirs, ch.dropped)
	if n > uint64(len(ch.kept)) {
		ch.mu.Unlock()
		return fmt.Errorf("%w: it counts frames that were never sent", ErrProtocol)
	}
	for _, f := range ch.kept[:n] {
		ch.spare.release(f)
	}
	ch.kept, ch.dropped = slices.Delete(ch.kept, 0, int(n)), ch.dropped+n
	isAwaited := n > 0 && ch.wasHurried
	ch.mu.Unlock()
	if isAwaited {
		ch.counted()
	}
	return nil
}

func (ch *channel) writeFrames(w io.Writer, stop <-chan struct{}) {
	ch.mu.Lock()
	number := ch.dropped
	ch.mu.Unlock()
	for ; ; number++ {
		f := ch.next(&number)
		for ; f == nil; f = ch.next(&number) {
			select {
			case <-ch.wake:
			case <-stop:
				return
			}
		}
		isWritten := ch.write(w, f.bytes)
		if ch.spare.release(f); !isWritten {
			return
		}
	}
}

// next returns the frame with this number, which is one that an earlier connection lost
// or else a new one, or nil. The writer becomes one of its users.
func (ch *channel) next(number *uint64) (f *frame) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	*number = max(*number, ch.dropped)
	if *number == ch.dropped+uint64(len(ch.kept)) {
		ch.mu.Unlock()
		f = ch.fill()
		ch.mu.Lock()
		if f == nil && !ch.owesAnswer && !ch.isUrgent {
			return nil
		} else if f == nil {
			f = ch.spare.get(0)
		}
		header{ch.isUrgent, ch.received}.put(f.bytes)
		ch.kept, ch.told, ch.owesAnswer, ch.isUrgent = append(ch.kept, f), ch.received, false, false
	}
	f = ch.kept[*number-ch.dropped]
	f.users.Add(1)
	return f
}

// write counts each part of a large frame as progress, since no answer can come until its end.
func (ch *channel) write(w io.Writer, frame []byte) bool {
	for len(frame) > 0 {
		n, err := w.Write(frame[:min(len(frame), 2*frameTarget)])
		if err != nil {
			return false
		}
		if frame = frame[n:]; len(frame) > 0 {
			ch.progress.Add(1)
		}
	}
	return true
}

// hurry asks the other end to count what it has. It returns how many frames that must be for all that fill has given.
func (ch *channel) hurry() (frames uint64) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.isUrgent, ch.wasHurried = true, true
	ch.poke()
	return ch.dropped + uint64(len(ch.kept)) + 1 // the urgent one, which may have the last that fill gave
}

func (ch *channel) hasCounted(frames uint64) bool {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.dropped >= frames
}

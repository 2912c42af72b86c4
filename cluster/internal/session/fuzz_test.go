package session

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

const outstanding = 40 // the messages for which a fuzzed Outbound awaits results

// honest returns what the two ends of a short session write, with every kind of item.
func honest(t testing.TB, seed uint64) (messages, results []byte) {
	t.Helper()
	d, s := newDice(seed), newSender(new(Buffers))
	in := NewInbound(receiver{func(a arrival) error { return a.end(d.result()) }}, new(Buffers))
	for n := range 1 + int(seed) {
		l := d.label(d.kind())
		if d.flip() {
			l.Deadline = time.Now().Add(time.Hour)
		} else if d.flip() {
			l.Endpoint = absent
		}
		s.send(n, l, d.record())
	}
	s.Cancel(0)
	s.Tell(&wire.Control{Seen: seed})
	s.backlog.addNumbers(itemForget)
	messages = written(&s.channel)
	feed(t, &in.channel, messages)
	return messages, written(&in.channel)
}

func addSeeds(f *testing.F, pick func(messages, results []byte) []byte) {
	f.Helper()
	for seed := range uint64(12) {
		stream := pick(honest(f, seed))
		f.Add(stream)
		_ = readFrames(bytes.NewReader(stream), new(Buffers), func(_ header, one *frame) error {
			f.Add(bytes.Clone(one.bytes))
			return nil
		})
	}
}

// readings returns the input as a whole stream, and as the items of one sound frame.
func readings(data []byte) [][]byte {
	frame := slices.Concat(make([]byte, headerSize), data)
	header{}.put(frame)
	return [][]byte{data, frame}
}

// playback is a connection that reads a stream, and takes whatever is written.
type playback struct{ io.Reader }

func (playback) Write(p []byte) (int, error) { return len(p), nil }
func (playback) Close() error                { return nil }

// announced returns the size of the frame in which a stream ends, for which the reader makes room at once.
func announced(stream []byte) uint64 {
	for len(stream) >= headerSize {
		size := uint64(binary.LittleEndian.Uint32(stream))
		if size > uint64(len(stream)-headerSize) {
			return bit(size <= maxFrameBytes, size)
		}
		stream = stream[headerSize+size:]
	}
	return 0
}

// survive requires that an end comes to the end of a stream, or refuses it, soon and with memory in proportion.
func survive(t *testing.T, ch *channel, stream []byte) {
	t.Helper()
	limit := 256<<10 + 256*uint64(len(stream))
	limit += 3 * announced(stream)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	ended := make(chan error, 1)
	go func() { ended <- ch.Run(playback{bytes.NewReader(stream)}, 0) }()
	select {
	case err := <-ended:
		check.True(t, errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, ErrProtocol), "it ended with %v", err)
	case <-time.After(time.Minute):
		t.Fatal("it hangs")
	}
	runtime.ReadMemStats(&after)
	used := after.TotalAlloc - before.TotalAlloc
	check.True(t, used <= limit, "%d bytes of input made it allocate %d", len(stream), used)
}

func FuzzInbound(f *testing.F) {
	addSeeds(f, func(messages, _ []byte) []byte { return messages })
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, stream := range readings(data) {
			var held []transport.Receipt
			in := NewInbound(receiver{func(a arrival) error {
				check.True(t, a.Want <= transport.AnyReply && a.Priority >= 0, "it delivered %+v", a.Message)
				if a.Serial%2 == 0 {
					return a.end(Result{Ending: Ending(a.Serial % 3)})
				}
				held = append(held, a.receipt)
				return nil
			}}, new(Buffers))
			survive(t, &in.channel, stream)
			for _, receipt := range held {
				check.OK(t, receipt.Release(t.Context()))
			}
			check.Equal(t, len(in.Close()), 0)
		}
	})
}

func FuzzOutbound(f *testing.F) {
	addSeeds(f, func(_, results []byte) []byte { return results })
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, stream := range readings(data) {
			s, l := newSender(new(Buffers)), Label{Kind: new(Kind)}
			for n := range outstanding {
				if s.send(n, l, transport.Message{}); n == 1 {
					s.giveUp()
				}
			}
			written(&s.channel)
			survive(t, &s.channel, stream)
			s.giveUp()
			for n := range outstanding {
				check.True(t, len(s.results[n]) == 1, "message %d ended %d times", n, len(s.results[n]))
			}
		}
	})
}

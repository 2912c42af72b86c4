package cluster

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"

	"github.com/mailroom/mailroom/internal/check"
)

// bursts is a connection on which each read gets at most what is left of one burst.
type bursts struct {
	net.Conn
	left  [][]byte
	reads int
}

func (c *bursts) Read(p []byte) (int, error) {
	if c.reads++; len(c.left) == 0 {
		return 0, io.EOF
	}
	n := copy(p, c.left[0])
	if c.left[0] = c.left[0][n:]; len(c.left[0]) == 0 {
		c.left = c.left[1:]
	}
	return n, nil
}

func TestReadingAheadGivesEveryByteInFewerReads(t *testing.T) {
	random, c := rand.New(rand.NewPCG(1, 0)), new(bursts)
	var want, got []byte
	for range 100 {
		burst := make([]byte, 1+random.IntN(1<<(10+random.IntN(10))))
		for i := range burst {
			burst[i] = byte(random.Uint32())
		}
		c.left, want = append(c.left, burst), append(want, burst...)
	}
	c.left, want = append(c.left, []byte{1}), append(want, 1) // and then it is quiet

	r, reads := &readAhead{Conn: c, spare: new(sync.Pool)}, 0
	for ; ; reads++ {
		p := make([]byte, 2+random.IntN(recordBytes))
		n, err := r.Read(p)
		if got = append(got, p[:n]...); errors.Is(err, io.EOF) {
			break
		}
		check.OK(t, err)
	}
	check.True(t, bytes.Equal(got, want), "it gave other bytes")
	check.True(t, c.reads < reads/2, "%d reads of the connection served %d", c.reads, reads)
	check.True(t, r.buffer == nil, "a quiet connection has a buffer")
}

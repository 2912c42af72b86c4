package clustertest

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

// wires runs a test with a connection from a to b, two machines that have no node.
func wires(t *testing.T, test func(t *testing.T, n *Network, near, far *conn)) {
	synctest.Test(t, func(t *testing.T) {
		n := New(t)
		listen := func(name string) *machine {
			m, addr := n.fabric.newMachine(n.System(name))
			check.Must(m.Listen(netip.AddrPortFrom(addr, 0)))
			return m
		}
		a, b := listen("a"), listen("b")
		test(t, n, check.Must(a.Dial(t.Context(), b.addrText)).(*conn), check.Must(b.Accept()).(*conn))
	})
}

func dial(from, to *conn) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	return check.Err(from.machine.Dial(ctx, to.machine.addrText))
}

// read returns what comes in a second, and why there is no more.
func read(c net.Conn) (string, error) {
	_ = c.SetReadDeadline(time.Now().Add(time.Second))
	got, err := io.ReadAll(c)
	return string(got), err
}

func TestAPartitionIsSilenceAndAStreamGoesOnAfterIt(t *testing.T) {
	wires(t, func(t *testing.T, n *Network, near, far *conn) {
		n.Partition("a")
		check.Must(near.Write([]byte("hello")))
		check.OK(t, near.Close())
		got, err := read(far)
		check.True(t, got == "" && errors.Is(err, os.ErrDeadlineExceeded), "read %q, %v", got, err)
		check.Is(t, dial(near, far), context.DeadlineExceeded)
		n.Heal()
		check.Equal(t, check.Must(read(far)), "hello")
	})
}

func TestOnlyAKilledNodeThatCanBeReachedRefuses(t *testing.T) {
	wires(t, func(t *testing.T, n *Network, near, far *conn) {
		n.Cut("a", "b")
		n.Kill("b")
		check.Is(t, dial(near, far), context.DeadlineExceeded)
		check.Is(t, check.Err(read(near)), os.ErrDeadlineExceeded)
		n.Heal()
		check.Is(t, dial(near, far), syscall.ECONNREFUSED)
		check.Is(t, check.Err(read(near)), syscall.ECONNRESET)
	})
	wires(t, func(t *testing.T, n *Network, near, far *conn) {
		n.Crash("b")
		check.Is(t, dial(near, far), context.DeadlineExceeded)
		check.Is(t, check.Err(read(near)), os.ErrDeadlineExceeded)
	})
}

func TestOneDirectionCanBeCut(t *testing.T) {
	wires(t, func(t *testing.T, n *Network, near, far *conn) {
		n.CutOneWay("a", "b")
		check.OK(t, errors.Join(near.machine.WritePacket([]byte{1}, far.machine.addr), far.machine.WritePacket([]byte{1}, near.machine.addr)))
		check.Equal(t, [2]int{len(near.machine.packets), len(far.machine.packets)}, [2]int{1, 0})
		check.Is(t, dial(far, near), context.DeadlineExceeded)
		go func() { _, _ = far.Write(make([]byte, 2*bufferBytes)) }()
		for range 2 {
			got, _ := read(near)
			check.Equal(t, len(got), bufferBytes)
			n.Heal()
		}
	})
}

func TestAFrozenNodeLosesNothing(t *testing.T) {
	wires(t, func(t *testing.T, n *Network, near, far *conn) {
		n.Freeze("b")
		check.OK(t, dial(near, far))
		var got atomic.Int64
		go func() { got.Store(check.Must(io.Copy(io.Discard, far))) }()
		check.OK(t, near.SetWriteDeadline(time.Now().Add(time.Minute)))
		written, err := near.Write(make([]byte, 2*bufferBytes))
		check.True(t, written == bufferBytes && errors.Is(err, os.ErrDeadlineExceeded), "wrote %d, %v", written, err)
		check.OK(t, near.Close())
		n.Thaw("b")
		synctest.Wait()
		check.Equal(t, got.Load(), bufferBytes)
	})
}

func TestJitterKeepsAStreamsOrder(t *testing.T) {
	wires(t, func(t *testing.T, n *Network, near, far *conn) {
		n.Delay(100*time.Millisecond, 100*time.Millisecond)
		const text = "abcdefghijklmnopqrstuvwxyz"
		began := time.Now()
		for _, letter := range []byte(text) {
			check.Must(near.Write([]byte{letter}))
		}
		check.OK(t, near.Close())
		check.Equal(t, check.Must(read(far)), text)
		check.True(t, time.Since(began) > 100*time.Millisecond && time.Since(began) < 200*time.Millisecond, "it took %v", time.Since(began))
	})
}

func TestASeedRepeatsItsLosses(t *testing.T) {
	survivors := func(seed uint64) (got string) {
		wires(t, func(t *testing.T, n *Network, near, far *conn) {
			n.Seed(seed)
			n.Drop(0.5, 1)
			for i := range byte(100) {
				check.OK(t, near.machine.WritePacket([]byte{i}, far.machine.addr))
			}
			for _, p := range far.machine.packets {
				got += string(p.data)
			}
			check.Is(t, check.Err(near.Write([]byte{1})), syscall.ECONNRESET)
			check.Is(t, check.Err(read(far)), syscall.ECONNRESET)
		})
		return got
	}
	first := survivors(1)
	check.True(t, len(first) > 25 && len(first) < 75 && survivors(1) == first && survivors(2) != first, "seed 1 left %q", first)
}

type worker struct{ started, stopped *atomic.Int64 }

func (w worker) Receive(ctx context.Context, _ int) error {
	w.started.Add(1)
	<-ctx.Done()
	return nil
}

func (w worker) OnStop(context.Context) error { w.stopped.Add(1); return nil }

func TestAKilledNodeRunsNothingMoreAndItsNameCanRestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, w := New(t), worker{new(atomic.Int64), new(atomic.Int64)}
		a, b := n.Start("a"), n.Start("b")
		ref := check.Must(actors.Spawn[int](b, "w", func(context.Context) (worker, error) { return w, nil }))
		check.OK(t, errors.Join(ref.Tell(t.Context(), 1), ref.Tell(t.Context(), 2)))
		synctest.Wait()
		n.Kill("b")
		<-b.Done()
		check.Equal(t, [2]int64{w.started.Load(), w.stopped.Load()}, [2]int64{1, 0})

		check.Must(actors.Respond(n.Start("b"), "r", func(context.Context, string) (string, error) { return "again", nil }))
		check.Equal(t, check.Must(actors.Request[string](t.Context(), a, "", actors.To("b"))), "again")
		check.OK(t, n.Leave("b"))
	})
}

func TestTheManualShowsTheExample(t *testing.T) {
	_, example, _ := strings.Cut(string(check.Must(os.ReadFile("example_test.go"))), "\n)\n\n")
	page := string(check.Must(os.ReadFile("../../docs/testing-clusters.md")))
	check.True(t, example != "" && strings.Contains(page, example), "docs/testing-clusters.md differs from example_test.go")
}

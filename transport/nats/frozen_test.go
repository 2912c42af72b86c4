//go:build unix

package nats_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/nats"
)

// These make the test binary the node that is frozen.
const (
	frozenServer = "MAILROOM_FROZEN_SERVER"
	frozenDir    = "MAILROOM_FROZEN_DIR"
)

type increment struct {
	Key     string
	Mark    string // which tells a repeat
	Freezes bool
}

// fileCounter loads its marks when it is made, and saves them with each message.
type fileCounter struct {
	path  string
	marks string
}

func loadMarks(path string) string {
	data, _ := os.ReadFile(path) // it may not exist yet
	return string(data)
}

func (c *fileCounter) Receive(ctx context.Context, m increment) error {
	if m.Freezes && os.Getenv(frozenDir) != "" {
		continued := make(chan os.Signal, 1)
		signal.Notify(continued, syscall.SIGCONT)
		defer os.WriteFile(c.path+"-thawed", []byte{0}, 0o600) //nolint:errcheck // the test waits for it
		if err := syscall.Kill(os.Getpid(), syscall.SIGSTOP); err != nil {
			return err
		}
		<-continued
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	if !strings.Contains(c.marks, m.Mark) {
		c.marks += m.Mark
	}
	return os.WriteFile(c.path, []byte(c.marks), 0o600)
}

func countingNode(s server) *actors.System {
	bus := check.Must(nats.Open(context.Background(), s.config(), broker.AckDeadline(2*time.Second)))
	sys := check.Must(actors.NewSystem(actors.DefaultTimeLimit(time.Minute)))
	return check.Must(sys, actors.Register[increment](sys, "increment", actors.Via(bus), actors.Key(incrementKey)))
}

func incrementKey(m increment) string { return m.Key }

func runCounters(sys *actors.System, dir string) *actors.Ref[increment] {
	return check.Must(actors.Entities(sys, "counters", incrementKey, func(_ context.Context, key string) (*fileCounter, error) {
		path := filepath.Join(dir, key)
		return &fileCounter{path, loadMarks(path)}, nil
	}))
}

func TestAFrozenOwnerLosesNoUpdate(t *testing.T) {
	t.Parallel()
	s, dir := start(t), t.TempDir()
	child := exec.CommandContext(t.Context(), check.Must(os.Executable()))
	child.Env = append(os.Environ(), fmt.Sprint(frozenServer, "=", s), frozenDir+"="+dir)
	check.OK(t, child.Start())
	t.Cleanup(func() { _ = child.Wait() })
	sys := countingNode(s)
	defer sys.Close()
	add := func(mark string) {
		for _, key := range []string{"busy", "idle"} {
			check.OK(t, actors.Send(t.Context(), sys, increment{Key: key, Mark: mark}, actors.Confirm()))
		}
	}
	add("1")
	check.OK(t, actors.Send(t.Context(), sys, increment{Key: "busy", Mark: "F", Freezes: true}))
	counters := runCounters(sys, dir)
	add("2")
	add("3")
	check.OK(t, child.Process.Signal(syscall.SIGCONT))
	for limit := time.Now().Add(time.Minute); loadMarks(filepath.Join(dir, "busy-thawed")) == ""; time.Sleep(10 * time.Millisecond) {
		check.True(t, time.Now().Before(limit), "the frozen handler did not return")
	}
	check.Equal(t, loadMarks(filepath.Join(dir, "busy")), "1F23")
	check.OK(t, counters.Stop(t.Context())) // the keys go back
	add("4")
	check.Equal(t, loadMarks(filepath.Join(dir, "idle")), "1234")
	check.Equal(t, loadMarks(filepath.Join(dir, "busy")), "1F234")
}

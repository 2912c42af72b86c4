//go:build unix

package cluster_test

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/host"
	"github.com/mailroom/mailroom/mailbox"
)

var faultSeed = flag.Uint64("faultseed", 1, "picks the faults of TestRealProcessesUnderFaults")

type job struct {
	Sender string
	N      int
}

// workerMain is a real process that sends, handles and writes down both. It is
// told what to do on standard input, and ends with it.
func workerMain(name, seeds, secret, dir string) {
	history := check.Must(os.OpenFile(filepath.Join(dir, strconv.Itoa(os.Getpid())), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600))
	note := func(what string, j job) { check.Must(fmt.Fprintln(history, what, j.Sender, j.N)) }
	sys := check.Must(actors.NewSystem(actors.NodeName(name), actors.WithLogger(slog.New(slog.DiscardHandler)), actors.MaxDeadLetters(1<<20)))
	handle := func(_ context.Context, j job) error {
		time.Sleep(time.Millisecond)
		note("handled", j)
		return nil
	}
	check.Must(actors.Handle(sys, "work", handle, actors.WithMailbox(mailbox.Concurrent(8))))
	var isolated atomic.Bool
	cfg := cluster.Config{Secret: secret, Seeds: strings.Split(seeds, ",")}
	n := check.Must(cluster.Join(host.WithFirewall(bg, func(string) bool { return isolated.Load() }), sys, cfg))
	fmt.Println(n.Addr())

	sending, stop := context.WithTimeout(bg, 5*time.Minute)
	var sender sync.WaitGroup
	sender.Go(func() {
		for j := (job{Sender: strconv.Itoa(os.Getpid())}); sending.Err() == nil; j.N++ {
			members := n.Members()
			opt := []actors.SendOption{actors.ByKey(strconv.Itoa(j.N % 50)), actors.To(members[j.N%len(members)].Name), actors.ByKey("")}[j.N%3]
			if actors.Send(sending, sys, j, opt) == nil {
				note("accepted", j)
			}
			time.Sleep(2 * time.Millisecond)
		}
	})
	for commands := bufio.NewScanner(os.Stdin); commands.Scan(); {
		if isolated.Store(commands.Text() == "isolate"); commands.Text() == "cut" {
			n.BreakConnections()
		}
	}
	stop()
	sender.Wait()
	_ = sys.Close() // what it leaves is among the letters
	for _, l := range check.Must(sys.DeadLetters().List(bg, actors.Filter{})) {
		note("dead", l.Message.(job))
	}
	note("survived", job{Sender: strconv.Itoa(os.Getpid())})
}

type process struct {
	*exec.Cmd
	stdin io.WriteCloser
	addr  string
}

func TestRealProcessesUnderFaults(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes most of a minute")
	}
	t.Parallel()
	r, dir, secret := rand.New(rand.NewPCG(*faultSeed, 0)), t.TempDir(), cluster.NewSecret()
	workers := make([]*process, 4)
	start := func(i int) {
		var seeds []string
		for _, w := range workers {
			if w != nil {
				seeds = append(seeds, w.addr)
			}
		}
		p := &process{Cmd: exec.CommandContext(t.Context(), os.Args[0], strconv.Itoa(i), strings.Join(seeds, ","), secret, dir)}
		p.Env, p.Stderr, p.stdin = append(os.Environ(), workerEnv+"=1"), os.Stderr, check.Must(p.StdinPipe())
		stdout := check.Must(p.StdoutPipe())
		check.OK(t, p.Start())
		check.Must(fmt.Fscanln(stdout, &p.addr))
		workers[i] = p
	}
	say := func(i int, command string) { check.Must(fmt.Fprintln(workers[i].stdin, command)) }
	stop := func(i int) { check.OK(t, errors.Join(workers[i].stdin.Close(), workers[i].Wait())) }
	for i := range workers {
		start(i)
	}
	faults := []func(i int){
		func(i int) {
			check.OK(t, workers[i].Process.Kill())
			_ = workers[i].Wait()
			start(i)
		},
		func(i int) {
			check.OK(t, workers[i].Process.Signal(syscall.SIGSTOP))
			time.Sleep(12 * time.Second)
			check.OK(t, workers[i].Process.Signal(syscall.SIGCONT))
		},
		func(i int) {
			say(i, "isolate")
			time.Sleep(12 * time.Second)
			say(i, "heal")
		},
		func(i int) {
			for range 10 {
				say(i, "cut")
				time.Sleep(100 * time.Millisecond)
			}
		},
		func(int) {
			for i := range workers {
				stop(i)
				start(i)
			}
		},
	}
	for _, f := range r.Perm(len(faults)) {
		time.Sleep(time.Duration(1000+r.IntN(2000)) * time.Millisecond)
		faults[f](r.IntN(len(workers)))
	}
	time.Sleep(3 * time.Second)
	for i := range workers {
		stop(i)
	}

	seen := map[string]map[job]int{"accepted": {}, "handled": {}, "dead": {}, "survived": {}}
	for _, file := range check.Must(os.ReadDir(dir)) {
		for line := range strings.Lines(string(check.Must(os.ReadFile(filepath.Join(dir, file.Name()))))) {
			var what string
			var j job
			check.Must(fmt.Sscan(line, &what, &j.Sender, &j.N))
			seen[what][j]++
		}
	}
	checked, repeated := 0, 0
	for j := range seen["accepted"] {
		if seen["survived"][job{Sender: j.Sender}] > 0 {
			checked, repeated = checked+1, repeated+max(seen["handled"][j]-1, 0)
			check.True(t, seen["handled"][j]+seen["dead"][j] > 0 || t.Failed(), "%+v was lost", j)
		}
	}
	check.True(t, checked > 1000 && len(seen["survived"]) == 8, "only %d messages of %d survivors were checked", checked, len(seen["survived"]))
	t.Logf("%d messages accounted for, with %d repeats and %d dead letters", checked, repeated, len(seen["dead"]))
}

func runWorker() { workerMain(os.Args[1], os.Args[2], os.Args[3], os.Args[4]) }

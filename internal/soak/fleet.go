//go:build unix

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"
)

const processLimit = 90 * time.Second // for a worker to start, or to stop

func nodeName(i int) string { return "w" + strconv.Itoa(i) }

// slot is a node: one worker process after another.
type slot struct {
	node          string
	settings      settings
	store, broker *proxy

	busy   sync.Mutex // is held for a fault, and guards the next two
	starts int
	cmd    *exec.Cmd

	mu    sync.Mutex
	stdin io.WriteCloser
	order order
}

// start returns once the worker has joined. The process is killed when ctx ends.
func (s *slot) start(ctx context.Context) error {
	s.starts++
	s.settings.Name, s.settings.Seed = fmt.Sprint(s.node, ".", s.starts), s.settings.Seed+workers
	program, err := os.Executable()
	if err != nil {
		return err
	}
	encoded, err := json.Marshal(s.settings)
	if err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(s.settings.Dir, s.settings.Name+".log"))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.CommandContext(ctx, program)
	cmd.Env, cmd.Stderr = append(os.Environ(), workerEnv+"="+string(encoded)), log
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	s.cmd = cmd
	s.tell(func(*order) { s.stdin = stdin })
	defer s.deadline().Stop()
	if _, err := fmt.Fscanln(stdout, new(string)); err != nil {
		return fmt.Errorf("%s did not start; see its log: %w", s.settings.Name, err)
	}
	return nil
}

// deadline ends a process that hangs, with its stacks in its log.
func (s *slot) deadline() *time.Timer {
	process := s.cmd.Process
	return time.AfterFunc(processLimit, func() { _ = process.Signal(syscall.SIGQUIT) })
}

// tell changes the order of this worker, and of its successors.
func (s *slot) tell(change func(*order)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.order)
	_ = json.NewEncoder(s.stdin).Encode(s.order) // it fails between two processes
}

func (s *slot) stop() error {
	s.mu.Lock()
	_ = s.stdin.Close()
	s.mu.Unlock()
	defer s.deadline().Stop()
	if err := s.cmd.Wait(); err != nil {
		return fmt.Errorf("%s did not stop cleanly; see its log: %w", s.settings.Name, err)
	}
	return nil
}

func (s *slot) kill() error {
	_ = s.cmd.Process.Kill()
	err := s.cmd.Wait()
	if s.cmd.ProcessState.Exited() {
		return errors.Join(fmt.Errorf("%s had ended by itself; see its log", s.settings.Name), err)
	}
	return nil
}

// freeAddr returns an address for a node to keep through its restarts. Its port is
// below those that the system hands out, so that nothing takes it in between.
func freeAddr(taken []string) (addr string, err error) {
	for range 100 {
		if addr = fmt.Sprint("127.0.0.1:", 20000+rand.IntN(10000)); slices.Contains(taken, addr) {
			continue
		}
		var l net.Listener
		if l, err = net.Listen("tcp", addr); err == nil {
			return addr, l.Close()
		}
	}
	return "", fmt.Errorf("no free port: %w", err)
}

// fleet is the workers, and the history of what is done to them.
type fleet struct {
	slots   []*slot
	history *history
	split   sync.Mutex // is held for a partition
}

// inflict carries out a step, and returns once it has been undone.
func (f *fleet) inflict(ctx context.Context, st step) (err error) {
	if st.kind == shortSplit || st.kind == longSplit {
		f.split.Lock()
		defer f.split.Unlock()
	}
	s := f.slots[st.victim]
	s.busy.Lock()
	defer s.busy.Unlock()
	if st.kind == longPause { // so that it is likely to wake with a write that the fence must refuse
		s.tell(func(o *order) { o.Linger = true })
		defer s.tell(func(o *order) { o.Linger = false })
		sleep(ctx, inFlight*3/4)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	e := event{What: faulted, Fault: st.kind, By: s.settings.Name, Since: time.Now()}
	var heal func()
	switch st.kind {
	case kill, restart:
		end := s.stop
		if st.kind == kill {
			end = s.kill
		}
		if err := end(); err != nil {
			return err
		}
		heal = func() { err = s.start(ctx) }
	case shortPause, longPause:
		if err := s.cmd.Process.Signal(syscall.SIGSTOP); err != nil {
			return err
		}
		heal = func() { err = s.cmd.Process.Signal(syscall.SIGCONT) }
	case shortSplit, longSplit:
		f.divide(func(i int) bool { return i == st.victim || i == st.ally })
		heal = func() { f.divide(func(int) bool { return true }) }
	default:
		heal = map[faultKind]func() func(){storeStall: s.store.stall, storeCut: s.store.cut, brokerStall: s.broker.stall, brokerCut: s.broker.cut}[st.kind]()
	}
	sleep(ctx, st.length)
	heal()
	f.history.add(e)
	return err
}

// divide lets each worker reach only those on its own side.
func (f *fleet) divide(side func(int) bool) {
	for i, s := range f.slots {
		var cut []string
		for j, other := range f.slots {
			if side(i) != side(j) {
				cut = append(cut, other.settings.Bind)
			}
		}
		s.tell(func(o *order) { o.Cut = cut })
	}
}

func (f *fleet) close() {
	for _, s := range f.slots {
		if s.cmd != nil && s.cmd.ProcessState == nil {
			_ = s.kill() // the run has already failed
		}
		s.store.close()
		s.broker.close()
	}
}

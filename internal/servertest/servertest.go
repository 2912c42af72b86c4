//go:build unix

// Package servertest runs servers on loopback for tests, and stands between them and their clients.
package servertest

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/mailroom/mailroom/internal/check"
)

// Root returns the folder of the module. The source's own path would not do, since -trimpath removes it.
func Root() string {
	return filepath.Dir(string(check.Must(exec.CommandContext(context.Background(), "go", "env", "GOMOD").Output())))
}

// Find returns the path of a program, looking first where .ci/install puts them. If
// it is absent the test is skipped, or fails when MAILROOM_TEST_SERVERS is "required".
func Find(t testing.TB, program string) string {
	t.Helper()
	installed := filepath.Join(Root(), ".bin")
	// Valkey's folder comes last, since it has a redis-server that is not Redis.
	folders := []string{installed + "/servers/bin/", installed + "/servers/sbin/", "", "/usr/sbin/", installed + "/valkey/bin/"}
	for _, folder := range folders {
		path, err := exec.LookPath(folder + program)
		if err == nil {
			return path
		}
	}
	absent(t, program)
	return ""
}

// ClassPath returns the Java class path of a server that .ci/install gets from Maven,
// such as "kafka". If it is absent the test is skipped or fails, as with [Find].
func ClassPath(t testing.TB, server string) string {
	t.Helper()
	return filepath.Join(Installed(t, server), "*")
}

// Installed returns the folder in which .ci/install has put a server. If it
// is absent the test is skipped or fails, as with [Find].
func Installed(t testing.TB, server string) string {
	t.Helper()
	folder := filepath.Join(Root(), ".bin", server)
	_, err := os.Stat(filepath.Join(folder, "packages")) // it is written last
	if err != nil {
		absent(t, server)
	}
	return folder
}

func absent(t testing.TB, name string) {
	t.Helper()
	problem := name + " is not installed; .ci/install does that"
	if os.Getenv("MAILROOM_TEST_SERVERS") == "required" {
		t.Fatal(problem)
	}
	t.Skip(problem)
}

// Port returns a loopback port that is free.
func Port(t testing.TB) int {
	t.Helper()
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check.OK(t, err)
	defer l.Close()
	return l.Addr().(*net.TCPAddr).Port //nolint:forcetypeassert // it listens on TCP
}

// Address returns a port's loopback address.
func Address(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

// Process is a server that can be killed, and started again.
type Process struct {
	t       testing.TB
	port    int
	command func() *exec.Cmd
	log     string
	cmd     *exec.Cmd
	exited  chan struct{}
}

// Start runs a server until the test ends, and returns once its port answers.
func Start(t testing.TB, port int, env []string, path string, args ...string) *Process {
	t.Helper()
	dir := t.TempDir()
	p := &Process{t: t, port: port, log: filepath.Join(dir, "log"), command: func() *exec.Cmd {
		cmd := exec.CommandContext(context.Background(), path, args...)
		cmd.Dir, cmd.Env, cmd.SysProcAttr = dir, append(os.Environ(), env...), &syscall.SysProcAttr{Setpgid: true}
		return cmd
	}}
	t.Cleanup(p.Kill)
	p.Resume()
	return p
}

// Resume starts a server that has been killed, and returns once its port answers.
func (p *Process) Resume() {
	p.t.Helper()
	log, err := os.OpenFile(p.log, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	check.OK(p.t, err)
	defer log.Close()
	cmd, exited := p.command(), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	check.OK(p.t, cmd.Start())
	p.cmd, p.exited = cmd, exited
	go func() { _ = cmd.Wait(); close(exited) }()
	if err := p.await(); err != nil {
		output, _ := os.ReadFile(p.log)
		p.t.Fatalf("%s: %v\n%s", cmd.Path, err, output)
	}
}

func (p *Process) await() error {
	for limit := time.Now().Add(2 * time.Minute); ; {
		conn, err := net.DialTimeout("tcp", Address(p.port), time.Second)
		if err == nil {
			return conn.Close()
		} else if time.Now().After(limit) {
			return err
		}
		select {
		case <-p.exited:
			return fmt.Errorf("it ended: %v", p.cmd.ProcessState)
		case <-time.After(25 * time.Millisecond):
		}
	}
}

// Kill ends the server and its children with SIGKILL.
func (p *Process) Kill() {
	if p.cmd != nil {
		_ = syscall.Kill(-p.cmd.Process.Pid, syscall.SIGKILL)
		<-p.exited
		p.cmd = nil
	}
}

// Freeze stops the server, whose connections stay open, until thaw is called.
func (p *Process) Freeze() (thaw func()) {
	group := -p.cmd.Process.Pid
	check.OK(p.t, syscall.Kill(group, syscall.SIGSTOP))
	return func() { check.OK(p.t, syscall.Kill(group, syscall.SIGCONT)) }
}

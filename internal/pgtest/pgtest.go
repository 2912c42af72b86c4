//go:build unix

// Package pgtest runs a PostgreSQL server on loopback, for tests and benchmarks.
package pgtest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
)

// ErrAbsent says that PostgreSQL is not installed.
var ErrAbsent = errors.New("PostgreSQL is not installed; on Debian, run: apt-get install postgresql")

// Server is a PostgreSQL server with a directory of its own.
type Server struct {
	bin, dir  string
	port      int
	owner     *syscall.Credential // since it refuses to run as root
	process   *exec.Cmd
	databases atomic.Int64
}

// Start returns a server that lasts as long as the test. If PostgreSQL is absent
// it skips the test, or fails it when MAILROOM_TEST_SERVERS is "required".
func Start(t testing.TB) *Server {
	t.Helper()
	s, err := New()
	if errors.Is(err, ErrAbsent) && os.Getenv("MAILROOM_TEST_SERVERS") != "required" {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

// Start18 is [Start] for the PostgreSQL 18 that .ci/install adds, in place of the system's.
func Start18(t testing.TB) *Server {
	t.Helper()
	home, err := filepath.EvalSymlinks(servertest.Installed(t, "postgres")) // the way to the link may be closed to its user
	check.OK(t, err)
	s, err := newFrom(filepath.Join(home, "bin"))
	check.OK(t, err)
	t.Cleanup(s.Close)
	return s
}

// New starts a server, which the caller must Close.
func New() (*Server, error) {
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if path, err := exec.LookPath("initdb"); err == nil {
		if path, err = filepath.EvalSymlinks(path); err == nil { // the other programs are beside the real one
			found = append(found, path)
		}
	}
	if len(found) == 0 {
		return nil, ErrAbsent
	}
	return newFrom(filepath.Dir(found[len(found)-1]))
}

func newFrom(bin string) (*Server, error) {
	dir, err := os.MkdirTemp("", "pg")
	if err != nil {
		return nil, err
	}
	s := &Server{bin: bin, dir: dir}
	if err = s.create(); err == nil {
		err = s.Resume()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Server) create() error {
	if os.Geteuid() == 0 {
		u, err := user.Lookup("postgres")
		if err != nil {
			return err
		}
		uid, _ := strconv.Atoi(u.Uid)
		gid, _ := strconv.Atoi(u.Gid)
		s.owner = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
		if err := os.Chown(s.dir, uid, gid); err != nil {
			return err
		}
	}
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return err
	}
	s.port = l.Addr().(*net.TCPAddr).Port //nolint:forcetypeassert // it listens on TCP
	_ = l.Close()
	if out, err := s.command("initdb", "-D", "db", "-A", "trust", "-U", "postgres", "-E", "UTF8", "-N").CombinedOutput(); err != nil {
		return fmt.Errorf("initdb: %w: %s", err, out)
	}
	return nil
}

func (s *Server) command(name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), filepath.Join(s.bin, name), args...)
	cmd.Dir, cmd.SysProcAttr = s.dir, &syscall.SysProcAttr{Credential: s.owner}
	return cmd
}

// Resume starts a server that has crashed, and waits until it answers.
func (s *Server) Resume() error {
	cmd := s.command("postgres", "-D", "db", "-h", "127.0.0.1", "-p", strconv.Itoa(s.port), "-k", s.dir, "-N", "300")
	if err := cmd.Start(); err != nil {
		return err
	}
	s.process = cmd
	for limit := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		if err := s.exec("SELECT 1"); err == nil || time.Now().After(limit) {
			return err
		}
	}
}

// Crash ends the server without a checkpoint.
func (s *Server) Crash() {
	if s.process != nil {
		_ = s.process.Process.Signal(syscall.SIGQUIT)
		_ = s.process.Wait()
		s.process = nil
	}
}

// Close ends the server, and removes its files.
func (s *Server) Close() {
	s.Crash()
	_ = os.RemoveAll(s.dir)
}

// NewDatabase returns the URL of an empty database.
func (s *Server) NewDatabase() (string, error) { return s.newDatabaseAt(s.port) }

func (s *Server) newDatabaseAt(port int) (string, error) {
	name := fmt.Sprint("db", s.databases.Add(1))
	return url(port, name), s.exec("CREATE DATABASE " + name)
}

func url(port int, database string) string {
	return fmt.Sprintf("postgres://postgres@127.0.0.1:%d/%s?sslmode=disable", port, database)
}

func (s *Server) exec(statement string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	conn, err := pgx.Connect(ctx, url(s.port, "postgres"))
	if err != nil {
		return err
	}
	_, err = conn.Exec(ctx, statement)
	return errors.Join(err, conn.Close(ctx))
}

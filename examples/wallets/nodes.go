//go:build unix

package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"
)

const nodeVariable = "WALLETS_NODE_DB"

// serve is a node's process. It hosts wallets until it is killed, or its parent has gone.
func serve(ctx context.Context, db string) error {
	b, err := openBank(ctx, db)
	if err != nil {
		return err
	}
	defer b.close()
	if _, err := hostWallets(b); err != nil {
		return err
	}
	fmt.Println("ready")
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

// harm kills one node and freezes another, twice. Each fault outlasts the lease, so other nodes take the wallets over.
func harm(ctx context.Context, nodes []*node, say func(string)) error {
	for round := range 2 {
		killed, frozen := nodes[round], nodes[round+1]

		sleep(ctx, lease/2)
		say("kill -9 for " + killed.name)
		killed.kill()
		sleep(ctx, lease*3/2)
		say(killed.name + " starts again")
		if err := killed.start(ctx); err != nil {
			return err
		}

		sleep(ctx, lease/2)
		say(frozen.name + " freezes")
		if err := frozen.freeze(ctx); err != nil {
			return err
		}
		sleep(ctx, lease*3/2)
		say(frozen.name + " thaws, with stale wallets in its memory")
		if err := frozen.thaw(); err != nil {
			return err
		}
	}
	sleep(ctx, lease/2)
	return ctx.Err()
}

type node struct {
	name, db string
	cmd      *exec.Cmd
}

// start runs this program again, and returns once that is hosting wallets.
func (n *node) start(ctx context.Context) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, program)
	cmd.Env, cmd.Stderr = append(os.Environ(), nodeVariable+"="+n.db), os.Stderr
	_, err1 := cmd.StdinPipe() // it closes if this process dies
	stdout, err2 := cmd.StdoutPipe()
	if err := errors.Join(err1, err2, cmd.Start()); err != nil {
		return err
	}
	n.cmd = cmd
	if _, err := fmt.Fscanln(stdout, new(string)); err != nil {
		n.kill()
		return fmt.Errorf("%s did not start: %w", n.name, err)
	}
	return nil
}

func (n *node) kill() {
	_ = n.cmd.Process.Kill()
	_ = n.cmd.Wait()
}

// freeze stops the process. SQLite has one writer, and a process that is frozen while it
// has that stops the others until it thaws. That loses nothing, but would show nothing either.
func (n *node) freeze(ctx context.Context) error {
	for {
		if err := n.cmd.Process.Signal(syscall.SIGSTOP); err != nil || isPostgres(n.db) {
			return err
		}
		if sleep(ctx, 20*time.Millisecond); canWrite(ctx, n.db) {
			return nil
		}
		if err := errors.Join(n.thaw(), ctx.Err()); err != nil {
			return err
		}
		sleep(ctx, 20*time.Millisecond)
	}
}

func (n *node) thaw() error { return n.cmd.Process.Signal(syscall.SIGCONT) }

func canWrite(ctx context.Context, file string) bool {
	db, err := sql.Open("sqlite", file)
	if err != nil {
		return false
	}
	defer db.Close()
	_, err = db.ExecContext(ctx, "PRAGMA busy_timeout = 100; BEGIN IMMEDIATE; ROLLBACK")
	return err == nil
}

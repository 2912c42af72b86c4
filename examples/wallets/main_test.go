//go:build unix

package main

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
)

// TestMain lets the test binary stand in for the command, and for its nodes.
func TestMain(m *testing.M) {
	if os.Getenv("RUN_EXAMPLE") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func TestTheMoneyIsAllThere(t *testing.T) {
	for name, args := range map[string]func(*testing.T) []string{
		"sqlite":   func(*testing.T) []string { return nil },
		"postgres": func(t *testing.T) []string { return []string{"-db", check.Must(pgtest.Start(t).NewDatabase())} },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cmd := exec.CommandContext(t.Context(), os.Args[0], args(t)...)
			cmd.Env = append(os.Environ(), "RUN_EXAMPLE=1", "GORACE=halt_on_error=1")
			out, err := cmd.CombinedOutput()
			t.Logf("\n%s", out)
			check.Says(t, errors.New(string(out)), "kill -9 for east", "west thaws", "10000 of 10000 cents: the money is all there")
			check.True(t, !strings.Contains(string(out), "\n0 transfers paid"), "nothing was paid")
			check.True(t, !strings.Contains(string(out), "DATA RACE"), "a node had a data race")
			check.OK(t, err)
		})
	}
}

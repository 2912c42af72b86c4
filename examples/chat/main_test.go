package main

import (
	"bufio"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/check"
)

// TestMain lets the test binary stand in for the command.
func TestMain(m *testing.M) {
	if os.Getenv("RUN_EXAMPLE") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func TestTheCommand(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-name", "ann")
	cmd.Env, cmd.Stdin = append(os.Environ(), "RUN_EXAMPLE=1"), strings.NewReader("anybody here?\n")
	out, err := cmd.CombinedOutput()
	check.Says(t, errors.New(string(out)), "others join with", "[lobby] ann: anybody here?")
	check.OK(t, err)
}

func TestTwoPeopleChat(t *testing.T) {
	cfg := cluster.Config{Secret: cluster.NewSecret()}
	keyboard, typing := io.Pipe()
	screen, printing := io.Pipe()
	go func() { _ = printing.CloseWithError(chat(t.Context(), "ann", cfg, keyboard, printing)) }()
	ann := bufio.NewReader(screen)
	invitation := strings.Fields(check.Must(ann.ReadString('\n')))
	seen := make(chan string)
	go func() { seen <- string(check.Must(io.ReadAll(ann))) }()

	cfg.Seeds = []string{invitation[slices.Index(invitation, "-join")+1]}
	bob := check.Must(os.Create(filepath.Join(t.TempDir(), "screen")))
	defer bob.Close()
	const typed = "hello\x1b[2J\n/join attic\nall alone\n/join lobby\nback\n@ann psst\n@eve hi\n"
	check.OK(t, chat(t.Context(), "bob", cfg, strings.NewReader(typed), bob))
	check.OK(t, typing.Close())
	annSaw := <-seen
	check.Says(t, errors.New(annSaw), "* bob joined", "[lobby] bob: hello\ufffd[2J", "[lobby] bob: back", "bob, to you: psst")
	check.True(t, !strings.Contains(annSaw, "all alone"), "ann heard another room: %s", annSaw)
	check.Says(t, errors.New(string(check.Must(os.ReadFile(bob.Name())))), "[lobby] bob: hello", "[attic] bob: all alone", `failed: mailroom: unknown node "eve"`)
}

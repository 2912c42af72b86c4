package main

import (
	"errors"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"testing"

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

func TestTenantsShareTheProvider(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), "RUN_EXAMPLE=1")
	out, err := cmd.CombinedOutput()
	check.Says(t, errors.New(string(out)), "acme got 80,", "globex got 3,", "initech got 2,", "budget is at version 10", "roadmap is at version 10", "and refused 0")
	check.OK(t, err)
	lastOf := func(tenant string) float64 {
		return check.Must(strconv.ParseFloat(regexp.MustCompile(tenant + ` got \d+, the last after ([\d.]+)s`).FindStringSubmatch(string(out))[1], 64))
	}
	check.True(t, lastOf("acme") >= 3 && lastOf("globex") < lastOf("acme"), "acme was not limited, or globex waited for it:\n%s", out)
}

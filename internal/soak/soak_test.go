//go:build unix

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
)

func TestMain(m *testing.M) {
	if os.Getenv(workerEnv) != "" {
		main()
		return
	}
	m.Run()
}

func runFor(t *testing.T, k soak) *verdict {
	t.Helper()
	if testing.Short() {
		t.Skip("it runs real processes and servers")
	}
	k.dir, k.out = t.TempDir(), t.Output()
	err := k.run(t.Context())
	if errors.Is(err, pgtest.ErrAbsent) && os.Getenv("MAILROOM_TEST_SERVERS") != "required" {
		t.Skip(err)
	}
	t.Cleanup(func() {
		for _, log := range check.Must(filepath.Glob(filepath.Join(k.dir, "*.log"))) {
			for line := range strings.Lines(string(check.Must(os.ReadFile(log)))) {
				if t.Failed() && !strings.Contains(line, "mailroom: dead letter") {
					fmt.Fprint(t.Output(), filepath.Base(log), ": ", line)
				}
			}
		}
	})
	check.OK(t, err)
	v := examine(check.Must(readHistories(k.dir)))
	v.print(t.Output())
	return v
}

func TestShortSoak(t *testing.T) {
	v := runFor(t, soak{seed: 1, length: stormLength, plan: plan(1, stormLength)})
	check.Equal(t, len(v.problems), 0)
}

func TestARealLossIsFound(t *testing.T) {
	var planted []note
	for _, name := range []string{"cluster-keyed", "store-keyed", "broker-keyed", transferPath} {
		planted = append(planted, note{Path: name, From: "w1.1", N: 1})
	}
	v := runFor(t, soak{seed: 1, length: 6 * time.Second, swallow: planted})
	losses := slices.DeleteFunc(v.problems, func(p problem) bool { return p.kind != loss })
	check.Equal(t, len(losses), len(planted))
	for i, p := range losses[:min(len(losses), len(planted))] {
		if planted[i].Path == transferPath { // a lost deposit shows only in its wallet
			check.Says(t, errors.New(p.text), transferPath+": wallet")
		} else {
			check.Says(t, errors.New(p.text), planted[i].Path+" #1 from w1.1")
		}
	}
}

func TestEveryPlanHasEveryFaultAndSparesTheAnchor(t *testing.T) {
	for seed := range uint64(1000) {
		var kinds []faultKind
		for _, s := range plan(seed, stormLength) {
			kinds = append(kinds, s.kind)
		}
		check.Equal(t, kinds, faultKinds())
		long := plan(seed, 20*time.Minute)
		check.Equal(t, plan(seed, 20*time.Minute), long)
		check.True(t, !slices.ContainsFunc(long, func(s step) bool { return s.victim == anchor && (s.kind == kill || s.kind == restart) }), "seed %d ends the anchor", seed)
	}
}

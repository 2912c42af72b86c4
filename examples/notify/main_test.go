package main

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/mailroom/mailroom/internal/check"
)

func TestTenantsShareTheProvider(t *testing.T) {
	var out strings.Builder
	check.OK(t, run(&out))
	check.Says(t, errors.New(out.String()), "acme got 80,", "globex got 3,", "initech got 2,", "budget is at version 10", "roadmap is at version 10", "and refused 0")
	lastOf := func(tenant string) float64 {
		return check.Must(strconv.ParseFloat(regexp.MustCompile(tenant + ` got \d+, the last after ([\d.]+)s`).FindStringSubmatch(out.String())[1], 64))
	}
	check.True(t, lastOf("acme") >= 3 && lastOf("globex") < lastOf("acme"), "acme was not limited, or globex waited for it:\n%s", &out)
}

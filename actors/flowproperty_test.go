package actors_test

import (
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

// flowRules is the flow behaviours of a scenario, and what has been seen of their keys.
type flowRules struct {
	isFair, debounces bool
	rate, slots       int // by tenant, and by user
	starts            map[string][]time.Time
	running           map[string]int
}

func (f *flowRules) hasKeys() bool { return f.isFair || f.debounces || f.rate+f.slots > 0 }

func tenantOf(j job) string { return j.Tenant }
func userOf(j job) string   { return j.User }

// flowBehaviors gives half of the scenarios some.
func (s *scenario) flowBehaviors(isConcurrent bool) (behaviors []mailbox.Behavior) {
	f := &s.flow
	f.starts, f.running = map[string][]time.Time{}, map[string]int{}
	if s.chance(2) {
		return nil
	}
	limit := func(b mailbox.Behavior) {
		if s.chance(3) {
			b = mailbox.Shared(b)
		}
		behaviors = append(behaviors, b)
	}
	if f.isFair = s.chance(2); f.isFair {
		behaviors = append(behaviors, mailbox.FairBy(tenantOf))
	}
	if s.chance(2) {
		f.rate = 1 + s.IntN(4)
		limit(mailbox.ThroughputBy(tenantOf, f.rate, time.Second))
	}
	if (isConcurrent || s.kind == actors.KindEntities) && s.chance(2) {
		f.slots = 1 + s.IntN(2)
		limit(mailbox.ConcurrentBy(userOf, f.slots))
	}
	if f.debounces = s.chance(3); f.debounces {
		quiet := time.Millisecond + s.upTo(300*time.Millisecond)
		behaviors = append(behaviors, mailbox.Debounce(userOf, quiet, 3*quiet))
	}
	return behaviors
}

// beginFlow checks the limits of a message that is starting. The empty key has none.
func (s *scenario) beginFlow(j job) {
	f := &s.flow
	f.running[j.User]++
	check.True(s.t, f.slots == 0 || j.User == "" || f.running[j.User] <= f.slots, "user %s has %d running", j.User, f.running[j.User])
	f.starts[j.Tenant] = append(f.starts[j.Tenant], time.Now())
	if n := len(f.starts[j.Tenant]) - 1 - f.rate; f.rate > 0 && j.Tenant != "" && n >= 0 && s.kind != actors.KindEntities {
		check.True(s.t, time.Since(f.starts[j.Tenant][n]) >= time.Second, "tenant %s has more than %d starts in a second", j.Tenant, f.rate)
	}
}

// narrow returns the part of a line whose order the flow behaviours keep.
func (f *flowRules) narrow(line string, j job, isOrdered bool) string {
	if f.debounces || f.hasKeys() && !isOrdered {
		line += " " + j.User
	}
	if f.hasKeys() && !isOrdered {
		line += " " + j.Tenant
	}
	return line
}

// checkDrained is for a mailbox that has had all the time it needs. Only a park or a stash may keep a message.
func (s *scenario) checkDrained(sys *actors.System) {
	if info, err := sys.Actor("a"); err == nil && info.Parked == 0 {
		check.True(s.t, info.Stats.Pending == int64(info.Stashed), "messages are stuck: %+v", info)
	}
}

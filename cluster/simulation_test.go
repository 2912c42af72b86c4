package cluster_test

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/cluster/clustertest"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/singletontest"
)

var (
	histories = flag.Uint64("histories", 8, "how many TestSimulation runs; the full run is 1000")
	firstSeed = flag.Uint64("firstseed", 1, "the seed of the first of them")
)

const (
	simulatedKeys = 12
	mostNodes     = 7
	recoveryTime  = 30 * time.Second // after the last fault
)

var simulatedTerms = []terms{
	{atOnce: 2, rate: 3, per: time.Second},
	{tenantAtOnce: 1, tenantRate: 8, per: 8 * time.Second},
	{atOnce: 1},
	{rate: 12, tenantRate: 8, per: 4 * time.Second},
}

// TestSimulation runs counters, a singleton, and calls under shared limits, through random faults. A seed fixes the choice of faults,
// but not the scheduling of goroutines, so give a failing one a -count.
func TestSimulation(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*histories; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { simulate(t, seed) })
		})
	}
}

type simulation struct {
	t        *testing.T
	network  *clustertest.Network
	random   *rand.Rand
	db       *counters
	provider *provider
	job      *singletontest.Job
	latency  time.Duration
	members  []*member // the last start of each name
	starts   int
	tasks    sync.WaitGroup
	history  []string
}

type condition int

const (
	working condition = iota
	frozen
	gone // it has left, is leaving or was killed
	crashed
)

type member struct {
	sys         *actors.System
	state       condition
	isCaller    bool        // its build calls the provider
	isPaused    atomic.Bool // its senders are
	stopSending context.CancelFunc
}

func simulate(t *testing.T, seed uint64) {
	s := &simulation{t: t, network: clustertest.New(t), random: rand.New(rand.NewPCG(seed, 0)), db: newCounters()}
	defer func() {
		for _, m := range s.members {
			m.stopSending()
		}
		if t.Failed() {
			t.Logf("go test ./cluster -run TestSimulation -histories 1 -firstseed %d\n%s", seed, strings.Join(s.history, "\n"))
		}
	}()
	s.provider = newProvider(simulatedTerms[seed%uint64(len(simulatedTerms))])
	s.job = &singletontest.Job{T: t, Lingers: time.Duration(seed%3) * time.Second}
	s.network.Seed(seed)
	s.latency = s.oneOf(100*time.Microsecond, time.Millisecond, 20*time.Millisecond)
	s.heal()
	for i := range 3 + s.random.IntN(mostNodes-2) {
		s.start(i)
	}
	for range 4 + s.random.IntN(8) {
		// Some faults overlap, and some come as a lease runs out.
		time.Sleep(s.oneOf(0, 100*time.Millisecond, 2*time.Second, 6*time.Second, 15*time.Second) + time.Duration(s.random.Int64N(int64(2*time.Second))))
		s.fault()
	}
	time.Sleep(s.oneOf(time.Second, 20*time.Second))
	s.repair()
	time.Sleep(recoveryTime)
	for _, m := range s.members {
		m.stopSending()
	}
	s.tasks.Wait()
	s.checkTheSingletonRuns()
	s.checkEveryKeyIsServed()
	s.checkEveryCallerGetsPermits()
	s.db.verify(t)
	s.provider.verify(t)
}

func (s *simulation) oneOf(times ...time.Duration) time.Duration {
	return times[s.random.IntN(len(times))]
}

func (s *simulation) note(format string, args ...any) {
	s.history = append(s.history, fmt.Sprintf("%12v  ", time.Since(s.db.began).Round(time.Millisecond))+fmt.Sprintf(format, args...))
}

func nodeName(i int) string { return "n" + strconv.Itoa(i) }

// in returns the numbers of the members in these states, in random order.
func (s *simulation) in(states ...condition) []int {
	return slices.DeleteFunc(s.random.Perm(len(s.members)), func(i int) bool { return !slices.Contains(states, s.members[i].state) })
}

func (s *simulation) fault() {
	for {
		up, alive, down, asleep := s.in(working), s.in(working, frozen), s.in(gone, crashed), s.in(frozen)
		switch kind := s.random.IntN(14); {
		case kind == 0 && len(s.members) < mostNodes:
			s.start(len(s.members))
		case kind <= 2 && len(down) > 0:
			s.start(down[0])
		case kind == 3 && len(alive) > 2 && len(up) > 0:
			s.end(up[0], "leave", gone, func(string) {
				sys := s.members[up[0]].sys
				s.tasks.Go(func() { _ = sys.Close() }) // a fault can keep it from settling its messages
			})
		case kind == 4 && len(alive) > 2:
			s.end(alive[0], "kill", gone, s.network.Kill)
		case kind == 5 && len(alive) > 2:
			s.end(alive[0], "crash", crashed, s.network.Crash)
		case kind == 6 && len(up) > 1:
			s.setFrozen(up[0], true)
		case kind == 7 && len(asleep) > 0:
			s.setFrozen(asleep[0], false)
		case kind == 8:
			var side []string
			for _, i := range alive[:1+s.random.IntN(len(alive)-1)] {
				side = append(side, nodeName(i))
			}
			s.note("partition %v", side)
			s.network.Partition(side...)
		case kind == 9:
			s.note("cut n%d and n%d", alive[0], alive[1])
			s.network.Cut(nodeName(alive[0]), nodeName(alive[1]))
		case kind == 10:
			s.note("cut from n%d to n%d", alive[0], alive[1])
			s.network.CutOneWay(nodeName(alive[0]), nodeName(alive[1]))
		case kind == 11:
			s.note("drop packets and connections")
			s.network.Drop(0.1, 0.01)
		case kind >= 12:
			s.heal()
		default:
			continue
		}
		return
	}
}

func (s *simulation) heal() {
	s.note("heal, with a latency of %v", s.latency)
	s.network.Heal()
	s.network.Delay(s.latency, s.latency)
}

// repair restarts crashed nodes too, since nobody can tell them from a side that may have the majority.
func (s *simulation) repair() {
	s.heal()
	for _, i := range s.in(frozen) {
		s.setFrozen(i, false)
	}
	for _, i := range s.in(crashed) {
		s.start(i)
	}
}

func (s *simulation) setFrozen(i int, isFrozen bool) {
	m := s.members[i]
	if m.isPaused.Store(isFrozen); isFrozen {
		s.note("freeze n%d", i)
		m.state = frozen
		s.network.Freeze(nodeName(i))
	} else {
		s.note("thaw n%d", i)
		m.state = working
		s.network.Thaw(nodeName(i))
	}
}

func (s *simulation) end(i int, how string, state condition, do func(name string)) {
	s.note("%s n%d", how, i)
	s.members[i].state = state
	s.members[i].stopSending()
	do(nodeName(i))
}

func (s *simulation) start(i int) {
	if i < len(s.members) {
		<-s.members[i].sys.Done() // it may be leaving
	}
	isNewer, hostsFirst := s.random.IntN(2) == 0, s.random.IntN(2) == 0
	s.note("start n%d: newer build %v, Entities before Join %v", i, isNewer, hostsFirst)
	sys := s.network.System(nodeName(i), actors.WithLogger(slog.New(slog.DiscardHandler)))
	if registerAdd(s.t, sys); isNewer {
		check.OK(s.t, actors.Register[addMore](sys, "add-more", actors.Key(commandKey[addMore])))
	}
	registerCall(s.t, sys)
	isCaller := isNewer || i == 0
	host := func() {
		if check.OK(s.t, check.Err(s.db.host(sys))); isCaller {
			s.provider.host(sys, s.provider.limits())
		}
	}
	if hostsFirst {
		host()
	}
	check.OK(s.t, check.Err(s.network.Join(sys, cluster.Config{})))
	if !hostsFirst {
		host()
	}
	s.job.Host(sys)
	ctx, cancel := context.WithCancel(bg)
	m := &member{sys: sys, isCaller: isCaller, stopSending: cancel}
	if i == len(s.members) {
		s.members = append(s.members, nil)
	}
	s.members[i] = m
	s.starts++
	for _, waits := range []bool{false, true} {
		sender := fmt.Sprintf("n%d start %d waits %v", i, s.starts, waits)
		random := rand.New(rand.NewPCG(s.random.Uint64(), 0))
		s.tasks.Go(func() { s.send(ctx, m, sender, random, isNewer, waits) })
	}
	random := rand.New(rand.NewPCG(s.random.Uint64(), 0))
	s.tasks.Go(func() { s.call(ctx, m, random) })
}

// send is one sender. One that never waits sends bursts, so that a fault finds a backlog.
func (s *simulation) send(ctx context.Context, m *member, sender string, random *rand.Rand, isNewer, waits bool) {
	for n := 1; ctx.Err() == nil; n++ {
		if waits || n%8 == 0 {
			time.Sleep(time.Duration(random.Int64N(int64(map[bool]time.Duration{true: 400 * time.Millisecond, false: 4 * time.Second}[waits]))))
		}
		for m.isPaused.Load() && ctx.Err() == nil {
			time.Sleep(100 * time.Millisecond)
		}
		u := update{Key: strconv.Itoa(random.IntN(simulatedKeys)), Sender: sender, N: n, Takes: time.Duration(random.Int64N(int64(40 * time.Millisecond)))}
		if random.IntN(300) == 0 {
			u.Takes *= 250 // which can outlast a lease
		}
		var cmd command = add(u)
		if isNewer && random.IntN(4) == 0 {
			cmd = addMore(u)
		}
		limited, cancel := context.WithTimeout(bg, 3*time.Second)
		switch {
		case waits && n%2 == 0:
			_ = s.db.told(u, check.Err(actors.Request[string](limited, m.sys, cmd)))
		case waits:
			_ = s.db.told(u, actors.Send(limited, m.sys, cmd, actors.Confirm()))
		default:
			if err := actors.Send(limited, m.sys, cmd); err != nil {
				_ = s.db.told(u, err)
			}
		}
		cancel()
	}
}

// call sends bursts to the provider. They fall on the same ticks, so that nodes often ask for permits at the same moment.
func (s *simulation) call(ctx context.Context, m *member, random *rand.Rand) {
	for ctx.Err() == nil {
		time.Sleep(time.Until(time.Now().Truncate(4 * time.Second).Add(time.Duration(1+random.IntN(2)) * 4 * time.Second)))
		for left := random.IntN(6); left >= 0 && !m.isPaused.Load(); left-- {
			c := call{Tenant: strconv.Itoa(random.IntN(2)), Takes: time.Duration(random.Int64N(int64(400 * time.Millisecond)))}
			if random.IntN(100) == 0 {
				c.Takes *= 40 // which can outlast a lease
			}
			var opts []actors.SendOption
			if left == 0 { // which keeps the backlog short
				opts = append(opts, actors.Confirm())
			}
			_ = actors.Send(ctx, m.sys, c, opts...) // a fault may fail it
		}
	}
}

func (s *simulation) checkEveryCallerGetsPermits() {
	for _, i := range s.in(working) {
		if m := s.members[i]; m.isCaller {
			if err := actors.Send(within(s.t, 2*time.Minute), m.sys, call{Tenant: "0"}, actors.To(nodeName(i)), actors.Confirm()); err != nil {
				s.t.Errorf("n%d gets no permit: %v; its health: %v", i, err, m.sys.Health(bg))
			}
		}
	}
}

func (s *simulation) checkEveryKeyIsServed() {
	s.note("the last check")
	for _, i := range s.in(working) {
		for key := range simulatedKeys {
			u := update{Key: strconv.Itoa(key), Sender: "the last check on " + nodeName(i)}
			if err := s.db.told(u, actors.Send(within(s.t, time.Minute), s.members[i].sys, add(u), actors.Confirm())); err != nil {
				s.t.Errorf("key %d is not served from n%d: %v; its health: %v", key, i, err, s.members[i].sys.Health(bg))
				return
			}
		}
	}
}

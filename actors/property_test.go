package actors_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

var seeds = flag.Int("seeds", 400, "how many random scenarios TestRandomScenarios runs")

// job is a message that says how it is to be treated.
type job struct {
	Sender, N    int
	Key, Dedup   string
	Tenant, User string
	Takes        time.Duration
	Failures     int // attempts that fail before one succeeds
	Panics       bool
	Aside        asideWay
	Priority     int
	After        time.Duration
}

// scenario is one random actor, its traffic, and what was seen of both.
type scenario struct {
	*rand.Rand
	t *testing.T

	kind                        actors.Kind
	capacity, workers, rate     int
	batch, attempts             int
	ordered, dedup, prioritised bool
	overflow                    mailbox.Overflow
	directive                   supervisor.Directive
	flow                        flowRules
	aside                       asideRules

	mu        sync.Mutex
	running   int
	busyKeys  map[string]bool
	starts    []time.Time
	latest    map[string]int // the last N to start, by the line in which order is promised
	runs      map[job]int
	succeeded map[job]int
	accepted  map[job]bool
	told      map[job]bool // its sender, or its carrier, got an outcome other than success
	receipts  map[job]int
}

func TestRandomScenarios(t *testing.T) {
	for seed := range *seeds {
		t.Run(strconv.Itoa(seed), func(t *testing.T) {
			inBareSystem(t, func(t *testing.T, sys *actors.System) {
				s := &scenario{
					Rand: rand.New(rand.NewPCG(uint64(seed), 0)), t: t,
					busyKeys: map[string]bool{}, latest: map[string]int{}, runs: map[job]int{}, succeeded: map[job]int{},
					accepted: map[job]bool{}, told: map[job]bool{}, receipts: map[job]int{},
				}
				s.run(sys)
			})
		})
	}
}

func (s *scenario) chance(in int) bool { return s.IntN(in) == 0 }

func (s *scenario) upTo(d time.Duration) time.Duration {
	return time.Duration(s.IntN(5)) * d / 4 // coarse, so that events often coincide
}

func (s *scenario) options() []actors.Option {
	s.kind = []actors.Kind{actors.KindActor, actors.KindEntities, actors.KindSubscription, actors.KindSubscription}[s.IntN(4)]
	s.capacity, s.workers, s.attempts = 4+s.IntN(30), 1, 1
	behaviors := []mailbox.Behavior{mailbox.Capacity(s.capacity)}
	use := func(in int, b mailbox.Behavior) bool {
		if !s.chance(in) {
			return false
		}
		behaviors = append(behaviors, b)
		return true
	}
	n, rule := 1+s.IntN(4), mailbox.Overflow(s.IntN(4))
	concurrent := s.kind != actors.KindActor && use(2, mailbox.Concurrent(n))
	if concurrent {
		s.workers = n
	} else if s.kind == actors.KindEntities {
		s.workers = math.MaxInt
	}
	s.ordered = s.kind == actors.KindEntities || use(3, mailbox.OrderedBy(func(j job) string { return j.Key }))
	s.dedup = use(8, mailbox.NoDuplicates(func(j job) string { return j.Dedup })) ||
		use(8, mailbox.Distinct(func(j job) string { return j.Dedup }, time.Second))
	s.prioritised = use(5, mailbox.Priorities(3))
	use(5, mailbox.Delay(s.upTo(time.Second)))
	if use(4, mailbox.Throughput(3*n, time.Second)) {
		s.rate = 3 * n
	}
	if use(3, mailbox.WhenFull(rule)) {
		s.overflow = rule
	}
	behaviors = append(behaviors, s.flowBehaviors(concurrent)...)
	if concurrent && !s.ordered {
		s.latest = nil
	}

	var policies []supervisor.Policy
	if s.chance(2) {
		s.directive = supervisor.Directive(1 + s.IntN(5))
		policies = append(policies, supervisor.On(supervisor.Panics(), s.directive))
	}
	for range s.IntN(3) {
		n := 1 + s.IntN(3)
		s.attempts *= n
		policies = append(policies, supervisor.Retry(n, supervisor.Delays(s.upTo(time.Second))))
	}
	if s.chance(6) {
		policies = append(policies, supervisor.MaxRestarts(s.IntN(4), time.Second))
	}
	return []actors.Option{actors.WithMailbox(behaviors...), actors.WithSupervisor(policies...)}
}

func (s *scenario) actor(sys *actors.System) *actors.Ref[job] {
	opts := s.options()
	var made atomic.Int32
	create := func(context.Context) (*script[job], error) {
		if made.Add(1)%4 == 0 && s.kind == actors.KindActor {
			return nil, errBoom
		}
		return &script[job]{receive: s.handle}, nil
	}
	switch {
	case s.kind == actors.KindActor:
		return check.Must(actors.Spawn[job](sys, "a", create, opts...))
	case s.kind == actors.KindEntities:
		opts = append(opts, actors.IdleAfter(100*time.Millisecond), actors.MaxEntities(1+s.IntN(5)))
		return check.Must(actors.Entities(sys, "a", func(j job) string { return j.Key },
			func(ctx context.Context, _ string) (*script[job], error) { return create(ctx) }, opts...))
	case s.chance(3):
		s.batch = 1 + s.IntN(4)
		return check.Must(actors.SubscribeBatch(sys, "a", s.batch, s.upTo(time.Second), s.handleBatch, opts...))
	}
	return check.Must(actors.Subscribe(sys, "a", s.handle, opts...))
}

func (s *scenario) handle(ctx context.Context, j job) error {
	if s.stashes(ctx, j) {
		return nil
	}
	if results, _ := errors.AsType[actors.Results](s.handleBatch(ctx, []job{j})); results[0] != nil {
		return results[0]
	}
	return s.reply(ctx, j)
}

func (s *scenario) handleBatch(ctx context.Context, jobs []job) error {
	s.begin(jobs)
	select {
	case <-time.After(jobs[0].Takes):
	case <-ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running--
	for _, j := range jobs {
		delete(s.busyKeys, j.Key)
		s.flow.running[j.User]--
	}
	if j := jobs[0]; j.Panics && s.runs[j] <= j.Failures {
		panic("as told")
	}
	results := make(actors.Results, len(jobs))
	for i, j := range jobs {
		if results[i] = ctx.Err(); s.runs[j] <= j.Failures {
			results[i] = errBoom
		} else if results[i] == nil {
			s.succeeded[j]++
		}
	}
	return results
}

// begin checks the limits and the order at the start of a run.
func (s *scenario) begin(jobs []job) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running++
	check.True(s.t, s.running <= s.workers && len(jobs) <= max(s.batch, 1), "%d runs at once, this one of %d", s.running, len(jobs))
	for _, j := range jobs {
		s.runs[j]++
		check.True(s.t, s.runs[j] <= s.attempts, "%+v ran %d times", j, s.runs[j])
		s.beginFlow(j)
		s.starts = append(s.starts, time.Now())
		if n := len(s.starts) - 1 - s.rate; s.rate > 0 && n >= 0 && s.kind != actors.KindEntities {
			check.True(s.t, time.Since(s.starts[n]) >= time.Second, "more than %d starts in a second", s.rate)
		}
		if s.batch > 0 && s.runs[j] > 1 {
			continue // order is waived for the retried members of a batch
		}
		check.True(s.t, !s.ordered || s.batch > 0 && s.attempts > 1 || !s.busyKeys[j.Key], "key %s runs twice at once", j.Key)
		line := fmt.Sprint(j.Sender, " ", j.Priority)
		if s.ordered {
			line = fmt.Sprint(j.Sender, " ", j.Key)
		}
		if line = s.flow.narrow(line, j, s.ordered); s.latest != nil && j.After == 0 && !s.wasStashed(j) {
			check.True(s.t, j.N >= s.latest[line], "%+v started after number %d", j, s.latest[line])
			s.latest[line] = j.N
		}
	}
	for _, j := range jobs {
		s.busyKeys[j.Key] = true
	}
}

func (s *scenario) note(fn func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	fn()
}

type jobReceipt struct {
	*scenario
	job job
}

func (r jobReceipt) Settle(_ context.Context, result transport.Result) error {
	r.note(func() { r.receipts[r.job]++; r.told[r.job] = result.Err != nil && !result.DeadLettered })
	return nil
}

func (jobReceipt) Defer(context.Context, time.Time, int) (bool, error) { return false, nil }

func (r jobReceipt) Release(ctx context.Context) error {
	return r.Settle(ctx, transport.Result{Err: new(transport.RemoteError)})
}

// sender plans one goroutine's sends, so that the random source is used by one goroutine only.
func (s *scenario) sender(ref *actors.Ref[job], id int) func() {
	var steps []func()
	for n := range 10 + s.IntN(40) {
		j := job{Sender: id, N: n, Key: strconv.Itoa(s.IntN(5)), Dedup: strconv.Itoa(s.IntN(30)), Takes: s.upTo(100 * time.Millisecond)}
		j.Aside = s.asideWay()
		j.Tenant, j.User = []string{"", "big", "big", "big", "small"}[s.IntN(5)], []string{"", "u", "u", "v", "w"}[s.IntN(5)]
		if s.chance(5) {
			j.Failures, j.Panics = 1+s.IntN(4), s.chance(3)
		}
		var opts []actors.SendOption
		if s.prioritised {
			j.Priority = 1 + s.IntN(3)
			opts = append(opts, actors.Priority(j.Priority))
		}
		how, patience, gap := s.IntN(12), time.Millisecond+s.upTo(2*time.Second), s.upTo(100*time.Millisecond)*time.Duration(s.IntN(2))
		if how == 0 {
			j.After = time.Millisecond + s.upTo(4*time.Second)
			opts = append(opts, actors.After(j.After))
		}
		steps = append(steps, func() {
			time.Sleep(gap)
			ctx, cancel := context.WithTimeout(bg, patience)
			defer cancel()
			s.send(ctx, ref, j, how, opts)
		})
	}
	return func() {
		for _, step := range steps {
			step()
		}
	}
}

func (s *scenario) send(ctx context.Context, ref *actors.Ref[job], j job, how int, opts []actors.SendOption) {
	switch {
	case how == 1:
		err := ref.Tell(ctx, j, append(opts, actors.Confirm())...)
		s.note(func() {
			gaveUp := errors.Is(err, actors.ErrOutcomeUnknown) && !errors.Is(err, actors.ErrStopped)
			s.accepted[j] = err == nil || gaveUp
		})
	case how == 2 && s.kind != actors.KindSubscription:
		if got, err := actors.Ask[job](ctx, ref, j, opts...); err == nil {
			check.True(s.t, got == j || s.dedup && (got.Dedup == j.Dedup || s.flow.debounces) || s.flow.debounces && got.User == j.User, "%+v got the reply to %+v", j, got)
		}
	case how == 3:
		if _, err := carry(ctx, ref, j, transport.Message{Priority: j.Priority}, jobReceipt{s, j}); err == nil {
			s.note(func() { s.accepted[j] = true; s.receipts[j]-- })
		}
	default:
		err := ref.Tell(ctx, j, opts...)
		s.note(func() { s.accepted[j] = err == nil })
	}
}

func (s *scenario) run(sys *actors.System) {
	ref := s.actor(sys)
	s.chooseAsides()
	var senders sync.WaitGroup
	var plans []func()
	for id := range 1 + s.IntN(3) {
		plans = append(plans, s.sender(ref, id))
	}
	for _, plan := range plans {
		senders.Go(plan)
	}
	for range s.IntN(60) {
		time.Sleep(s.upTo(200 * time.Millisecond))
		st := ref.Stats()
		check.True(s.t, st.Balanced(), "the ledger does not balance: %v", st)
		synctest.Wait()
		pending := int(ref.Stats().Pending)
		check.True(s.t, pending <= s.capacity+s.scheduled(), "%d pending with a capacity of %d", pending, s.capacity)
		if s.chance(10) {
			ref.Pause()
		} else if s.chance(2) {
			ref.Resume()
		}
	}
	stop, limit := ref.Stop, s.upTo(time.Second)
	if s.chance(2) {
		stop = sys.Shutdown
	}
	if s.chance(2) {
		ref.Resume()
		senders.Wait()
		limit = time.Hour
		if s.chance(2) {
			pass(time.Hour)
			s.checkDrained(sys)
		}
	}
	_ = stop(within(s.t, limit)) // what it left is among the dead letters
	senders.Wait()
	pass(time.Minute)
	s.audit(ref.Stats(), messagesOf[job](letters(sys)))
}

// scheduled bounds how many messages are outside the capacity.
func (s *scenario) scheduled() (n int) {
	s.note(func() {
		for j, accepted := range s.accepted {
			if accepted && j.After > 0 && s.runs[j] == 0 {
				n++
			}
		}
	})
	return n
}

// audit compares the ledger with what the senders, handlers and carrier saw.
func (s *scenario) audit(st actors.Stats, dead []job) {
	t := s.t
	check.True(t, st.Balanced() && st.Pending == 0, "the final ledger is %v", st)
	check.Equal(t, st.Dead, int64(len(dead)))
	check.True(t, st.Handled <= int64(len(s.succeeded)), "%d handled, but %d succeeded", st.Handled, len(s.succeeded))
	var unexplained int64
	for j, accepted := range s.accepted {
		check.True(t, s.succeeded[j] <= 1, "%+v succeeded %d times", j, s.succeeded[j])
		check.True(t, s.receipts[j] == 0, "the receipt of %+v is out by %d calls", j, s.receipts[j])
		if accepted && s.succeeded[j] == 0 && !s.told[j] && !slices.Contains(dead, j) {
			unexplained++
		}
	}
	check.True(t, unexplained <= st.Dropped, "%d messages have vanished, and the ledger is %v", unexplained, st)
	if !s.dedup && !s.flow.debounces && s.overflow < mailbox.DropOldest && s.directive != supervisor.Ignore {
		check.Equal(t, st.Dropped, 0)
	}
}

// TestRandomTrees fails, escalates and stops actors all over a tree.
func TestRandomTrees(t *testing.T) {
	strategies := []supervisor.Policy{supervisor.OneForOne(), supervisor.AllForOne(), supervisor.RestForOne()}
	directives := []supervisor.Directive{supervisor.Ignore, supervisor.Restart, supervisor.Escalate, supervisor.Escalate, supervisor.Stop}
	for seed := range *seeds / 4 {
		t.Run(strconv.Itoa(seed), func(t *testing.T) {
			inSystem(t, func(t *testing.T, sys *actors.System) {
				r := rand.New(rand.NewPCG(uint64(seed), 1))
				var tr tree
				var names []string
				var plan func(name string, depth int) func(actors.Parent)
				plan = func(name string, depth int) func(actors.Parent) {
					names = append(names, name)
					policies := []supervisor.Policy{strategies[r.IntN(3)], supervisor.On(supervisor.Is(errBoom), directives[r.IntN(5)])}
					var children []func(actors.Parent)
					for i := range depth {
						children = append(children, plan(name+strconv.Itoa(i), depth-1))
					}
					return func(p actors.Parent) {
						tr.spawn(p, name, func(self actors.Parent) {
							for _, child := range children {
								child(self)
							}
						}, policies...)
					}
				}
				plan("n", 3)(sys)
				accepted := int64(0)
				for range 200 {
					ref := tr.ref(names[r.IntN(len(names))])
					if r.IntN(100) == 0 {
						_ = ref.Stop(bg) // the ledger is checked below
					} else if ref.Tell(bg, []string{"panic", "fail", "", "", "", "", "", ""}[r.IntN(8)]) == nil {
						accepted++
					}
					if r.IntN(10) == 0 {
						pass(0)
					}
				}
				begin := time.Now()
				_ = sys.Close()
				check.Equal(t, time.Since(begin), 0)
				check.Equal(t, sys.Stats().Ledger.Accepted, accepted)
				alive := map[string]int{}
				for _, event := range tr.events.All() {
					alive[event[1:]] += map[byte]int{'+': 1, '-': -1}[event[0]]
					check.True(t, alive[event[1:]] == 0 || alive[event[1:]] == 1, "%s came out of turn", event)
				}
				check.Equal(t, slices.Max(slices.Collect(maps.Values(alive))), 0)
			}, silent)
		})
	}
}

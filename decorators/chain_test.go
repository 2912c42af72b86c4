package decorators_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/mailroom/mailroom/decorators"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func record[T any](log *check.Log[T]) decorators.Handler[T] {
	return func(_ context.Context, msg T) error {
		log.Add(msg)
		return nil
	}
}

func nothing[T any](context.Context, T) error { return nil }

// timeline logs when each message starts, and then takes a second.
func timeline[T any](log *check.Log[string]) decorators.Handler[T] {
	begin := time.Now()
	return func(_ context.Context, msg T) error {
		log.Add(fmt.Sprint(msg, "@", time.Since(begin)))
		time.Sleep(time.Second)
		return nil
	}
}

// inTurn starts a call for each message, once the one before is waiting or running.
func inTurn[T any](h decorators.Handler[T], msgs ...T) {
	for _, msg := range msgs {
		go h(bg, msg) //nolint:errcheck // the test looks at what ran
		synctest.Wait()
	}
}

func TestBuildNamesEveryBadStage(t *testing.T) {
	_, err := decorators.For[int]().Where(nil).First(small).Concurrent(0).Retry(0, nil).Throughput(1, 0).Timeout(0).
		Append(func(int) (int, bool) { return 0, false }, decorators.Recursive(0)).Validate().CircuitBreaker(decorators.Breaker{}).
		SharedSemaphore(nil, nil).DispatchOn(nil).Distinct(strconv.Itoa, 0).
		ThroughputBy(strconv.Itoa, 0, time.Second).Debounce(strconv.Itoa, time.Minute, time.Second).Build(nil)
	check.Is(t, err, decorators.ErrInvalid)
	check.Says(t, err, "stage 1, Where", "stage 3, Concurrent", "stage 4, Retry", "Throughput(1, 0s)", "Timeout", "Append",
		"no Validate", "CircuitBreaker", "NewSlots", "executor", "window", "ThroughputBy", "no shorter", "handler is nil")
	check.Says(t, check.Err(decorators.Chain[int, int]{}.Skip(1).Build(nothing)), "For")
	check.Says(t, check.Err(decorators.For[int]().Use(func(decorators.Handler[int]) decorators.Handler[int] { return nil }).Build(nothing)), "nil handler")
	check.Says(t, check.Err(decorators.BuildFunc(decorators.For[int]().FireAndForget(nil), func(context.Context, int) (int, error) { return 0, nil })), "FireAndForget")
	defer func() { check.True(t, recover() != nil, "MustBuild did not panic") }()
	decorators.For[int]().Skip(-1).MustBuild(nothing)
}

func TestEachBuildHasItsOwnState(t *testing.T) {
	var got check.Log[int]
	base := decorators.For[int]().Skip(1)
	for _, chain := range []decorators.Chain[int, int]{base.Where(small), base, base} {
		feed(chain.MustBuild(record(&got)), 1, 2, 3)
	}
	check.Equal(t, got.All(), []int{2, 2, 3, 2, 3})
}

func TestAFailingPredicateOrSelectorFailsTheCall(t *testing.T) {
	c := decorators.For[int]()
	match := func(context.Context, int) (bool, error) { return true, errBoom }
	key := func(context.Context, int) (string, error) { return "k", errBoom }
	one := func(context.Context, int) (int, error) { return 1, errBoom }
	many := func(context.Context, int) ([]int, error) { return []int{1}, errBoom }
	for i, chain := range []decorators.Chain[int, int]{
		c.WhereContext(match), c.FilterContext(match, nil), c.SkipWhileContext(match), c.TakeWhileContext(match), c.FirstContext(match),
		c.NoDuplicatesContext(key), c.DistinctContext(key, time.Hour), c.PrependContext(one),
		decorators.SelectContext(c, one), decorators.SelectManyContext(c, many),
		c.AppendManyContext(many).Where(func(n int) bool { return n == 1 }),
		c.AppendContext(func(context.Context, int) (int, bool, error) { return 1, true, errBoom }).Where(func(n int) bool { return n == 1 }),
	} {
		var got check.Log[int]
		check.Is(t, chain.MustBuild(record(&got))(bg, 0), errBoom)
		check.True(t, got.Len() == 0, "chain %d reached the handler", i)
	}
}

func TestARecursiveAppendStopsAtItsDepth(t *testing.T) {
	var got check.Log[*node]
	ring := &node{ID: 1}
	ring.Inner = ring
	err := decorators.For[*node]().Append(inner, decorators.Recursive(3)).MustBuild(record(&got))(bg, ring)
	check.True(t, errors.Is(err, decorators.ErrTooDeep) && supervisor.IsPermanent(err), "got %v", err)
	check.Equal(t, got.Len(), 4)
}

func TestBranchesRunInParallelAndAllAreAwaited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log check.Log[string]
		begin := time.Now()
		err := check.Must(decorators.For[int]().Branch(failing, timeline[int](&log), timeline[int](&log),
			func(context.Context, int) error { runtime.Goexit(); return nil }))(bg, 1)
		check.Equal(t, time.Since(begin), time.Second)
		check.Equal(t, log.All(), []string{"1@0s", "1@0s"})
		check.Says(t, err, "boom", "Goexit")
	})
}

func TestTakeCountsOnlySuccessesAndLetsNoMoreIn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ran check.Log[int]
		results := make([]error, 5)
		h := decorators.For[int]().Take(2).MustBuild(func(_ context.Context, n int) error {
			ran.Add(n)
			if time.Sleep(time.Second); n == 0 {
				return errBoom
			}
			return nil
		})
		for n := range results {
			go func() { results[n] = h(bg, n) }()
			synctest.Wait()
		}
		pass(time.Minute)
		check.Equal(t, ran.All(), []int{0, 1, 2})
		check.Equal(t, results, []error{errBoom, nil, nil, decorators.ErrFinished, decorators.ErrFinished})
	})
}

func TestAFinishedChainSaysSoThroughEveryStage(t *testing.T) {
	h := decorators.For[int]().Where(small).Retry(5, supervisor.Delays(time.Hour)).
		Exception(func(context.Context, int, error) error { return errBoom }).TakeWhile(func(n int) bool { return n == 1 }).MustBuild(nothing)
	check.Equal(t, []error{h(bg, 1), h(bg, 2), h(bg, 9)}, []error{nil, decorators.ErrFinished, decorators.ErrFinished})
}

func TestDistinctForgetsFailuresAndOldKeys(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ran check.Log[string]
		h := decorators.For[string]().Recover().Distinct(itself, time.Minute).MustBuild(func(_ context.Context, key string) error {
			if ran.Add(key) == 1 {
				panic("first")
			}
			return nil
		})
		for _, wait := range []time.Duration{0, 0, 59 * time.Second, time.Second} {
			pass(wait)
			_ = h(bg, "a")
		}
		check.Equal(t, ran.Len(), 3)
	})
}

func TestIdleKeysAreFreed(t *testing.T) {
	heap := func() int64 {
		runtime.GC()
		var m runtime.MemStats
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	synctest.Test(t, func(t *testing.T) {
		h := decorators.For[int]().SemaphoreBy(strconv.Itoa, 1).NoDuplicates(strconv.Itoa).Distinct(strconv.Itoa, time.Minute).
			ThroughputBy(strconv.Itoa, 1, 30*time.Second).Debounce(strconv.Itoa, 1, 1).MustBuild(nothing)
		before := heap()
		for n := range 100_000 {
			check.OK(t, h(bg, n))
		}
		pass(time.Minute)
		check.True(t, heap()-before < 500_000, "%d bytes are still held", heap()-before)
		runtime.KeepAlive(h)
	})
}

func TestBuildFuncNeverGivesAZeroValueForNoResult(t *testing.T) {
	swallow := func(context.Context, int, error) error { return nil }
	tries := 0
	fn := check.Must(decorators.BuildFunc(decorators.For[int]().Exception(swallow).Retry(2, supervisor.Delays()),
		func(_ context.Context, n int) (int, error) {
			if tries++; n < 0 || tries == 1 {
				return 99, errBoom
			}
			return n, nil
		}))
	check.Equal(t, check.Must(fn(bg, 7)), 7)
	check.Is(t, check.Err(fn(bg, -1)), decorators.ErrNoResult)
}

func TestHooksTellTheOutcomesApart(t *testing.T) {
	var log check.Log[string]
	note := func(name string) func(context.Context, string, error) {
		return func(_ context.Context, _ string, err error) { log.Add(fmt.Sprint(name, " ", err != nil)) }
	}
	ctx, cancel := context.WithCancel(bg)
	h := decorators.For[string]().Recover().Hooks(decorators.Hooks[string]{
		Success: func(context.Context, string) { log.Add("success") }, Cancel: note("cancel"), Error: note("error"), Finally: note("finally"),
	}).MustBuild(func(ctx context.Context, msg string) error {
		switch msg {
		case "fail":
			return context.Canceled // of some other context
		case "panic":
			panic(msg)
		case "cancel":
			cancel()
		}
		return ctx.Err()
	})
	for _, msg := range []string{"", "fail", "panic", "cancel"} {
		_ = h(ctx, msg)
	}
	check.Equal(t, log.All(), []string{"success", "finally false", "error true", "finally true", "finally true", "cancel true", "finally true"})
}

func TestValidateRefusesNilAndIsPermanent(t *testing.T) {
	negative := age(-1)
	h := decorators.For[any]().Validate().MustBuild(nothing)
	for _, msg := range []any{nil, (*age)(nil), negative, &negative} {
		err := h(bg, msg)
		check.True(t, errors.Is(err, decorators.ErrInvalidMessage) && supervisor.IsPermanent(err), "%T gave %v", msg, err)
	}
	check.OK(t, h(bg, "has no method"))
}

package decorators_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/decorators"
	"github.com/mailroom/mailroom/supervisor"
)

var (
	bg      = context.Background()
	errBoom = errors.New("boom")
)

func show[T any](_ context.Context, msg T) error {
	fmt.Println(msg)
	return nil
}

// feed sends each message in turn, and prints the errors.
func feed[T any](h decorators.Handler[T], msgs ...T) {
	for _, msg := range msgs {
		if err := h(bg, msg); err != nil {
			fmt.Println("error:", err)
		}
	}
}

// together sends the messages at the same time.
func together[T any](h decorators.Handler[T], msgs ...T) {
	var calls sync.WaitGroup
	for _, msg := range msgs {
		calls.Go(func() { feed(h, msg) })
	}
	calls.Wait()
}

// door returns a handler that says when it is entered and left.
func door[T any](context.Context, T) error {
	fmt.Print("in ")
	time.Sleep(time.Millisecond)
	fmt.Print("out ")
	return nil
}

func small(n int) bool { return n <= 2 }

func itself(s string) string { return s }

func failing[T any](context.Context, T) error { return errBoom }

func ExampleChain_Where() {
	feed(decorators.For[int]().Where(small).MustBuild(show), 1, 5, 2)
	// Output:
	// 1
	// 2
}

func ExampleChain_WhereContext() {
	positive := func(_ context.Context, s string) (bool, error) {
		n, err := strconv.Atoi(s)
		return n > 0, err
	}
	feed(decorators.For[string]().WhereContext(positive).MustBuild(show), "1", "-1", "x")
	// Output:
	// 1
	// error: strconv.Atoi: parsing "x": invalid syntax
}

func ExampleChain_Filter() {
	feed(decorators.For[int]().Filter(small, func(n int) { fmt.Println("after", n) }).MustBuild(show), 1, 5)
	// Output:
	// 1
	// after 1
}

func ExampleChain_Skip() {
	feed(decorators.For[int]().Skip(2).MustBuild(show), 1, 2, 3)
	// Output: 3
}

func ExampleChain_SkipWhile() {
	feed(decorators.For[int]().SkipWhile(small).MustBuild(show), 1, 2, 3, 4, 1)
	// Output:
	// 3
	// 4
	// 1
}

func ExampleChain_Take() {
	feed(decorators.For[int]().Take(1).MustBuild(show), 1, 2)
	// Output:
	// 1
	// error: mailroom: the chain has finished and takes no more messages
}

func ExampleChain_TakeWhile() {
	h := decorators.For[int]().TakeWhile(small).MustBuild(show)
	for _, n := range []int{1, 2, 3, 4, 1} {
		_ = h(bg, n)
	}
	// Output:
	// 1
	// 2
}

func ExampleChain_First() {
	sys, _ := actors.NewSystem()
	defer sys.Close()
	ref, _ := actors.Subscribe(sys, "once", decorators.For[int]().First(func(n int) bool { return n == 2 }).MustBuild(show), actors.Paused())
	_, _ = actors.PublishAll(bg, sys, []int{1, 2, 3, 4})
	ref.Resume()
	<-ref.Done()
	// Output: 2
}

func ExampleChain_Distinct() {
	feed(decorators.For[string]().Distinct(itself, time.Hour).MustBuild(show), "a", "b", "a")
	// Output:
	// a
	// b
}

func ExampleChain_NoDuplicates() {
	var h decorators.Handler[string]
	h = decorators.For[string]().NoDuplicates(itself).MustBuild(func(ctx context.Context, file string) error {
		fmt.Println("deleting", file)
		return h(ctx, file) // filtered out, since that key is in progress
	})
	feed(h, "a.txt", "a.txt")
	// Output:
	// deleting a.txt
	// deleting a.txt
}

func ExampleSelect() {
	feed(decorators.Select(decorators.For[int](), func(n int) string { return strings.Repeat("*", n) }).MustBuild(show), 3)
	// Output: ***
}

func ExampleSelectMany() {
	feed(decorators.SelectMany(decorators.For[string](), strings.Fields).MustBuild(show), "two words")
	// Output:
	// two
	// words
}

func ExampleCast() {
	feed[any](decorators.Cast[int](decorators.For[any]()).MustBuild(show), 1, "two")
	// Output:
	// 1
	// error: mailroom: wrong type: got string, want int; OfType would skip it
}

func ExampleOfType() {
	feed[any](decorators.OfType[int](decorators.For[any]()).MustBuild(show), 1, "two")
	// Output: 1
}

type node struct {
	ID    int
	Inner *node
}

func (n *node) String() string { return strconv.Itoa(n.ID) }

func inner(n *node) (*node, bool) { return n.Inner, n.Inner != nil }

func ExampleChain_Append() {
	feed(decorators.For[*node]().Append(inner, decorators.Recursive(10)).MustBuild(show), &node{1, &node{2, &node{3, nil}}})
	// Output:
	// 1
	// 2
	// 3
}

func ExampleChain_AppendMany() {
	files := func(dir string) []string { return []string{dir + "/a", dir + "/b"} }
	feed(decorators.For[string]().AppendMany(files).MustBuild(show), "dir")
	// Output:
	// dir
	// dir/a
	// dir/b
}

func ExampleChain_Prepend() {
	feed(decorators.For[string]().Prepend(strings.ToUpper).MustBuild(show), "title")
	// Output:
	// TITLE
	// title
}

func ExampleChain_Branch() {
	h, _ := decorators.For[int]().Branch(show, failing)
	feed(h, 1)
	// Output:
	// 1
	// error: boom
}

func ExampleChain_BranchOut() {
	audit := decorators.Select(decorators.For[int]().Where(small), func(n int) string { return fmt.Sprint("small: ", n) }).MustBuild(show)
	feed(decorators.For[int]().BranchOut(audit).MustBuild(show), 1, 5)
	// Unordered output:
	// 1
	// small: 1
	// 5
}

func ExampleChain_Concurrent() {
	together(decorators.For[int]().Concurrent(1).MustBuild(door), 1, 2, 3)
	// Output: in out in out in out
}

func ExampleChain_Semaphore() {
	together(decorators.For[int]().Semaphore(1).MustBuild(door), 1, 2)
	// Output: in out in out
}

func ExampleChain_SemaphoreBy() {
	together(decorators.For[string]().SemaphoreBy(itself, 1).MustBuild(door), "same", "same")
	// Output: in out in out
}

func ExampleChain_SharedSemaphore() {
	accounts := decorators.NewSlots(1)
	byName := decorators.For[string]().SharedSemaphore(accounts, itself).MustBuild(door)
	byNumber := decorators.For[int]().SharedSemaphore(accounts, strconv.Itoa).MustBuild(door)
	var calls sync.WaitGroup
	calls.Go(func() { feed(byName, "7") })
	calls.Go(func() { feed(byNumber, 7) })
	calls.Wait()
	// Output: in out in out
}

func ExampleChain_ThroughputBy() {
	h := decorators.For[string]().ThroughputBy(itself, 1, time.Hour).MustBuild(show)
	feed(h, "ann", "bob")
	ctx, cancel := context.WithTimeout(bg, time.Millisecond)
	defer cancel()
	fmt.Println("ann again:", h(ctx, "ann"))
	// Output:
	// ann
	// bob
	// ann again: context deadline exceeded
}

func ExampleChain_Debounce() {
	var owner decorators.Owner
	document := func(edit string) string { return strings.Fields(edit)[0] }
	save := decorators.For[string]().SoftFireAndForget(&owner).Debounce(document, 500*time.Millisecond, time.Minute).MustBuild(show)
	feed(save, "notes v1", "notes v2", "notes v3")
	fmt.Println(owner.Wait(bg))
	// Output:
	// notes v3
	// <nil>
}

func ExampleChain_Throughput() {
	start := time.Now()
	feed(decorators.For[int]().Throughput(2, 10*time.Millisecond).MustBuild(show), 1, 2, 3)
	fmt.Println(time.Since(start) >= 10*time.Millisecond)
	// Output:
	// 1
	// 2
	// 3
	// true
}

func ExampleChain_Delay() {
	feed(decorators.For[time.Time]().Delay(5*time.Millisecond).MustBuild(func(ctx context.Context, sent time.Time) error {
		return show(ctx, time.Since(sent) >= 5*time.Millisecond)
	}), time.Now())
	// Output: true
}

func ExampleChain_Timeout() {
	feed(decorators.For[int]().Timeout(time.Millisecond).MustBuild(func(ctx context.Context, _ int) error {
		<-ctx.Done()
		return ctx.Err()
	}), 1)
	// Output: error: context deadline exceeded
}

func ExampleChain_Retry() {
	feed(decorators.For[int]().Retry(3, supervisor.Delays(time.Millisecond)).MustBuild(failing), 1)
	// Output: error: gave up after 3 attempts: boom
}

func ExampleChain_Exception() {
	feed(decorators.For[int]().Exception(func(_ context.Context, n int, err error) error {
		if n == 1 {
			return nil
		}
		return fmt.Errorf("message %d: %w", n, err)
	}).MustBuild(failing), 1, 2)
	// Output: error: message 2: boom
}

func ExampleChain_Recover() {
	err := decorators.For[int]().Recover().MustBuild(func(context.Context, int) error { panic("oops") })(bg, 1)
	if p, ok := errors.AsType[*supervisor.PanicError](err); ok {
		fmt.Println(p.Value)
	}
	// Output: oops
}

func ExampleChain_Hooks() {
	hooks := func(stage int) decorators.Hooks[string] {
		return decorators.Hooks[string]{
			Before:  func(context.Context, string) { fmt.Println("before", stage) },
			Finally: func(context.Context, string, error) { fmt.Println("finally", stage) },
		}
	}
	feed(decorators.For[string]().Hooks(hooks(1)).Hooks(hooks(2)).MustBuild(show), "handler")
	// Output:
	// before 1
	// before 2
	// handler
	// finally 2
	// finally 1
}

func ExampleChain_CircuitBreaker() {
	h := decorators.For[int]().CircuitBreaker(decorators.Breaker{Failures: 2, OpenFor: time.Minute}).MustBuild(failing)
	for n := range 3 {
		fmt.Print(errors.Is(h(bg, n), decorators.ErrCircuitOpen), " ")
	}
	// Output: false false true
}

type age int

func (a *age) Validate() error {
	if *a < 0 {
		return errors.New("negative")
	}
	return nil
}

func ExampleChain_Validate() {
	even := func(a age) error {
		if a%2 != 0 {
			return errors.New("odd")
		}
		return nil
	}
	feed(decorators.For[age]().Validate(even).MustBuild(show), 2, -1)
	// Output:
	// 2
	// error: mailroom: invalid message of type decorators_test.age: negative
	// odd
}

func ExampleChain_FireAndForget() {
	owner := &decorators.Owner{OnError: func(msg any, err error) { fmt.Println(msg, "failed:", err) }}
	feed(decorators.For[int]().FireAndForget(owner).MustBuild(failing), 1)
	_ = owner.Wait(bg)
	// Output: 1 failed: boom
}

func ExampleChain_SoftFireAndForget() {
	var owner decorators.Owner
	feed(decorators.For[int]().SoftFireAndForget(&owner).Skip(2).MustBuild(show), 1, 2, 3)
	_ = owner.Wait(bg)
	// Output: 3
}

func ExampleChain_ConcurrentFireAndForget() {
	var owner decorators.Owner
	feed(decorators.For[int]().ConcurrentFireAndForget(&owner, 1).MustBuild(show), 1, 2, 3)
	_ = owner.Wait(bg)
	// Output:
	// 1
	// 2
	// 3
}

func ExampleChain_ThroughputFireAndForget() {
	var owner decorators.Owner
	feed(decorators.For[int]().ThroughputFireAndForget(&owner, 1, time.Millisecond).MustBuild(show), 1, 2)
	_ = owner.Wait(bg)
	// Unordered output:
	// 1
	// 2
}

func ExampleChain_DispatchOn() {
	ui := decorators.NewLoop()
	ctx, quit := context.WithCancel(bg)
	go func() {
		defer quit()
		feed(decorators.For[string]().DispatchOn(ui).MustBuild(show), "drawn on the UI thread")
	}()
	ui.Run(ctx)
	// Output: drawn on the UI thread
}

type view struct{ title string }

func (v *view) Update(ctx context.Context, n int) error { return show(ctx, fmt.Sprint(v.title, n)) }

func (v *view) Close() error { return show(bg, "closed") }

func ExampleWeak() {
	v := &view{title: "count: "}
	h, gone := decorators.Weak(v, (*view).Update)
	feed(h, 1)
	runtime.KeepAlive(v)
	runtime.GC()
	fmt.Println(gone())
	// Output:
	// count: 1
	// true
}

func ExamplePerMessage() {
	feed(decorators.PerMessage(func(context.Context) (*view, error) { return &view{}, nil }, (*view).Update), 1)
	// Output:
	// 1
	// closed
}

func ExampleChain_Use() {
	double := func(next decorators.Handler[int]) decorators.Handler[int] {
		return func(ctx context.Context, n int) error { return next(ctx, 2*n) }
	}
	feed(decorators.For[int]().Use(double).Use(double).MustBuild(show), 1)
	// Output: 4
}

func ExampleBuildFunc() {
	square, _ := decorators.BuildFunc(decorators.For[int]().Where(small), func(_ context.Context, n int) (int, error) { return n * n, nil })
	fmt.Println(square(bg, 2))
	fmt.Println(square(bg, 3))
	// Output:
	// 4 <nil>
	// 0 mailroom: the call was filtered out, so it has no result
}

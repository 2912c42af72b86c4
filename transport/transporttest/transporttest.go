// Package transporttest is the conformance suite of a store or broker. Where its
// Features say that it cannot do something, the suite checks that asking is a clear error.
package transporttest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
)

// Subject is what is being tested. All cases share one server, which starts empty.
type Subject struct {
	// Connect opens a new connection, as another process would. Each case has its
	// own space, which is lower-case letters and digits. A broker takes the options,
	// and a store keeps each space in tables of its own.
	Connect func(t *testing.T, space string, opts ...broker.Option) Link
	// AckDeadline is what the suite sets for a broker, or a store's lease. 3 s is a good one.
	AckDeadline time.Duration
	// Plain, if set, is the broker's own client, which stands for another program.
	Plain *Plain
	// ImplicitTopics says that every topic exists without being made.
	ImplicitTopics bool
	// Uncounted is that of a broker's Profile.
	Uncounted bool
}

// Link is one process's connection.
type Link struct {
	Carrier transport.Carrier
	Options []actors.SystemOption // that its system needs
	// Crash cuts it off for good, with no word to the server.
	Crash func()
}

// Plain uses a topic with nothing of this library. Its name is letters, digits and single hyphens.
type Plain struct {
	HeaderPrefix string // of the headers that are CloudEvents attributes
	// PercentEncoded says that the protocol's binding has their values percent-encoded.
	PercentEncoded bool
	Publish        func(t *testing.T, topic string, r broker.Record)
	// Subscribe returns once it collects. next waits for a message.
	Subscribe func(t *testing.T, topic string) (next func() broker.Record)
}

type testCase struct {
	name string
	run  func(w *world)
}

// Run runs every case, several at once.
func Run(t *testing.T, s Subject) {
	t.Helper()
	var cases sync.WaitGroup
	turns := make(chan struct{}, 10) // they mostly wait, so not by the number of cores
	for i, c := range slices.Concat(crashCases(s), deployCases(), ownerCases(), sideCases(), diversionCases(), stuckCases(), failureCases(), routingCases(), requestCases(), orderCases(), letterCases(), topicCases(), foreignCases(), eventCases(), pointerCases(), bytesCases()) {
		turns <- struct{}{}
		cases.Go(func() {
			defer func() { <-turns }()
			t.Run(c.name, func(t *testing.T) {
				defer func() {
					if v := recover(); v != nil && v != any(refused{}) {
						t.Errorf("panic: %v\n%s", v, debug.Stack())
					}
				}()
				c.run(&world{T: t, Subject: s, space: fmt.Sprint("c", i)})
			})
		})
	}
	cases.Wait()
}

// world is one case.
type world struct {
	*testing.T
	Subject
	space string
}

// node stands for one process.
type node struct {
	*actors.System
	Link
	transport.Features
	w *world
}

// The messages. A job has no key, and a step has one.
type (
	job  struct{ N int }
	step struct {
		Key string
		N   int
	}
	note struct{ Text string }
)

func keyOf(s step) string { return s.Key }

func (w *world) name(text string) string { return w.space + "-" + text }

// start makes a node, which lasts until it is stopped or the case ends.
func (w *world) start(name string, opts ...broker.Option) *node {
	w.Helper()
	link := w.Connect(w.T, w.space, append(opts, broker.Prefix(w.space), broker.AckDeadline(w.AckDeadline))...)
	logs := new(logLines)
	logger := slog.New(slog.NewTextHandler(logs, nil))
	sys, err := actors.NewSystem(append(link.Options, actors.NodeName(w.name(name)), actors.WithLogger(logger), actors.DefaultTimeLimit(patience))...)
	check.OK(w.T, err)
	n := &node{sys, link, link.Carrier.Features(), w}
	w.Cleanup(func() {
		_ = n.stop(time.Second)
		if text := strings.Join(logs.All(), ""); w.Failed() {
			w.Logf("the log of %s:\n%s", name, text[:min(len(text), 3000)])
		}
	})
	return n
}

type logLines struct{ check.Log[string] }

func (l *logLines) Write(p []byte) (int, error) { l.Add(string(p)); return len(p), nil }

// stop shuts the node down, and gives its handlers that long.
func (n *node) stop(limit time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	err := n.Shutdown(ctx)
	if closer, ok := n.Carrier.(interface{ Close() error }); ok {
		_ = closer.Close() // a store, or a broker that was never used
	}
	return err
}

// die is the death of the node's process.
func (n *node) die() {
	n.Crash()
	_ = n.stop(0)
}

func register[T any](n *node, name string, opts ...actors.TypeOption) error {
	return actors.Register[T](n.System, n.w.name(name), append(opts, actors.Via(n.Carrier))...)
}

func (w *world) withJobs(name string, opts ...broker.Option) *node {
	w.Helper()
	n := w.start(name, opts...)
	check.OK(w.T, register[job](n, "job"))
	return n
}

// withSteps ends the case if the carrier has no order.
func (w *world) withSteps(name string) *node {
	w.Helper()
	n := w.start(name)
	w.needs(n.Order, register[step](n, "step", actors.Key(keyOf)))
	return n
}

// needs goes on if the carrier has a feature, and err is nil. If it has not, err must say so, and the case is over.
func (w *world) needs(has bool, err error) {
	w.Helper()
	if has {
		check.OK(w.T, err)
		return
	}
	check.Is(w.T, err, errors.ErrUnsupported, actors.ErrInvalid)
	panic(refused{})
}

// refused ends a case that has passed by getting the error that was declared.
type refused struct{}

func (w *world) ok(_ any, err error) {
	w.Helper()
	check.OK(w.T, err)
}

func (n *node) publish(from, to int) {
	n.w.Helper()
	for i := from; i < to; i++ {
		check.OK(n.w.T, actors.Publish(n.w.Context(), n.System, job{i}))
	}
}

func record(log *check.Log[int]) func(context.Context, job) error {
	return func(_ context.Context, j job) error { log.Add(j.N); return nil }
}

// blocked returns a handler that notes its message, and then waits for release.
func blocked(log *check.Log[int], release <-chan struct{}) func(context.Context, job) error {
	return func(ctx context.Context, j job) error {
		log.Add(j.N)
		select {
		case <-release:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func upTo(from, to int) (list []int) {
	for i := from; i < to; i++ {
		list = append(list, i)
	}
	return list
}

func sorted(lists ...[]int) []int { return slices.Sorted(slices.Values(slices.Concat(lists...))) }

const patience = 90 * time.Second

// await fails the case unless cond comes true.
func (w *world) await(what string, cond func() bool) {
	w.Helper()
	for limit := time.Now().Add(patience); !cond(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(limit) {
			w.Fatal("gave up waiting for " + what)
		}
	}
}

// gets waits for these numbers, each once, in any order.
func (w *world) gets(log *check.Log[int], want ...int) {
	w.Helper()
	w.await(fmt.Sprint(len(want), " messages"), func() bool { return log.Len() >= len(want) })
	check.Equal(w.T, sorted(log.All()), want)
}

// quiet lets anything that was not acknowledged come again.
func (w *world) quiet() { time.Sleep(w.AckDeadline * 3 / 2) }

// letters waits until the node lists so many.
func (n *node) letters(count int) (list []actors.DeadLetter) {
	n.w.Helper()
	n.w.await(fmt.Sprint(count, " dead letters"), func() bool {
		time.Sleep(100 * time.Millisecond)
		var err error
		list, err = n.DeadLetters().List(n.w.Context(), actors.Filter{})
		check.OK(n.w.T, err)
		return len(list) == count
	})
	return list
}

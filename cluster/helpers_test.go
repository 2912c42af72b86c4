package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/cluster/clustertest"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

func TestMain(m *testing.M) {
	if os.Getenv(workerEnv) != "" {
		runWorker()
		return
	}
	goleak.VerifyTestMain(settling{m})
}

// settling gives memberlist's probes time to run out, since its Shutdown does not end them.
type settling struct{ *testing.M }

func (m settling) Run() int {
	code := m.M.Run()
	for limit := time.Now().Add(10 * time.Second); goleak.Find() != nil && time.Now().Before(limit); {
		runtime.Gosched()
	}
	return code
}

var (
	bg      = context.Background()
	errBoom = errors.New("boom")
)

// testCluster is nodes in this process: on clustertest's network inside a bubble, and otherwise on real loopback sockets.
type testCluster struct {
	*clustertest.Network // nil on real sockets
	t                    *testing.T
	secret               string
	seeds                []string
}

type node struct {
	*actors.System
	*cluster.Node
	events check.Log[string]
}

func newCluster(t *testing.T) *testCluster {
	c := &testCluster{t: t, secret: cluster.NewSecret()}
	if now := time.Now(); now == now.Round(0) { //nolint:staticcheck // only a bubble's clock has no monotonic reading
		c.Network = clustertest.New(t)
		c.Delay(100*time.Microsecond, 400*time.Microsecond) // so that a change finds messages on their way
	}
	return c
}

// virtual runs a subtest in a bubble.
func virtual(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// system returns a system that has yet to join.
func (c *testCluster) system(name string, opts ...actors.SystemOption) *node {
	opts = append([]actors.SystemOption{actors.NodeName(name), actors.WithLogger(slog.New(slog.DiscardHandler))}, opts...)
	n := &node{System: check.Must(actors.NewSystem(opts...))}
	c.t.Cleanup(func() {
		_ = n.Shutdown(within(c.t, time.Second)) // tests that care have closed it
		ledgers := []actors.Stats{n.System.Stats().Ledger}
		if n.Node != nil {
			ledgers = append(ledgers, n.Node.Stats())
		}
		for _, st := range ledgers {
			check.True(c.t, st.Balanced() && st.Pending == 0, "%s ended with %v", name, st)
		}
	})
	return n
}

func (c *testCluster) tryJoin(n *node, changes ...func(*cluster.Config)) (err error) {
	cfg := cluster.Config{Secret: c.secret, Seeds: slices.Clone(c.seeds), OnEvent: func(e cluster.Event) {
		n.events.Add(fmt.Sprint(e.Member.Name, " ", e.Kind))
	}}
	for _, change := range changes {
		change(&cfg)
	}
	if c.Network != nil {
		cfg.Seeds = append([]string{}, cfg.Seeds...) // nil would be every node, which leaves gossip nothing to find
		n.Node, err = c.Join(n.System, cfg)
	} else {
		n.Node, err = cluster.Join(bg, n.System, cfg)
	}
	if err == nil && len(c.seeds) == 0 {
		c.seeds = []string{n.Addr()}
	}
	return err
}

func (c *testCluster) join(n *node, changes ...func(*cluster.Config)) *node {
	c.t.Helper()
	check.OK(c.t, c.tryJoin(n, changes...))
	return n
}

func (c *testCluster) start(name string, changes ...func(*cluster.Config)) *node {
	c.t.Helper()
	return c.join(c.system(name), changes...)
}

func (c *testCluster) pair() (a, b *node) { return c.start("a"), c.start("b") }

func (n *node) names() string {
	var names []string
	for _, m := range n.Members() {
		names = append(names, m.Name)
	}
	return strings.Join(names, " ")
}

func (n *node) letters() []actors.DeadLetter {
	return check.Must(n.DeadLetters().List(bg, actors.Filter{}))
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(bg, d)
	t.Cleanup(cancel)
	return ctx
}

// eventually polls for a minute, real or virtual.
func eventually[V any](t *testing.T, got func() V, want V) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !reflect.DeepEqual(got(), want); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still %+v, want %+v", got(), want)
		}
	}
}

func (n *node) settled() bool { return n.Node.Stats().Pending+n.System.Stats().Ledger.Pending == 0 }

func nothing[T any](context.Context, T) error { return nil }

func record[T any](log *check.Log[T]) func(context.Context, T) error {
	return func(_ context.Context, msg T) error {
		log.Add(msg)
		return nil
	}
}

// answerName makes n answer every request of type Q with its name.
func answerName[Q any](n *node, opts ...actors.Option) *actors.Ref[Q] {
	return check.Must(actors.Respond(n.System, "name", func(context.Context, Q) (string, error) { return n.Name(), nil }, opts...))
}

func ask[Q any](n *node, q Q, opts ...actors.SendOption) string {
	name, err := actors.Request[string](bg, n.System, q, opts...)
	if err != nil {
		return err.Error()
	}
	return name
}

// numbered is one of a key's messages.
type numbered struct {
	Key string
	N   int
}

func keyOf(m numbered) string { return m.Key }

// sequence checks that each key's messages are handled once and in order, on whichever nodes.
type sequence struct {
	t     *testing.T
	mu    sync.Mutex
	next  map[string]int
	nodes map[string]int
	total int
}

func newSequence(t *testing.T) *sequence {
	return &sequence{t: t, next: map[string]int{}, nodes: map[string]int{}}
}

func (s *sequence) on(n *node) func(context.Context, numbered) error {
	return func(_ context.Context, m numbered) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		check.True(s.t, m.N == s.next[m.Key] || s.t.Failed(), "%s got %+v, want number %d", n.Name(), m, s.next[m.Key])
		s.next[m.Key] = m.N + 1
		s.nodes[n.Name()]++
		s.total++
		return nil
	}
}

func (s *sequence) count(node string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if node == "" {
		return s.total
	}
	return s.nodes[node]
}

// stream sends numbered messages on 100 keys until stop is called, which checks that all were handled.
func (s *sequence) stream(from *node) (stop func()) {
	_ = actors.Register[numbered](from.System, "numbered", actors.Key(keyOf)) // a worker has done so already
	var stopped atomic.Bool
	sent := make(chan int)
	go func() {
		i := 0
		for ; !stopped.Load() && i < 5_000_000; i++ {
			if err := actors.Send(bg, from.System, numbered{strconv.Itoa(i % 100), i / 100}); err != nil {
				s.t.Error(err)
				break
			}
			if i%50 == 0 {
				time.Sleep(time.Millisecond)
			}
		}
		sent <- i
	}()
	return func() {
		s.t.Helper()
		stopped.Store(true)
		eventually(s.t, func() int { return s.count("") }, <-sent)
	}
}

// progress waits until a node has handled some more.
func (s *sequence) progress(node string) {
	s.t.Helper()
	before := s.count(node)
	eventually(s.t, func() bool { return s.count(node) > before+500 }, true)
}

func (s *sequence) worker(c *testCluster, name string) *node {
	n := c.system(name)
	check.OK(c.t, actors.Register[numbered](n.System, "numbered", actors.Key(keyOf)))
	check.Must(actors.Handle(n.System, "work", s.on(n), actors.WithMailbox(mailbox.OrderedBy(keyOf), mailbox.Concurrent(4))))
	return c.join(n)
}

// workerEnv makes the test binary a node for TestRealProcessesUnderFaults.
const workerEnv = "CLUSTER_TEST_WORKER"

// Package clustertest runs a cluster in one test, on an in-memory network that the test can break.
//
// The nodes run the real cluster code, with its gossip and TLS. Inside testing/synctest
// a minute of partition takes milliseconds. Make the network inside the bubble.
package clustertest

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/host"
)

// Network is some nodes and the links between them. It is safe for concurrent use.
//
// Its methods take the name of a node, which stands for every start of that name. Where two
// run at once, give the [cluster.Node.Addr] of one. A name that never joined fails the test.
type Network struct {
	t      testing.TB
	secret string
	log    testLog
	fabric *fabric

	mu      sync.Mutex
	systems []*actors.System
}

// New returns a network with no nodes and no faults. When the test ends, it is healed and its systems are closed.
func New(t testing.TB) *Network {
	n := &Network{t: t, secret: cluster.NewSecret(), log: testLog{t: t}, fabric: newFabric()}
	t.Cleanup(n.close)
	return n
}

// Start returns a system that has joined the cluster. To restart a node, start its name again.
func (n *Network) Start(name string, opts ...actors.SystemOption) *actors.System {
	n.t.Helper()
	sys := n.System(name, opts...)
	if _, err := n.Join(sys, cluster.Config{}); err != nil {
		n.t.Fatalf("clustertest: starting %q: %v", name, err)
	}
	return sys
}

// System returns a system that has yet to [Network.Join]. It logs to the test, unless it is given a logger.
func (n *Network) System(name string, opts ...actors.SystemOption) *actors.System {
	n.t.Helper()
	logger := slog.New(slog.NewTextHandler(&n.log, nil)).With("on", name)
	sys, err := actors.NewSystem(slices.Concat([]actors.SystemOption{actors.WithLogger(logger)}, opts, []actors.SystemOption{actors.NodeName(name)})...)
	if err != nil {
		n.t.Fatalf("clustertest: starting %q: %v", name, err)
	}
	n.own(sys)
	return sys
}

// Join is [cluster.Join] on this network, for any system, which is then closed with the others.
//
// An empty Secret is the network's own, and an empty Bind is a new address. Nil Seeds is one name
// that resolves to every running node, as a headless service does. A node's name resolves too.
func (n *Network) Join(sys *actors.System, cfg cluster.Config) (*cluster.Node, error) {
	if sys == nil {
		return cluster.Join(context.Background(), sys, cfg) // which says what is wrong
	}
	n.own(sys)
	m, addr := n.fabric.newMachine(sys)
	if cfg.Secret == "" {
		cfg.Secret = n.secret
	}
	if cfg.Bind == "" {
		cfg.Bind = netip.AddrPortFrom(addr, defaultPort).String()
	}
	if cfg.Seeds == nil {
		cfg.Seeds = []string{everyNode}
	}
	return cluster.Join(host.With(context.Background(), m), sys, cfg)
}

// Leave closes a node's system, which drains and says goodbye. It returns the error of Close.
func (n *Network) Leave(name string) error {
	n.t.Helper()
	var errs []error
	for _, m := range n.running(name) {
		errs = append(errs, m.sys.Close())
	}
	return errors.Join(errs...)
}

func (n *Network) own(sys *actors.System) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !slices.Contains(n.systems, sys) {
		n.systems = append(n.systems, sys)
	}
}

// gossipLinger is how long a probe of memberlist's can outlive its node.
const gossipLinger = 10 * time.Second

func (n *Network) close() {
	defer n.log.close()
	n.Heal()
	n.fabric.change(func() {
		for _, m := range n.fabric.machines {
			m.isFrozen = false
		}
	})
	n.mu.Lock()
	systems := slices.Clone(n.systems)
	n.mu.Unlock()
	var closing sync.WaitGroup
	for _, sys := range systems {
		closing.Go(func() { _ = sys.Close() }) // a test that cares has closed it
	}
	closing.Wait()
	// A bubble must not end before its goroutines. Only its clock has no monotonic reading.
	if now := time.Now(); now == now.Round(0) { //nolint:staticcheck // Equal would ignore that reading
		time.Sleep(gossipLinger)
	}
}

// testLog writes to a test until that has ended.
type testLog struct {
	mu sync.Mutex
	t  testing.TB
}

func (l *testLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.t == nil {
		return len(line), nil
	}
	return l.t.Output().Write(line)
}

func (l *testLog) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.t = nil
}

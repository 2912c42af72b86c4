package cluster_test

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

// call is one of a tenant's to a provider.
type call struct {
	Tenant string
	N      int
	Takes  time.Duration
}

func tenantOf(c call) string { return c.Tenant }

func registerCall(t *testing.T, sys *actors.System) {
	t.Helper()
	check.OK(t, actors.Register[call](sys, "call", actors.FlowKey(tenantOf)))
}

// terms is what a provider allows. A limit of 0 is none.
type terms struct {
	rate, tenantRate     int
	per                  time.Duration
	atOnce, tenantAtOnce int
}

// limits returns the mailbox that keeps to the terms on all nodes together.
func (l terms) limits() actors.Option {
	var shared []mailbox.Behavior
	add := func(limit int, b func() mailbox.Behavior) {
		if limit > 0 {
			shared = append(shared, b())
		}
	}
	add(l.rate, func() mailbox.Behavior { return mailbox.Throughput(l.rate, l.per) })
	add(l.tenantRate, func() mailbox.Behavior { return mailbox.ThroughputBy(tenantOf, l.tenantRate, l.per) })
	add(l.atOnce, func() mailbox.Behavior { return mailbox.Concurrent(l.atOnce) })
	add(l.tenantAtOnce, func() mailbox.Behavior { return mailbox.ConcurrentBy(tenantOf, l.tenantAtOnce) })
	if l.atOnce == 0 {
		return actors.WithMailbox(mailbox.Shared(shared...), mailbox.Concurrent(16))
	}
	return actors.WithMailbox(mailbox.Shared(shared...))
}

// provider takes calls from any node, and notes each breach of its terms.
type provider struct {
	terms
	began time.Time

	mu       sync.Mutex
	starts   []start
	times    map[string][]time.Time // by tenant, and all under ""
	running  map[*start]context.Context
	breaches []string
}

type start struct {
	call
	node string
	at   time.Time
}

func newProvider(l terms) *provider {
	return &provider{terms: l, began: time.Now(), times: map[string][]time.Time{}, running: map[*start]context.Context{}}
}

func (p *provider) host(sys *actors.System, opts ...actors.Option) *actors.Ref[call] {
	return check.Must(actors.Handle(sys, "provider", func(ctx context.Context, c call) error {
		s := &start{c, sys.Name(), time.Now()}
		p.begin(ctx, s)
		time.Sleep(c.Takes)
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.running, s)
		return nil
	}, opts...))
}

// begin does not count a call whose context has ended as running.
func (p *provider) begin(ctx context.Context, s *start) {
	p.mu.Lock()
	defer p.mu.Unlock()
	breach := func(format string, args ...any) {
		p.breaches = append(p.breaches, fmt.Sprintf("%v: %s started %+v ", time.Since(p.began), s.node, s.call)+fmt.Sprintf(format, args...))
	}
	p.starts, p.running[s] = append(p.starts, *s), ctx
	for tenant, rate := range map[string]int{"": p.rate, s.Tenant: p.tenantRate} {
		times := p.times[tenant]
		if p.times[tenant] = append(times, s.at); rate > 0 && len(times) >= rate && s.at.Sub(times[len(times)-rate]) < p.per {
			breach("with %d of %q in the last %v", rate, tenant, s.at.Sub(times[len(times)-rate]))
		}
	}
	maps.DeleteFunc(p.running, func(_ *start, ctx context.Context) bool { return ctx.Err() != nil })
	ofTenant := 0
	for other := range p.running {
		if other.Tenant == s.Tenant {
			ofTenant++
		}
	}
	if p.atOnce > 0 && len(p.running) > p.atOnce || p.tenantAtOnce > 0 && ofTenant > p.tenantAtOnce {
		breach("as one of %d, and of %d of its tenant", len(p.running), ofTenant)
	}
}

// since returns the calls that have started at or after a time.
func (p *provider) since(from time.Time) (starts []start) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.starts {
		if !s.at.Before(from) {
			starts = append(starts, s)
		}
	}
	return starts
}

// during waits, and returns how many calls started meanwhile: by node, by tenant, and all under "".
func (p *provider) during(d time.Duration) map[string]int {
	from, counts := time.Now(), map[string]int{}
	time.Sleep(d)
	for _, s := range p.since(from) {
		counts[""]++
		counts[s.node]++
		counts[s.Tenant]++
	}
	return counts
}

func (p *provider) verify(t *testing.T) {
	t.Helper()
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.breaches) > 0 {
		t.Errorf("%d breaches of %+v, first %q", len(p.breaches), p.terms, p.breaches[:min(len(p.breaches), 3)])
	}
}

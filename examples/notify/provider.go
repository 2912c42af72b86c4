package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"
)

// The provider's limits, for all its callers together.
const (
	providerRate  = 25 // a second
	providerSlots = 3
)

// provider stands for a push service, which refuses a call that is over its limits.
type provider struct {
	mu               sync.Mutex
	deliveries       []delivery
	running, refused int
}

type delivery struct {
	notification
	node string
	at   time.Time
}

func (p *provider) push(node string, n notification) error {
	if !p.admit(node, n) {
		return errors.New("429 Too Many Requests")
	}
	time.Sleep(5 * time.Millisecond)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.running--
	return nil
}

func (p *provider) admit(node string, n notification) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	now, count := time.Now(), len(p.deliveries)
	if p.running == providerSlots || count >= providerRate && now.Sub(p.deliveries[count-providerRate].at) < time.Second {
		p.refused++
		return false
	}
	p.running++
	p.deliveries = append(p.deliveries, delivery{n, node, now})
	return true
}

// await returns once it has delivered or refused all of some texts.
func (p *provider) await(ctx context.Context, texts []string) error {
	for {
		p.mu.Lock()
		missing := slices.DeleteFunc(slices.Clone(texts), func(text string) bool {
			return slices.ContainsFunc(p.deliveries, func(d delivery) bool { return d.Text == text })
		})
		isDone := len(missing) <= p.refused
		p.mu.Unlock()
		if isDone {
			return nil
		}
		select {
		case <-time.After(20 * time.Millisecond):
		case <-ctx.Done():
			return fmt.Errorf("%q never came: %w", missing, ctx.Err())
		}
	}
}

// report prints what each tenant got, and when. A long list is given by the second.
func (p *provider) report(out io.Writer, begin time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	byTenant, byNode := map[string][]delivery{}, map[string]int{}
	for _, d := range p.deliveries {
		byTenant[d.Tenant] = append(byTenant[d.Tenant], d)
		byNode[d.node]++
	}
	for _, tenant := range slices.Sorted(maps.Keys(byTenant)) {
		got := byTenant[tenant]
		fmt.Fprintf(out, "\n%s got %d, the last after %.2fs\n", tenant, len(got), got[len(got)-1].at.Sub(begin).Seconds())
		bySecond := map[int]int{}
		for _, d := range got {
			if after := d.at.Sub(begin).Seconds(); len(got) <= 10 {
				fmt.Fprintf(out, "  %.2fs  %s, from %s\n", after, d.Text, d.node)
			} else {
				bySecond[int(after)]++
			}
		}
		for _, second := range slices.Sorted(maps.Keys(bySecond)) {
			fmt.Fprintf(out, "  %d-%ds   %d notifications\n", second, second+1, bySecond[second])
		}
	}
	fmt.Fprintf(out, "\nthe provider allows %d a second and %d at once, and refused %d\n", providerRate, providerSlots, p.refused)
	for _, node := range slices.Sorted(maps.Keys(byNode)) {
		fmt.Fprintf(out, "  %s made %d calls\n", node, byNode[node])
	}
}

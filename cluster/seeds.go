package cluster

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/mailroom/mailroom/internal/wire"
)

const (
	searchEvery    = time.Second
	firstSearchFor = 2 * time.Second // a slower seed is left to the next
	maxDials       = 32              // at once, in one search
)

// search is one round of contacting the seeds, and the lost members, that gossip does not know. The node's lock guards it.
type search struct {
	began      time.Time
	silent     []string
	rejections []error
}

// joinSeeds makes the first contact, and fails only if a seed rejects this node.
func (n *Node) joinSeeds(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, firstSearchFor)
	defer cancel()
	return n.search(ctx)
}

// keepSearching is why a long partition heals, and why a seed that has been restarted hears of its cluster.
func (n *Node) keepSearching() {
	for n.net.pause(searchEvery) {
		n.net.tasks.Go(func() { // so that a silent address holds up no other
			ctx, cancel := context.WithTimeout(n.net.ctx, handshakeLimit)
			defer cancel()
			err := n.search(ctx)
			n.mu.Lock()
			defer n.mu.Unlock()
			if err != nil && time.Since(n.rejectedAt) > time.Minute {
				n.rejectedAt = time.Now()
				n.log(slog.LevelError, "a seed rejects this node", "error", err)
			}
		})
	}
}

// search returns the rejections.
func (n *Node) search(ctx context.Context) error {
	s := &search{began: time.Now()}
	var addrs []string
	for _, seed := range n.cfg.Seeds {
		resolved, _ := resolve(ctx, n.net.host, seed, n.net.addr.Port())
		if len(resolved) == 0 { // the name may not exist yet, or the name server may be on the other side
			s.silent = append(s.silent, seed)
		}
		for _, addr := range resolved {
			addrs = append(addrs, addr.String())
		}
	}
	var tries sync.WaitGroup
	places := make(chan struct{}, maxDials)
	for _, addr := range n.toDial(s, addrs) {
		places <- struct{}{}
		tries.Go(func() {
			n.contact(ctx, s, addr)
			<-places
		})
	}
	tries.Wait()
	n.mu.Lock()
	defer n.unlockAndMove()
	s.silent = slices.DeleteFunc(s.silent, func(seed string) bool { return slices.Contains(n.removedSeeds, seed) })
	n.roster.Seeded(s.began, len(s.silent))
	n.silentSeeds, n.rejections = s.silent, s.rejections
	n.reconcile()
	return errors.Join(s.rejections...)
}

// toDial adds the lost members to some seeds, and leaves out those that need no dial.
func (n *Node) toDial(s *search, addrs []string) []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	maps.DeleteFunc(n.lost, func(_ string, at time.Time) bool { return time.Since(at) > rememberFor })
	addrs = slices.AppendSeq(addrs, maps.Keys(n.lost))
	known := map[string]bool{}
	for _, p := range n.peers {
		if p.gossiped && n.roster.IsMember(p.id) {
			known[p.addr] = true
		} else {
			addrs = append(addrs, p.addr)
		}
	}
	return slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(addrs))), func(addr string) bool {
		switch {
		case addr == n.Addr() || n.self.leaving || known[addr]:
		case n.dialling[addr]:
			s.silent = append(s.silent, addr)
		default:
			n.dialling[addr] = true
			return false
		}
		return true
	})
}

// contact joins the gossip at an address. memberlist keeps only the text of an error, so it asks first.
func (n *Node) contact(ctx context.Context, s *search, addr string) {
	c, answer, err := n.net.dial(ctx, addr, &wire.Hello{Purpose: wire.Hello_GOSSIP})
	n.mu.Lock()
	delete(n.dialling, addr)
	switch {
	case err == nil && answer.GetFrom() != n.self.id:
		n.roster.Meet(answer.GetFrom(), answer.GetFromAddr())
	case errors.Is(err, ErrRejected):
		s.silent, s.rejections = append(s.silent, addr), append(s.rejections, err)
	case err != nil && !errors.Is(err, syscall.ECONNREFUSED):
		s.silent = append(s.silent, addr)
	}
	n.mu.Unlock()
	if err == nil {
		_ = c.Close()
		_, _ = n.list.Join([]string{addr}) // tried again if it fails
	}
}

package cluster

import (
	"context"
	"log/slog"
	"math"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/mailroom/mailroom/cluster/internal/roster"
	"github.com/mailroom/mailroom/cluster/internal/shards"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/internal/wire"
)

// This file joins the roster, which says whether the node may run entities at all,
// and the shards, which say which, to the tables that the nodes exchange.

// claims is what other nodes have said of the shards of each Entities, by its name and then by
// their IDs. A claim outlasts its node's session, until the roster says that its term has ended.
type claims map[string]map[string]*shards.Claim

// reconcile draws the conclusions from what the node has heard, and announces them.
func (n *Node) reconcile() {
	if n.roster.Step() {
		for id, addr := range n.roster.Others {
			n.meet(id, addr)
		}
		n.pingAll()
		n.dropEndedClaims()
	}
	if n.table.hasNewNeeds {
		n.table.hasNewNeeds = false
		n.announce(&wire.Table{Needs: n.needsToWire()})
	}
	n.stepShards()
	n.stepSharing()
	// A node that has just woken has yet to hear from anybody.
	isAwake := time.Since(n.wokeAt) > 2*roster.PingEvery && time.Since(n.lookedAt) <= roster.PingEvery
	if isOutnumbered := isAwake && n.roster.IsOutnumbered(); isOutnumbered != n.isOutnumbered {
		n.isOutnumbered = isOutnumbered
		if isOutnumbered && len(n.routes.entities)+len(n.table.entities) > 0 && !n.self.leaving {
			n.log(slog.LevelError, "running no entities or singletons", "error", n.errNoMajority())
		}
		if isOutnumbered && n.sharing.hasBoards && !n.self.leaving {
			n.log(slog.LevelError, "starting nothing under a shared limit", "error", n.errNoMajority())
		}
		n.routesChanged()
	}
	n.signal()
}

// awaitKeys lets a node that is in touch with all the others have its keys, or have asked for them, as Join or Entities returns.
func (n *Node) awaitKeys(ctx context.Context) {
	version := n.table.version
	n.stepShards()
	n.await(ctx, syncLimit, func() bool {
		term, _ := n.roster.Term()
		return len(n.table.entities) == 0 || n.roster.LacksSeeds() || n.uninformed(version) != "" || term != nil && n.acknowledged() == n.table.version
	})
}

// handOver announces the shards whose entities have stopped, and those that need another node.
func (n *Node) handOver() {
	for {
		select {
		case <-n.handOverWake:
			n.net.host.Gate()
			n.mu.Lock()
			n.reconcile()
			n.unlockAndMove()
		case <-n.net.ctx.Done():
			return
		}
	}
}

// wakeHandOver does not block, and needs no lock.
func (n *Node) wakeHandOver() { wait.Poke(n.handOverWake) }

// acknowledged returns the version of this node's table that every member has.
func (n *Node) acknowledged() uint64 {
	least := uint64(math.MaxUint64)
	for id := range n.roster.Others {
		if n.peers[id] == nil {
			return 0
		}
		least = min(least, n.peers[id].seen)
	}
	return min(least, n.table.version)
}

// stepShards goes on until nothing changes, since a node that is alone needs no acknowledgement.
func (n *Node) stepShards() {
	for len(n.table.entities) > 0 {
		view := shards.View{Acknowledged: n.acknowledged(), NextVersion: n.table.version + 1, Epoch: n.roster.Epoch}
		view.Term, view.TermNumber = n.roster.Term()
		var changed []*wire.Claim
		for name, l := range n.table.entities {
			view.Others, view.Types, view.Needs = view.Others[:0], l.typesTaken(), n.needsOf(name)
			if n.joining || l.withdrawn || n.roster.HasCutLink() { // with which it could never have all acknowledge its claim
				view.Types = 0
			}
			for _, c := range n.claims[name] {
				view.Others = append(view.Others, c)
			}
			if l.step(view) {
				changed = append(changed, l.claimToWire())
			}
		}
		if changed == nil {
			return
		}
		n.announce(&wire.Table{Claims: changed})
		n.routesChanged()
	}
}

// step reports whether the claim has changed.
func (l *listener) step(view shards.View) bool {
	n := l.node
	hasChanged, hasEnded := l.shards.Step(view)
	if (hasEnded || hasChanged && l.candidate != nil) && !l.isRebalancing {
		l.isRebalancing = true
		n.enqueue(&n.rebalances, func() {
			n.mu.Lock()
			l.isRebalancing = false
			n.mu.Unlock()
			l.consumer.Rebalance()
		})
	}
	return hasChanged
}

func (l *listener) claimToWire() *wire.Claim {
	c := &l.shards.Claim
	return &wire.Claim{
		Name: l.instance.name, Version: c.Version, Term: c.Term, Types: uint32(c.Types), Ready: c.IsReady, Wants: c.Wants.Bytes(), Holds: c.Holds.Bytes(),
		Busy: convert[uint64](c.Busy), Excepted: convert[uint64](c.Excepted),
	}
}

func convert[To, From ~uint64](from []From) (to []To) {
	for _, n := range from {
		to = append(to, To(n))
	}
	return to
}

// need asks that an entity's shard go to a node that takes more types. It is announced with the next change.
func (n *Node) need(entities, key string) {
	if n.self.needs[entities] == nil {
		n.self.needs[entities] = new(shards.Bits)
	}
	if needs, shard := n.self.needs[entities], shards.Of(key); !needs.Has(shard) {
		needs.Add(shard)
		n.table.hasNewNeeds = true
		n.wakeHandOver()
	}
}

func (n *Node) needsToWire() map[string][]byte {
	needs := map[string][]byte{}
	for name, bits := range n.self.needs {
		needs[name] = bits.Bytes()
	}
	return needs
}

// needsOf returns what all the nodes need of an Entities.
func (n *Node) needsOf(name string) (all shards.Bits) {
	if own := n.self.needs[name]; own != nil {
		all = *own
	}
	for _, p := range n.peers {
		if needs := p.needs[name]; needs != nil {
			all = all.Or(*needs)
		}
	}
	return all
}

// applyClaims takes in those of a peer's table.
func (n *Node) applyClaims(p *peer, t *wire.Table) {
	n.roster.SeeEpoch(t.GetClock())
	if t.GetComplete() {
		for name := range n.claims {
			n.setClaim(name, p.id, nil)
		}
	}
	for name, bits := range t.GetNeeds() {
		if len(p.needs) < maxEndpoints {
			p.needs[name] = new(shards.BitsOf(bits))
		}
	}
	for _, c := range t.GetClaims() {
		claim := &shards.Claim{
			Node: xxhash.Sum64String(p.name), Version: c.GetVersion(), Term: c.GetTerm(), Types: int(c.GetTypes()), IsReady: c.GetReady(),
			Wants: shards.BitsOf(c.GetWants()), Holds: shards.BitsOf(c.GetHolds()),
			Busy: convert[shards.Hash](c.GetBusy()), Excepted: convert[shards.Hash](c.GetExcepted()),
		}
		if !c.GetReady() && len(c.GetWants())+len(c.GetBusy()) == 0 || n.roster.HasEnded(p.id, claim.Term) || len(n.claims) > maxEndpoints {
			claim = nil
		}
		n.setClaim(c.GetName(), p.id, claim)
	}
}

func (n *Node) setClaim(name, id string, c *shards.Claim) {
	switch {
	case c == nil:
		delete(n.claims[name], id)
	case n.claims[name] == nil:
		n.claims[name] = map[string]*shards.Claim{id: c}
	default:
		n.claims[name][id] = c
	}
	if len(n.claims[name]) == 0 {
		delete(n.claims, name)
	}
	if g := n.routes.entities[name]; g != nil {
		for _, inst := range g.instances {
			if inst.peer.id == id {
				inst.claim = c
			}
		}
	}
}

func (n *Node) dropEndedClaims() {
	for name, byNode := range n.claims {
		for id, c := range byNode {
			if n.roster.HasEnded(id, c.Term) {
				n.setClaim(name, id, nil)
			}
		}
	}
}

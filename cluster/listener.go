package cluster

import (
	"context"

	"github.com/mailroom/mailroom/cluster/internal/shards"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// carrier is a Node as its system sees it: a transport.Transport and Directory, and permits.Boards.
type carrier Node

// listener is one of this node's endpoints.
type listener struct {
	node      *Node
	consumer  transport.Consumer
	endpoint  *wire.Endpoint // replaced, never changed, since tables share it
	instance  *instance
	withdrawn bool
	here      [1]transport.Destination // its consumer

	shards        *shards.Set      // if it has entities, or is a singleton
	candidate     router.Candidate // if it is a singleton
	isRebalancing bool
}

func (c *carrier) Listen(ctx context.Context, e transport.Endpoint, consumer transport.Consumer) (transport.Listener, error) {
	n := (*Node)(c)
	n.mu.Lock()
	defer n.unlockAndMove()
	t := &n.table
	if len(t.listeners) >= maxEndpoints {
		return nil, invalidf("a node can listen for %d actors; make some of them actors.Local", maxEndpoints)
	}
	t.lastID++
	l := &listener{node: n, consumer: consumer, withdrawn: n.self.leaving, here: [1]transport.Destination{{Here: consumer}}}
	l.endpoint = &wire.Endpoint{Id: t.lastID, Name: e.Name, Kind: uint32(e.Kind), Keyed: e.Keyed, Debounces: e.Flow.Debounces}
	l.instance = newInstance(n.self, l.endpoint)
	l.instance.listener, t.listeners[t.lastID] = l, l
	if l.candidate, _ = consumer.(router.Candidate); l.candidate != nil {
		l.shards = shards.NewSingle(l.instance.hash, e.Name, n.wakeHandOver)
	} else if e.Keyed {
		l.shards = shards.NewSet(l.instance.hash, n.wakeHandOver)
	}
	if l.shards != nil {
		l.instance.claim, t.entities[e.Name] = &l.shards.Claim, l
	}
	l.setTypes(ctx, e.Types)
	if l.candidate != nil {
		return candidacy{l}, nil
	}
	return l, nil
}

func (l *listener) Consumer() transport.Consumer { return l.consumer }

func (l *listener) Lease(key string, claim uint64) *transport.Lease {
	if l.shards == nil {
		return nil
	}
	return l.shards.Lease(key, claim)
}

func (l *listener) SetTypes(ctx context.Context, types []string) error {
	l.node.mu.Lock()
	defer l.node.unlockAndMove()
	l.setTypes(ctx, types)
	return nil
}

func (l *listener) setTypes(ctx context.Context, types []string) {
	n, old := l.node, l.endpoint
	l.endpoint = &wire.Endpoint{Id: old.GetId(), Name: old.GetName(), Kind: old.GetKind(), Keyed: old.GetKeyed(), Debounces: old.GetDebounces(), Types: types}
	n.routes.setTypes(l.instance, types, true)
	if l.withdrawn {
		return
	}
	n.announce(&wire.Table{Listening: []*wire.Endpoint{l.endpoint}})
	n.routesChanged()
	n.stepShards()
	version := n.table.version
	n.await(ctx, syncLimit, func() bool { return n.inStep(version, false) })
	n.warnIfUnheard(version, old.GetName())
	if l.shards != nil && !n.joining {
		n.awaitKeys(ctx)
	}
}

func (l *listener) Withdraw(ctx context.Context, forGood bool) {
	l.node.mu.Lock()
	defer l.node.unlockAndMove()
	if !l.withdrawn {
		l.node.withdraw(ctx, forGood, []*listener{l})
	}
}

// withdraw tells peers to send no more to some listeners. A peer's answer comes
// behind its messages, so once all have answered, the rest is here.
func (n *Node) withdraw(ctx context.Context, forGood bool, listeners []*listener) {
	change := new(wire.Table)
	for _, l := range listeners {
		switch id := l.endpoint.GetId(); {
		case l.withdrawn:
		case forGood:
			change.Unsubscribed = append(change.Unsubscribed, id)
		default:
			change.Withdrawn = append(change.Withdrawn, id)
		}
		l.withdrawn, l.instance.forGood = true, forGood
	}
	n.announce(change)
	n.routesChanged()
	n.stepShards()
	version := n.table.version
	n.await(ctx, syncLimit, func() bool { return n.inStep(version, false) && !n.local.isRunning })
}

func (l *listener) Close(cause *transport.RemoteError) {
	n := l.node
	n.mu.Lock()
	defer n.unlockAndMove()
	delete(n.table.listeners, l.endpoint.GetId())
	l.instance.gone = true
	if l.instance.kind == transport.Actor {
		n.announce(&wire.Table{Ended: []*wire.End{{Endpoint: l.endpoint.GetId(), Error: wire.ErrorOf(cause)}}})
	} else if l.shards != nil {
		delete(n.table.entities, l.instance.name)
		l.shards.Step(shards.View{}) // with no term, it has nothing
		n.announce(&wire.Table{Claims: []*wire.Claim{l.claimToWire()}})
	}
	n.routes.setTypes(l.instance, nil, l.instance.forGood)
	n.routesChanged()
}

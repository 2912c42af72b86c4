package router

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// checkFlow returns why a transport could not keep the promises of the actor's flow behaviours for a type.
func (a *Actor) checkFlow(via transport.Transport, w *registry.Wire) error {
	box := &a.spec.Mailbox
	hasKey, hasFlowKey := w.Settings != nil && w.Settings.Key != nil, w.Settings != nil && w.Settings.FlowKey != nil
	carrier, isCarrier := via.(transport.Carrier)
	switch {
	case !isCarrier:
		return sentinel.Require(box.DebounceKey == nil || hasKey || hasFlowKey || a.kind.isStateful(),
			"Debounce needs all the messages of a key on one node; Register %v with a FlowKey first, or make it Local()", w.Go)
	case isStore(carrier) && box.HasFlowKeys() && !hasFlowKey:
		return fmt.Errorf("it limits, debounces or takes turns by key, and a store can follow only a FlowKey; Register %v with one first", w.Go)
	case isStore(carrier) && box.DebounceKey != nil && hasKey:
		return fmt.Errorf("%w: Debounce would never see a newer message, since a store delivers those of one Key one at a time; Register %v with only a FlowKey", errors.ErrUnsupported, w.Go)
	case isStore(carrier):
	case box.HasFlowKeys():
		return fmt.Errorf("%w: it limits, debounces or takes turns by key, and a broker cannot reach past one key's backlog; send %v through a store or the cluster", errors.ErrUnsupported, w.Go)
	case box.IsShared() && !a.System().IsClustered():
		return fmt.Errorf("%w: a broker cannot share a limit; join a cluster first, or send %v through a store", errors.ErrUnsupported, w.Go)
	}
	return nil
}

func isStore(via transport.Transport) bool {
	carrier, ok := via.(transport.Carrier)
	return ok && carrier.Features().Flows
}

// shareLimits has the actor's Shared limits hold through its store, if one of its types has that, or else through the cluster.
func (a *Actor) shareLimits(ctx context.Context, types map[transport.Transport][]*registry.Wire) {
	if !a.spec.Mailbox.IsShared() {
		return
	}
	boards, _ := a.System().clusterTransport().(permits.Boards)
	for via := range types {
		if isStore(via) {
			if boards, _ = a.endpoints().listeners[via].(permits.Boards); boards == nil {
				boards = noBoard{}
			}
		}
	}
	a.Mailbox().Share(ctx, boards)
}

// awaitSharing keeps a new actor from starting messages under local limits, if those are about to be shared.
func (a *Actor) awaitSharing(isExposed bool) {
	if a.spec.Mailbox.IsShared() && (isExposed || a.System().IsClustered()) {
		a.Mailbox().Share(context.Background(), noBoard{})
	}
}

// sharesThrough reports whether a cluster has the actor's shared limits.
func (a *Actor) sharesThrough(cluster transport.Transport) bool {
	for via := range a.endpoints().listeners {
		if via != cluster && isStore(via) {
			return false
		}
	}
	return a.spec.Mailbox.IsShared()
}

// stopSharing gives back the actor's permits. If that fails, they come back as its node's lease ends.
func (a *Actor) stopSharing() {
	if a.spec.Mailbox.IsShared() {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		a.Mailbox().Share(ctx, nil)
	}
}

// noBoard gives no permits. It stands in until the actor has its real one.
type noBoard struct{}

func (noBoard) NewBoard(func()) permits.Board                              { return noBoard{} }
func (noBoard) Holder() uint64                                             { return 0 }
func (noBoard) Term() *message.Term                                        { return nil }
func (noBoard) Post(context.Context, *message.Term, []permits.Claim) error { return nil }
func (noBoard) Read(context.Context, []permits.ID) (permits.View, error)   { return permits.View{}, nil }

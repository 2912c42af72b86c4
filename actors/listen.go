package actors

import (
	"context"

	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
)

// Listen runs h for each T that is published with [OnTopic] on this topic, on any node, in each publisher's
// order. It is for a subscriber that lives as long as a connection, such as a websocket. It returns once
// every node that is in touch knows of it. Listeners share a message's value, and must not change it.
//
// The listener ends with ctx, which also cancels h; or with its Ref's Stop or the system, which first
// drain it. It is not remembered, and what it still has is dropped. Its Ref's Done is closed once h has returned.
//
// It also ends if h fails, unless a policy of [WithSupervisor] deals with that. The error is in
// [Ref.Err], and makes no dead letter. And it ends, with [ErrMissed], if its mailbox is full or its node
// has missed a message, so no publisher waits for it. mailbox.WhenFull chooses to drop or to wait instead.
//
// An interface, a type that goes through a store or broker, and an option that a
// listener cannot keep are errors that match errors.ErrUnsupported.
func Listen[T any](ctx context.Context, s *System, topic string, h func(context.Context, T) error, opts ...Option) (*Ref[T], error) {
	if h == nil {
		return nil, sentinel.Invalidf("Listen: the function is nil")
	}
	a, err := router.Listen(ctx, s.core(), topic, h, opts)
	return (*Ref[T])(a), err
}

// describeListeners sums up those of one type, past and present. Children counts those that are living.
func describeListeners(set *router.ListenerSet) ActorInfo {
	living, sum := set.All()
	info := ActorInfo{Name: set.Name(), Kind: KindListeners, Children: len(living)}
	if len(living) > 0 {
		info.Type = living[0].Type().String()
	}
	for _, a := range living {
		box := a.Mailbox().Survey()
		sum.Add(box.Ledger)
		info.Running, info.Later, info.Senders = info.Running+box.Running, info.Later+box.Later, info.Senders+box.Senders
		info.Capacity, info.Oldest = max(info.Capacity, a.Spec().Mailbox.Capacity), max(info.Oldest, box.Oldest)
	}
	info.Stats = Stats(sum)
	return info
}

// findListeners describes the listeners that share a name, if some are living.
func (s *System) findListeners(name string) (info ActorInfo, ok bool) {
	for set := range s.core().ListenerSets {
		if set.Name() == name {
			info = describeListeners(set)
		}
	}
	return info, info.Children > 0
}

// listenerGroups returns one for each type that has had a listener, and the sum of their ledgers.
func (s *System) listenerGroups() (groups []Group, sum mailbox.Ledger) {
	for set := range s.core().ListenerSets {
		info := describeListeners(set)
		groups = append(groups, Group{Name: info.Name, Actors: info.Children, Stats: info.Stats, Later: info.Later, Oldest: info.Oldest})
		sum.Add(mailbox.Ledger(info.Stats))
	}
	return groups, sum
}

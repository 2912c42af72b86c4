package router

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
)

// listener is the part of an Actor that Listen has made. Its set's lock guards index and unhook.
type listener struct {
	actor  *Actor
	topic  *topic
	index  int         // in its topic's list
	unhook func() bool // from its context
}

// Listen makes a listener, and returns once a publish on any node that is in touch would reach it.
func Listen[T any](ctx context.Context, s *System, topic string, h func(context.Context, T) error, opts []ActorOption) (*Actor, error) {
	rt := s.Route(reflect.TypeFor[T]())
	top, err := s.tree.Top()
	if err := cmp.Or(checkListen(ctx, rt, topic), err); err != nil {
		return nil, err
	}
	set := rt.listenerSet()
	sp, err := listenerSpec[T](set, opts)
	if err != nil {
		return nil, err
	}
	a, err := newActor(s, set.name, Listener, sp, Code[T]{Handle: h})
	if err != nil {
		return nil, err
	}
	a.listener = &listener{actor: a}
	if err := set.add(a.listener, topic, func() error { return a.process.Open(top) }); err != nil {
		return nil, err
	}
	a.listener.endWith(ctx)
	a.process.StartPolls()
	if carrier := rt.topicCarrier(); carrier != nil && !sp.IsLocal {
		carrier.AwaitInterest(ctx, Topic{rt.Wire().Name, topic})
	}
	if err := ctx.Err(); err != nil {
		a.process.Dismiss(nil)
		<-a.process.Done()
		return nil, errNotListening(err)
	}
	return a, nil
}

func errNotListening(cause error) error {
	return fmt.Errorf("mailroom: the listener was not started: %w", cause)
}

func checkListen(ctx context.Context, rt *Route, topic string) error {
	if err := CheckTopic("Listen", topic); err != nil {
		return sentinel.Invalidf("%w", err)
	} else if rt.isInterface {
		return sentinel.Unsupportedf("Listen: %v is an interface; listen for each of its types, or for one struct that can hold any of them", rt.Go)
	} else if err := ctx.Err(); err != nil {
		return errNotListening(err)
	}
	return rt.CheckStars()
}

// listenerSpec shares one between listeners where it can, since a Spec is more than half the size of a listener.
func listenerSpec[T any](set *ListenerSet, opts []ActorOption) (*Spec, error) {
	s, cache := set.route.sys, &set.lastSpec
	if len(opts) == 0 {
		cache = &set.defaults
	}
	known := cache.Load()
	if known != nil && len(opts) == 0 && len(s.config.Overrides) == 0 {
		return known, nil
	}
	sp, err := specOf[T](s, set.name, Listener, append([]ActorOption{asListener}, opts...))
	if err != nil {
		return nil, err
	} else if reflect.DeepEqual(sp, known) { // which two that have functions never are
		return known, nil
	}
	cache.Store(sp)
	return sp, nil
}

// asListener comes before the user's options. A listener that rejects a published message is ended.
func asListener(sp *Spec) {
	sp.Mailbox.IsListener, sp.Process.IsListener, sp.Mailbox.Overflow = true, true, mailbox.Reject
}

// checkListener returns the settings that a listener cannot keep.
func (sp *Spec) checkListener() error {
	refuse := func(isGiven bool, why string) error {
		return sentinel.Require(!isGiven, "%w: %s", errors.ErrUnsupported, why)
	}
	return errors.Join(
		refuse(sp.IsOnEveryNode, "EveryNode: every listener hears each message already"),
		refuse(sp.IsExposed, "Exposed: a listener has no name of its own to be found by"),
		refuse(sp.Topics != nil, "FromTopics: a listener has one topic; call Listen for each"),
		refuse(sp.Only != nil, "OnlyTypes: a listener has one type"),
		refuse(sp.Prefetch != 0, "Prefetch: a listener takes nothing from a store or broker; use mailbox.Capacity"),
		refuse(sp.Mailbox.IsShared(), "Shared: a listener runs on one node, so give it the limit itself"),
		refuse(sp.Process.IdleAfter != 0 || sp.Process.MaxEntities != 0, "IdleAfter and MaxEntities: a listener ends with its context"),
	)
}

func (l *listener) endWith(ctx context.Context) {
	if ctx.Done() == nil {
		return
	}
	unhook := context.AfterFunc(ctx, func() { l.actor.process.Dismiss(nil) })
	set := l.topic.set
	set.mu.Lock()
	hasEnded := l.index == ended
	l.unhook = unhook
	set.mu.Unlock()
	if hasEnded {
		unhook()
	}
}

// ended is the index of a listener that has.
const ended = -1

// end leaves only the listener's ledger, in its set's sum.
func (l *listener) end() {
	set, final := l.topic.set, l.actor.Mailbox().Ledger()
	set.mu.Lock()
	delete(set.stopping, l)
	set.ended.Add(final)
	l.index = ended
	unhook := l.unhook
	set.mu.Unlock()
	set.route.sys.listening.listeners.Add(-1)
	if unhook != nil {
		unhook()
	}
}

package actors

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
)

// Kind says which call made an actor.
type Kind string

// The kinds of actor.
const (
	KindActor        Kind = "actor"        // Spawn
	KindEntities     Kind = "entities"     // Entities
	KindSubscription Kind = "subscription" // Subscribe, SubscribeBatch
	KindHandler      Kind = "handler"      // Handle
	KindResponder    Kind = "responder"    // Respond
	KindListeners    Kind = "listeners"    // Listen: the sum of all those of one type
	KindSingleton    Kind = "singleton"    // Singleton
)

// ActorInfo describes one actor.
type ActorInfo struct {
	Name      string
	Parent    string // empty at the top. For the child of an entity, it is the Entities
	Kind      Kind
	Type      string // of its messages
	Stats     Stats
	Running   int    // handlers. For a singleton, 1 while it runs here
	Epoch     uint64 // of a singleton that this node owns
	Children  int    // for Entities, the entities; for listeners, how many there are
	Restarts  int64
	Parked    int // keys
	Paused    bool
	Draining  bool
	EveryNode bool
	Local     bool

	Capacity   int
	Later      int // of the pending messages, those that are not yet due
	Stashed    int // likewise, those in a stash
	Unanswered int // and those whose replies are deferred
	Senders    int // that wait for room
	// Oldest is the age of the oldest message that is due. Messages have no clock of
	// their own, so it counts from when one was first seen by a call such as this.
	Oldest time.Duration

	Waiting      Wait          // why messages are not starting, if any are waiting
	WaitingKey   string        // that a retry, a park, a limit or a running message holds
	WaitingLimit string        // the behaviour, such as "ThroughputBy(10, 1s)", if they wait for a rate or a slot
	WaitingFor   time.Duration // until the wait ends by itself, if it will
}

// Wait is what a mailbox is waiting on.
type Wait string

// The things that a mailbox waits on.
const (
	WaitPause    Wait = "pause"
	WaitHealth   Wait = "health check" // or a stage that has paused it, such as an open breaker
	WaitRestart  Wait = "restart"
	WaitParked   Wait = "parked key"
	WaitRetry    Wait = "retry"
	WaitRate     Wait = "rate limit"
	WaitWorkers  Wait = "busy workers"
	WaitBatch    Wait = "batch"
	WaitDelay    Wait = "delay"
	WaitKey      Wait = "running key"
	WaitSlot     Wait = "concurrency limit" // that is shared or by key
	WaitDebounce Wait = "debounce"
	WaitStash    Wait = "stash"
	WaitAnswer   Wait = "deferred reply"
)

func waitOf(cause mailbox.Cause) Wait {
	return [...]Wait{
		mailbox.Paused: WaitPause, mailbox.Unhealthy: WaitHealth, mailbox.Restarting: WaitRestart, mailbox.Stopping: WaitRestart,
		mailbox.ParkedKey: WaitParked, mailbox.Retrying: WaitRetry, mailbox.RateLimited: WaitRate, mailbox.BusyWorkers: WaitWorkers,
		mailbox.FillingBatch: WaitBatch, mailbox.Delaying: WaitDelay, mailbox.RunningKey: WaitKey,
		mailbox.NoSlot: WaitSlot, mailbox.Debouncing: WaitDebounce, mailbox.InStash: WaitStash, mailbox.Unanswered: WaitAnswer,
	}[cause]
}

func describeActor(a *router.Actor) ActorInfo {
	life, box, spec := a.Process().Info(), a.Mailbox().Survey(), a.Spec()
	info := ActorInfo{
		Name: a.Name(), Parent: life.Parent, Kind: Kind(a.Kind().String()), Type: a.Type().String(), EveryNode: spec.IsOnEveryNode, Local: spec.IsLocal,
		Children: life.Children, Restarts: life.Restarts, Paused: life.IsPaused, Draining: life.IsDraining,
		Stats: Stats(box.Ledger), Running: box.Running, Parked: box.Parked, Capacity: spec.Mailbox.Capacity, Later: box.Later, Senders: box.Senders,
		Stashed: box.Stashed, Unanswered: box.Unanswered, Oldest: box.Oldest, Waiting: waitOf(box.Cause), WaitingKey: box.Key, WaitingLimit: box.Limit, WaitingFor: box.For,
	}
	if a.Kind() == router.Singleton {
		info.describeSingleton(a)
	}
	return info
}

// Actors describes each actor, in no order. It holds no lock while the loop's body runs.
func (s *System) Actors() iter.Seq[ActorInfo] {
	return func(yield func(ActorInfo) bool) {
		for _, a := range s.core().Actors() {
			if !yield(describeActor(a)) {
				return
			}
		}
		for set := range s.core().ListenerSets {
			if info := describeListeners(set); info.Children > 0 && !yield(info) {
				return
			}
		}
	}
}

// Actor describes the actor with this name. With none, the error is [ErrNoHandler].
func (s *System) Actor(name string) (ActorInfo, error) {
	a, err := s.core().Find(name)
	if err != nil {
		if info, ok := s.findListeners(name); ok {
			return info, nil
		}
		return ActorInfo{}, err
	}
	return describeActor(a), nil
}

// Pause is [Ref.Pause] by name.
func (s *System) Pause(name string) error { return s.setPaused(name, true) }

// Resume is [Ref.Resume] by name.
func (s *System) Resume(name string) error { return s.setPaused(name, false) }

func (s *System) setPaused(name string, paused bool) error {
	a, err := s.core().Find(name)
	if err == nil {
		a.Process().SetPaused(paused)
	} else if _, ok := s.findListeners(name); ok {
		return sentinel.Unsupportedf("%q are paused and resumed one by one, through their Refs", name)
	}
	return err
}

// Report is a system's state.
type Report struct {
	Actors     []ActorInfo    // in order of name
	Extensions map[string]any // what each extension's Inspect returned
}

// Inspect describes every actor and extension. If some extensions fail, it
// returns the rest with their errors.
func (s *System) Inspect(ctx context.Context) (report Report, err error) {
	report.Actors = slices.SortedFunc(s.Actors(), func(a, b ActorInfo) int { return cmp.Compare(a.Name, b.Name) })
	report.Extensions, err = s.InspectExtensions(ctx, "")
	return report, err
}

// InspectExtensions is the part of [System.Inspect] for the extensions whose names
// have this first word, or for all if it is empty.
func (s *System) InspectExtensions(ctx context.Context, word string) (map[string]any, error) {
	states := map[string]any{}
	var errs []error
	for _, ext := range s.core().Tree().Extensions.List() {
		if first, _, _ := strings.Cut(ext.Name, " "); ext.Inspect == nil || word != "" && first != word {
			continue
		}
		var state any
		if err := guard.Isolate(func() (err error) { state, err = ext.Inspect(ctx); return err }); err != nil {
			errs = append(errs, fmt.Errorf("mailroom: inspecting %q: %w", ext.Name, err))
		} else {
			states[ext.Name] = state
		}
	}
	return states, errors.Join(errs...)
}

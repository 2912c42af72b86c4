package process

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/scope"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// EntitySet is the entities of one Entities call. Each is a child with no mailbox and no
// protoactor process, whose messages are run by the workers of the set's own mailbox.
type EntitySet struct {
	owner  *Process
	create func(ctx context.Context, key string) (any, error)

	mu    sync.Mutex
	count int
	idle  idleHeap
	timer *time.Timer
}

// entity is found through its key, which its mailbox keeps for it.
type entity struct {
	// Guarded by its lock, and next to that since every message changes them:
	handler  *message.Context // that has it
	usedAt   clock.Time
	usedIn   uint32 // see [use]
	isInUse  bool   // by a message that is not its own timer's or watch's
	isQueued bool   // in the idle heap

	isForgotten atomic.Bool // it has ended, though code that was stuck may still run

	lease *message.Lease // nil if no other process could run it
	Process
	first Incarnation // beside the rest, since a message reads both; another is made only if create has failed
	set   *EntitySet
	key   *message.Key
}

// use is when an entity finished a message. The mailbox's turn orders those of one instant.
type use struct {
	at   clock.Time
	turn uint32
}

// NewEntitySet returns an empty one.
func NewEntitySet(owner *Process, create func(ctx context.Context, key string) (any, error)) *EntitySet {
	return &EntitySet{owner: owner, create: create}
}

func (e *entity) create(ctx context.Context) (any, error) { return e.set.create(ctx, e.key.Name) }

// Fetch implements [message.KeyOwner]. These three lie in the three cache lines of an entity.
func (e *entity) Fetch() {
	e.isForgotten.Load()
	e.stirs.Load()
	e.first.isEnding.Load()
}

// OnEntity returns a handler that runs h on the entity of each message's key.
func OnEntity[T any](set *EntitySet, h func(context.Context, T) error) func(context.Context, T) error {
	return func(ctx context.Context, msg T) error {
		c := message.From(ctx)
		e, err := set.enter(c)
		if err != nil {
			return err
		}
		defer e.becomeIdle()
		if !e.lease.IsHeld() { // last of all, since create may have been slow
			return set.refusal(c)
		} else if err = h(ctx, msg); err != nil && !e.lease.IsHeld() && Of(c).IsCancelled() && !c.IsRequest() { // a request gets one attempt
			return set.refusal(c) // it has not failed, but was cancelled
		}
		return err
	}
}

// isOusted reports whether another process may be running the entity's key.
func (e *entity) isOusted() bool {
	return e.lease != nil && (e.isForgotten.Load() || e.lease.HasLapsed())
}

// refusal is the result of a message whose lease has ended.
func (*EntitySet) refusal(c *message.Context) error {
	if t := mailbox.TicketOf(c); t != nil && t.Owner != nil {
		return scope.ErrFinished // a timer ends with its entity
	}
	return message.ErrMoved
}

// enter returns the entity for c's message, made if need be, and points c at its incarnation.
// The mailbox runs one message of a key at a time, so nobody else is entering it.
func (set *EntitySet) enter(c *message.Context) (*entity, error) {
	var timerOf *Incarnation // if the message is a timer's or a watch's
	if t := mailbox.TicketOf(c); t != nil {
		timerOf, _ = t.Owner.(*Incarnation)
	}
	for {
		e, _ := c.Key.Owner.(*entity)
		if e != nil {
			e.Fetch() // or it would wait for one line after another
		}
		if timerOf != nil && timerOf.process.entity != e {
			return nil, scope.ErrFinished
		} else if e == nil {
			var err error
			if e, err = set.add(c); err != nil {
				return nil, err
			}
		} else if lease := c.Meta.Lease(); timerOf == nil && lease != e.lease {
			if !lease.IsHeld() {
				return nil, message.ErrMoved
			}
			e.StopSoon() // the key has been elsewhere since it was made
		}
		e.mu.Lock()
		in, isStopping, isClosed := e.current, e.more != nil && e.more.stop != nil, e.isClosed
		if !isStopping && !isClosed {
			e.handler, e.isInUse = c, timerOf == nil
		}
		e.unlockAndAct()
		switch {
		case isStopping:
			e.block(c.Waiter(), itsEnd, e.Done())
			c.Key.Owner = nil
			if e.def.Mailbox.IsOvertaking(c.Key.Name) { // the stash of that one goes first
				return nil, new(scope.NotNow)
			}
			continue
		case isClosed: // the set's drain has run out of time
			return nil, mailbox.ErrStopped(e.Name(), false)
		case in == nil:
			return e, e.buildFor(c)
		}
		c.Actor = in
		return e, nil
	}
}

// add makes room for one more entity, if need be by stopping the one that has been idle longest.
func (set *EntitySet) add(c *message.Context) (*entity, error) {
	lease := c.Meta.Lease()
	if !lease.IsHeld() {
		return nil, message.ErrMoved
	}
	set.mu.Lock()
	for set.count >= set.owner.def.Settings.MaxEntities {
		oldest := set.takeIdle(clock.Never)
		set.mu.Unlock()
		if oldest == nil { // the others are running or stopping
			return nil, &scope.NotNow{Wait: 10 * time.Millisecond}
		}
		oldest.StopSoon()
		oldest.block(c.Waiter(), itsEnd, oldest.Done())
		set.mu.Lock()
	}
	set.count++
	set.mu.Unlock()

	e := &entity{set: set, key: c.Key}
	e.def, e.entity = set.owner.def, e
	e.def.Mailbox.KeepKey(c.Key.Name)
	err := message.ErrMoved
	if lease.AddEntity(c.Key.Name) {
		e.lease = lease
		err = e.adopt(Of(c))
	}
	if err != nil {
		e.forget()
		return nil, err
	}
	c.Key.Owner = e
	return e, nil
}

func (e *entity) buildFor(c *message.Context) (err error) {
	e.mu.Lock()
	if e.more != nil && e.more.rebuildAt > e.now() {
		err = &scope.NotNow{Wait: time.Duration(e.more.rebuildAt - e.now())}
	}
	e.mu.Unlock()
	if err == nil {
		if err = e.build(c); err != nil && !supervisor.IsPermanent(err) {
			e.backOff()
		}
	}
	if err != nil {
		e.becomeIdle()
		if e.lease.HasLapsed() {
			return message.ErrMoved
		}
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	c.Actor = e.current
	return nil
}

func (e *entity) becomeIdle() {
	e.mu.Lock()
	if e.isInUse {
		e.usedAt, e.usedIn = e.now(), e.handler.Key.Turn
	}
	wasQueued, last := e.isQueued, use{e.usedAt, e.usedIn}
	e.handler, e.isInUse, e.isQueued = nil, false, true
	e.unlockAndAct()
	if !wasQueued {
		e.set.queue(idleEntry{last, e})
	}
	if e.lease.IsGivenUp() { // it may have been made too late for StopStrays
		e.StopSoon()
	}
}

// forget makes way for the key's next entity.
func (e *entity) forget() {
	e.def.Mailbox.ReleaseKey(e.key.Name)
	e.isForgotten.Store(true)
	e.lease.RemoveEntity(e.key.Name)
	set := e.set
	set.mu.Lock()
	defer set.mu.Unlock()
	set.count--
	set.dropEnded()
}

// StopUnleased stops the entities that were made when no other process could run them. wait returns once they have.
func (set *EntitySet) StopUnleased() (wait func(context.Context)) {
	unleased := slices.DeleteFunc(set.owner.children(), func(child *Process) bool { return child.Lease() != nil })
	for _, child := range unleased {
		child.StopSoon()
	}
	return func(ctx context.Context) {
		for _, child := range unleased {
			select {
			case <-child.Done():
			case <-ctx.Done():
			}
		}
	}
}

// StopStrays stops the entities whose leases have ended, and cancels those that another process may be running.
func (set *EntitySet) StopStrays() {
	for _, child := range set.owner.children() {
		if !child.Lease().IsHeld() {
			child.StopSoon()
			child.change(func() {
				if child.current != nil && child.Lease().HasLapsed() {
					child.current.lifetime.Cancel()
				}
			})
		}
	}
}

// Lease returns that of an entity, or nil.
func (p *Process) Lease() *message.Lease {
	if p.entity == nil {
		return nil
	}
	return p.entity.lease
}

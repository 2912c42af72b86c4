package process

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/mailroom/mailroom/internal/deadletter"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// Config is what a Tree needs.
type Config struct {
	Name      string // of the system
	Env       *mailbox.Env
	Letters   *deadletter.Box
	Grace     time.Duration
	MaxActors int
	Host      *actor.ActorSystem // nil for one of its own
}

// Tree is a system's actors, under a root that has no mailbox.
type Tree struct {
	Config
	Root       Process
	Directory  Directory
	Extensions Extensions

	top       *Incarnation
	isClosing atomic.Bool
	isKilled  atomic.Bool
	spawner   spawner
}

// NewTree returns one with only a root.
func NewTree(c Config) (*Tree, error) {
	t := &Tree{Config: c}
	t.Directory.limit, t.Extensions.tree = c.MaxActors, t
	t.spawner.init(c.Host)
	t.Root.Init(t, &Definition{Settings: &Settings{Supervisor: new(supervisor.Supervisor)}})
	t.Root.current = &Incarnation{process: &t.Root}
	t.top = t.Root.current
	return t, t.spawner.spawn(&t.Root)
}

// IsClosing reports whether Shutdown has begun.
func (t *Tree) IsClosing() bool { return t.isClosing.Load() }

// ErrClosing returns the error of a call that is refused for that reason.
func (t *Tree) ErrClosing() error {
	return fmt.Errorf("%w: system %q is shutting down", sentinel.ErrStopped, t.Name)
}

// Top returns the parent of the actors that have no other.
func (t *Tree) Top() (*Incarnation, error) {
	if t.IsClosing() {
		return nil, t.ErrClosing()
	}
	return t.top, nil
}

// Own returns c if it is a context of this tree, and otherwise nil.
func (t *Tree) Own(c *message.Context) *message.Context {
	if c != nil && Of(c).process.def.tree == t {
		return c
	}
	return nil
}

// adopt gives a new process its name and its place in the tree, below an incarnation.
func (p *Process) adopt(parent *Incarnation) error {
	p.parent = parent.process
	if p.entity != nil || p.isListener() {
		return p.parent.addChild(p, parent)
	} else if p.parent.isListener() {
		return sentinel.Unsupportedf("actor %q: a listener has no children; spawn it from the system", p.Name())
	}
	directory := &p.def.tree.Directory
	if err := directory.claim(p); err != nil {
		return err
	}
	if err := p.parent.addChild(p, parent); err != nil {
		directory.release(p, mailbox.Ledger{}, 0)
		return err
	}
	p.def.isListed.Store(true)
	return nil
}

func (p *Process) addChild(child *Process, spawner *Incarnation) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	x := p.extras()
	if p.isClosed || x.noNewChildren || p.current != spawner || spawner.IsEnding() {
		return fmt.Errorf("%w: the parent of %q is stopping, or has restarted", sentinel.ErrStopped, child.Name())
	}
	if x.drain != nil {
		child.extras().drain, child.more.horizon = x.drain, x.horizon
	}
	child.setMailboxState() // nobody else has it yet
	if child.entity == nil && !child.isListener() {
		if err := p.def.tree.spawner.spawn(child); err != nil {
			return err
		}
	}
	child.prev = x.last
	if x.last == nil {
		x.first = child
	} else {
		x.last.next = child
	}
	x.last = child
	return nil
}

func (p *Process) removeChild(child *Process) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if child.prev == nil {
		p.more.first = child.next
	} else {
		child.prev.next = child.next
	}
	if child.next == nil {
		p.more.last = child.prev
	} else {
		child.next.prev = child.prev
	}
	child.prev, child.next = nil, nil
}

// children returns the oldest first.
func (p *Process) children() []*Process {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.listChildren()
}

func (p *Process) listChildren() (list []*Process) {
	if p.more != nil {
		for child := p.more.first; child != nil; child = child.next {
			list = append(list, child)
		}
	}
	return list
}

// isWithin reports whether p is ancestor, or lies below it.
func (p *Process) isWithin(ancestor *Process) bool {
	for p != nil && p != ancestor {
		p = p.parent
	}
	return p != nil
}

// Contains reports whether an actor is p or lies below it, and so may send to it while it drains.
func (p *Process) Contains(a message.Actor) bool {
	in, ok := a.(*Incarnation)
	return ok && in.process.isWithin(p)
}

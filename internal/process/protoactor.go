package process

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
)

// spawner makes the protoactor process of each actor.
type spawner struct {
	system *actor.ActorSystem
	props  *actor.Props // one for all, since each costs a quarter of an idle actor

	mu     sync.Mutex
	next   *protoProcess // hands the mailbox to props, whose producer takes no argument
	parent parentContext
}

func (s *spawner) init(host *actor.ActorSystem) {
	s.system = host
	if host == nil {
		s.system = actor.NewActorSystem(actor.WithLoggerFactory(func(*actor.ActorSystem) *slog.Logger {
			return slog.New(slog.DiscardHandler) // it would log payloads
		}))
	}
	s.props = actor.PropsFromFunc(func(actor.Context) {},
		actor.WithSupervisor(strategy{}),
		actor.WithMailbox(func() actor.Mailbox { return s.next }))
}

// spawn does not tell the parent's context of the child: protoactor would stop
// children all at once and in no order, so the tree keeps that list.
func (s *spawner) spawn(p *Process) error {
	prefix, parent := "mailroom", (*actor.PID)(nil)
	if p.parent != nil {
		prefix, parent = "mailroom/", p.parent.PID()
	}
	id := prefix + p.def.Name + s.system.ProcessRegistry.NextId() // a PID is never used again, though a name is

	s.mu.Lock()
	defer s.mu.Unlock()
	s.next, s.parent = &p.def.proto, parentContext{s.system.Root, parent}
	pid, err := actor.DefaultSpawner(s.system, id, s.props, &s.parent)
	s.next, p.def.proto.pid = nil, pid
	if err != nil {
		return fmt.Errorf("mailroom: making the process of %q: %w", p.def.Name, err)
	}
	return nil
}

type parentContext struct {
	actor.SpawnerContext
	pid *actor.PID
}

func (c parentContext) Self() *actor.PID { return c.pid }

// Protoactor returns the protoactor system in which the actors live.
func (t *Tree) Protoactor() *actor.ActorSystem { return t.spawner.system }

// PID returns the protoactor address of the actor, or of its Entities.
func (p *Process) PID() *actor.PID { return p.def.proto.pid }

// strategy is the actor.SupervisorStrategy of every process.
type strategy struct{}

func (strategy) HandleFailure(_ *actor.ActorSystem, _ actor.Supervisor, _ *actor.PID, _ *actor.RestartStatistics, reason, _ any) {
	if f, ok := reason.(*fault); ok {
		go f.supervise()
	}
}

// protoProcess is an actor's actor.Mailbox. Typed messages do not go through it. System messages
// reach the invoker one at a time, on the goroutine of whoever posts first; they run no user code.
type protoProcess struct {
	process *Process
	pid     *actor.PID
	invoker actor.MessageInvoker

	mu         sync.Mutex
	queue      []func()
	isInvoking bool
	isStopped  bool // touched only by the queued functions
}

func (pp *protoProcess) RegisterHandlers(invoker actor.MessageInvoker, _ actor.Dispatcher) {
	pp.invoker = invoker
}

func (pp *protoProcess) Start() {}

func (pp *protoProcess) UserMessageCount() int {
	if box := pp.process.def.Mailbox; box != nil {
		return int(box.Ledger().Pending)
	}
	return 0
}

func (pp *protoProcess) PostSystemMessage(msg any) {
	switch msg.(type) {
	case *actor.Started: // create has its own turn, and the process has no other behaviour
	case *actor.Stop: // protoactor's own would discard the queued messages
		pp.stopFromOutside()
	case *actor.SuspendMailbox:
		pp.suspend(true)
	case *actor.ResumeMailbox:
		pp.suspend(false)
	default:
		pp.do(func() { pp.invoker.InvokeSystemMessage(msg) })
	}
}

func (pp *protoProcess) stopFromOutside() {
	if pp.process.parent == nil {
		pp.process.def.tree.isClosing.Store(true)
	}
	pp.process.StopSoon()
}

func (pp *protoProcess) suspend(on bool) {
	pp.process.change(func() { pp.process.extras().isSuspended = on })
}

// do runs fn after everything posted before it, now or on another caller's goroutine.
func (pp *protoProcess) do(fn func()) {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	if pp.isInvoking {
		pp.queue = append(pp.queue, fn)
		return
	}
	for pp.isInvoking = true; ; fn, pp.queue = pp.queue[0], pp.queue[1:] {
		pp.mu.Unlock()
		fn()
		if pp.mu.Lock(); len(pp.queue) == 0 {
			pp.queue, pp.isInvoking = nil, false
			return
		}
	}
}

// escalate suspends the process, and sends the fault to the parent's strategy.
func (pp *protoProcess) escalate(f *fault) {
	pp.do(func() {
		if pp.isStopped {
			go f.supervise() // which finds the actor closed, and only closes the fault
		} else {
			pp.invoker.EscalateFailure(f, nil)
		}
	})
}

func (pp *protoProcess) restart() {
	pp.do(func() {
		if !pp.isStopped { // a Restart would revive it
			pp.invoker.InvokeSystemMessage(&actor.Restart{})
		}
	})
}

func (pp *protoProcess) resume() { pp.do(func() { pp.suspend(false) }) }

// stop ends the process, which tells its watchers and its parent, and then takes the actor out of the system.
func (pp *protoProcess) stop() {
	pp.do(func() {
		pp.isStopped = true
		pp.invoker.InvokeSystemMessage(&actor.Stop{})
		pp.process.end()
	})
}

// PostUserMessage takes a message from a plain protoactor actor, which can neither wait nor be refused.
func (pp *protoProcess) PostUserMessage(envelope any) {
	system, box := pp.process.def.tree.Protoactor(), pp.process.def.Mailbox
	header, msg, sender := actor.UnwrapEnvelope(envelope)
	switch msg.(type) {
	case *actor.PoisonPill:
		pp.stopFromOutside()
		return
	case *actor.Touch:
		if sender != nil {
			system.Root.Send(sender, &actor.Touched{Who: pp.pid})
		}
		return
	}
	if box == nil {
		system.DeadLetter.SendUserMessage(pp.pid, envelope)
		return
	}
	a := mailbox.Arrival{NoWait: true}
	if _, isEnveloped := envelope.(*actor.MessageEnvelope); isEnveloped {
		a.Meta = a.Meta.WithHeaders(message.HeadersOf(header.ToMap()))
	}
	if sender != nil {
		a.Meta, a.Ticket = a.Meta.WithSender(sender.String()), &mailbox.Ticket{Sink: pidSink{system.Root, pp.pid, sender}}
	}
	if _, err := box.PostAny(msg, a); err != nil {
		box.TurnAway(msg, a, err)
	}
}

// pidSink gives a protoactor sender the reply, or news of the failure.
type pidSink struct {
	root             *actor.RootContext
	receiver, sender *actor.PID
}

func (s pidSink) Settle(_ context.Context, o message.Outcome) error {
	if o.Err != nil {
		s.root.Send(s.sender, &actor.DeadLetterResponse{Target: s.receiver})
	} else if o.Replied {
		s.root.Send(s.sender, o.Reply)
	}
	return nil
}

func (s pidSink) Release(ctx context.Context) error {
	return s.Settle(ctx, message.Outcome{Err: sentinel.ErrStopped})
}

func (pidSink) Defer(context.Context, time.Time, int) (bool, error) { return false, nil }
func (pidSink) IsInstant() bool                                     { return false }

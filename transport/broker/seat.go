package broker

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
)

// The commands of one Entities may have several queues, and other builds may know other ones. So
// the Entities' name has an ordered queue of its own, its seat. The consumer to which the broker gives
// that owns every key, and only that node consumes the commands.
//
// A consumer learns that it has the seat by getting a message, so the seat always has one that is not
// acknowledged: the ballot with the highest epoch. A new owner sends one that is higher, and starts
// when that comes back, by when it has seen all the earlier ones.
//
// Those that stand by say which commands they take. An owner gives way to a build that takes all of its own, and more.

const (
	seatInfix    = ".owner." // between the prefix and the Entities' name
	seatQueue    = "owner"
	ballotFormat = "epoch %d by %s vacated %t term %d takes %q"
	seatPrefetch = 16
	// recastAfter is how many ballots may follow the one that is kept. A log cannot be trimmed past that.
	recastAfter = 100
)

// ballot is a message in a seat. One with epoch 0 is from a node that stands by.
type ballot struct {
	epoch     uint64
	by        string        // the candidacy that sent it
	isVacated bool          // the entities of that epoch have stopped
	term      time.Duration // how long its sender, or an owner before it, may run on once its connection has ended
	takes     string        // the names of its sender's commands, with a line feed between them
}

// seat is a listener's part in choosing the owner.
type seat struct {
	broker   *Broker
	queue    Queue
	listener *listener
	waits    atomic.Pointer[waitingCommands]
	trouble  atomic.Pointer[error]
	vacated  uint64 // this node's last epoch whose entities have stopped

	standing context.Context // ends when it seeks the seat no more
	withdraw context.CancelFunc
	done     chan struct{}

	mu      sync.Mutex
	tenure  *tenure
	changed chan struct{} // closed when there is a new one
}

// startSeat returns once the node stands for the seat.
func (l *listener) startSeat(ctx context.Context) (*seat, error) {
	b := l.broker
	s := &seat{broker: b, listener: l, done: make(chan struct{}), changed: make(chan struct{})}
	s.queue = Queue{Topic: b.prefix + seatInfix + l.endpoint.Name, Name: seatQueue, Ordered: true, Sole: true}
	c, err := s.stand(ctx)
	if err != nil {
		return nil, b.explain("consuming", s.queue, err)
	}
	s.standing, s.withdraw = context.WithCancel(b.drain)
	b.mu.Lock()
	isClosed := b.ctx.Err() != nil
	if !isClosed {
		b.tasks.Go(func() { s.run(c) })
	}
	b.mu.Unlock()
	if isClosed {
		c.close()
		return nil, b.errClosed()
	}
	return s, nil
}

func (s *seat) run(c *candidacy) {
	defer close(s.done)
	for failures := 0; ; failures++ {
		var err error
		if c == nil {
			c, err = s.stand(s.standing)
		}
		if began := time.Now(); c != nil {
			s.trouble.Store(nil)
			if err = c.run(); time.Since(began) > 10*time.Second {
				failures = 0
			}
		}
		if err != nil && s.standing.Err() == nil && s.trouble.Swap(&err) == nil {
			s.broker.log(slog.LevelWarn, "not consuming; trying again", "topic", s.queue.Topic, "queue", s.queue.Name, "error", err)
		}
		if c != nil && c.hasGivenWay {
			_ = wait.For(s.standing, keepInterval(s.broker.deadline)) // or it might be the first to ask again
		}
		if c = nil; !backOff(s.standing, failures) {
			return
		}
	}
}

// await returns a tenure that has not been given up. It calls onWait if there is none yet.
func (s *seat) await(ctx context.Context, onWait func()) (*tenure, error) {
	for {
		s.mu.Lock()
		t, changed := s.tenure, s.changed
		s.mu.Unlock()
		if t != nil && t.ctx.Err() == nil {
			return t, nil
		}
		onWait()
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// leave passes the seat on, once the entities have stopped.
func (s *seat) leave(ctx context.Context) {
	s.withdraw()
	s.mu.Lock()
	t := s.tenure
	s.mu.Unlock()
	if t != nil {
		t.giveUp()
	}
	select {
	case <-s.done:
	case <-ctx.Done():
	}
}

// commands returns every name under which the Entities take one here.
func (s *seat) commands() (names []string) {
	for _, name := range *s.listener.types.Load() {
		names = append(append(names, name), s.broker.catalogue.Load().byName[name].Aliases...)
	}
	return names
}

// waitingCommands are those that a node which stands by was lately seen to take, and the owner does not.
type waitingCommands struct {
	names []string
	until time.Time
}

func (s *seat) shouldGiveWay(theirs []string) bool {
	ours := s.commands()
	lacking := slices.DeleteFunc(slices.Clone(theirs), func(name string) bool { return name == "" || slices.Contains(ours, name) })
	if len(lacking) == 0 {
		return false
	} else if !slices.ContainsFunc(ours, func(name string) bool { return !slices.Contains(theirs, name) }) {
		return true
	}
	s.waits.Store(&waitingCommands{lacking, time.Now().Add(s.broker.deadline)})
	return false
}

// waiting returns nil unless commands wait because each of two builds takes some that the other does not.
func (s *seat) waiting() error {
	w := s.waits.Load()
	if w == nil || time.Now().After(w.until) {
		return nil
	}
	return fmt.Errorf("%w: this node owns the keys of %q, and does not take %q as another does; if they are different Entities, rename one",
		sentinel.ErrWaiting, s.listener.endpoint.Name, w.names)
}

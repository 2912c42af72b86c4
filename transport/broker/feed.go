package broker

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
)

// feed consumes one queue, through one session after another, until it is withdrawn.
type feed struct {
	broker   *Broker
	queue    Queue // that its messages were sent to
	source   Queue // that it consumes: the same, or a side queue of it
	fetching fetching
	deliver  func(context.Context, *hold) error // an error gives the message back
	since    time.Time

	chain chain

	news      chan struct{}         // the node's types or the roster have changed
	waits     atomic.Pointer[error] // what waits in its session
	trouble   atomic.Pointer[error] // why it has no session
	isStopped atomic.Bool           // by the stuck messages of its session
	ctx       context.Context       // ends when it must let go of its messages
	abandon   context.CancelFunc
	intake    context.Context // ends when it is withdrawn
	stop      context.CancelFunc
	quiet     chan struct{} // closed once it delivers no more
	hush      func()
	done      chan struct{}
}

// fetching is how far ahead a feed fetches.
type fetching struct {
	prefetch int
	isStrict bool  // the user gave it, so it counts all that the actor has, stuck or not
	seat     *seat // if set, it fetches only while this node has that
}

// startFeed returns once the queue exists, and is being consumed.
func (b *Broker) startFeed(ctx context.Context, q, source Queue, how fetching, deliver func(context.Context, *hold) error) (*feed, error) {
	f := &feed{
		broker: b, queue: q, source: source, fetching: how, deliver: deliver, since: time.Now(), chain: b.chainOf(q, source),
		news: make(chan struct{}, 1), quiet: make(chan struct{}), done: make(chan struct{}),
	}
	f.hush = sync.OnceFunc(func() { close(f.quiet) })
	f.ctx, f.abandon = context.WithCancel(b.ctx)
	f.intake, f.stop = context.WithCancel(f.ctx)
	var s *session
	var err error
	switch {
	case how.seat == nil:
		s, err = f.open(ctx, nil)
	case b.manual:
		err = b.probe(ctx, source)
	default:
		err = f.declare(ctx)
	}
	if err != nil {
		f.end()
		return nil, b.explain("consuming", source, err)
	}
	b.mu.Lock()
	closed := b.ctx.Err() != nil
	if !closed {
		b.feeds[f] = struct{}{}
		b.tasks.Go(func() { f.run(s) })
	}
	b.mu.Unlock()
	if closed {
		if s != nil {
			s.close()
		}
		f.end()
		return nil, b.errClosed()
	}
	return f, nil
}

func (f *feed) declare(ctx context.Context) error {
	if f.broker.manual {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	return f.broker.driver.Declare(ctx, f.source)
}

// reopen waits for the seat, if the feed needs one.
func (f *feed) reopen() (*session, error) {
	if f.fetching.seat == nil {
		return f.open(f.intake, nil)
	}
	t, err := f.fetching.seat.await(f.intake, func() { f.trouble.Store(nil) }) // to stand by is no trouble
	if err != nil {
		return nil, err
	}
	return f.open(f.intake, t)
}

func (f *feed) open(ctx context.Context, seated *tenure) (s *session, err error) {
	b := f.broker
	if b.ctx.Err() != nil {
		return nil, b.errClosed()
	}
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	if err := f.declare(ctx); err != nil {
		return nil, err
	}
	s = newSession(f)
	s.seated = seated
	s.consumer, err = b.driver.Consume(ctx, f.source, Consumption{Node: b.consumerName(), Prefetch: s.room.prefetch, MaxHeld: s.room.limit(), Deadline: b.deadline, Lose: s.lose, Cede: s.cede})
	if err != nil {
		s.fail(err)
		return nil, err
	}
	if u, ok := s.consumer.(Unhurried); ok {
		s.unhurried = u.Unhurried()
	}
	s.lazy, _ = s.consumer.(Lazy)
	s.limited, _ = s.consumer.(Limited)
	s.exclusive, _ = s.consumer.(Exclusive)
	s.consumer = &retrying{Session: s.consumer, feed: f, life: s.ctx}
	return s, nil
}

// consumerName makes one up for a broker that has no system, as one that only retires a type may.
func (b *Broker) consumerName() string {
	if host := b.host.Load(); host != nil {
		return host.Node
	}
	return uuid.NewString()
}

func (f *feed) run(s *session) {
	b := f.broker
	defer f.end()
	for failures := 0; ; failures++ {
		var err error
		if s == nil {
			s, err = f.reopen()
		}
		if s != nil {
			began := time.Now()
			if f.trouble.Swap(nil) != nil {
				f.log(slog.LevelInfo, "consuming again")
			}
			if err = s.run(); time.Since(began) > 10*time.Second {
				failures = 0
			}
		}
		if s != nil && s.leftFor != nil {
			s.close()
			f.stayAside(s.leftFor)
			s, failures = nil, 0
		} else if f.intake.Err() == nil && f.trouble.Swap(&err) == nil {
			f.log(slog.LevelWarn, "not consuming; trying again", "error", err)
		}
		if s != nil {
			s.close()
		}
		if s = nil; f.intake.Err() != nil {
			return
		}
		if b.topology.forget(); !backOff(f.intake, failures) {
			return
		}
	}
}

func (f *feed) log(level slog.Level, msg string, args ...any) {
	f.broker.log(level, msg, append([]any{"topic", f.source.Topic, "queue", f.source.Name}, args...)...)
}

// closeLimit bounds the giving back of messages, and the removal of a queue.
const closeLimit = 3 * time.Second

func (f *feed) end() {
	b := f.broker
	f.hush()
	if f.queue.Temporary && !b.manual {
		ctx, cancel := context.WithTimeout(b.last, closeLimit)
		if err := b.driver.Remove(ctx, f.queue); err != nil {
			f.log(slog.LevelWarn, "a temporary queue was not removed", "error", err)
		}
		cancel()
	}
	f.abandon()
	b.mu.Lock()
	delete(b.feeds, f)
	b.mu.Unlock()
	close(f.done)
}

// withdraw ends the intake of feeds, which go on until their messages are settled or released.
func withdraw(ctx context.Context, feeds []*feed) {
	for _, f := range feeds {
		f.stop()
	}
	for _, f := range feeds {
		select {
		case <-f.quiet:
		case <-ctx.Done():
		}
	}
}

// finish waits for withdrawn feeds to end, and abandons them if ctx ends first.
func finish(ctx context.Context, feeds []*feed) {
	for _, f := range feeds {
		select {
		case <-f.done:
		case <-ctx.Done():
			f.abandon()
		}
	}
	for _, f := range feeds {
		<-f.done
	}
}

var errGivenBack = errors.New("a message had to go back to the broker")

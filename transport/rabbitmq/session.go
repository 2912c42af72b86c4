package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/clock"
)

const minHeartbeat = 5 * time.Second // a shorter one takes a busy peer for dead

// maxTerm limits how long the Entities of a node that has died wait for another.
const maxTerm = 10 * time.Second

var errCancelled = errors.New("the server cancelled the consumer; its queue may have been deleted")

// session is a channel, with one consumer at a time. Its tokens are delivery tags.
type session struct {
	link       *link
	clock      *clock.Clock
	queue, tag string
	ordered    bool
	fixed      bool // it has the fixedWindow
	prefetch   int
	ch         *channel

	live     context.Context // ends with the consumer, for the same cause
	end      context.CancelCauseFunc
	watcher  sync.WaitGroup
	fetching sync.WaitGroup

	// Only fetch uses these:
	sizes    sizes
	replaced int // consumers
	lastTag  uint64

	// credit keeps an acknowledgement from making room in a window that is being replaced.
	credit   sync.Mutex
	consumer *consumer

	arrived, wanted chan struct{} // to wake Receive, and fetch

	mu        sync.Mutex
	fetched   []arrival
	receiving bool // Receive is waiting
}

// arrival is a message that has been fetched.
type arrival struct {
	broker.Delivery
	at time.Time
}

func (d *driver) Consume(ctx context.Context, q broker.Queue, c broker.Consumption) (broker.Session, error) {
	// The server gives up on a silent client after two to three heartbeats.
	conn, err := d.consuming.connect(ctx, min(max(c.Deadline/3, minHeartbeat), time.Minute))
	if err != nil {
		return nil, err
	}
	s := &session{link: d.consuming, clock: &d.clock, queue: queueOf(q), tag: nameOf(c.Node), ordered: q.Ordered, prefetch: c.Prefetch}
	s.arrived, s.wanted = make(chan struct{}, 1), make(chan struct{}, 1)
	s.live, s.end = context.WithCancelCause(context.Background())
	var cancelled chan string
	taken := make(chan bool, 1)
	started := make(chan error, 1)
	if !s.link.start(func() {
		var err error
		cancelled, err = s.start(conn)
		if started <- err; !<-taken && s.ch != nil {
			_ = s.ch.Close()
		}
	}) {
		started <- amqp.ErrClosed
	}
	began := time.Now()
	err = await(ctx, started)
	if taken <- err == nil; err != nil {
		s.end(err)
		return nil, explainSilence(classify(err), began, "the queue "+s.queue)
	}
	s.watcher.Go(func() { s.watch(cancelled, c.Lose) })
	s.fetching.Go(func() {
		if err := s.fetch(); err != nil && s.live.Err() == nil {
			s.end(err)
			c.Lose(func(any) bool { return true })
		}
	})
	return s, nil
}

func (s *session) start(conn *connection) (cancelled chan string, err error) {
	if s.ch, err = conn.open(); err != nil {
		return nil, err
	}
	window := s.prefetch
	s.fixed = s.ordered && conn.isBefore42()
	if s.fixed {
		window = fixedWindow
	} else if s.ordered || window > smallWindow { // the first message tells what is needed
		window = 1
	}
	cancelled = s.ch.NotifyCancel(make(chan string, 2)) // it never has more consumers
	return cancelled, s.startConsumer(window)
}

func (ch *channel) consume(queue, tag string, prefetch int, args amqp.Table) (<-chan amqp.Delivery, error) {
	if err := ch.Qos(prefetch, 0, false); err != nil {
		return nil, err
	}
	return ch.Consume(queue, tag, false, false, false, false, args)
}

// flush waits for a queue to catch up with a channel's acknowledgements. The channel holds
// them back while the queue is busy, and forgets them if it closes.
func (ch *channel) flush(queue string) error {
	const tag = "::flush"
	if _, err := ch.consume(queue, tag, 1, amqp.Table{"x-priority": int32(-1)}); err != nil {
		return err
	}
	return ch.Cancel(tag, false)
}

// watch stops the handlers as soon as another consumer can have their messages, even if no Receive is under way.
func (s *session) watch(cancelled <-chan string, lose func(func(any) bool)) {
	select {
	case <-s.live.Done():
		return
	case reason := <-s.ch.closed:
		s.end(closure(reason))
	case _, ok := <-cancelled:
		if !ok {
			s.end(closure(<-s.ch.closed))
		}
		s.end(errCancelled)
	}
	lose(func(any) bool { return true })
}

func (s *session) Receive(ctx context.Context, limit int) ([]broker.Delivery, error) {
	for s.live.Err() == nil {
		if list := s.take(limit); len(list) > 0 {
			return list, nil
		}
		select {
		case <-s.arrived:
		case <-s.live.Done():
		case <-ctx.Done():
			s.take(0)
			return nil, ctx.Err()
		}
	}
	return nil, context.Cause(s.live)
}

// take returns up to limit messages that have been fetched, and tells fetch if none are left.
func (s *session) take(limit int) []broker.Delivery {
	s.mu.Lock()
	defer s.mu.Unlock()
	list := make([]broker.Delivery, min(limit, len(s.fetched)))
	for i, a := range s.fetched[:len(list)] {
		list[i] = a.Delivery
		if a.Age > 0 { // or it is not known
			list[i].Age += time.Since(a.at)
		}
	}
	clear(s.fetched[:len(list)])
	s.fetched = s.fetched[len(list):]
	s.receiving = limit > 0 && len(list) == 0
	if len(s.fetched) == 0 {
		wait.Poke(s.wanted)
	}
	return list
}

func (s *session) Ack(ctx context.Context, tokens []any) error {
	return s.link.run(ctx, func() error {
		for _, token := range tokens {
			tag := token.(uint64) //nolint:forcetypeassert // see deliveryOf
			s.credit.Lock()
			if tag > s.consumer.after {
				s.consumer.unacked--
			}
			s.credit.Unlock()
			if err := s.ch.Ack(tag, false); err != nil {
				return cmp.Or(context.Cause(s.live), err)
			}
		}
		return nil
	})
}

// Keep has nothing to renew. Heartbeats keep the messages, and find a server that has gone.
func (s *session) Keep(context.Context, []any) error {
	if s.ch.conn.IsClosed() {
		s.ch.conn.cut() // the client tells no channel while a write is stuck
		return cmp.Or[error](context.Cause(s.live), amqp.ErrClosed)
	}
	return context.Cause(s.live)
}

// Assure makes a round trip on the consumer's connection, which the server then keeps for two heartbeats or more.
func (s *session) Assure(ctx context.Context) (broker.Assurance, error) {
	a := broker.Assurance{Lasts: min(cmp.Or(s.ch.conn.Config.Heartbeat, maxTerm), maxTerm), EndsWithConnection: true}
	return a, s.link.run(ctx, func() error {
		ch, err := s.ch.conn.open()
		if err != nil {
			return err
		}
		return cmp.Or(ch.Close(), context.Cause(s.live))
	})
}

// Close gives messages back by closing the channel, which puts them at the head of
// the queue in the same step that makes another consumer active.
func (s *session) Close(ctx context.Context, _ []any) error {
	live := s.live.Err() == nil
	s.end(amqp.ErrClosed)
	s.watcher.Wait()
	return s.link.run(ctx, func() (err error) {
		s.fetching.Wait()
		if live && !s.ordered { // to cancel an ordered consumer would let the next overtake its messages
			err = s.ch.Cancel(s.consumer.tag, false)
		} else if live {
			err = s.ch.flush(s.queue)
		}
		return cmp.Or(err, s.ch.Close())
	})
}

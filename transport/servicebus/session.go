package servicebus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/clock"
	"github.com/mailroom/mailroom/transport/internal/locks"
)

// source is a consumer of an entity, with sessions or without.
type source interface {
	broker.Session
	// check shows that the entity can be reached. It is not called concurrently with Keep.
	check(ctx context.Context) error
}

// session consumes an entity, and also the service's own dead-letter queue of it. The
// service moves a message there if it has no session ID and the entity has sessions, or if
// it has expired or had its deliveries. Such a stray is delivered like any other message.
type session struct {
	client client
	clock  *clock.Clock
	terms  locks.Terms
	main   source
	strays *consumer

	stop     context.CancelFunc // the fetching of strays
	tasks    sync.WaitGroup
	fetched  chan broker.Delivery
	answered atomic.Pointer[time.Time] // when the service last did

	// Only Receive uses these, and then Close:
	next      []broker.Delivery // a stray that has been fetched
	hasFailed bool
}

// Consume gives each consumer a connection, since the SDK closes one for a fault of any of its receivers.
func (d *driver) Consume(ctx context.Context, q broker.Queue, c broker.Consumption) (broker.Session, error) {
	terms, hasStrays, err := d.learn(ctx, q)
	if err != nil {
		return nil, classify(err)
	}
	conn, err := d.newClient()
	if err != nil {
		return nil, err
	}
	s := &session{client: conn, clock: &d.clock, terms: terms, fetched: make(chan broker.Delivery)}
	if err := s.open(ctx, q, c); err != nil {
		_ = shut(conn) // it holds no message
		return nil, classify(err)
	}
	s.answered.Store(new(time.Now()))
	fetching, stop := context.WithCancel(context.Background())
	s.stop = stop
	if hasStrays {
		s.tasks.Go(func() { s.fetchStrays(fetching) })
	}
	return s, nil
}

// learn checks an entity that may not have been declared, and finds out how long its locks
// last. Without the right to look, it renews them as if they were the shortest.
func (d *driver) learn(ctx context.Context, q broker.Queue) (terms locks.Terms, hasStrays bool, err error) {
	found, err := d.inspect(ctx, q)
	switch {
	case isDenied(err):
		return locks.Terms{Length: d.lock, Rest: minLock / 5}, true, nil
	case err != nil || found == nil:
		return terms, false, cmp.Or(err, broker.ErrNotFound)
	case !q.Sole:
		_, err = d.findTopic(ctx, nameOf(q.Topic))
	}
	length := cmp.Or(lockOf(found), d.lock)
	return locks.Terms{Length: length, Rest: length / 5}, valueOf(found.ForwardDeadLetteredMessagesTo) == "", err
}

func (s *session) open(ctx context.Context, q broker.Queue, c broker.Consumption) (err error) {
	e := entityOf(q)
	s.strays, err = newConsumer(func() (receiver, error) { return s.client.deadLetterReceiver(e) }, s.terms, s.clock, c)
	if err != nil {
		return err
	} else if q.Ordered {
		s.main, err = startOrdered(ctx, s.client, e, s.terms, s.clock, c)
		return err
	}
	plain, err := newConsumer(func() (receiver, error) { return s.client.receiver(e) }, s.terms, s.clock, c)
	if err != nil {
		return err
	}
	s.main = plain
	return touch(ctx, plain.receiver())
}

// strayPause follows a failure to fetch a stray. One that concerns the connection also shows in Keep.
const strayPause = 5 * time.Second

func (s *session) fetchStrays(ctx context.Context) {
	for ctx.Err() == nil {
		deliveries, err := s.strays.Receive(ctx, 1)
		if err != nil {
			_ = wait.For(ctx, strayPause) // the loop looks at ctx
		}
		for _, d := range deliveries {
			select {
			case s.fetched <- d:
			case <-ctx.Done(): // its lock runs out
			}
		}
	}
}

// recovery is how long a Receive that follows a failure must last to count as a success.
const recovery = 3 * time.Second

func (s *session) Receive(ctx context.Context, limit int) ([]broker.Delivery, error) {
	if s.next != nil {
		return s.takeStray(), nil
	}
	waiting, interrupt := context.WithCancel(ctx)
	if s.hasFailed {
		defer time.AfterFunc(recovery, interrupt).Stop()
	}
	var watcher sync.WaitGroup
	watcher.Go(func() {
		select {
		case d := <-s.fetched:
			s.next = []broker.Delivery{d}
			interrupt()
		case <-waiting.Done():
		}
	})
	deliveries, err := s.main.Receive(waiting, limit)
	if errors.Is(err, context.Canceled) && waiting.Err() != nil {
		err = ctx.Err()
	}
	interrupt()
	watcher.Wait()
	s.hasFailed = err != nil
	if len(deliveries) > 0 {
		s.answered.Store(new(time.Now()))
	}
	return deliveries, err
}

// takeStray leaves one that has waited too long to be renewed in time. It comes again.
func (s *session) takeStray() []broker.Delivery {
	next := s.next
	s.next = nil
	if l, ok := next[0].Token.(*locked); ok && l.Age() > s.terms.Length/3 {
		return nil
	}
	return next
}

// split sorts tokens by where they came from.
func (s *session) split(tokens []any) (main, strays []any) {
	for _, token := range tokens {
		if l, ok := token.(*locked); ok && l.from == s.strays {
			strays = append(strays, token)
		} else {
			main = append(main, token)
		}
	}
	return main, strays
}

func (s *session) Ack(ctx context.Context, tokens []any) error {
	main, strays := s.split(tokens)
	return gravest(s.main.Ack(ctx, main), s.strays.Ack(ctx, strays))
}

// Keep ends a session that holds nothing and has had no answer for the length of a lock.
// Its connection may be dead, and a new one costs nothing.
func (s *session) Keep(ctx context.Context, tokens []any) error {
	main, strays := s.split(tokens)
	if err := gravest(s.main.Keep(ctx, main), s.strays.Keep(ctx, strays)); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, s.terms.Length/5) // the next renewals must not wait for it
	defer cancel()
	err := s.main.check(ctx)
	if err == nil {
		s.answered.Store(new(time.Now()))
	} else if silence := time.Since(*s.answered.Load()); len(tokens) == 0 && silence > s.terms.Length {
		return fmt.Errorf("the service has not answered for %v: %s", silence.Round(time.Second), err.Error())
	}
	return err
}

// IsAtLimit implements broker.Limited.
func (s *session) IsAtLimit() bool {
	o, isOrdered := s.main.(*ordered)
	return isOrdered && len(o.heldLanes()) >= cap(o.slots)
}

func (s *session) Close(ctx context.Context, tokens []any) error {
	s.stop()
	s.tasks.Wait()
	main, strays := s.split(tokens)
	for _, d := range s.next {
		strays = append(strays, d.Token)
	}
	return errors.Join(s.main.Close(ctx, main), s.strays.Close(ctx, strays), s.client.Close(ctx))
}

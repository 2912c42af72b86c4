package rabbitmq

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/internal/wait"
)

// The server limits a consumer by a count of unacknowledged messages, its window, and
// that cannot be changed. So a session that needs another window starts a new consumer on
// its channel and cancels the old one, whose messages stay with the channel. It does that
// only while the old window is full, since the server takes back what is on its way to a
// cancelled consumer. When a channel closes, the messages of its consumers go back in order.
const (
	aheadBytes  = 16 << 20 // about the most that a window holds
	smallWindow = 16       // which is safe before the size of the messages is known

	// A step of gather may take this much too much.
	gatherBytes = 1 << 20
	gatherCount = 128
	gatherLimit = 5 * time.Second // for a message that was counted, and may have expired since
)

// fixedWindow is that of every consumer of an ordered queue on a server before 4.2, which
// may give back the messages of a channel's many consumers in any order. With equal
// windows, each consumer takes at once all that the last one left.
const fixedWindow = 1024

func (c *connection) isBefore42() bool {
	version, _ := c.Properties["version"].(string)
	return strings.HasPrefix(version, "3.") || strings.HasPrefix(version, "4.0.") || strings.HasPrefix(version, "4.1.")
}

// sizes follows the size of recent messages.
type sizes struct{ average int }

func (s *sizes) add(m *amqp.Delivery) {
	size := len(m.Body) + 1
	s.average = cmp.Or(s.average, size)
	s.average += (size - s.average) / 16
}

// fit returns how many such messages take up so many bytes, from 1 to most.
func (s *sizes) fit(bytes, most int) int { return max(1, min(most, bytes/max(s.average, 1))) }

// consumer is the one of a session's consumers that the server sends to.
type consumer struct {
	tag        string
	window     int
	deliveries <-chan amqp.Delivery
	after      uint64 // the last delivery tag of the earlier consumers
	unacked    int
}

// startConsumer replaces the session's consumer. The caller has the credit lock.
func (s *session) startConsumer(window int) error {
	old, tag := s.consumer, s.tag
	var args amqp.Table
	if old != nil {
		s.replaced++
		tag += "::" + strconv.Itoa(s.replaced)
		if s.ordered { // it goes ahead of the nodes that stand by
			args = amqp.Table{"x-priority": int32(1)}
		}
	}
	window = min(window, math.MaxUint16)
	deliveries, err := s.ch.consume(s.queue, tag, window, args)
	if err != nil {
		return err
	}
	s.consumer = &consumer{tag: tag, window: window, deliveries: deliveries, after: s.lastTag}
	if old == nil {
		return nil
	}
	return s.ch.Cancel(old.tag, false)
}

// fetch moves messages from the client to the session until that ends.
func (s *session) fetch() error {
	for first := true; ; {
		select {
		case m, ok := <-s.consumer.deliveries:
			if !ok { // watch will say why
				return nil
			}
			list := []arrival{s.arrive(&m)}
			if first && s.ordered && !s.fixed && m.Redelivered {
				var err error
				if list, err = s.gather(list); err != nil {
					return err
				}
			}
			first = false
			s.offer(list)
		case <-s.wanted:
		case <-s.live.Done():
			return nil
		}
		if err := s.resize(); err != nil {
			return err
		}
	}
}

func (s *session) arrive(m *amqp.Delivery) arrival {
	s.sizes.add(m)
	s.credit.Lock()
	defer s.credit.Unlock()
	s.consumer.unacked++
	s.lastTag = m.DeliveryTag
	return arrival{deliveryOf(m, s.clock), time.Now()}
}

func (s *session) offer(list []arrival) {
	s.mu.Lock()
	s.fetched = append(s.fetched, list...)
	s.mu.Unlock()
	wait.Poke(s.arrived)
}

// resize replaces a consumer whose window is full, if Receive is waiting or the window does not suit the messages.
func (s *session) resize() error {
	s.credit.Lock()
	defer s.credit.Unlock()
	if s.fixed || s.consumer.unacked < s.consumer.window {
		return nil
	}
	s.mu.Lock()
	empty, receiving := len(s.fetched) == 0, s.receiving
	s.mu.Unlock()
	window, suits := s.consumer.window, s.sizes.fit(aheadBytes, s.prefetch)
	if suits < window/2 || empty && (receiving || suits > 2*window) {
		return s.startConsumer(suits)
	}
	return nil
}

// gather takes all that the earlier consumers of an ordered queue gave back, and puts it in
// order. The server adds what is given back to the end of a list that it serves first, so a
// consumer that died with part of that list has moved that part behind the rest. It has also
// raised the count of its deliveries, so to sort by that count undoes the damage.
func (s *session) gather(list []arrival) ([]arrival, error) {
	for more := true; more && list[len(list)-1].Count > 1; {
		ready, err := s.countReady()
		if err != nil {
			return nil, err
		}
		if ready == 0 {
			break
		}
		step := s.sizes.fit(gatherBytes, min(ready, gatherCount))
		s.credit.Lock()
		err = s.startConsumer(step)
		s.credit.Unlock()
		if err != nil {
			return nil, err
		}
		for taken := 0; more && taken < step; {
			select {
			case m, ok := <-s.consumer.deliveries:
				if !ok {
					<-s.live.Done() // watch says why
					return nil, context.Cause(s.live)
				}
				list = append(list, s.arrive(&m))
				taken++
			case <-time.After(gatherLimit):
				ready, err = s.countReady()
				if err != nil {
					return nil, err
				}
				more = ready > 0
			case <-s.live.Done():
				return nil, context.Cause(s.live)
			}
		}
	}
	slices.SortStableFunc(list, func(a, b arrival) int { return cmp.Compare(b.Count, a.Count) })
	return list, nil
}

// countReady returns how many messages no consumer has. The server counts no
// messages and no consumers if the queue is slow to answer.
func (s *session) countReady() (int, error) {
	for {
		q, err := s.ch.QueueDeclarePassive(s.queue, true, false, false, false, nil)
		if err != nil || q.Consumers > 0 {
			return q.Messages, err
		}
		if err := wait.For(s.live, 10*time.Millisecond); err != nil {
			return 0, err
		}
	}
}

// IsAtLimit implements broker.Limited.
func (s *session) IsAtLimit() bool {
	if !s.fixed { // and then the lock may be held through a call
		return false
	}
	s.credit.Lock()
	defer s.credit.Unlock()
	return s.consumer.unacked >= fixedWindow
}

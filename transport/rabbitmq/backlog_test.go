//go:build unix

package rabbitmq_test

import (
	"bytes"
	"context"
	"net"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/rabbitmq"
)

// fill puts bodies in a queue, in order.
func (s *server) fill(t *testing.T, queue string, count int, message func(int) amqp.Publishing) {
	ch := s.channel(t)
	check.OK(t, ch.Confirm(false))
	var sent []*amqp.DeferredConfirmation
	for i := range count {
		sent = append(sent, check.Must(ch.PublishWithDeferredConfirm("", queue, false, false, message(i))))
	}
	for _, confirmation := range sent {
		check.True(t, confirmation.Wait(), "a message was not confirmed")
	}
}

func numbered(i int) amqp.Publishing { return amqp.Publishing{Body: []byte(strconv.Itoa(i))} }

// ready returns how many messages of a queue no consumer has, once that has stopped changing.
func (s *server) ready(t *testing.T, queue string) int {
	ch, count, since := s.channel(t), -1, time.Now()
	check.Await(t, "the queue to come to rest", func() bool {
		time.Sleep(50 * time.Millisecond)
		if q := check.Must(ch.QueueDeclarePassive(queue, true, false, false, false, nil)); q.Consumers == 0 || q.Messages != count {
			count, since = q.Messages, time.Now()
		}
		return time.Since(since) > time.Second
	})
	return count
}

func (s *server) driver(t *testing.T) broker.Driver {
	d := rabbitmq.NewDriver(rabbitmq.Config{URL: s.url()})
	t.Cleanup(func() { _ = d.Close() })
	return d
}

const prefetch = 100

func consume(t *testing.T, d broker.Driver, q broker.Queue) broker.Session {
	check.OK(t, d.Declare(t.Context(), q))
	return check.Must(d.Consume(t.Context(), q, broker.Consumption{Node: "n", Prefetch: prefetch, MaxHeld: 10_000, Deadline: time.Minute, Lose: func(func(any) bool) {}}))
}

// receive returns the numbers of so many messages, and their tokens.
func receive(t *testing.T, session broker.Session, count int) (numbers []int, tokens []any) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for len(numbers) < count {
		batch, err := session.Receive(ctx, min(count-len(numbers), 256))
		check.OK(t, err)
		for _, d := range batch {
			numbers, tokens = append(numbers, check.Must(strconv.Atoi(string(d.Body)))), append(tokens, d.Token)
		}
	}
	return numbers, tokens
}

func between(from, to int) (list []int) {
	for i := from; i < to; i++ {
		list = append(list, i)
	}
	return list
}

// holdsThousands also has a standby, which must get nothing until the holder has gone.
func (s *server) holdsThousands(t *testing.T) {
	const held, count = 3500, 4000 // in over 32 windows, past which the server's maps have no order
	for _, q := range []broker.Queue{{Topic: "holds", Name: "any"}, {Topic: "holds", Name: "ordered", Ordered: true}} {
		first := consume(t, s.driver(t), q)
		var second broker.Session
		if q.Ordered {
			second = consume(t, s.driver(t), q)
		}
		s.fill(t, "holds--"+q.Name, count, numbered)
		numbers, _ := receive(t, first, 10)
		check.True(t, s.ready(t, "holds--"+q.Name) >= count-prefetch-1, "one consumer took more than its prefetch")
		more, tokens := receive(t, first, held-10)
		check.Equal(t, append(numbers, more...), between(0, held))
		check.OK(t, first.Ack(t.Context(), tokens[490:990]))
		check.OK(t, first.Close(t.Context(), nil))

		if second == nil {
			second = consume(t, s.driver(t), q)
		}
		numbers, _ = receive(t, second, count-500)
		check.Equal(t, numbers, append(between(0, 500), between(1000, count)...))
		check.OK(t, second.Close(t.Context(), nil))
	}
}

// orderAfterShortLivedConsumers has consumers die with part of what an earlier one
// gave back. The server puts that part behind the rest.
func (s *server) orderAfterShortLivedConsumers(t *testing.T) {
	q, d := broker.Queue{Topic: "rotated", Name: "q", Ordered: true}, s.driver(t)
	session := consume(t, d, q)
	s.fill(t, "rotated--q", 700, numbered)
	receive(t, session, 300)
	check.OK(t, session.Close(t.Context(), nil))
	for _, part := range []int{70, 400, 200} {
		ch := s.channel(t)
		check.OK(t, ch.Qos(part, 0, false))
		deliveries := check.Must(ch.Consume("rotated--q", "", false, false, false, false, nil))
		for range part {
			<-deliveries
		}
		check.OK(t, ch.Close())
	}
	session = consume(t, d, q)
	numbers, _ := receive(t, session, 700)
	check.Equal(t, numbers, between(0, 700))
	check.OK(t, session.Close(t.Context(), nil))
}

// older is a connection on which the server gives its version as 4.1.
type older struct{ net.Conn }

func (o older) Read(p []byte) (int, error) {
	n, err := o.Conn.Read(p)
	copy(p, bytes.Replace(p[:n], []byte("4.2."), []byte("4.1."), 1))
	return n, err
}

func (s *server) fixedWindowOnOlderServers(t *testing.T) {
	d := rabbitmq.NewDriver(rabbitmq.Config{URL: s.url(), Client: amqp.Config{Dial: func(network, address string) (net.Conn, error) {
		conn, err := net.DialTimeout(network, address, time.Minute)
		return older{conn}, err
	}}})
	defer d.Close()
	session := consume(t, d, broker.Queue{Topic: "older", Name: "q", Ordered: true})
	s.fill(t, "older--q", 1030, numbered)
	_, tokens := receive(t, session, 1024)
	check.Equal(t, s.ready(t, "older--q"), 6)
	check.True(t, session.(broker.Limited).IsAtLimit(), "a full window is not reported")
	check.OK(t, session.Ack(t.Context(), tokens))
	numbers, _ := receive(t, session, 6)
	check.True(t, !session.(broker.Limited).IsAtLimit(), "a window with room is reported as full")
	check.Equal(t, numbers, between(1024, 1030))
	check.OK(t, session.Close(t.Context(), nil))
}

func (s *server) fetchesFewLargeMessages(t *testing.T) {
	const count, size = 100, 256 << 10
	body := make([]byte, size)
	for topic, ordered := range map[string]bool{"large-any": false, "large-keyed": true} {
		session := consume(t, s.driver(t), broker.Queue{Topic: topic, Name: "log", Ordered: ordered})
		s.fill(t, topic+"--log", count, func(int) amqp.Publishing { return amqp.Publishing{Body: body} })
		for range 3 {
			check.Must(session.Receive(t.Context(), 1))
		}
		taken := count - s.ready(t, topic+"--log")
		check.True(t, taken*size <= 20<<20, "it fetched %d messages", taken)
		check.OK(t, session.Close(t.Context(), nil))
		check.Must(s.channel(t).QueueDelete(topic+"--log", false, false, false))
	}
}

func (s *server) requestKeepsItsDeadline(t *testing.T) {
	const limit, away = time.Minute, 2 * time.Second
	n := s.node(t, "aged")
	left := func(ctx context.Context, _ int) (time.Duration, error) {
		deadline, _ := ctx.Deadline()
		return time.Until(deadline), nil
	}
	check.OK(t, check.Must(actors.Respond(n.System, "left", left)).Stop(t.Context()))
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	var asking sync.WaitGroup
	defer asking.Wait()
	asking.Go(func() {
		got, err := actors.Request[time.Duration](ctx, n.System, 1)
		check.True(t, err == nil && got > 0 && got <= limit-away, "the handler had %v: %v", got, err)
	})
	ch := s.channel(t)
	check.Await(t, "the request", func() bool {
		return check.Must(ch.QueueDeclarePassive("aged--handle.aged", true, false, false, false, nil)).Messages == 1
	})
	time.Sleep(away)
	check.Must(actors.Respond(s.node(t, "aged").System, "left", left))
}

func (s *server) requestIgnoresTheNodesClocks(t *testing.T) {
	const limit, skew = 2 * time.Minute, 50 * time.Second
	join := func(skew time.Duration) *actors.System {
		n := node{System: check.Must(actors.NewSystem())}
		n.bus = check.Must(rabbitmq.OpenSkewed(t.Context(), rabbitmq.Config{URL: s.url()}, skew, broker.Prefix("skewed")))
		t.Cleanup(n.stop)
		check.OK(t, actors.Register[int](n.System, "skewed", actors.Via(n.bus)))
		return n.System
	}
	asker := join(-skew)
	check.Must(actors.Respond(join(skew), "left", func(ctx context.Context, _ int) (time.Duration, error) {
		deadline, _ := ctx.Deadline()
		return time.Until(deadline), nil
	}))
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	got, err := actors.Request[time.Duration](ctx, asker, 1)
	check.True(t, err == nil && got > limit-skew/2 && got <= limit, "the handler had %v: %v", got, err)
}

func (s *server) handlersQueueTakesNoPublishes(t *testing.T) {
	var got, heard check.Log[int]
	n, ch := s.node(t, "unhandled"), s.channel(t)
	check.Must(actors.Subscribe(n.System, "log", record(&heard)))
	check.OK(t, check.Must(actors.Handle(n.System, "handler", record(nil))).Stop(t.Context()))
	check.OK(t, ch.QueueBind("unhandled--handle.unhandled", "", "unhandled", false, nil)) // as an earlier build left it
	n = s.node(t, "unhandled")
	check.OK(t, actors.Send(t.Context(), n.System, 100))
	n.publish(t, 5)
	n.publish(t, 5, actors.After(time.Millisecond))
	s.publish(t, "unhandled", broker.Record{Body: []byte("101")})
	check.Await(t, "the subscription", func() bool { return heard.Len() == 11 })
	var waiting int
	check.Await(t, "the handler's queue", func() bool {
		waiting = check.Must(ch.QueueDeclarePassive("unhandled--handle.unhandled", true, false, false, false, nil)).Messages
		return waiting >= 2
	})
	check.Equal(t, waiting, 2)
	check.Must(actors.Handle(n.System, "handler", record(&got)))
	check.Await(t, "the handler", func() bool { return got.Len() == 2 })
	check.Equal(t, slices.Sorted(slices.Values(got.All())), []int{100, 101})
}

func serialOf(i int) string { return strconv.Itoa(1_000_000 + i) }

func letter(i int) amqp.Publishing {
	return amqp.Publishing{Headers: amqp.Table{broker.SerialHeader: serialOf(i)}}
}

// deletesInPages counts the bytes that it reads, which a reading of the whole box for each page would multiply.
func (s *server) deletesInPages(t *testing.T) {
	const count, page = 3000, 50
	n := s.node(t, "pages")
	check.Must(actors.Subscribe(n.System, "log", record(nil)))
	s.fill(t, "pages.dead", count, func(i int) amqp.Publishing { return letter(i ^ 7) }) // nearly in order
	s.fill(t, "pages.dead", 1, letter)                                                   // a repeat
	var read meter
	bus := check.Must(rabbitmq.Open(t.Context(), rabbitmq.Config{URL: s.url(), Client: amqp.Config{Dial: read.dial}}, broker.Prefix("pages")))
	defer bus.Close()
	list := func() (serials []string) {
		check.OK(t, bus.Letters(t.Context(), func(l transport.Letter) { serials = append(serials, l.Serial) }))
		return slices.Compact(slices.Sorted(slices.Values(serials)))
	}
	all := list()
	check.Equal(t, len(all), count)
	once := read.Swap(0)
	for part := range slices.Chunk(all[:count-page], page) {
		check.OK(t, bus.DeleteLetters(t.Context(), part))
	}
	check.True(t, read.Load() < 12*once, "deleting read %d bytes, and listing %d", read.Load(), once)
	check.Equal(t, list(), all[count-page:])
}

// rosterOfTwentyNodes has each node read what another has just written or deleted.
func (s *server) rosterOfTwentyNodes(t *testing.T) {
	const box, nodes = "twenty.roster", 20
	drivers := make([]broker.Driver, nodes)
	for i := range drivers {
		drivers[i] = s.driver(t)
	}
	check.OK(t, drivers[0].DeclareLetters(t.Context(), box))
	put := func(d broker.Driver, i int) {
		check.OK(t, d.PutLetter(t.Context(), box, broker.Record{Headers: map[string]string{broker.SerialHeader: serialOf(i)}, Body: []byte(strconv.Itoa(i))}))
	}
	list := func(ctx context.Context, d broker.Driver) (numbers []int) {
		check.OK(t, d.Letters(ctx, box, func(r broker.Record) { numbers = append(numbers, check.Must(strconv.Atoi(string(r.Body)))) }))
		return slices.Compact(slices.Sorted(slices.Values(numbers)))
	}
	for i := range 100 {
		put(drivers[0], i)
	}
	var work sync.WaitGroup
	for i, d := range drivers {
		work.Go(func() {
			next := drivers[(i+1)%nodes]
			check.True(t, slices.Contains(list(t.Context(), next), i), "a record is missing")
			put(d, 100+i)
			check.OK(t, d.DeleteLetters(t.Context(), box, []string{serialOf(i)}))
			seen := list(t.Context(), next)
			check.True(t, slices.Contains(seen, 100+i) && !slices.Contains(seen, i), "node %d saw %v", i+1, seen)
		})
	}
	work.Wait()
	check.Equal(t, list(t.Context(), s.driver(t)), between(nodes, 100+nodes))

	// A reader that has stopped with the lock holds up none of them.
	check.Await(t, "the lock", func() bool {
		_, err := s.channel(t).QueueDeclare(box+"::lock", false, false, true, false, amqp.Table{"x-queue-type": "classic"})
		return err == nil
	})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	put(drivers[0], 100+nodes)
	began := time.Now()
	for _, d := range drivers {
		check.Equal(t, list(ctx, d), between(nodes, 101+nodes))
	}
	t.Logf("a read takes %v", time.Since(began)/nodes)
}

// rosterRenewsItsRecords checks that an old record does not pin the queue's log.
func (s *server) rosterRenewsItsRecords(t *testing.T) {
	const box = "worn.roster"
	d, ch := s.driver(t), s.channel(t)
	check.OK(t, d.DeclareLetters(t.Context(), box))
	s.fill(t, box, 1, letter)
	get := func() (m amqp.Delivery) {
		check.Await(t, "the record", func() (ok bool) {
			var err error
			m, ok, err = ch.Get(box, false)
			check.OK(t, err)
			return ok
		})
		return m
	}
	for range 100 {
		check.OK(t, get().Nack(false, true))
	}
	read := 0
	check.OK(t, d.Letters(t.Context(), box, func(broker.Record) { read++ }))
	m := get()
	earlier, _ := m.Headers["x-delivery-count"].(int64)
	check.True(t, read == 1 && earlier < 5 && m.MessageCount == 0 && m.Headers[broker.SerialHeader] == serialOf(0), "it read %d, and left %+v", read, m)
}

// rosterEntryOfAWriterThatDied has an entry in the box that was never announced. A build
// that starts finds its types recorded by that, so the running nodes must get it too.
func (s *server) rosterEntryOfAWriterThatDied(t *testing.T) {
	const box = "unannounced.roster"
	count := func(d broker.Driver) (n int) {
		check.OK(t, d.Letters(t.Context(), box, func(broker.Record) { n++ }))
		return n
	}
	running := s.driver(t)
	check.OK(t, running.DeclareLetters(t.Context(), box))
	check.Equal(t, count(running), 0)
	s.fill(t, box, 1, letter)
	check.Equal(t, count(s.driver(t)), 1)
	check.Equal(t, count(running), 1)
}

//go:build unix

package mqtt_test

import (
	"context"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/mqtt"
)

func driver(t *testing.T, config mqtt.Config) broker.Driver {
	d := check.Must(mqtt.NewDriver(t.Context(), config))
	t.Cleanup(func() { _ = d.Close() })
	return d
}

func consume(t *testing.T, d broker.Driver, q broker.Queue) broker.Session {
	check.OK(t, d.Declare(t.Context(), q))
	return check.Must(d.Consume(t.Context(), q, broker.Consumption{Node: "n", Prefetch: 256, MaxHeld: 10_000, Deadline: time.Hour, Lose: func(func(any) bool) {}}))
}

func send(t *testing.T, d broker.Driver, topic, body string) {
	check.OK(t, d.Send(t.Context(), broker.Outgoing{To: broker.Queue{Topic: topic}, Record: broker.Record{Body: []byte(body)}}))
}

// receive returns the numbers that so many messages begin with, and their tokens.
func receive(t *testing.T, session broker.Session, count int) (numbers []int, tokens []any) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for len(numbers) < count {
		batch, err := session.Receive(ctx, min(count-len(numbers), 256))
		check.OK(t, err)
		for _, d := range batch {
			number, _, _ := strings.Cut(string(d.Body[:min(len(d.Body), 10)]), " ")
			numbers, tokens = append(numbers, check.Must(strconv.Atoi(number))), append(tokens, d.Token)
		}
	}
	return numbers, tokens
}

func bothKinds(t *testing.T, run func(*testing.T, broker.Queue)) {
	t.Parallel()
	t.Run("any", func(t *testing.T) { run(t, broker.Queue{Topic: "t", Name: "q"}) })
	t.Run("ordered", func(t *testing.T) { run(t, broker.Queue{Topic: "t", Name: "q", Ordered: true}) })
}

func TestHoldsThousands(t *testing.T) {
	bothKinds(t, func(t *testing.T, q broker.Queue) {
		config := start(t).config
		config.SkipSave, config.AcceptLoss = true, true
		d := driver(t, config)
		first := consume(t, d, q)
		for i := range 2500 {
			send(t, d, "t", strconv.Itoa(i))
		}
		numbers, tokens := receive(t, first, 2500)
		check.Equal(t, numbers, upTo(2500))
		check.OK(t, first.Ack(t.Context(), tokens[500:2400]))
		check.OK(t, first.Close(t.Context(), nil))

		second := consume(t, d, q)
		numbers, _ = receive(t, second, 600)
		check.Equal(t, numbers, slices.Delete(upTo(2500), 500, 2400))
		check.OK(t, second.Close(t.Context(), nil))
	})
}

func TestASlowMessageHoldsUpNoOthers(t *testing.T) {
	t.Parallel()
	s, got := start(t), new(check.Log[int])
	s.config.Window = 1
	sys := node(t, s.config)
	check.Must(actors.Subscribe(sys.System, "log", func(ctx context.Context, n int) error {
		if got.Add(n); n == 0 {
			<-ctx.Done()
		}
		return ctx.Err()
	}, actors.WithMailbox(mailbox.Concurrent(2)), actors.Prefetch(2)))
	publish(t, sys, 0, 50)
	gets(t, got, 50)
}

// Mosquitto gives a packet ID out again after 65,535 others, even if it is still in use.
func TestAHeldMessageOutlivesItsPacketID(t *testing.T) {
	t.Parallel()
	s, q := start(t), broker.Queue{Topic: "t", Name: "q", Ordered: true}
	d := driver(t, s.config)
	check.OK(t, d.Declare(t.Context(), q))
	check.OK(t, mqtt.Multiply(t.Context(), d, q, "many"))
	session := consume(t, d, q)
	send(t, d, "t", "1")
	receive(t, session, 1)
	for range 65 {
		send(t, d, "many"+strings.Repeat("/x", 10), "2")
		_, tokens := receive(t, session, 1024)
		check.OK(t, session.Ack(t.Context(), tokens))
	}
	check.OK(t, session.Close(t.Context(), nil))
	session = consume(t, d, q)
	numbers, _ := receive(t, session, 1)
	check.Equal(t, numbers, []int{1})
	check.OK(t, session.Close(t.Context(), nil))
}

// metered counts the bytes that it reads.
type metered struct {
	net.Conn
	total *atomic.Int64
}

func (m metered) Read(p []byte) (int, error) {
	n, err := m.Conn.Read(p)
	m.total.Add(int64(n))
	return n, err
}

func TestReadsFewLargeMessagesAhead(t *testing.T) {
	bothKinds(t, func(t *testing.T, q broker.Queue) {
		const count, size = 200, 256 << 10
		s, padding := start(t), strings.Repeat(" ", size)
		var mu sync.Mutex
		var totals []*atomic.Int64
		s.config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			mu.Lock()
			defer mu.Unlock()
			totals = append(totals, new(atomic.Int64))
			return metered{conn, totals[len(totals)-1]}, err
		}
		d := driver(t, s.config)
		check.OK(t, d.Declare(t.Context(), q))
		for i := range count {
			send(t, d, "t", strconv.Itoa(i)+padding)
		}
		session := consume(t, d, q)
		numbers, _ := receive(t, session, 1)
		// The consumer's connection is the one that has read least, of those that carry the messages.
		least := func() (least int64) {
			mu.Lock()
			defer mu.Unlock()
			for _, total := range totals {
				if n := total.Load(); n > size && (least == 0 || n < least) {
					least = n
				}
			}
			return least
		}
		check.Await(t, "it to read ahead", func() bool { return least() > 15<<20 })
		time.Sleep(time.Second)
		check.True(t, least() < 24<<20, "it has read %d MiB", least()>>20)
		check.OK(t, session.Keep(t.Context(), nil))
		more, _ := receive(t, session, count-1)
		check.Equal(t, append(numbers, more...), upTo(count))
		check.OK(t, session.Close(t.Context(), nil))
	})
}

func TestAnIdleNodeGetsPartOfABacklog(t *testing.T) {
	t.Parallel()
	s := start(t)
	busy := node(t, s.config)
	ref := check.Must(actors.Subscribe(busy.System, "log", func(context.Context, int) error { return nil }, actors.Paused(), actors.Prefetch(2)))
	publish(t, busy, 0, 20)
	check.Await(t, "the first two", func() bool { return ref.Stats().Pending == 2 })
	gets(t, record(t, node(t, s.config)), 18)
}

func TestAMessageTooLargeToPassOnIsHandled(t *testing.T) {
	t.Parallel()
	s := start(t, "max_packet_size 20000")
	sys := node(t, s.config)
	got := record(t, sys)
	s.publish(t, "numbers", broker.Record{Body: []byte("1" + strings.Repeat(" ", 19_980))})
	publish(t, sys, 0, 1)
	gets(t, got, 2)
}

func TestToAnUnknownNodeFailsWhileAllIsOverheard(t *testing.T) {
	t.Parallel()
	s := start(t)
	sys := node(t, s.config)
	s.listen(t, "#")
	check.Is(t, actors.Send(t.Context(), sys.System, 1, actors.To("nobody")), actors.ErrUnknownNode)
}

func TestAgeCountsTheWaitInTheConsumer(t *testing.T) {
	t.Parallel()
	d, q := driver(t, start(t).config), broker.Queue{Topic: "t", Name: "q", Ordered: true}
	session := consume(t, d, q)
	for range 2 {
		check.OK(t, d.Send(t.Context(), broker.Outgoing{To: q, TTL: time.Second, Record: broker.Record{Body: []byte("1")}}))
	}
	receive(t, session, 1)
	time.Sleep(2 * time.Second)
	age := check.Must(session.Receive(t.Context(), 1))[0].Age
	check.True(t, age > time.Second, "its age is %v", age)
	check.OK(t, session.Close(t.Context(), nil))
}

// Each node reads what another has just written or deleted, with no further connection.
func TestRosterOfTwentyNodes(t *testing.T) {
	t.Parallel()
	const box, nodes = "mailroom.roster", 20
	s := start(t, saving)
	var dials atomic.Int64
	s.config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	drivers := make([]broker.Driver, nodes)
	for i := range drivers {
		drivers[i] = driver(t, s.config)
	}
	put := func(d broker.Driver, i int) {
		serial := strconv.Itoa(i)
		check.OK(t, d.PutLetter(t.Context(), box, broker.Record{Headers: map[string]string{broker.SerialHeader: serial}, Body: []byte(serial)}))
	}
	list := func(d broker.Driver) (numbers []int, err error) {
		err = d.Letters(t.Context(), box, func(r broker.Record) { numbers = append(numbers, check.Must(strconv.Atoi(string(r.Body)))) })
		return slices.Sorted(slices.Values(numbers)), err
	}
	for i := range 100 {
		put(drivers[0], i)
	}
	var work sync.WaitGroup
	for i, d := range drivers {
		work.Go(func() {
			next := drivers[(i+1)%nodes]
			check.True(t, slices.Contains(check.Must(list(next)), i), "a record is missing")
			put(d, 100+i)
			check.OK(t, d.DeleteLetters(t.Context(), box, []string{strconv.Itoa(i)}))
			seen := check.Must(list(next))
			check.True(t, slices.Contains(seen, 100+i) && !slices.Contains(seen, i), "node %d saw %v", i+1, seen)
		})
	}
	work.Wait()
	began := time.Now()
	for _, d := range drivers {
		check.Equal(t, check.Must(list(d)), upTo(100 + nodes)[nodes:])
	}
	t.Logf("a read takes %v", time.Since(began)/nodes)
	check.Equal(t, dials.Load(), 2*nodes)

	s.Kill()
	s.Resume()
	check.Await(t, "the roster after a restart", func() bool {
		numbers, err := list(drivers[0])
		return err == nil && len(numbers) == 100
	})
}

// A message cannot be acknowledged before an older one with its packet ID, so it stays in the window.
func TestStuckMessagesDoNotUseUpTheWindow(t *testing.T) {
	bothKinds(t, func(t *testing.T, q broker.Queue) {
		const stuck = 20
		s := start(t)
		s.config.Window, s.config.SkipSave, s.config.AcceptLoss = 1, true, true
		d := driver(t, s.config)
		check.OK(t, d.Declare(t.Context(), q))
		check.OK(t, mqtt.Multiply(t.Context(), d, q, "many"))
		session := check.Must(d.Consume(t.Context(), q, broker.Consumption{Node: "n", MaxHeld: stuck + 9, Deadline: time.Hour, Lose: func(func(any) bool) {}}))
		for i := range stuck {
			send(t, d, "t", strconv.Itoa(i))
		}
		_, held := receive(t, session, stuck)
		for range 65 {
			send(t, d, "many"+strings.Repeat("/x", 10), "99")
			for range 1024 / 8 {
				_, tokens := receive(t, session, 8)
				check.OK(t, session.Ack(t.Context(), tokens))
			}
		}
		send(t, d, "t", strconv.Itoa(stuck))
		receive(t, session, 1)
		check.OK(t, session.Ack(t.Context(), held[:5]))
		check.OK(t, session.Close(t.Context(), nil))

		// The next consumer gets just those that are unsettled, and nothing is kept of them afterwards.
		session = consume(t, d, q)
		numbers, tokens := receive(t, session, stuck+1-5)
		if !q.Ordered {
			slices.Sort(numbers)
		}
		check.Equal(t, numbers, upTo(stuck + 1)[5:])
		check.OK(t, session.Ack(t.Context(), tokens))
		check.OK(t, session.Close(t.Context(), nil))
		left := s.listen(t, "_mailroom/stuck/#")
		s.publish(t, "_mailroom/stuck/end", broker.Record{})
		check.Await(t, "the end", func() bool { return left.Len() > 0 })
		check.Equal(t, left.All()[0].Topic, "_mailroom/stuck/end")
	})
}

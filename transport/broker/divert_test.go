//go:build unix

package broker_test

import (
	"context"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	natsd "github.com/nats-io/nats-server/v2/server"
	natsgo "github.com/nats-io/nats.go"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/roster"
	"github.com/mailroom/mailroom/transport/nats"
)

// keyCount is how many keys the numbers from 0 share. Each negative number is a key of its own.
const keyCount = 100

func keyOfSale[S sale](s S) string {
	return strconv.FormatInt(min(s.amount(), s.amount()%keyCount), 10)
}

// tillOfKeys is a build whose types have keys. Only a new one has refunds.
func (s *server) tillOfKeys(isNew bool, opts ...broker.Option) till {
	n := till{newSystem(s.t), s.t, s.open(opts...)}
	check.OK(s.t, actors.Register[order](n.System, "order", actors.Via(n.bus), actors.Topic("sales"), actors.Key(keyOfSale[order])))
	if isNew {
		check.OK(s.t, actors.Register[refund](n.System, "refund", actors.Via(n.bus), actors.Topic("sales"), actors.Key(keyOfSale[refund])))
	}
	return n
}

// rollBackKeys is rollBack for those builds.
func (s *server) rollBackKeys() till {
	next := s.tillOfKeys(true)
	listen[sale](next.System, "audit")
	check.OK(s.t, next.Close())
	return s.tillOfKeys(true)
}

func publishEach[S order | refund](n till, from, to int64) {
	var sales []S
	for i := from; i < to; i++ {
		sales = append(sales, S{i})
	}
	check.Must(actors.PublishAll(n.t.Context(), n.System, sales))
}

// ledger is the numbers that the subscription "audit" has got, each once. It fails the test if one comes before the last of its key.
type ledger struct {
	check.Log[int64]
	t    *testing.T
	seen sync.Map
}

func newLedger(t *testing.T, n till) *ledger { return (&ledger{t: t}).on(n) }

// on subscribes a node. An old build and a new one need the same ledger: once a key's refunds have run, either may run its order.
func (l *ledger) on(n till) *ledger {
	check.Must(actors.Subscribe(n.System, "audit", func(_ context.Context, e sale) error {
		i := e.amount()
		if _, isInTurn := l.seen.Load(i - keyCount); i >= keyCount && !isInTurn {
			l.t.Errorf("%d overtook %d", i, i-keyCount)
		}
		if _, isRepeat := l.seen.LoadOrStore(i, nil); !isRepeat {
			l.Add(i)
		}
		return nil
	}))
	return l
}

func (l *ledger) reaches(count int) {
	l.t.Helper()
	check.Await(l.t, fmt.Sprint(count, " messages"), func() bool { return l.Len() >= count })
}

// diversions returns how many the roster has.
func (s *server) diversions() int {
	client := s.client()
	defer client.Close()
	return strings.Count(fmt.Sprint(check.Must(client.XRange(s.t.Context(), "mailroom.roster", "-", "+").Result())), diversion)
}

// leaveDiversions writes some for one key of "audit", as a node would that died before it copied anything.
func (s *server) leaveDiversions(count int, key string, lasts time.Duration) {
	hashes := base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint64(nil, roster.Lane{Key: key}.Hash()))
	entry := fmt.Sprintf(`{"diversion":{"topic":"sales","name":"audit","hashes":%q,"lasts":%d}}`, hashes, lasts)
	pipe := s.client().Pipeline()
	for i := range count {
		pipe.Do(s.t.Context(), "XADD", "mailroom.roster", "*", broker.SerialHeader, fmt.Sprint("z-", key, "-", i), "data", entry)
	}
	check.Must(pipe.Exec(s.t.Context()))
}

func TestABacklogWithKeysDoesNotStopTheOtherKeys(t *testing.T) {
	t.Parallel()
	const count = 10_100 // more than a consumer holds
	s := startServer(t)
	shop := s.rollBackKeys()
	shop.publishRefunds(count)
	publishEach[order](shop, count, count+keyCount)
	publishEach[order](shop, -1, 0)
	got := newLedger(t, s.tillOfKeys(false))
	got.reaches(1)
	check.Equal(t, got.All(), []int64{-1})

	got.on(s.tillOfKeys(true)).reaches(1 + count + keyCount)
	check.Await(t, "the roster to forget the keys", func() bool { return s.diversions() == 0 })
}

// divertRefunds returns once an old build has moved some, and stopped.
func (s *server) divertRefunds() (shop till) {
	shop, old := s.rollBackKeys(), s.tillOfKeys(false)
	listen[sale](old.System, "audit")
	shop.publishRefunds(1000)
	check.Await(s.t, "the move", func() bool { return old.says("1000 of type") && !old.says(`topic "sales"`) })
	client := s.client()
	check.Await(s.t, "its copies", func() bool {
		topics := check.Must(client.Keys(s.t.Context(), "mailroom.waiting.*").Result())
		return len(topics) > 0 && client.XLen(s.t.Context(), topics[0]).Val() >= 1000
	})
	check.OK(s.t, old.Close())
	return shop
}

func TestAStuckKeyHoldsUpNoneThatWasMovedWithIt(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop := s.divertRefunds()
	var got check.Log[int64]
	check.Must(actors.Subscribe(s.tillOfKeys(true).System, "audit", func(_ context.Context, e sale) error {
		if e.amount() == 0 {
			return supervisor.RetryAfter(errors.New("stuck"), time.Hour)
		}
		got.Add(e.amount())
		return nil
	}, actors.WithMailbox(mailbox.OrderedBy(keyOfSale[sale]), mailbox.Concurrent(4))))
	publishEach[order](shop, 1000, 1002)
	check.Await(t, "the other key's order", func() bool { return slices.Contains(got.All(), 1001) })
	check.True(t, !slices.Contains(got.All(), 1000), "an order overtook the stuck refund")
}

// gift is a type of a still newer build.
type gift struct{ N int64 }

func (g gift) amount() int64 { return g.N }

func (n till) withGifts() till {
	check.OK(n.t, actors.Register[gift](n.System, "gift", actors.Via(n.bus), actors.Topic("sales"), actors.Key(keyOfSale[gift])))
	return n
}

// divertWithAGift has an old build move a gift with key 99 together with refunds, each with a key of its own.
func (s *server) divertWithAGift() (shop till) {
	next := s.tillOfKeys(true).withGifts()
	listen[sale](next.System, "audit")
	check.OK(s.t, next.Close())
	shop, old := s.tillOfKeys(true).withGifts(), s.tillOfKeys(false)
	check.OK(s.t, actors.Publish(s.t.Context(), shop.System, gift{99}))
	publishEach[refund](shop, -999, 0)
	listen[sale](old.System, "audit")
	check.Await(s.t, "the move", func() bool { return old.says("999 of type") && !old.says(`topic "sales"`) })
	check.OK(s.t, old.Close())
	return shop
}

func TestAKeyDoesNotWaitForATypeThatWasOnlyMovedWithIt(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop := s.divertWithAGift()
	publishEach[order](shop, 199, 200)
	shop.publish("order", order{-1})
	ids := listen[sale](s.tillOfKeys(true).System, "audit")
	check.Await(t, "the order of a key that has no gift", func() bool { return slices.Contains(ids.All(), "order") })
	check.Equal(t, ids.Len(), 1000)

	newLedger(t, s.tillOfKeys(true).withGifts()).reaches(1)
	check.Await(t, "the roster to forget the keys", func() bool { return s.diversions() == 0 })
}

func TestADiversionWithNoFenceIsEndedThoughAnOlderOneStays(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop := s.divertWithAGift()
	s.leaveDiversions(1, "7", time.Millisecond)
	shop.publish("order", order{7})
	gets(t, listen[sale](s.tillOfKeys(false).System, "audit"), "order")
}

func TestAKeyIsNotMovedAheadOfItsRunningMessage(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop, old := s.rollBackKeys(), s.tillOfKeys(false)
	check.Must(actors.Subscribe(old.System, "audit", func(context.Context, sale) error { return supervisor.RetryAfter(errors.New("busy"), time.Hour) }))
	publishEach[order](shop, 0, 1)
	publishEach[refund](shop, 1, 1100)
	check.Await(t, "a move", func() bool { return old.says("mailroom.waiting.") })
	newLedger(t, s.tillOfKeys(true)).reaches(1100)
}

func TestADiversionWithNoFenceIsEnded(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	s.divertRefunds()
	s.leaveDiversions(1, "-1", time.Millisecond)
	newLedger(t, s.tillOfKeys(true)).reaches(1000)
	check.Await(t, "the roster to forget the keys", func() bool { return s.diversions() == 0 })
}

func TestSendersAreRefusedBeforeTheRosterIsFullOfKeys(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop := s.rollBackKeys()
	old := s.tillOfKeys(false)
	listen[sale](old.System, "audit")
	s.leaveDiversions(500, "7", time.Hour)
	var err error
	check.Await(t, "a refusal", func() bool { err = actors.Publish(t.Context(), shop.System, refund{1}); return err != nil })
	check.Is(t, err, actors.ErrMailboxFull)
	check.Says(t, err, `"audit"`, `"refund"`, "RetireType")
	check.Is(t, actors.Publish(t.Context(), shop.System, order{7}), actors.ErrMailboxFull)
	check.OK(t, actors.Publish(t.Context(), shop.System, order{8}))

	check.OK(t, shop.bus.RetireType(t.Context(), "audit", "refund"))
	check.OK(t, actors.Publish(t.Context(), shop.System, order{7}))
	check.OK(t, old.Close())
	check.OK(t, shop.bus.DeleteSubscription(t.Context(), "audit"))
	check.Equal(t, s.diversions(), 0)
}

// This has NATS, whose limit is small enough to reach.
func TestMessagesTooLargeToMoveDoNotStopTheQueue(t *testing.T) {
	t.Parallel()
	const count = 66 // more than 64 MiB
	d := check.Must(natsd.NewServer(&natsd.Options{Host: "127.0.0.1", Port: natsd.RANDOM_PORT, JetStream: true, StoreDir: t.TempDir(), NoSigs: true, NoLog: true}))
	d.Start()
	t.Cleanup(func() { d.Shutdown(); d.WaitForShutdown() })
	check.True(t, d.ReadyForConnections(time.Minute), "the server did not start")
	build := func() till {
		n := till{newSystem(t), t, check.Must(nats.Open(t.Context(), nats.Config{URL: d.ClientURL(), AcceptLoss: []string{"*"}}, broker.AckDeadline(3*time.Second)))}
		check.OK(t, actors.Register[order](n.System, "order", actors.Via(n.bus), actors.Topic("sales")))
		return n
	}
	next := build().withRefunds()
	listen[sale](next.System, "audit")
	check.OK(t, next.Close())

	old, conn := build(), check.Must(natsgo.Connect(d.ClientURL()))
	defer conn.Close()
	ids := listen[sale](old.System, "audit")
	body := []byte(`{"N":1,"Scan":"` + strings.Repeat("x", 1<<20-200) + `"}`)
	for range count {
		check.Must(conn.RequestMsg(&natsgo.Msg{Subject: "sales", Header: natsgo.Header{"MessageType": {"refund"}}, Data: body}, time.Minute))
	}
	check.Await(t, "a full consumer, or room", func() bool { return old.says("whole queue") || old.letters() > 0 })
	old.publish("order", order{})
	gets(t, ids, "order")
	letters := check.Must(old.DeadLetters().List(t.Context(), actors.Filter{Limit: 1}))
	check.Says(t, letters[0].Err, "too large", "replay")
	check.Equal(t, len(letters[0].Payload.Body), len(body))
}

// SQS makes such a letter before its retention ends.
func TestADriversLetterFromASideQueueShowsItsMessage(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop, client := s.divertRefunds(), s.client()
	topic := check.Must(client.Keys(t.Context(), "mailroom.waiting.*").Result())[0]
	copied := check.Must(client.XRangeN(t.Context(), topic, "-", "+", 1).Result())[0]
	d := broker.Delivery{Record: broker.Record{ContentType: "application/" + aCopy, Body: fmt.Append(nil, copied.Values["data"])}}
	letter := broker.LetterFor(broker.Queue{Topic: topic, Name: "audit", Ordered: true, Sole: true}, "node", d, "0", "too old")
	fields := []string{"data", string(letter.Body)}
	for name, value := range letter.Headers {
		fields = append(fields, name, value)
	}
	s.add("mailroom.dead", fields...)
	check.OK(t, client.XDel(t.Context(), topic, copied.ID).Err())

	l := check.Must(shop.DeadLetters().List(t.Context(), actors.Filter{}))[0]
	r, isRefund := l.Message.(refund)
	check.True(t, isRefund && l.Key == keyOfSale(r), "the letter has a %T with key %q", l.Message, l.Key)
	check.Equal(t, check.Must(shop.DeadLetters().Replay(t.Context(), actors.Filter{})), 1)
	ids := listen[sale](s.tillOfKeys(true).System, "audit")
	check.Await(t, "the replay", func() bool { return slices.Contains(ids.All(), l.ID) })
}

func TestATypeThatReturnsDoesNotWaitBehindOneThatHasNot(t *testing.T) {
	t.Parallel()
	const count = 66 // of 1 MiB, which is more than a consumer holds
	s := startServer(t)
	next := s.tillOfKeys(true).withScans()
	listen[sale](next.System, "audit")
	check.OK(t, next.Close())
	shop, old := s.tillOfKeys(true).withScans(), s.tillOfKeys(false)
	scans := make([]scan, count)
	for i := range scans {
		scans[i] = scan{int64(i) * keyCount, strings.Repeat("x", 1<<20)}
	}
	check.Must(actors.PublishAll(t.Context(), shop.System, scans))
	listen[sale](old.System, "audit")
	client := s.client()
	hasMoved := func() bool { return check.Must(client.XLen(t.Context(), "sales").Result()) < 4 }
	check.Await(t, "the move of the scans", hasMoved)
	publishEach[refund](shop, -1000, 0)
	publishEach[order](shop, count*keyCount, count*keyCount+1) // behind the scans in their key
	check.Await(t, "the move of the refunds", hasMoved)
	check.OK(t, old.Close())

	partial := s.tillOfKeys(true)
	refunds := newLedger(t, partial)
	refunds.reaches(1000)
	publishEach[order](shop, 1, 2)
	refunds.reaches(1001)
	check.OK(t, partial.Close())

	newLedger(t, s.tillOfKeys(true).withScans()).reaches(count + 1)
	check.Await(t, "the roster to forget the keys", func() bool { return s.diversions() == 0 })
	check.Equal(t, refunds.Len(), 1001)
}

// scan is a large type of a still newer build.
type scan struct {
	N     int64
	Pages string
}

func (s scan) amount() int64 { return s.N }

// scanCodec is much quicker than JSON under the race detector.
type scanCodec struct{}

func (scanCodec) ContentType() string      { return "application/octet-stream" }
func (scanCodec) Check(reflect.Type) error { return nil }

func (scanCodec) Marshal(value any) ([]byte, error) {
	s := value.(scan)
	return append(binary.BigEndian.AppendUint64(nil, uint64(s.N)), s.Pages...), nil
}

func (scanCodec) Unmarshal(data []byte, pointer any) error {
	*pointer.(*scan) = scan{int64(binary.BigEndian.Uint64(data)), string(data[8:])}
	return nil
}

func (n till) withScans() till {
	check.OK(n.t, actors.Register[scan](n.System, "scan", actors.Via(n.bus), actors.Topic("sales"), actors.Key(keyOfSale[scan]), actors.WithCodec(scanCodec{})))
	return n
}

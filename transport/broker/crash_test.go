//go:build unix

package broker_test

import (
	"bytes"
	"context"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
)

// tripwire cuts a node off as it is about to write the last of some texts, having written the others in their order.
type tripwire struct {
	servertest.Wire
	mu    sync.Mutex
	texts []string
}

type watchedConn struct {
	net.Conn
	wire *tripwire
}

func (w *tripwire) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := w.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return watchedConn{conn, w}, nil
}

func (w *tripwire) hasTripped() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.texts) == 0
}

func (c watchedConn) Write(p []byte) (int, error) {
	w := c.wire
	w.mu.Lock()
	if len(w.texts) > 0 && bytes.Contains(p, []byte(w.texts[0])) {
		if w.texts = w.texts[1:]; len(w.texts) == 0 {
			w.Cut()
		}
	}
	w.mu.Unlock()
	return c.Conn.Write(p)
}

// dyingAt returns the server as a node sees it that dies at that point.
func (s *server) dyingAt(texts ...string) (*server, *tripwire) {
	wire, options := &tripwire{texts: texts}, *s.options
	options.Dialer = wire.dial
	return &server{s.Process, s.t, &options}, wire
}

const (
	sideRecord = `{"record":{"topic":"mailroom.waiting.`
	diversion  = `{"diversion":`
	aCopy      = "vnd.mailroom.moved"
	anAck      = "xack"
	aDeletion  = "return redis.call('zrem', temporary" // of a queue
	aFence     = "vnd.mailroom.fence"
)

func TestACrashInAMoveLosesNothing(t *testing.T) {
	t.Parallel()
	const count = 1000
	for name, texts := range map[string][]string{
		"before the roster has the side queue": {sideRecord},
		"among the copies":                     {aCopy, aCopy, aCopy},
		"before the acknowledgement":           {aCopy, anAck},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startServer(t)
			shop := s.rollBack()
			doomed, wire := s.dyingAt(texts...)
			listen[sale](doomed.till().System, "audit")
			shop.publishRefunds(count)
			check.Await(t, "the crash", wire.hasTripped)

			var got check.Log[int64]
			check.Must(actors.Subscribe(s.till().withRefunds().System, "audit", func(_ context.Context, e sale) error { got.Add(e.amount()); return nil }))
			check.Await(t, "every refund", func() bool { return len(slices.Compact(slices.Sorted(slices.Values(got.All())))) == count })
			check.Equal(t, shop.letters(), 0)
		})
	}
}

func TestACrashInADiversionKeepsEachKeysOrder(t *testing.T) {
	t.Parallel()
	for name, texts := range map[string][]string{
		"before the roster has the side queue": {sideRecord},
		"before the roster has the keys":       {diversion},
		"before the first copy":                {aCopy},
		"among the copies":                     {aCopy, aCopy, aCopy},
		"before the acknowledgement":           {aCopy, anAck},
		"before the fence":                     {aFence},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startServer(t)
			shop := s.rollBackKeys()
			doomed, wire := s.dyingAt(texts...)
			listen[sale](doomed.tillOfKeys(false).System, "audit")
			shop.publishRefunds(1000)
			check.Await(t, "the crash", wire.hasTripped)
			publishEach[order](shop, 1000, 1000+keyCount)

			got := newLedger(t, s.tillOfKeys(false))
			check.OK(t, actors.Publish(t.Context(), shop.System, order{-1}))
			got.reaches(1)
			check.Equal(t, got.Len(), 1) // the other orders are behind refunds
			got.on(s.tillOfKeys(true)).reaches(1 + 1000 + keyCount)
			check.Equal(t, shop.letters(), 0)
		})
	}
}

func TestCopiesThatWereNeverConfirmedKeepTheirKeysOrder(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	shop := s.rollBackKeys()
	old := s.tapped(func(request string) fault {
		return when(strings.Contains(request, aCopy), answerLost)
	}).tillOfKeys(false, broker.SendLimit(time.Second))
	listen[sale](old.System, "audit")
	shop.publishRefunds(1000)
	check.Await(t, "a move that fails", func() bool { return old.says("cannot be moved aside") })
	check.OK(t, old.Close())

	var isMended atomic.Bool
	publishEach[order](shop, -1, 0)
	next := newLedger(t, s.tapped(func(request string) fault {
		return when(!isMended.Load() && strings.Contains(request, "mailroom.waiting.") && !strings.Contains(request, "mailroom.roster"), requestLost)
	}).tillOfKeys(true))
	next.reaches(1)
	check.Equal(t, next.All()[0], -1) // no refund runs from the main queue while its copy may run from the side queue
	isMended.Store(true)
	next.reaches(1001)
}

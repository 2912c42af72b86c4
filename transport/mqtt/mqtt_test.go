//go:build unix

package mqtt_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"log/slog"
	"net"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/paho"
	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/mqtt"
	"github.com/mailroom/mailroom/transport/transporttest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	transporttest.Run(t, start(t).subject())
}

func TestRestarts(t *testing.T) {
	s := start(t, saving)
	transporttest.RunRestarts(t, s.subject(), s.Kill, s.Resume)
}

func TestDocs(t *testing.T) {
	bus := check.Must(mqtt.Open(t.Context(), start(t).config))
	defer bus.Close()
	servertest.CheckDocs(t, "MQTT", bus.Features())
}

// The conformance suite dials for itself. A plain TCP connection is written to without a lock.
func TestConcurrentPublishesOnAPlainConnection(t *testing.T) {
	t.Parallel()
	type note struct{ N int }
	bus := check.Must(mqtt.Open(t.Context(), start(t).config))
	defer bus.Close()
	sys := check.Must(actors.NewSystem())
	defer sys.Close()
	check.OK(t, actors.Register[note](sys, "note", actors.Via(bus)))
	const n = 200
	got := make(chan int, n)
	check.Must(actors.Subscribe(sys, "s", func(_ context.Context, m note) error { got <- m.N; return nil }))
	var senders sync.WaitGroup
	for i := range n {
		senders.Go(func() { check.Equal(t, actors.Publish(t.Context(), sys, note{i}), nil) })
	}
	senders.Wait()
	for seen, limit := map[int]bool{}, time.After(time.Minute); len(seen) < n; {
		select {
		case i := <-got:
			seen[i] = true
		case <-limit:
			t.Fatalf("%d of %d arrived", len(seen), n)
		}
	}
}

func TestRefusals(t *testing.T) {
	t.Parallel()
	s := start(t)
	closed := servertest.Address(servertest.Port(t))
	for _, c := range []struct {
		config mqtt.Config
		want   error
		says   string
	}{
		{mqtt.Config{}, actors.ErrInvalid, "give a URL"},
		{mqtt.Config{URL: "mqtt://app:" + password + "%zz@" + s.address}, actors.ErrInvalid, "give a URL"},
		{mqtt.Config{URL: "mqtt://127.0.0.1:1/" + password + "@" + s.address}, actors.ErrInvalid, "give a URL"},
		{mqtt.Config{URL: "app:" + password + "@" + s.address}, actors.ErrInvalid, "give a URL"},
		{mqtt.Config{URL: s.config.URL, Password: password, TLS: new(tls.Config)}, actors.ErrInvalid, "mqtts"},
		{mqtt.Config{URL: s.config.URL, Window: -1}, actors.ErrInvalid, "Window"},
		{mqtt.Config{URL: s.config.URL, Password: password}, actors.ErrInvalid, `"autosave_interval 1" and set Config.SavesAlways, or set Config.AcceptLoss`},
		{mqtt.Config{URL: s.config.URL, SavesAlways: true, SkipSave: true}, actors.ErrInvalid, "set Config.AcceptLoss too"},
		{mqtt.Config{URL: "mqtt://app:wrong-" + password + "@" + s.address, SavesAlways: true}, broker.ErrUnavailable, "Not authorized"},
		{mqtt.Config{URL: "mqtt://app:" + password + "@" + closed, AcceptLoss: true}, broker.ErrUnavailable, "refused"},
	} {
		_, err := mqtt.Open(t.Context(), c.config)
		check.Is(t, err, c.want)
		check.Says(t, err, c.says)
		check.True(t, !strings.Contains(err.Error(), password), "the password is in %v", err)
	}
	check.OK(t, check.Must(mqtt.Open(t.Context(), mqtt.Config{URL: "mqtt://app:" + password + "@" + s.address, SavesAlways: true})).Close())
	check.Is(t, check.Err(mqtt.Open(t.Context(), start(t, "retain_available false").config)), errors.ErrUnsupported)
}

func TestTLS(t *testing.T) {
	t.Parallel()
	web := httptest.NewTLSServer(nil) // for its certificate
	web.Close()
	file, roots := filepath.Join(t.TempDir(), "server.pem"), x509.NewCertPool()
	roots.AddCert(web.Certificate())
	check.OK(t, os.WriteFile(file, slices.Concat(
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: web.Certificate().Raw}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: check.Must(x509.MarshalPKCS8PrivateKey(web.TLS.Certificates[0].PrivateKey))}),
	), 0o600))
	config := start(t, "cafile "+file, "certfile "+file, "keyfile "+file).config
	config.URL = strings.Replace(config.URL, "mqtt:", "mqtts:", 1)
	check.Says(t, check.Err(mqtt.Open(t.Context(), config)), "certificate")
	config.TLS = &tls.Config{RootCAs: roots}
	sys := node(t, config)
	got := record(t, sys)
	publish(t, sys, 0, 50)
	gets(t, got, 50)
}

func TestServersLimits(t *testing.T) {
	t.Parallel()
	for _, setting := range []string{"max_packet_size 20000", "message_size_limit 20000"} {
		sys := node(t, start(t, setting).config)
		check.OK(t, actors.Register[string](sys.System, "text", actors.Via(sys.bus)))
		check.Is(t, actors.Publish(t.Context(), sys.System, strings.Repeat("x", 20_000)), actors.ErrTooLarge)
		check.OK(t, actors.Publish(t.Context(), sys.System, strings.Repeat("x", 10_000)))
	}
}

func TestRefusesAServerThatDropsMessages(t *testing.T) {
	t.Parallel()
	for _, settings := range [][]string{nil, {"max_queued_messages 10000"}, {"max_queued_messages 0", "max_queued_bytes 4000000"}} {
		config := startWith(t, settings...).config
		_, err := mqtt.Open(t.Context(), config)
		check.Is(t, err, actors.ErrInvalid)
		check.Says(t, err, "max_queued_messages 0", "max_queued_bytes 0", "persistence true", "autosave_on_changes true", "autosave_interval 1", "AcceptLoss")
		config.AcceptLoss = true
		check.OK(t, check.Must(mqtt.Open(t.Context(), config)).Close())
	}
}

// widening triples the window of a client that asks for 2, so that the server seems to overrun it.
type widening struct{ net.Conn }

func (w widening) Write(p []byte) (int, error) {
	const receiveMaximum = 0x21
	return w.Conn.Write(bytes.Replace(p, []byte{receiveMaximum, 0, 2}, []byte{receiveMaximum, 0, 6}, 1))
}

func TestRefusesAServerThatOverrunsAWindow(t *testing.T) {
	t.Parallel()
	config := start(t).config
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return widening{conn}, err
	}
	_, err := mqtt.Open(t.Context(), config)
	check.Is(t, err, errors.ErrUnsupported)
	check.Says(t, err, "2.0.20", "AcceptLoss")
}

func TestTheCheckOfLimitsLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	s := start(t, "sys_interval 1", "max_inflight_bytes 2000000") // which makes the server wait for acknowledgements
	began := time.Now()
	check.OK(t, check.Must(mqtt.Open(t.Context(), s.config)).Close())
	t.Logf("Open took %v", time.Since(began))
	received := s.listen(t, "$SYS/broker/publish/messages/received")
	latest := func(log *check.Log[*paho.Publish]) string {
		if all := log.All(); len(all) > 0 {
			return string(all[len(all)-1].Payload)
		}
		return "0"
	}
	check.Await(t, "new counts", func() bool { return check.Must(strconv.Atoi(latest(received))) > 11 })
	sessions := s.listen(t, "$SYS/broker/clients/total")
	check.Await(t, "only the two listeners' sessions", func() bool { return latest(sessions) == "2" })
}

func TestReportsDrops(t *testing.T) {
	t.Parallel()
	s := start(t, "max_queued_messages 5", "sys_interval 1")
	counts := s.listen(t, "$SYS/broker/publish/messages/dropped")
	check.Await(t, "the first count", func() bool { return counts.Len() > 0 })
	file := check.Must(os.Create(filepath.Join(t.TempDir(), "log")))
	defer file.Close()
	s.config.Logger = slog.New(slog.NewTextHandler(file, nil))
	a := node(t, s.config)
	record(t, a)
	a.stop()
	publish(t, node(t, s.config), 0, 20) // each is confirmed
	check.Await(t, "the report", func() bool {
		return strings.Contains(string(check.Must(os.ReadFile(file.Name()))), "has dropped messages")
	})
}

// Mosquitto does not save shared subscriptions.
func TestCollectsAfterARestartWithNoConsumer(t *testing.T) {
	t.Parallel()
	s := start(t, saving)
	a := node(t, s.config)
	record(t, a)
	a.stop()
	publish(t, node(t, s.config), 0, 5)
	s.Kill()
	s.Resume()
	b := node(t, s.config)
	publish(t, b, 5, 10)
	gets(t, record(t, b), 10)
}

// Mosquitto goes on giving a member its share while it is down.
func TestMembersLeaveNothingBehind(t *testing.T) {
	t.Parallel()
	s := start(t)
	s.config.Window = 1
	wire, doomed := new(servertest.Wire), s.config
	doomed.Dial = wire.DialContext
	leader, leaver, stayer := node(t, doomed), node(t, s.config), node(t, s.config)
	var refs []interface{ Stats() actors.Stats }
	for _, n := range []*system{leader, leaver} {
		refs = append(refs, check.Must(actors.Subscribe(n.System, "log", func(context.Context, int) error { return nil }, actors.Paused(), actors.Prefetch(2))))
	}
	got := record(t, stayer)
	publish(t, stayer, 0, 900) // a third is more than a sweep is sent at once
	check.Await(t, "their shares", func() bool { return refs[0].Stats().Pending == 2 && refs[1].Stats().Pending == 2 })
	wire.Cut()
	leaver.abandon()
	publish(t, stayer, 900, 950)
	gets(t, got, 950)

	entries := func() int { // a mark shows that all which are retained have come
		heard := s.listen(t, "_mailroom/queue/#")
		s.publish(t, "_mailroom/queue/mark", broker.Record{})
		check.Await(t, "the mark", func() bool {
			return slices.ContainsFunc(heard.All(), func(p *paho.Publish) bool { return p.Topic == "_mailroom/queue/mark" })
		})
		return len(slices.DeleteFunc(heard.All(), func(p *paho.Publish) bool { return !p.Retain }))
	}
	check.Await(t, "only the queue's and one member's entries", func() bool { return entries() == 2 })
	stayer.stop()
	check.OK(t, node(t, s.config).bus.DeleteSubscription(t.Context(), "log"))
	check.Equal(t, entries(), 0)
}

// muffled is a connection that can stop sending without closing, so that no will is published.
type muffled struct {
	net.Conn
	on *atomic.Bool
}

func (m muffled) Write(p []byte) (int, error) {
	if m.on.Load() {
		return len(p), nil
	}
	return m.Conn.Write(p)
}

func (m muffled) Close() error { return m.SetReadDeadline(time.Now()) }

func TestTakesOverFromASilentHolder(t *testing.T) {
	t.Parallel()
	s, key := start(t), actors.Key(func(int) string { return "k" })
	wire, on, config := new(servertest.Wire), new(atomic.Bool), s.config
	t.Cleanup(wire.Cut)
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		c, err := wire.DialContext(ctx, network, address)
		return muffled{c, on}, err
	}
	a, b := node(t, config, key), node(t, s.config, key)
	var started, cancelled atomic.Bool
	check.Must(actors.Subscribe(a.System, "log", func(ctx context.Context, _ int) error {
		started.Store(true)
		<-ctx.Done()
		cancelled.Store(true)
		return ctx.Err()
	}))
	got := record(t, b)
	publish(t, b, 0, 10)
	check.Await(t, "the holder", started.Load)
	check.Equal(t, got.Len(), 0)
	on.Store(true)
	check.Equal(t, gets(t, got, 10), upTo(10))
	check.Await(t, "its handler to be cancelled", cancelled.Load)
	wire.Cut()
}

func TestOrderOfABacklogWhileConsumersComeAndGo(t *testing.T) {
	t.Parallel()
	s, key := start(t), actors.Key(func(int) string { return "k" })
	s.config.Window = 1
	sender, first, got := node(t, s.config, key), node(t, s.config, key), new(check.Log[int])
	record(t, first)
	first.stop()
	publish(t, sender, 0, 300)
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() { publish(t, sender, 300, 600) })
	for range 8 {
		n, before := node(t, s.config, key), got.Len()
		check.Must(actors.Subscribe(n.System, "log", func(ctx context.Context, n int) error {
			if got.Add(n); got.Len() > before+10 {
				<-ctx.Done()
			}
			return ctx.Err()
		}, actors.Prefetch(5)))
		check.Await(t, "some work", func() bool { return got.Len() > before+10 })
		n.stopWithin(20 * time.Millisecond)
	}
	check.Must(actors.Subscribe(node(t, s.config, key).System, "log", func(_ context.Context, n int) error { got.Add(n); return nil }))
	next := 0
	for _, n := range gets(t, got, 600) {
		if n > next {
			t.Fatalf("%d came before %d", n, next)
		}
		next = max(next, n+1)
	}
}

// Mosquitto does not save for a message that it sends straight on.
func TestHeldMessagesOutliveTheServer(t *testing.T) {
	t.Parallel()
	s, key := start(t, saving), actors.Key(func(int) string { return "k" })
	a := node(t, s.config, key)
	ref := check.Must(actors.Subscribe(a.System, "log", func(context.Context, int) error { return nil }, actors.Paused()))
	publish(t, a, 0, 1)
	check.Await(t, "the consumer", func() bool { return ref.Stats().Pending == 1 })
	publish(t, a, 1, 10)
	s.Kill()
	a.abandon()
	s.Resume()
	check.Equal(t, gets(t, record(t, node(t, s.config, key)), 10), upTo(10))
}

func TestLetterWithNoBody(t *testing.T) {
	t.Parallel()
	s := start(t)
	sys := node(t, s.config)
	record(t, sys)
	s.publish(t, "numbers", broker.Record{})
	var list []actors.DeadLetter
	check.Await(t, "the letter", func() bool {
		list = check.Must(sys.DeadLetters().List(t.Context(), actors.Filter{}))
		return len(list) == 1
	})
	raw, ok := list[0].Message.(actors.Undecoded)
	check.True(t, ok && len(raw.Body) == 0, "the letter has %#v", list[0].Message)
}

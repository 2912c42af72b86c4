package main

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/transport/nats"
)

const (
	streamTopic    = "packets"
	streamPrefetch = 256
)

// streamClient sends and consumes on one connection. Each send waits for its
// confirmation, and each message is acknowledged after got.
type streamClient func(url string, got func(), use func(send func(packet)))

func brokerRows() (rows []row) {
	for _, size := range []struct{ senders, n int }{{1, 4000}, {64, 16_000}} {
		on := func(client streamClient) func(*meter) { return throughStream(client, size.senders, size.n) }
		rows = append(rows, row{name: fmt.Sprintf("JetStream, %d sending", size.senders), entrants: []entrant{
			{"mailroom", on(mailroomStream)}, {"bare client", on(bareStream(false))}, {"bare client, CloudEvents", on(bareStream(true))},
		}})
	}
	return rows
}

// throughStream gives every entrant the stream that Mailroom makes. The CPU time includes the server's.
func throughStream(client streamClient, senders, n int) func(*meter) {
	return func(m *meter) {
		dir := must(os.MkdirTemp("", "bench"))
		defer os.RemoveAll(dir)
		url, stop := startNATS(dir)
		defer stop()
		withSystem(func(ctx context.Context, _ *meter, sys *actors.System) { registerPackets(ctx, sys, url) })(m)
		var done sync.WaitGroup
		client(url, newCounter(n, &done).count, func(send func(packet)) {
			p := newPacket(62) // 64 bytes on the wire
			m.time(n, func() { spread(senders, n, &done, func(int) { send(p) }) })
		})
	}
}

// startNATS runs a server in this process, with JetStream if it has a folder for that.
func startNATS(dir string) (url string, stop func()) {
	s := must(server.NewServer(&server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: dir != "", StoreDir: dir, NoSigs: true, NoLog: true, MaxPending: 1 << 30}))
	if s.Start(); !s.ReadyForConnections(10 * time.Second) {
		panic("NATS did not start")
	}
	return s.ClientURL(), func() { s.Shutdown(); s.WaitForShutdown() }
}

func registerPackets(ctx context.Context, sys *actors.System, url string) {
	ok(actors.Register[packet](sys, streamTopic, actors.Via(must(nats.Open(ctx, nats.Config{URL: url, AcceptLoss: []string{"*"}})))))
}

func mailroomStream(url string, got func(), use func(func(packet))) {
	withSystem(func(ctx context.Context, _ *meter, sys *actors.System) {
		registerPackets(ctx, sys, url)
		must(actors.Subscribe(sys, "count", func(context.Context, packet) error { got(); return nil }, actors.Prefetch(streamPrefetch)))
		use(func(p packet) { ok(actors.Publish(ctx, sys, p)) })
	})(nil)
}

// bareStream sends only a body, or also headers like Mailroom's, which it does not read.
func bareStream(cloudEvents bool) streamClient {
	var header natsgo.Header
	if cloudEvents {
		header = natsgo.Header{
			"ce-specversion": {"1.0"}, "ce-id": {"0123456789abcdef-10000"}, "ce-source": {"host-0123456789"}, "ce-type": {streamTopic},
			"ce-mailroom": {"kind=publish"}, "content-type": {"application/protobuf"}, "ce-datacontenttype": {"application/protobuf"},
		}
	}
	return func(url string, got func(), use func(func(packet))) {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		conn := must(natsgo.Connect(url))
		defer conn.Close()
		js := must(jetstream.New(conn))
		consumer := must(js.CreateConsumer(ctx, streamTopic, jetstream.ConsumerConfig{
			Durable: "count", FilterSubject: streamTopic, AckPolicy: jetstream.AckExplicitPolicy, MaxAckPending: -1,
		}))
		defer must(consumer.Consume(func(m jetstream.Msg) {
			ok(proto.Unmarshal(m.Data(), new(anypb.Any)))
			got()
			_ = m.Ack() // the last may find the connection closed
		}, jetstream.PullMaxMessages(streamPrefetch))).Stop()
		use(func(p packet) {
			must(js.PublishMsg(ctx, &natsgo.Msg{Subject: streamTopic, Header: header, Data: must(proto.Marshal(p))}))
		})
	}
}

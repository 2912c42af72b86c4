package main

import (
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/grpclog"
	"google.golang.org/protobuf/types/known/anypb"
)

// packet is the protobuf message that crosses between nodes. Its TypeUrl is its key, if it has one.
type packet = *anypb.Any

func newPacket(size int) packet { return &anypb.Any{Value: make([]byte, size)} }

// order is the JSON message.
type order struct {
	Customer string
	Item     string
	Number   int
	Cents    int64
	IsGift   bool
}

// extra is what travels beside a message.
type extra struct {
	header, id string
	span       trace.SpanContext
}

const headerName = "request-id"

// link is a sender and a receiver with a network between them. Every entrant encodes and decodes each message.
type link struct {
	send      func(packet, extra)
	sendOrder func(order, extra)
	ask       func(packet) packet // the receiver answers with the same packet
}

// receiving is what the far end does.
type receiving struct {
	keys []string // each has state of its own
	// newHandler returns the handler of one key, or of all. It may call read for what came beside the message.
	newHandler func() func(read func() extra)
}

// connect gives use a link whose ends are so far apart.
type connect func(distance time.Duration, r receiving, use func(link))

// remoteRows returns the traffic between two nodes. Each row counts against its faster peer.
func remoteRows(seed uint64, distance time.Duration) []row {
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard))
	s := sizes{rand.New(rand.NewPCG(seed, 1))}
	small, large, many := s.about(100), s.about(10_000), s.about(200_000)
	requests, callers, inTurn := s.about(40_000), s.between(24, 96), s.about(4000)
	if distance > 0 {
		requests, inTurn = requests/8, inTurn/40
	}
	values := func(i int) string { return fmt.Sprintf("%024d", i) }
	sends, asks := newKeyedTraffic(s, many/2), newKeyedTraffic(s, max(requests, 9000*5/4))
	rows := []row{
		remoteRow("one-way, small", fmt.Sprintf("%d of %d B", many, small), distance, oneWay(many, small, nil)),
		remoteRow("one-way, large", fmt.Sprintf("%d of %d B", many/20, large), distance, oneWay(many/20, large, nil)),
		remoteRow("one-way with a header", fmt.Sprintf("%d of %d B", many/2, small), distance, oneWay(many/2, small, func(i int) extra { return extra{header: values(i)} })),
		remoteRow("one-way with a trace", fmt.Sprintf("%d of %d B", many/2, small), distance, oneWay(many/2, small, func(i int) extra { return extra{span: spanOf(i)} })),
		remoteRow("JSON with an ID", fmt.Sprint(many/2, " structs"), distance, oneWay(many/2, 0, func(i int) extra { return extra{id: values(i)} })),
		remoteRow("sends to remote entities", sends.String(), distance, toEntities(sends, small, 1, func(l link, p packet) { l.send(p, extra{}) })),
		remoteRow("requests to remote entities", fmt.Sprintf("%v, %d calling", asks, callers), distance, toEntities(asks, small, callers, askAndCheck)),
		remoteRow("one request at a time", fmt.Sprintf("%d of %d B", inTurn, small), distance, oneByOne(inTurn, small)),
	}
	for i := range rows {
		if distance > 0 {
			rows[i].name += fmt.Sprintf(", %v apart", distance)
		}
	}
	return rows
}

// work times some traffic over the link that open makes.
type work func(m *meter, open func(receiving, func(link)))

func remoteRow(name, detail string, distance time.Duration, w work) row {
	over := func(c connect) func(*meter) {
		return func(m *meter) { w(m, func(r receiving, use func(link)) { c(distance, r, use) }) }
	}
	return row{name: name, detail: detail, floor: 1, entrants: []entrant{
		{"mailroom, encrypted", over(mailroomLink)}, {"protoactor remote", over(protoactorLink)}, {"core NATS", over(natsLink)},
	}}
}

func spanOf(i int) trace.SpanContext {
	a, b, c := byte(i), byte(i>>8), byte(i>>16)
	return trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1, a, b, c}, SpanID: trace.SpanID{2, a, b, c}, TraceFlags: trace.FlagsSampled, Remote: true})
}

// oneWay sends n packets, or orders if their size is 0. Each handler reads what came beside one in a thousand, to check that it arrives.
func oneWay(n, size int, beside func(i int) extra) work {
	const readEvery = 1000
	return func(m *meter, open func(receiving, func(link))) {
		var done sync.WaitGroup
		extras, c := make([]extra, 1), newCounter(n, &done)
		if beside != nil {
			extras = make([]extra, n)
			for i := range extras {
				extras[i] = beside(i)
			}
		}
		handle := func(read func() extra) {
			if i := n - c.left; beside != nil && i%readEvery == 0 {
				got, want := read(), extras[i]
				expect("what came beside it", got.header == want.header && got.span.Equal(want.span) && (want.id == "" || got.id == want.id), true)
			}
			c.count()
		}
		open(receiving{newHandler: func() func(func() extra) { return handle }}, func(l link) {
			p := newPacket(size)
			m.time(n, func() {
				spread(1, n, &done, func(i int) {
					if e := extras[min(i, len(extras)-1)]; size > 0 {
						l.send(p, e)
					} else {
						l.sendOrder(order{"ann@example.com", "a pair of boots", i, 12_900, i%2 == 0}, e)
					}
				})
			})
		})
	}
}

func toEntities(t keyedTraffic, size, senders int, send func(link, packet)) work {
	return func(m *meter, open func(receiving, func(link))) {
		var done sync.WaitGroup
		body := make([]byte, size)
		open(receiving{keys: texts(t.keys, t.keyLength), newHandler: func() func(func() extra) {
			c := t.counter(&done)
			return func(func() extra) { c.count() }
		}}, func(l link) {
			t.measure(m, senders, &done, func(msg keyed) { send(l, &anypb.Any{TypeUrl: msg.Key, Value: body}) })
		})
	}
}

func askAndCheck(l link, p packet) {
	reply := l.ask(p)
	expect("the reply", reply.GetTypeUrl() == p.GetTypeUrl() && len(reply.GetValue()) == len(p.GetValue()), true)
}

func oneByOne(n, size int) work {
	return func(m *meter, open func(receiving, func(link))) {
		open(receiving{newHandler: func() func(func() extra) { return func(func() extra) {} }}, func(l link) {
			p := newPacket(size)
			m.time(n, func() {
				for range n {
					askAndCheck(l, p)
				}
			})
		})
	}
}

package main

import (
	"context"
	"encoding/json"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/asynkron/protoactor-go/actor"
	"github.com/asynkron/protoactor-go/remote"
	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/host"
)

// These are the entrants of the remote rows.

func mailroomLink(distance time.Duration, r receiving, use func(link)) {
	var far distant
	defer far.close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	cfg := cluster.Config{Secret: cluster.NewSecret()}
	join := func() *actors.System {
		sys := newSystem()
		ok(actors.Register[packet](sys, "packet", actors.Key(packet.GetTypeUrl)))
		cfg.Seeds = []string{must(cluster.Join(host.With(ctx, distantHost{host.From(ctx), &far, distance}), sys, cfg)).Addr()}
		return sys
	}
	from, to := join(), join()
	if r.keys != nil {
		must(actors.Entities(to, "keys", packet.GetTypeUrl, func(context.Context, string) (receiver[packet], error) {
			handle := r.newHandler()
			return func(ctx context.Context, p packet) error { handle(nil); return actors.Reply(ctx, p) }, nil
		}))
	} else {
		var current context.Context // of the one handler that runs
		handle, read := r.newHandler(), func() extra {
			m := actors.MessageOf(current)
			return extra{m.Headers[headerName], m.ID, m.Trace}
		}
		must(actors.Respond(to, "packets", func(ctx context.Context, p packet) (packet, error) { current = ctx; handle(read); return p, nil }))
		must(actors.Handle(to, "orders", func(ctx context.Context, _ order) error { current = ctx; handle(read); return nil }))
	}
	use(link{
		send: func(p packet, e extra) {
			switch {
			case e.header != "":
				ok(actors.Send(ctx, from, p, actors.Header(headerName, e.header)))
			case e.span.IsValid():
				ok(actors.Send(trace.ContextWithSpanContext(ctx, e.span), from, p))
			default:
				ok(actors.Send(ctx, from, p))
			}
		},
		sendOrder: func(o order, e extra) { ok(actors.Send(ctx, from, o, actors.ID(e.id))) },
		ask:       func(p packet) packet { return must(actors.Request[packet](ctx, from, p)) },
	})
	ok(from.Close())
	ok(to.Close())
}

// distantHost is the real machine, whose connections go through a proxy.
type distantHost struct {
	host.Host
	far      *distant
	distance time.Duration
}

func (h distantHost) Dial(ctx context.Context, addr string) (net.Conn, error) {
	return h.Host.Dial(ctx, h.far.reach(addr, h.distance))
}

const idHeader = "Nats-Msg-Id"

// headerWriter lets a propagator write a peer's headers.
type headerWriter struct {
	propagation.MapCarrier
	set func(name, value string)
}

func (w headerWriter) Set(name, value string) { w.set(name, value) }

// write gives a peer's message its headers, with a trace as OpenTelemetry would.
func (e extra) write(set func(name, value string)) {
	switch {
	case e.header != "":
		set(headerName, e.header)
	case e.id != "":
		set(idHeader, e.id)
	case e.span.IsValid():
		propagation.TraceContext{}.Inject(trace.ContextWithSpanContext(context.Background(), e.span), headerWriter{set: set})
	}
}

func (e extra) isEmpty() bool { return e.header == "" && e.id == "" && !e.span.IsValid() }

func readExtra(get func(name string) string) extra {
	traced := propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier{"traceparent": get("traceparent")})
	return extra{get(headerName), get(idHeader), trace.SpanContextFromContext(traced)}
}

func protoactorLink(distance time.Duration, r receiving, use func(link)) {
	var far distant
	defer far.close()
	start := func() (*actor.ActorSystem, *remote.Remote) {
		probe := must(net.Listen("tcp", "127.0.0.1:0"))
		addr := probe.Addr().String()
		ok(probe.Close())
		sys := newProtoactor()
		port := must(strconv.Atoi(addr[strings.LastIndex(addr, ":")+1:]))
		r := remote.NewRemote(sys, remote.Configure("127.0.0.1", port, remote.WithAdvertisedHost(far.reach(addr, distance)),
			remote.WithServerOptions(grpc.MaxRecvMsgSize(1<<30)))) // or it drops its own batches of large messages
		r.Start()
		return sys, r
	}
	from, fromRemote := start()
	to, toRemote := start()
	defer toRemote.Shutdown(false)
	defer fromRemote.Shutdown(false)
	props := actor.PropsFromProducer(func() actor.Actor { return newRemoteActor(r) })
	pids := map[string]*actor.PID{}
	for _, key := range append([]string{""}, r.keys...) {
		local := to.Root.Spawn(props)
		pids[key] = actor.NewPID(local.GetAddress(), local.GetId())
	}
	send := func(key string, msg any, e extra) {
		if !e.isEmpty() {
			envelope := actor.WrapEnvelope(msg)
			e.write(envelope.SetHeader)
			msg = envelope
		}
		from.Root.Send(pids[key], msg)
	}
	must(from.Root.RequestFuture(pids[""], &actor.Touch{}, requestLimit).Result()) // connects
	use(link{
		send:      func(p packet, e extra) { send(p.GetTypeUrl(), p, e) },
		sendOrder: func(o order, e extra) { send("", wrapperspb.Bytes(must(json.Marshal(o))), e) },
		ask: func(p packet) packet {
			reply, _ := must(from.Root.RequestFuture(pids[p.GetTypeUrl()], p, requestLimit).Result()).(packet)
			return reply
		},
	})
}

type remoteActor struct {
	handle  func(func() extra)
	read    func() extra
	current actor.Context
}

func newRemoteActor(r receiving) *remoteActor {
	a := &remoteActor{handle: r.newHandler()}
	a.read = func() extra { return readExtra(a.current.MessageHeader().Get) }
	return a
}

func (a *remoteActor) Receive(ctx actor.Context) {
	a.current = ctx
	switch msg := ctx.Message().(type) {
	case packet:
		a.handle(a.read)
		if ctx.Sender() != nil {
			ctx.Respond(msg)
		}
	case *wrapperspb.BytesValue:
		ok(json.Unmarshal(msg.GetValue(), new(order)))
		a.handle(a.read)
	}
}

// natsLink has its server beside the receiver. Each key has a subscription, so that one which is slow holds up no other.
func natsLink(distance time.Duration, r receiving, use func(link)) {
	url, stop := startNATS("")
	defer stop()
	var far distant
	defer far.close()
	from, to := must(nats.Connect(far.reach(strings.TrimPrefix(url, "nats://"), distance))), must(nats.Connect(url))
	defer from.Close()
	defer to.Close()
	decode := func(data []byte) packet {
		p := new(anypb.Any)
		ok(proto.Unmarshal(data, p))
		return p
	}
	subscribe := func(subject string, handle func(m *nats.Msg, count func())) {
		var current *nats.Msg
		handler, read := r.newHandler(), func() extra { return readExtra(current.Header.Get) }
		count := func() { handler(read) }
		ok(must(to.Subscribe(subject, func(m *nats.Msg) { current = m; handle(m, count) })).SetPendingLimits(-1, -1))
	}
	subjects := map[string]string{}
	for _, key := range append([]string{""}, r.keys...) {
		subjects[key] = "packets" + key
		subscribe(subjects[key], func(m *nats.Msg, count func()) {
			p := decode(m.Data)
			if count(); m.Reply != "" {
				ok(m.Respond(must(proto.Marshal(p))))
			}
		})
	}
	subscribe("orders", func(m *nats.Msg, count func()) {
		ok(json.Unmarshal(m.Data, new(order)))
		count()
	})
	ok(to.Flush())
	publish := func(subject string, data []byte, e extra) {
		if e.isEmpty() {
			ok(from.Publish(subject, data))
			return
		}
		m := &nats.Msg{Subject: subject, Data: data, Header: nats.Header{}}
		e.write(m.Header.Set)
		ok(from.PublishMsg(m))
	}
	use(link{
		send:      func(p packet, e extra) { publish(subjects[p.GetTypeUrl()], must(proto.Marshal(p)), e) },
		sendOrder: func(o order, e extra) { publish("orders", must(json.Marshal(o)), e) },
		ask: func(p packet) packet {
			return decode(must(from.Request(subjects[p.GetTypeUrl()], must(proto.Marshal(p)), requestLimit)).Data)
		},
	})
}

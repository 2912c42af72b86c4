//go:build unix

package observe_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/observe"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport/redis"
)

type (
	order   struct{}
	invoice struct{}
	mail    struct{}
	receipt struct{}
)

var errBoom = errors.New("boom")

type backend struct {
	t      *testing.T
	spans  *tracetest.SpanRecorder
	traces trace.TracerProvider
	reader *sdkmetric.ManualReader
}

func newBackend(t *testing.T) *backend {
	spans := tracetest.NewSpanRecorder()
	return &backend{t: t, spans: spans, traces: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))}
}

// system returns one whose metrics the backend then reads.
func (b *backend) system(name string, opts ...actors.SystemOption) *actors.System {
	b.reader = sdkmetric.NewManualReader()
	sys := check.Must(actors.NewSystem(append(opts, actors.NodeName(name), actors.WithLogger(slog.New(slog.DiscardHandler)),
		observe.WithOpenTelemetry(observe.Config{Traces: b.traces, Metrics: sdkmetric.NewMeterProvider(sdkmetric.WithReader(b.reader))}))...))
	b.t.Cleanup(func() { sys.Close() })
	return sys
}

// series returns each value, or for a histogram its count, by its metric's name and the values of its other attributes.
func (b *backend) series() map[string]float64 {
	var data metricdata.ResourceMetrics
	check.OK(b.t, b.reader.Collect(b.t.Context(), &data))
	all := map[string]float64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		add := func(set attribute.Set, value float64) {
			name := m.Name
			for _, kv := range set.ToSlice() {
				if kv.Key != "messaging.system" && kv.Key != "messaging.operation.type" {
					name += " " + kv.Value.AsString()
				}
			}
			all[name] = value
		}
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, p := range data.DataPoints {
				add(p.Attributes, float64(p.Value))
			}
		case metricdata.Gauge[float64]:
			for _, p := range data.DataPoints {
				add(p.Attributes, p.Value)
			}
		case metricdata.Histogram[float64]:
			for _, p := range data.DataPoints {
				add(p.Attributes, float64(p.Count))
			}
		}
	}
	return all
}

func (b *backend) has(want map[string]float64) {
	b.t.Helper()
	got := b.series()
	for name, value := range want {
		has, ok := got[name]
		check.True(b.t, ok && has == value, "%s is %v (%v), not %v", name, has, ok, value)
	}
}

// tree draws the spans below one, each with its node.
func (b *backend) tree(parent trace.SpanContext, indent string) string {
	var out strings.Builder
	spans := b.spans.Ended()
	slices.SortStableFunc(spans, func(a, b sdktrace.ReadOnlySpan) int { return a.StartTime().Compare(b.StartTime()) })
	for _, s := range spans {
		if s.Parent().SpanID() == parent.SpanID() && s.SpanContext().TraceID() == parent.TraceID() {
			set := attribute.NewSet(s.Attributes()...)
			node, _ := set.Value("messaging.client.id")
			fmt.Fprintln(&out, strings.TrimRight(indent+node.AsString()+": "+s.Name()+" "+s.Status().Description, " "))
			out.WriteString(b.tree(s.SpanContext(), indent+"  "))
		}
	}
	return out.String()
}

func status(h http.Handler) int {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	return w.Code
}

func TestOneTraceThroughNodesARetryTheOutboxAStoreAndABroker(t *testing.T) {
	port := servertest.Port(t)
	server := servertest.Start(t, port, nil, servertest.Find(t, "redis-server"), "--bind", "127.0.0.1", "--port", strconv.Itoa(port), "--save", "", "--appendonly", "yes", "--appendfsync", "always")
	store := check.Must(sqlite.Open(t.Context(), filepath.Join(t.TempDir(), "store.db")))
	t.Cleanup(func() { _ = store.Close() })
	b, secret := newBackend(t), cluster.NewSecret()
	front, back := b.system("front"), b.system("back", durable.WithStore(store))
	bus := check.Must(redis.Open(t.Context(), &goredis.UniversalOptions{Addrs: []string{servertest.Address(port)}}))
	check.OK(t, errors.Join(actors.Register[order](front, "order"), actors.Register[order](back, "order"), actors.Register[invoice](back, "invoice"),
		actors.Register[mail](back, "mail", actors.Via(store)), actors.Register[receipt](back, "receipt", actors.Via(bus))))
	check.Must(actors.Respond(back, "orders", func(ctx context.Context, o order) (int, error) {
		if actors.MessageOf(ctx).Attempt == 1 {
			return 0, errBoom
		}
		return 1, durable.Transactional(store, func(ctx context.Context, tx *sql.Tx, _ order) error {
			return durable.Publish(ctx, store, tx, invoice{})
		})(ctx, o)
	}, actors.WithSupervisor(supervisor.Retry(2, supervisor.Delays(time.Millisecond)))))
	check.Must(actors.Subscribe(back, "invoices", func(ctx context.Context, _ invoice) error { return actors.Send(ctx, back, mail{}) }, actors.Local()))
	check.Must(actors.Handle(back, "mails", func(ctx context.Context, _ mail) error { return actors.Publish(ctx, back, receipt{}) }))
	check.Must(actors.SubscribeBatch(back, "receipts", 1, 0, func(context.Context, []receipt) error { return nil }))
	seed := check.Must(cluster.Join(t.Context(), back, cluster.Config{Secret: secret}))
	check.Must(cluster.Join(t.Context(), front, cluster.Config{Secret: secret, Seeds: []string{seed.Addr()}}))

	ctx, root := b.traces.Tracer("test").Start(t.Context(), "GET /order")
	check.Must(actors.Request[int](ctx, front, order{}))
	check.Await(t, "the condition", func() bool { return len(b.spans.Ended()) >= 9 })
	check.Equal(t, b.tree(root.SpanContext(), ""), `front: request order
  back: process order boom
  back: process order
    back: keep invoice
      back: process invoice
        back: send mail
          back: process mail
            back: publish receipt
              back: process receipt
`)
	b.has(map[string]float64{"mailroom.cluster.members": 2, "mailroom.retries orders order process": 1})

	ready, live := observe.Readiness(back), observe.Liveness(back)
	check.Equal(t, []int{status(ready), status(live)}, []int{200, 200})
	server.Kill()
	check.Await(t, "the condition", func() bool { return status(ready) == 503 })
	check.Equal(t, status(live), 200)
	back.Close()
	check.Equal(t, []int{status(ready), status(live)}, []int{503, 503})
}

func TestABatchLinksToItsSenders(t *testing.T) {
	b := newBackend(t)
	sys := b.system("a")
	check.Must(actors.SubscribeBatch(sys, "batch", 2, time.Hour, func(context.Context, []int) error { panic("oops") }))
	check.OK(t, errors.Join(actors.Publish(t.Context(), sys, 1), actors.Publish(t.Context(), sys, 2)))
	check.OK(t, sys.Close())
	var sent, linked []trace.SpanID
	for _, s := range b.spans.Ended() {
		if s.SpanKind() == trace.SpanKindProducer {
			sent = append(sent, s.SpanContext().SpanID())
			continue
		}
		check.Equal(t, []any{s.Name(), s.Status()}, []any{"process int", sdktrace.Status{Code: codes.Error, Description: "panic"}})
		for _, link := range s.Links() {
			linked = append(linked, link.SpanContext.SpanID())
		}
	}
	check.True(t, len(sent) == 2 && slices.Equal(linked, sent), "%v are linked, and %v were sent", linked, sent)
}

type worker struct{}

func (worker) Receive(_ context.Context, n int) error {
	if n < 0 {
		panic("oops")
	}
	return nil
}

func newWorker(context.Context) (worker, error) { return worker{}, nil }

func TestMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBackend(t)
		sys := b.system("a")
		check.Must(actors.Subscribe(sys, "failing", func(context.Context, string) error { return fmt.Errorf("wrapped: %w", errBoom) },
			actors.WithSupervisor(supervisor.Retry(3, supervisor.Delays(time.Second)))))
		paused := check.Must(actors.Subscribe(sys, "paused", func(context.Context, string) error { return nil }, actors.Paused()))
		ref := check.Must(actors.Spawn(sys, "worker", newWorker))
		check.OK(t, errors.Join(actors.Publish(t.Context(), sys, "x"), ref.Tell(t.Context(), -1), ref.Tell(t.Context(), 1), actors.Publish(t.Context(), sys, 1.5)))
		check.OK(t, paused.Tell(t.Context(), "later", actors.After(time.Hour)))
		check.Is(t, actors.Send(t.Context(), sys, "x"), actors.ErrNoHandler)
		time.Sleep(61 * time.Second)
		check.OK(t, ref.Stop(t.Context())) // and its counts stay
		b.has(map[string]float64{
			"messaging.client.sent.messages string publish": 1, "messaging.client.sent.messages no_handler string send": 1,
			"messaging.client.operation.duration int tell": 2, "messaging.client.consumed.messages failing string process": 1,
			"messaging.process.duration *errors.errorString failing string process": 3, "messaging.process.duration panic int int process": 1,
			"mailroom.retries failing string process": 2, "mailroom.messages.settled dead failing": 1,
			"mailroom.messages.accepted int": 2, "mailroom.messages.settled handled int": 1, "mailroom.restarts int": 1, "mailroom.actors int": 0,
			"mailroom.mailbox.depth paused": 1, "mailroom.mailbox.oldest_age paused": 60, "mailroom.messages.unrouted": 1,
		})
		paused.Resume()
		time.Sleep(time.Hour)
		check.OK(t, sys.Close())
		b.has(map[string]float64{"mailroom.messages.settled handled paused": 2})
		synctest.Wait()
		_, reported := b.series()["mailroom.actors paused"]
		check.True(t, !reported, "a stopped system is still reported")
	})
}

func TestLabelsStayBounded(t *testing.T) {
	b := newBackend(t)
	b.traces = sdktrace.NewTracerProvider(sdktrace.WithSampler(sdktrace.NeverSample()))
	sys := b.system("a")
	for i := range 100_000 {
		var ref *actors.Ref[int]
		if name := strconv.Itoa(i); i%50 == 0 {
			ref = check.Must(actors.Subscribe(sys, name, worker{}.Receive))
		} else {
			ref = check.Must(actors.Spawn(sys, name, newWorker))
		}
		if i%25 == 0 {
			check.OK(t, ref.Tell(t.Context(), i, actors.Confirm()))
		}
	}
	b.has(map[string]float64{"mailroom.actors int": 98_000, "mailroom.actors other": 2000 - 199})
	check.True(t, len(b.series()) < 201*13, "there are %d series", len(b.series()))
}

//go:build unix

package eventhubs_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/eventhubs"
	"github.com/mailroom/mailroom/transport/internal/kafkatest"
	"github.com/mailroom/mailroom/transport/transporttest"
)

const (
	key         = "s3cret+word/0="
	credentials = ";SharedAccessKeyName=app;SharedAccessKey=" + key

	week = 7 * 24 * time.Hour
)

type namespace struct {
	*kafkatest.Server
	config eventhubs.Config
}

// start runs kfake with TLS, SASL, and only the requests of Kafka 1.0 and DeleteGroups.
func start(t *testing.T, opts ...kfake.Opt) *namespace {
	web := httptest.NewTLSServer(http.NotFoundHandler()) // for its certificate
	web.Close()
	port, versions := servertest.Port(t), kversion.V1_0_0()
	versions.SetMaxKeyVersion(kmsg.DeleteGroups.Int16(), 0)
	c := eventhubs.Config{ConnectionString: "Endpoint=sb://" + servertest.Address(port) + "/" + credentials, TLS: &tls.Config{RootCAs: x509.NewCertPool()}, Retention: week}
	c.TLS.RootCAs.AddCert(web.Certificate())
	s := kafkatest.Start(t, append([]kfake.Opt{kfake.Ports(port), kfake.MaxVersions(versions), kfake.TLS(&tls.Config{Certificates: web.TLS.Certificates}),
		kfake.EnableSASL(), kfake.Superuser("PLAIN", "$ConnectionString", c.ConnectionString)}, opts...)...)
	s.Options = append(s.Options, kgo.DialTLSConfig(c.TLS), kgo.SASL(plain.Auth{User: "$ConnectionString", Pass: c.ConnectionString}.AsMechanism()))
	return &namespace{s, c}
}

func (n *namespace) subject() transporttest.Subject {
	return transporttest.Subject{
		AckDeadline: kafkatest.AckDeadline, Plain: n.Plain(), Uncounted: true,
		Connect: func(t *testing.T, _ string, opts ...broker.Option) transporttest.Link {
			wire, c := new(servertest.Wire), n.config
			c.Dial = wire.DialContext
			bus, err := eventhubs.Open(t.Context(), c, opts...)
			check.OK(t, err)
			return transporttest.Link{Carrier: bus, Crash: wire.Cut}
		},
	}
}

// keepsLimits checks a request against the limits that Microsoft documents, which kfake lacks.
func keepsLimits(t *testing.T, req kmsg.Request) {
	name := func(name string) {
		check.True(t, len(name) <= 256 && name == strings.ToLower(name), "the name %q", name)
	}
	switch req := req.(type) {
	case *kmsg.ProduceRequest:
		size := len(req.AppendTo(nil))
		check.True(t, size < 1_046_528, "a request of %d bytes", size)
		for _, topic := range req.Topics {
			for _, p := range topic.Partitions {
				var batch kmsg.RecordBatch
				check.True(t, batch.ReadFrom(p.Records) == nil && batch.Attributes&7 == 0, "a compressed batch")
			}
		}
	case *kmsg.CreateTopicsRequest:
		name(req.Topics[0].Topic)
	case *kmsg.JoinGroupRequest:
		name(req.Group)
		check.True(t, req.SessionTimeoutMillis >= 6000 && req.SessionTimeoutMillis <= 300_000 && req.RebalanceTimeoutMillis > req.SessionTimeoutMillis,
			"timeouts of %d and %d ms", req.SessionTimeoutMillis, req.RebalanceTimeoutMillis)
	case *kmsg.OffsetCommitRequest:
		for _, p := range req.Topics[0].Partitions {
			check.True(t, len(*p.Metadata) <= 1024, "metadata of %d bytes", len(*p.Metadata))
		}
	}
}

func TestConformance(t *testing.T) {
	t.Parallel()
	n := start(t)
	n.Control(func(req kmsg.Request) (kmsg.Response, error, bool) {
		keepsLimits(t, req)
		return nil, nil, false
	})
	transporttest.Run(t, n.subject())
}

func TestRestarts(t *testing.T) {
	n := start(t, kfake.DataDir(t.TempDir()))
	transporttest.RunRestarts(t, n.subject(), n.Stop, n.Resume)
}

func TestDocs(t *testing.T) {
	bus := check.Must(eventhubs.Open(t.Context(), start(t).config))
	defer bus.Close()
	servertest.CheckDocs(t, "Event Hubs", bus.Features())
}

func TestALongDeadlineIsCutToTheLimit(t *testing.T) {
	t.Parallel()
	n, sys := start(t), check.Must(actors.NewSystem()) // kfake's limit is five minutes too
	defer sys.Close()
	check.OK(t, actors.Register[int](sys, "Numbers", actors.Via(check.Must(eventhubs.Open(t.Context(), n.config, broker.AckDeadline(time.Hour))))))
	check.Must(actors.Respond(sys, "double", func(_ context.Context, n int) (int, error) { return 2 * n, nil }))
	check.Equal(t, check.Must(actors.Request[int](t.Context(), sys, 4)), 8)
}

func TestTheKafkaPortIsTheDefault(t *testing.T) {
	var dialled check.Log[string]
	_, err := eventhubs.Open(t.Context(), eventhubs.Config{
		ConnectionString: "endpoint=sb://127.0.0.1/" + credentials + ";\n", Retention: week,
		Dial: func(_ context.Context, _, address string) (net.Conn, error) {
			dialled.Add(address)
			return nil, errors.New("no connection is made")
		},
	})
	check.Is(t, err, broker.ErrUnavailable)
	check.Equal(t, dialled.All()[0], "127.0.0.1:9093")
}

func TestRetentionHasNoDefault(t *testing.T) {
	config := start(t).config
	config.Retention = 0
	_, err := eventhubs.Open(t.Context(), config)
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, "Config.Retention", "handled or not", "7 days", "90")
}

func TestNoErrorHasTheKey(t *testing.T) {
	n := start(t)
	good, address := n.config.ConnectionString, n.ListenAddrs()[0]
	refused := func(c eventhubs.Config, want error, says string) {
		t.Helper()
		_, err := eventhubs.Open(t.Context(), c)
		check.Is(t, err, want)
		check.Says(t, err, says)
		check.True(t, !strings.Contains(err.Error(), "s3cret"), "the key is in %v", err)
	}
	with := func(text string) eventhubs.Config {
		return eventhubs.Config{ConnectionString: text, TLS: n.config.TLS, Retention: week}
	}
	refused(with(good+"wrong"), broker.ErrUnavailable, "eventhubs")
	refused(with("Endpoint=sb://"+servertest.Address(servertest.Port(t))+credentials), broker.ErrUnavailable, "refused")
	refused(eventhubs.Config{ConnectionString: good, Retention: week}, broker.ErrUnavailable, "certificate")
	refused(with(key), actors.ErrInvalid, "Endpoint")
	refused(with("Endpoint=sb://"+address+" "+key+credentials), actors.ErrInvalid, "Endpoint")
	refused(with("Endpoint=sb://app:s3cret@"+address+credentials), actors.ErrInvalid, "Endpoint")
	refused(with(good+";EntityPath=orders"), actors.ErrInvalid, "EntityPath")
	refused(with("Endpoint=sb://"+address+";SharedAccessSignature="+key), actors.ErrInvalid, "SharedAccessSignature")
}

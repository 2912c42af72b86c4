// Package nats carries messages on NATS JetStream, 2.12 or later. A topic is a
// subject with a stream, and a queue is one of its durable pull consumers.
package nats

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	natsgo "github.com/nats-io/nats.go"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
)

// Config says how to reach the servers.
type Config struct {
	// URL is that of a server, or of several with commas between them.
	URL string
	// Options are the client's own, such as credentials and TLS. Whatever they say,
	// it does not buffer what is sent while it reconnects.
	Options []natsgo.Option
	// Replicas is how many servers keep each stream that is made here, up to 5. The
	// default is 3, or as many as the cluster allows if that is fewer.
	Replicas int
	// SyncsAlways says that the servers have "sync_interval: always", which no client can see.
	// Without it a stream with one replica is refused, since a power cut would lose confirmed messages.
	SyncsAlways bool
	// AcceptLoss names streams that are used even though their limits or their storage can
	// drop a message that nobody has handled. "*" names all. Any other such stream is refused.
	AcceptLoss []string
}

// Open makes one connection, and checks that its account has JetStream, from server 2.12 or later.
// It refuses a server that is in no cluster, unless [Config.SyncsAlways] or AcceptLoss allows one.
func Open(ctx context.Context, config Config, opts ...broker.Option) (*broker.Broker, error) {
	options, err := config.options()
	if err != nil {
		return nil, sentinel.Invalidf("nats: %w", err)
	}
	d := &driver{
		options: options, replicas: config.Replicas, syncsAlways: config.SyncsAlways, acceptLoss: slices.Clone(config.AcceptLoss),
		dialing: wait.NewTurn(),
	}
	maxSize := 0
	err = d.call(ctx, func(ctx context.Context, l *link) error {
		maxSize = int(l.conn.MaxPayload())
		account, err := l.js.AccountInfo(ctx)
		switch {
		case err != nil:
			return err
		case account.API.Level < leastLevel:
			return l.tooOld("")
		case l.conn.ConnectedClusterName() == "" && len(d.acceptLoss) == 0: // every stream would be refused
			return d.checkOneCopy("the server is in no cluster")
		}
		return nil
	})
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, sentinel.ErrInvalid) {
		return nil, errors.Join(fmt.Errorf("nats: %w", err), d.Close())
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%w: nats: %w", broker.ErrUnavailable, err), d.Close())
	}
	return broker.New(d, broker.Profile{
		Name: "nats", HeaderPrefix: "ce-", PercentEncoded: true, ContentTypeAttribute: true, MaxSize: maxSize,
		Reserved: func(name string) bool { return isServers(name) || name == statusHeader },
		Features: transport.Features{Order: true, Entities: true, CountsCrashes: true, MaxDelay: transport.AnyDelay, DelayKeyed: true},
	}, opts...)
}

func (c Config) options() (natsgo.Options, error) {
	o := natsgo.GetDefaultOptions()
	o.MaxReconnect, o.ReconnectWait, o.IgnoreAuthErrorAbort = -1, reconnectWait, true
	o.PingInterval = tryLimit                                           // by default a silent server would go unnoticed for minutes
	o.AsyncErrorCB = func(*natsgo.Conn, *natsgo.Subscription, error) {} // the default writes to standard error
	// A server that stops reading is given up, by default only after a minute.
	o.FlusherTimeout, o.ReconnectOnFlusherError = tryLimit, true
	for server := range strings.SplitSeq(c.URL, ",") {
		split := o.Servers != nil && strings.Contains(server, "@") && !strings.Contains(server, "://") // at a comma in a credential
		if server = strings.TrimSpace(server); split || !isURL(server) {
			return o, errors.New("give a URL such as nats://host:4222, with any credential in it escaped")
		}
		o.Servers = append(o.Servers, strings.TrimSuffix(server, "/"))
	}
	if c.Replicas < 0 || c.Replicas > 5 {
		return o, fmt.Errorf("give 1 to 5 Replicas, not %d", c.Replicas)
	}
	for _, option := range c.Options {
		if option == nil {
			return o, errors.New("one of the Options is nil")
		} else if err := option(&o); err != nil {
			return o, err
		}
	}
	// A buffered message could arrive after its send had failed, and behind later ones.
	o.ReconnectBufSize, o.RetryOnFailedConnect = -1, false
	return o, nil
}

// isURL refuses what the client would quote in an error, or where it would take a credential for the host.
func isURL(server string) bool {
	if !strings.Contains(server, "://") {
		server = "nats://" + server
	}
	u, err := url.Parse(server)
	return err == nil && u.Hostname() != "" && !strings.Contains(u.Path+u.RawQuery+u.Fragment, "@")
}

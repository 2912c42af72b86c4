// Package mqtt carries messages on an MQTT 5 server, with QoS 1. A queue is a
// persistent session, which one consumer at a time holds. That consumer keeps an
// ordered queue's messages, and passes any other's to a shared subscription.
package mqtt

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"sync"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
)

// Config says how to reach the server. It needs a URL, and SavesAlways or AcceptLoss.
type Config struct {
	// URL is mqtt://host[:1883] or, for TLS, mqtts://host[:8883]. It may have a user and password.
	URL string
	// Username and Password are used in place of the URL's.
	Username, Password string
	// TLS is for an mqtts URL. The default trusts the system's roots.
	TLS *tls.Config
	// Dial makes each connection, below TLS. The default is a net.Dialer's.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)

	// Window is how many messages the server may send a consumer beyond the most that it
	// holds. Only 16 MiB of them are read into memory. The default is 1,024.
	Window int
	// SavesAlways says that the server writes each change to disk, which no client can see. Mosquitto
	// does with "persistence true", "autosave_on_changes true" and "autosave_interval 1".
	SavesAlways bool
	// AcceptLoss lets Open use a server that loses confirmed messages when it stops, or drops them when
	// a queue is long, as Mosquitto does unless it has "max_queued_messages 0", or that overruns a
	// consumer's window. Open then does not check.
	AcceptLoss bool
	// SkipSave saves each send a round trip. It otherwise waits until a Mosquitto with
	// "autosave_on_changes true" and "autosave_interval 1" has written its database. It needs AcceptLoss.
	SkipSave bool
	// Logger is told when Mosquitto reports that it has dropped messages. The default is slog's.
	Logger *slog.Logger
}

const (
	maxPacket = 1<<28 - 1
	topicRoom = 1 << 10 // of a packet, for its topic and the driver's properties
)

// Open connects, and checks that the server keeps a long queue. If it does not, the error
// matches actors.ErrInvalid. Each queue that is consumed keeps up to three more connections.
func Open(ctx context.Context, config Config, opts ...broker.Option) (*broker.Broker, error) {
	d, err := newDriver(config)
	if err != nil {
		return nil, err
	}
	c, err := d.sender(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w: mqtt: %w", broker.ErrUnavailable, err)
	}
	if s := c.server; !s.RetainAvailable || !s.WildcardSubAvailable || !s.SharedSubAvailable || s.MaximumQoS != nil && *s.MaximumQoS == 0 {
		c.abort()
		return nil, sentinel.Unsupportedf("mqtt: the server must allow QoS 1, retained messages, wildcards and shared subscriptions")
	}
	if !config.AcceptLoss {
		if err := d.checkServer(ctx, c); err != nil {
			_ = d.Close() // which cannot fail
			return nil, err
		}
	}
	size := maxPacket
	if limit := c.server.MaximumPacketSize; limit != nil {
		size = int(min(*limit, maxPacket))
	}
	return broker.New(d, broker.Profile{
		Name: "mqtt", MaxSize: size - topicRoom, Reserved: isOwnProperty, Uncounted: true,
		Features: transport.Features{Order: true, Entities: true, CountsCrashes: true},
	}, opts...)
}

type driver struct {
	config  Config // with its defaults, and TLS only if that is wanted
	address string

	life context.Context // ends at Close
	end  context.CancelFunc

	turn    wait.Turn // to use sending
	sending *conn
	dropped atomic.Int64 // the server's count, or -1

	holding wait.Turn // the turn to connect as a temporary queue

	finding wait.Turn // to look for a queue that a message is sent to

	mirroring wait.Turn // to use mirror
	mirror    *mirror

	mu     sync.Mutex
	found  map[queue]bool     // the queues that are known to be made
	held   map[queue]*conn    // of the temporary queues that it consumes
	ghosts map[queue][]string // this driver's members that could not say that they left
}

func newDriver(c Config) (*driver, error) {
	// The URL stays out of the error, since any part of a malformed one may be a password.
	u, err := url.Parse(c.URL)
	if err != nil || u.Scheme != "mqtt" && u.Scheme != "mqtts" || u.Hostname() == "" || len(u.Path) > 1 || u.RawQuery != "" || u.Fragment != "" {
		return nil, sentinel.Invalidf("mqtt: give a URL of the form mqtt://host:port or mqtts://host:port, with any user and password escaped")
	}
	port := "1883"
	switch {
	case c.Window < 0 || c.Window > maxWindow:
		return nil, sentinel.Invalidf("mqtt: Window is %d; give up to %d", c.Window, maxWindow)
	case u.Scheme == "mqtts":
		port, c.TLS = "8883", cmp.Or(c.TLS, new(tls.Config)).Clone()
		c.TLS.ServerName = cmp.Or(c.TLS.ServerName, u.Hostname())
	case c.TLS != nil:
		return nil, sentinel.Invalidf("mqtt: TLS is set, so give an mqtts URL")
	}
	if err := c.checkSaving(); err != nil {
		return nil, err
	}
	password, _ := u.User.Password()
	c.Username, c.Password = cmp.Or(c.Username, u.User.Username()), cmp.Or(c.Password, password)
	c.Window, c.Logger = cmp.Or(c.Window, 1024), cmp.Or(c.Logger, slog.Default())
	if c.Dial == nil {
		c.Dial = new(net.Dialer).DialContext
	}
	d := &driver{
		config: c, address: net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), port)),
		turn: wait.NewTurn(), holding: wait.NewTurn(), finding: wait.NewTurn(), mirroring: wait.NewTurn(),
		found: map[queue]bool{}, held: map[queue]*conn{}, ghosts: map[queue][]string{},
	}
	d.life, d.end = context.WithCancel(context.Background())
	d.dropped.Store(-1)
	return d, nil
}

// checkSaving asks for the user's word, since no client can see whether a server keeps its sessions on disk.
func (c Config) checkSaving() error {
	switch {
	case c.AcceptLoss:
	case !c.SavesAlways:
		return sentinel.Invalidf("mqtt: by default a server that restarts loses the messages that it has confirmed, and no client can check that; " +
			`give mosquitto.conf "persistence true", "autosave_on_changes true" and "autosave_interval 1" and set Config.SavesAlways, or set Config.AcceptLoss`)
	case c.SkipSave:
		return sentinel.Invalidf("mqtt: with SkipSave, a crash of the server can lose a message that it has confirmed; leave it out, or set Config.AcceptLoss too")
	}
	return nil
}

func (d *driver) Close() error {
	d.end()
	d.mirroring.Lock()
	d.dropMirror()
	d.mirroring.Release()
	d.turn.Lock()
	defer d.turn.Release()
	d.sending.close()
	return nil
}

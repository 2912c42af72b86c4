package mqtt

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"sync"
	"time"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho"
	"github.com/eclipse/paho.golang/paho/session/state"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
)

const (
	forever     = math.MaxUint32 // as a session's expiry
	maxWindow   = math.MaxUint16
	usualWindow = 256
	answerLimit = 30 * time.Second
	writeGrace  = 250 * time.Millisecond
)

var errLost = errors.New("the connection was lost")

// login says which session a connection is for. The zero value is a new one that ends with it.
type login struct {
	id     string
	expiry uint32 // seconds; with 0, whatever the ID had is deleted
	window int
	will   *paho.WillMessage
	hear   func(*paho.Publish) // in place of arrivals
}

// conn is one connection, which is never made again. It acknowledges nothing by itself.
type conn struct {
	driver   *driver
	id       string // the client ID, unless it is a random one
	client   *paho.Client
	socket   net.Conn
	state    *state.State
	server   *paho.ConnackProperties
	resumed  bool // the server had the session
	arrivals arrivals
	pinger   pinger

	ctx context.Context // ends with the connection
	end context.CancelCauseFunc

	reused chan struct{} // a packet ID that is in use has come again
	copies uint64        // the number of the session's last saved copy

	mu         sync.Mutex
	unacked    map[uint16][]*token // by packet ID, in the order of their arrival
	arrived    uint64              // the last serial
	lastReused uint64              // the last serial whose packet ID has come again
}

// manual leaves acknowledgement to [ack]. The client's own manual mode sends
// on a timer, so it cannot say when one has gone, and searches its whole window for each.
type manual struct {
	*state.State
	end context.CancelCauseFunc
}

func (manual) Ack(*packets.Publish) error { return nil }

func (m manual) ConnectionLost(d *packets.Disconnect) error {
	if d != nil {
		m.end(fmt.Errorf("%w: the server ended it with reason 0x%02X", errLost, d.ReasonCode))
	}
	m.end(errLost)
	return m.Close()
}

func (d *driver) dial(ctx context.Context) (net.Conn, error) {
	socket, err := d.config.Dial(ctx, "tcp", d.address)
	if err != nil {
		return nil, err
	}
	if d.config.TLS != nil {
		socket = tls.Client(socket, d.config.TLS)
	}
	if _, whole := socket.(*net.TCPConn); whole { // it writes a packet's parts in one call
		return socket, nil
	}
	return packets.NewThreadSafeConn(socket), nil
}

func (d *driver) connect(ctx context.Context, l login) (*conn, error) {
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	socket, err := d.dial(ctx)
	if err != nil {
		return nil, err
	}
	window := min(cmp.Or(l.window, usualWindow), maxWindow)
	c := &conn{driver: d, id: l.id, socket: socket, state: state.NewInMemory(), unacked: map[uint16][]*token{}, reused: make(chan struct{}, 1)}
	c.arrivals.added, c.arrivals.taken = make(chan struct{}, 1), make(chan struct{}, 1)
	c.pinger.arrivals, c.pinger.heard = &c.arrivals, time.Now()
	c.ctx, c.end = context.WithCancelCause(context.Background())
	if l.hear == nil {
		l.hear = c.keep
	}
	c.client = paho.NewClient(paho.ClientConfig{
		Conn: socket, Session: manual{c.state, c.end}, PacketTimeout: answerLimit, PingHandler: &c.pinger,
		OnPublishReceived: []func(paho.PublishReceived) (bool, error){func(r paho.PublishReceived) (bool, error) {
			l.hear(r.Packet)
			return true, nil
		}},
	})
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	answer, err := c.client.Connect(ctx, &paho.Connect{
		ClientID: cmp.Or(l.id, "mailroom-"+newID()), CleanStart: l.expiry == 0, KeepAlive: keepAlive, WillMessage: l.will,
		Username: d.config.Username, UsernameFlag: d.config.Username != "", Password: []byte(d.config.Password), PasswordFlag: d.config.Password != "",
		Properties: &paho.ConnectProperties{SessionExpiryInterval: &l.expiry, ReceiveMaximum: new(uint16(window)), RequestProblemInfo: true},
	})
	if err != nil {
		if c.end(err); answer != nil && answer.ReasonCode >= 0x80 { // the server's own words might repeat a credential
			return nil, fmt.Errorf("the server refused the connection: %s", (&packets.Connack{ReasonCode: answer.ReasonCode}).Reason())
		}
		return nil, cmp.Or(ctx.Err(), err)
	}
	c.server, c.resumed = answer.Properties, answer.SessionPresent
	if granted := c.server.SessionExpiryInterval; granted != nil && *granted < l.expiry {
		c.close()
		return nil, sentinel.Invalidf("the server keeps a session for only %d s, and would then drop its messages", *granted)
	}
	return c, nil
}

// write ends the connection if it fails, or is stuck once ctx has ended.
func (c *conn) write(ctx context.Context, packet io.WriterTo) error {
	written := make(chan struct{})
	defer close(written)
	defer context.AfterFunc(ctx, func() {
		select {
		case <-written:
		case <-time.After(writeGrace):
			_ = c.socket.Close()
		}
	})()
	if _, err := packet.WriteTo(c.socket); err != nil {
		c.end(fmt.Errorf("%w: %w", errLost, err))
		_ = c.socket.Close()
		return context.Cause(c.ctx)
	}
	return nil
}

// publish sends messages with QoS 1, in order, and then waits for them all. One that
// matched no subscription gives broker.ErrNotFound.
func (c *conn) publish(ctx context.Context, messages ...*paho.Publish) error {
	answers := make([]<-chan packets.ControlPacket, len(messages))
	for i, m := range messages {
		packet := m.Packet()
		packet.QoS, packet.Duplicate = 1, false
		err := ctx.Err()
		if err == nil {
			answers[i], err = c.state.AddToSession(ctx, packet)
		}
		if err != nil {
			return cmp.Or(context.Cause(c.ctx), err)
		} else if err := c.write(ctx, packet); err != nil {
			return err
		}
	}
	for i, answer := range answers {
		select {
		case packet := <-answer:
			if err := verdict(messages[i], packet); err != nil {
				return err
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func verdict(m *paho.Publish, answer packets.ControlPacket) error {
	ack, ok := answer.Content.(*packets.Puback)
	if !ok {
		return errLost
	}
	switch ack.ReasonCode {
	case packets.PubackSuccess:
		return nil
	case packets.PubackNoMatchingSubscribers:
		if m.Retain {
			return nil
		}
		return broker.ErrNotFound
	case packets.DisconnectPacketTooLarge: // Mosquitto's answer to what is over its message_size_limit
		return fmt.Errorf("%w: the server refused %d bytes", sentinel.ErrTooLarge, len(m.Payload))
	case packets.PubackNotAuthorized, packets.PubackTopicNameInvalid, packets.PubackPayloadFormatInvalid, packets.PubackImplementationSpecificError:
		return sentinel.Invalidf("the server refused a message to %q: %s", m.Topic, ack.Reason())
	}
	return fmt.Errorf("the server refused a message to %q with reason 0x%02X: %s", m.Topic, ack.ReasonCode, ack.Reason())
}

// encoded is whole packets, which are written in one call.
type encoded []byte

func (e encoded) WriteTo(w io.Writer) (int64, error) {
	if lock, ok := w.(sync.Locker); ok { // as the client's packets do
		lock.Lock()
		defer lock.Unlock()
	}
	n, err := w.Write(e)
	return int64(n), err
}

const noRetained = 2

// collect subscribes to what is sent from now on, with QoS 1.
func (c *conn) collect(ctx context.Context, filters ...string) error {
	return c.subscribe(ctx, paho.SubscribeOptions{QoS: 1, RetainHandling: noRetained}, filters...)
}

// collectLater is collect for a connection whose answer may be behind a backlog.
func (c *conn) collectLater(ctx context.Context, filters ...string) error {
	request := new(packets.Subscribe)
	for _, filter := range filters {
		request.Subscriptions = append(request.Subscriptions, packets.SubOptions{Topic: filter, QoS: 1, RetainHandling: noRetained})
	}
	if _, err := c.state.AddToSession(ctx, request); err != nil {
		return err
	}
	return c.write(ctx, request)
}

// watch subscribes to what is retained too, with QoS 0, which no window holds back.
func (c *conn) watch(ctx context.Context, filters ...string) error {
	return c.subscribe(ctx, paho.SubscribeOptions{}, filters...)
}

func (c *conn) subscribe(ctx context.Context, options paho.SubscribeOptions, filters ...string) error {
	request := new(paho.Subscribe)
	for _, options.Topic = range filters {
		request.Subscriptions = append(request.Subscriptions, options)
	}
	answer, err := c.client.Subscribe(ctx, request)
	if answer != nil {
		for _, code := range answer.Reasons {
			if code < options.QoS || code == packets.SubackNotauthorized {
				return sentinel.Invalidf("the server does not allow a subscription to %q with QoS %d", filters, options.QoS)
			}
		}
	}
	return err
}

func (c *conn) unsubscribe(ctx context.Context, filter string) error {
	answer, err := c.client.Unsubscribe(ctx, &paho.Unsubscribe{Topics: []string{filter}})
	if err != nil && answer == nil {
		return cmp.Or(context.Cause(c.ctx), err)
	}
	return err
}

// sync returns once the server has read all that was written.
func (c *conn) sync(ctx context.Context) error { return c.unsubscribe(ctx, ownTopics+"none") }

// isAlive asks the server, unless the connection is not reading and so cannot hear it.
func (c *conn) isAlive(ctx context.Context) bool {
	for !c.arrivals.isFull() {
		limited, cancel := context.WithTimeout(ctx, time.Second)
		err := c.sync(limited)
		late := limited.Err() != nil
		cancel()
		if err == nil || !late || ctx.Err() != nil {
			return err == nil
		}
	}
	return c.ctx.Err() == nil
}

// leave is close for a connection that has sent acknowledgements, which would
// otherwise be lost if the socket closed with anything unread.
func (c *conn) leave(ctx context.Context) error {
	defer c.close()
	c.arrivals.discard()
	return c.sync(ctx)
}

// close ends the connection, and withdraws its will.
func (c *conn) close() {
	_ = c.socket.SetWriteDeadline(time.Now().Add(writeGrace))
	_ = c.client.Disconnect(new(paho.Disconnect)) // which waits for the client's goroutines
}

// abort ends the connection, and leaves its will to be published.
func (c *conn) abort() {
	_ = c.socket.Close()
	c.close()
}

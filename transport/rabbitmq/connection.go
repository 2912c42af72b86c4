package rabbitmq

import (
	"cmp"
	"context"
	"maps"
	"net"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/internal/wait"
)

// maxCalls limits the calls under way on a connection, each of which has a channel.
const maxCalls = 128

// connection is the client's, and its socket. The client's calls ignore contexts,
// and only the closing of the socket is sure to end them.
type connection struct {
	*amqp.Connection
	socket net.Conn
	calls  chan struct{}
	idle   chan *channel
	rungs  sync.Map // of the delay ladder, that have been declared through it
}

// dial uses heartbeat unless the options give one. 0 is the client's default.
func (c Config) dial(ctx context.Context, heartbeat time.Duration) (*connection, error) {
	uri, _ := amqp.ParseURI(c.URL) // Open has checked it
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(time.Duration(uri.ConnectionTimeout)*time.Millisecond, 30*time.Second))
	defer cancel()
	options, conn, unhook := c.Client, new(connection), func() bool { return true }
	options.Properties, options.TLSClientConfig = maps.Clone(options.Properties), options.TLSClientConfig.Clone() // it writes to both
	options.Recovery, options.Heartbeat = nil, cmp.Or(options.Heartbeat, heartbeat)
	options.Dial = func(network, address string) (_ net.Conn, err error) {
		if c.Client.Dial != nil {
			conn.socket, err = c.Client.Dial(network, address)
		} else {
			conn.socket, err = new(net.Dialer).DialContext(ctx, network, address)
		}
		if err == nil {
			unhook = context.AfterFunc(ctx, conn.cut)
		}
		return conn.socket, err
	}
	var err error
	if conn.Connection, err = amqp.DialConfig(c.URL, options); !unhook() {
		return nil, ctx.Err() // the client would blame the password
	} else if err != nil {
		return nil, err
	}
	size := min(maxCalls, int(conn.Config.ChannelMax))
	conn.calls, conn.idle = make(chan struct{}, size), make(chan *channel, size)
	return conn, nil
}

func (c *connection) cut() { _ = c.socket.Close() }

// close says goodbye, if the server is listening.
func (c *connection) close() {
	defer c.cut()
	defer time.AfterFunc(time.Second, c.cut).Stop()
	_ = c.Close()
}

// channel is the client's, and what the server says on it unasked.
type channel struct {
	*amqp.Channel
	conn     *connection
	closed   chan *amqp.Error
	returned chan amqp.Return // nil until it has published
}

func (c *connection) open() (*channel, error) {
	ch, err := c.Channel()
	if err != nil {
		return nil, err
	}
	return &channel{Channel: ch, conn: c, closed: ch.NotifyClose(make(chan *amqp.Error, 1))}, nil
}

func (c *connection) borrow() (*channel, error) {
	for {
		select {
		case ch := <-c.idle:
			if !ch.IsClosed() {
				return ch, nil
			}
		default:
			return c.open()
		}
	}
}

// link is a connection that is made when it is needed, and again after it fails.
type link struct {
	config Config
	turn   wait.Turn // to dial
	tasks  sync.WaitGroup

	mu     sync.Mutex
	conn   *connection
	closed bool
}

func newLink(config Config) *link { return &link{config: config, turn: wait.NewTurn()} }

func (l *link) connect(ctx context.Context, heartbeat time.Duration) (*connection, error) {
	if err := l.turn.Take(ctx); err != nil {
		return nil, err
	}
	defer l.turn.Release()
	l.mu.Lock()
	old, closed := l.conn, l.closed
	l.mu.Unlock()
	switch {
	case closed:
		return nil, amqp.ErrClosed
	case old != nil && !old.IsClosed():
		return old, nil
	case old != nil:
		old.cut() // the client does not, while a write is stuck
	}
	conn, err := l.config.dial(ctx, heartbeat)
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	if closed = l.closed; !closed {
		l.conn = conn
	}
	l.mu.Unlock()
	if closed {
		conn.close()
		return nil, amqp.ErrClosed
	}
	return conn, nil
}

// start runs work that ends with its connection at the latest, unless the link is closed.
func (l *link) start(work func()) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		l.tasks.Go(work)
	}
	return !l.closed
}

// run waits for work, and leaves it behind if ctx ends.
func (l *link) run(ctx context.Context, work func() error) error {
	done := make(chan error, 1)
	if !l.start(func() { done <- work() }) {
		return amqp.ErrClosed
	}
	return await(ctx, done)
}

func await(ctx context.Context, done <-chan error) error {
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// call lends work a channel of its own, since a refusal closes the channel under all
// who use it, and a returned message does not say whose it is.
func (l *link) call(ctx context.Context, work func(*channel) error) error {
	conn, err := l.connect(ctx, 0)
	if err != nil {
		return err
	}
	select {
	case conn.calls <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	return classify(l.run(ctx, func() error {
		defer func() { <-conn.calls }()
		ch, err := conn.borrow()
		if err != nil {
			return err
		}
		if err = work(ch); err == nil {
			conn.idle <- ch
		} else {
			_ = ch.Close()
		}
		return err
	}))
}

func (l *link) close() {
	l.mu.Lock()
	conn := l.conn
	l.closed = true
	l.mu.Unlock()
	if conn != nil {
		conn.close()
	}
	l.tasks.Wait()
}

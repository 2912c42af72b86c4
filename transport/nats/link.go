package nats

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

const (
	reconnectWait = 250 * time.Millisecond
	// tryLimit bounds a call, since a cluster that is choosing a leader may never answer it.
	tryLimit = 10 * time.Second
)

var errDisconnected = errors.New("the connection was lost")

type driver struct {
	options     natsgo.Options
	replicas    int // 0 for the default
	syncsAlways bool
	acceptLoss  []string
	link        atomic.Pointer[link]
	dialing     wait.Turn // guards closed
	closed      bool

	readings     boxReadings
	checkedBoxes sync.Map
}

// link is a client, which reconnects by itself until a server's error closes it.
type link struct {
	conn      *natsgo.Conn
	js        jetstream.JetStream
	epoch     atomic.Pointer[epoch]
	publisher publisher

	// The client has these too, but behind the lock that it holds as it dials.
	reconnecting, closed atomic.Bool
}

// epoch lasts until the next disconnection, of which the client tells no request or subscription.
type epoch struct {
	context.Context
	end context.CancelFunc
}

func (l *link) newEpoch() {
	ctx, end := context.WithCancel(context.Background())
	if old := l.epoch.Swap(&epoch{ctx, end}); old != nil {
		old.end()
	}
}

// follow has the client tell the link of each change in its state, before it tells the user.
func (l *link) follow(options *natsgo.Options) {
	users := *options
	tell := func(handler natsgo.ConnHandler, conn *natsgo.Conn) {
		if handler != nil {
			handler(conn)
		}
	}
	options.DisconnectedErrCB = func(conn *natsgo.Conn, err error) {
		l.reconnecting.Store(true)
		l.newEpoch()
		if users.DisconnectedErrCB != nil {
			users.DisconnectedErrCB(conn, err)
		} else {
			tell(users.DisconnectedCB, conn)
		}
	}
	options.ReconnectedCB = func(conn *natsgo.Conn) {
		l.reconnecting.Store(false)
		tell(users.ReconnectedCB, conn)
	}
	options.ClosedCB = func(conn *natsgo.Conn) {
		l.closed.Store(true)
		tell(users.ClosedCB, conn)
	}
}

func (d *driver) connect(ctx context.Context) (*link, error) {
	if l := d.link.Load(); l != nil && !l.closed.Load() {
		if l.reconnecting.Load() {
			return nil, errDisconnected
		}
		return l, nil
	}
	if err := d.dialing.Take(ctx); err != nil {
		return nil, err
	}
	defer d.dialing.Release()
	switch l := d.link.Load(); {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case d.closed:
		return nil, natsgo.ErrConnectionClosed
	case l != nil && !l.closed.Load():
		return l, nil
	}
	l, options := new(link), d.options
	l.newEpoch()
	l.follow(&options)
	l.publisher.dialer = newDialer(&options)
	options.CustomDialer = l.publisher.dialer
	var err error
	if l.conn, err = options.Connect(); err != nil {
		return nil, err
	}
	if l.js, err = jetstream.New(l.conn); err == nil {
		err = l.publisher.listen(l.conn)
	}
	if err != nil {
		l.conn.Close()
		return nil, err
	}
	d.link.Store(l)
	return l, nil
}

func (d *driver) Close() error {
	d.dialing.Lock()
	defer d.dialing.Release()
	d.closed = true
	if l := d.link.Load(); l != nil {
		l.closed.Store(true)
		l.conn.Close()
	}
	return nil
}

// call makes one try, which a disconnection ends.
func (d *driver) call(ctx context.Context, try func(context.Context, *link) error) error {
	l, err := d.connect(ctx)
	if err != nil {
		return err
	}
	return l.call(ctx, l.epoch.Load(), func(ctx context.Context) error { return try(ctx, l) })
}

func (l *link) call(ctx context.Context, during *epoch, try func(context.Context) error) error {
	if during.Err() != nil {
		return errDisconnected
	}
	ctx, cancel := context.WithTimeout(ctx, tryLimit)
	defer cancel()
	defer context.AfterFunc(during.Context, cancel)()
	return l.explain(during, try(ctx))
}

// explain says why a call failed, where the client does not.
func (l *link) explain(during *epoch, err error) error {
	switch unanswered := errors.Is(err, context.DeadlineExceeded) || errors.Is(err, natsgo.ErrTimeout); {
	case errors.Is(err, context.Canceled) && during.Err() != nil || errors.Is(err, natsgo.ErrReconnectBufExceeded):
		return errDisconnected
	case unanswered && errors.Is(l.conn.LastError(), natsgo.ErrPermissionViolation):
		return fmt.Errorf("%w; the server's last error was: %w", err, l.conn.LastError())
	}
	return classify(err)
}

// The server's codes that the client has no name for.
const (
	codeNoPeers             jetstream.ErrorCode = 10005 // too few servers are up
	codeReplicasNeedCluster jetstream.ErrorCode = 10074
	codeNoTier              jetstream.ErrorCode = 10120 // the account may not have that many replicas
	codeInvalidStream       jetstream.ErrorCode = 10052
)

// classify tells the errors that a repeat would not cure.
func classify(err error) error {
	if err == nil {
		return nil
	}
	api, ok := errors.AsType[*jetstream.APIError](err)
	switch {
	case errors.Is(err, natsgo.ErrMaxPayload) || ok && api.ErrorCode == jetstream.JSErrCodeStreamMessageExceedsMaximum:
		return fmt.Errorf("%w: %w", sentinel.ErrTooLarge, err)
	case isAbsent(err):
		return broker.ErrNotFound
	case ok && (api.Code == http.StatusBadRequest && api.ErrorCode != codeNoPeers || api.ErrorCode == codeReplicasNeedCluster || api.ErrorCode == codeInvalidStream):
		return sentinel.Invalidf("%w", err)
	}
	return err
}

func isAbsent(err error) bool {
	return errors.Is(err, jetstream.ErrStreamNotFound) || errors.Is(err, jetstream.ErrConsumerNotFound) || errors.Is(err, jetstream.ErrConsumerDoesNotExist)
}

//go:build unix

package nats_test

import (
	"context"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	natsgo "github.com/nats-io/nats.go"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/nats"
)

// stalling dials connections, of which the latest can be made to act as if its server had stopped reading.
type stalling struct{ latest atomic.Pointer[stallable] }

type stallable struct {
	net.Conn
	unread  net.Conn
	stalled atomic.Bool
	mute    atomic.Bool // what is written goes nowhere
}

func (s *stalling) Dial(network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(context.Background(), network, address)
	if err != nil {
		return nil, err
	}
	c := &stallable{Conn: conn}
	c.unread, _ = net.Pipe()
	s.latest.Store(c)
	return c, nil
}

func (c *stallable) Write(p []byte) (int, error) {
	if c.mute.Load() {
		return len(p), nil
	} else if !c.stalled.Load() {
		return c.Conn.Write(p)
	}
	n, err := c.Conn.Write(p[:min(len(p), 1)]) // the last room in the socket
	if err == nil {
		_, err = c.unread.Write(p[n:])
	}
	return n, err
}

func (c *stallable) SetWriteDeadline(t time.Time) error {
	_ = c.unread.SetWriteDeadline(t)
	return c.Conn.SetWriteDeadline(t)
}

func TestASendToASilentServerEndsWithItsContextOrItsLimit(t *testing.T) {
	t.Parallel()
	for want, limit := range map[error]time.Duration{context.Canceled: time.Hour, context.DeadlineExceeded: 200 * time.Millisecond} {
		dialer, sys := new(stalling), check.Must(actors.NewSystem())
		bus := check.Must(nats.Open(t.Context(), start(t).config(natsgo.SetCustomDialer(dialer)), broker.SendLimit(limit)))
		check.OK(t, actors.Register[int](sys, "numbers", actors.Via(bus)))
		dialer.latest.Load().mute.Store(true)
		ctx, cancel := context.WithCancel(t.Context())
		if limit == time.Hour {
			time.AfterFunc(200*time.Millisecond, cancel)
		}
		began, err := time.Now(), actors.Publish(ctx, sys, 1)
		check.Is(t, err, want)
		check.Is(t, err, actors.ErrOutcomeUnknown)
		check.True(t, time.Since(began) < 8*time.Second, "it waited for the driver's own limit: %v", time.Since(began))
		cancel()
		node{System: sys}.stop()
	}
}

func TestSendGetsPastAServerThatStopsReading(t *testing.T) {
	t.Parallel()
	dialer, sys := new(stalling), check.Must(actors.NewSystem())
	defer node{System: sys}.stop()
	bus := check.Must(nats.Open(t.Context(), start(t).config(natsgo.SetCustomDialer(dialer))))
	check.OK(t, actors.Register[string](sys, "text", actors.Via(bus)))
	dialer.latest.Load().stalled.Store(true)
	check.OK(t, actors.Publish(t.Context(), sys, strings.Repeat("x", 100_000)))
}

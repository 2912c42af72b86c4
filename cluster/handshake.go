package cluster

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/mailroom/mailroom/internal/wire"
)

const (
	protocolVersion    = 2
	minProtocolVersion = 2
	handshakeLimit     = 5 * time.Second
	maxHelloBytes      = 16 << 10
)

// conn is an authenticated connection to a peer.
type conn struct {
	*tls.Conn
	network *network
	raw     net.Conn
	cork    cork
	reader  *bufio.Reader
}

func (n *network) wrap(raw net.Conn, side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) *conn {
	c := &conn{network: n, raw: raw}
	c.cork.Conn, c.cork.spare = &readAhead{Conn: raw, spare: &n.spare}, &n.spare
	c.Conn = side(&c.cork, config)
	c.reader = bufio.NewReader(c.Conn)
	_ = raw.SetDeadline(time.Now().Add(handshakeLimit))
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.conns[c] = struct{}{}; n.ctx.Err() != nil {
		_ = raw.Close()
	}
	return c
}

func (c *conn) Read(p []byte) (int, error) { return c.reader.Read(p) }

// Write is for one goroutine at a time.
func (c *conn) Write(p []byte) (n int, _ error) {
	if len(p) <= recordBytes {
		return c.Conn.Write(p)
	}
	err := c.cork.around(func() (err error) { n, err = c.Conn.Write(p); return err })
	return n, err
}

// Close skips TLS's farewell, which can block. Frames say what has arrived.
func (c *conn) Close() error {
	c.network.mu.Lock()
	delete(c.network.conns, c)
	c.network.mu.Unlock()
	return c.raw.Close()
}

func (c *conn) send(hello *wire.Hello, side string) error {
	n := c.network
	hello.Version, hello.MinVersion, hello.From, hello.FromAddr = protocolVersion, minProtocolVersion, n.id, n.addr.String()
	hello.Proof = (*n.keys.Load())[0].proof(c.Conn, side)
	out := bufio.NewWriter(c)
	_, err := protodelim.MarshalTo(out, hello)
	return errors.Join(err, out.Flush())
}

// receive reads the peer's Hello, and returns why it must be refused, if it must.
func (c *conn) receive(side string) (*wire.Hello, wire.Hello_Refusal, error) {
	hello := new(wire.Hello)
	switch err := (protodelim.UnmarshalOptions{MaxSize: maxHelloBytes}).UnmarshalFrom(c.reader, hello); {
	case err != nil:
		return nil, 0, err
	case !c.network.keys.Load().proves(c.Conn, side, hello.GetProof()):
		return hello, wire.Hello_SECRET, nil
	case hello.GetVersion() < minProtocolVersion || hello.GetMinVersion() > protocolVersion:
		return hello, wire.Hello_VERSION, nil
	}
	return hello, hello.GetRefusal(), nil
}

// answer ends the acceptor's side of the handshake.
func (c *conn) answer(hello *wire.Hello) error {
	err := c.send(hello, "acceptor")
	if err != nil {
		_ = c.Close()
		return err
	}
	return c.raw.SetDeadline(time.Time{})
}

// accept returns nil unless the other side has the secret and speaks our protocol.
func (n *network) accept(raw net.Conn) (*conn, *wire.Hello) {
	c := n.wrap(raw, tls.Server, n.keys.Load().tlsConfig(n.cfg.TLS))
	hello, refusal, err := c.receive("dialler")
	if err == nil && refusal == wire.Hello_NONE {
		if _, err = netip.ParseAddrPort(hello.GetFromAddr()); err == nil {
			return c, hello
		}
	}
	switch refusal {
	case wire.Hello_SECRET: // it learns nothing about this node
		_, _ = protodelim.MarshalTo(c, &wire.Hello{Refusal: refusal})
	case wire.Hello_VERSION:
		_ = c.answer(&wire.Hello{Refusal: refusal})
	default:
	}
	_ = c.Close()
	return nil, nil
}

// dial returns a connection and the peer's answer, which may refuse the session.
func (n *network) dial(ctx context.Context, addr string, hello *wire.Hello) (*conn, *wire.Hello, error) {
	limited, cancel := context.WithTimeout(ctx, handshakeLimit)
	raw, err := n.host.Dial(limited, addr)
	cancel()
	if err != nil {
		return nil, nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = raw.Close() })()
	config := n.keys.Load().tlsConfig(n.cfg.TLS)
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(addr)
	}
	c := n.wrap(raw, tls.Client, config)
	answer, err := c.introduce(hello)
	if err != nil {
		_ = c.Close()
		if isRejection(err) {
			err = fmt.Errorf("%w by the node at %s: %w", ErrRejected, addr, err)
		}
		return nil, nil, err
	}
	return c, answer, raw.SetDeadline(time.Time{})
}

type versionError struct{ min, max uint32 }

func (e *versionError) Error() string {
	return fmt.Sprintf("it speaks protocol versions %d to %d, and this node %d to %d; they cannot be in one cluster, so stop all the nodes of the older build first",
		e.min, e.max, minProtocolVersion, protocolVersion)
}

func (c *conn) introduce(hello *wire.Hello) (*wire.Hello, error) {
	if err := c.Handshake(); err != nil {
		return nil, err
	}
	sendErr := c.send(hello, "dialler") // if it fails, reading may still say why
	answer, refusal, err := c.receive("acceptor")
	switch {
	case isAlert(err):
		return nil, fmt.Errorf("it does not accept this node's secret or certificate: %w", err)
	case refusal == wire.Hello_SECRET:
		return nil, errWrongSecret
	case refusal == wire.Hello_VERSION:
		return nil, &versionError{answer.GetMinVersion(), answer.GetVersion()}
	}
	return answer, errors.Join(err, sendErr)
}

// isAlert reports whether the peer ended TLS on purpose.
func isAlert(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "remote error"
}

// isRejection tells a peer that will not have us from one that is down.
func isRejection(err error) bool {
	_, version := errors.AsType[*versionError](err)
	_, certificate := errors.AsType[*tls.CertificateVerificationError](err)
	return version || certificate || isAlert(err) || errors.Is(err, errWrongSecret)
}

package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/host"
)

// Config says how a node joins. Only Secret is required.
type Config struct {
	// Bind is the host and port to listen on, for both TCP and UDP. The default is
	// a free port of 127.0.0.1, and a missing host is 127.0.0.1 too. To listen on
	// every interface, write 0.0.0.0 and give Advertise.
	Bind string
	// Advertise is where other nodes reach this one, if that is not Bind. With no
	// port, it has that of Bind.
	Advertise string
	// Seeds are addresses or DNS names of other nodes. One with no port has this
	// node's. They are tried again every few seconds, so they need not be up.
	Seeds []string

	// Secret encrypts and authenticates everything between nodes. Make it with
	// [NewSecret]. Whoever has it is trusted as a node.
	Secret string
	// OtherSecrets are accepted from peers, but not used; see [Node.SetSecrets].
	OtherSecrets []string
	// TLS, if set, replaces the certificates that are made from the secret. It is
	// used as both client and server, so it needs Certificates, RootCAs and
	// ClientCAs, and a ServerName unless they name each node's address. Peers must
	// then have both a certificate and the secret.
	TLS *tls.Config

	// Labels describe the node to its peers.
	Labels map[string]string
	// OnEvent, if set, is told of each member that joins or leaves, this node
	// excepted, in order and on a goroutine of its own. It may block. It is not
	// called again once Shutdown has begun.
	OnEvent func(Event)

	// WindowMessages and WindowBytes limit what this node has sent to one remote
	// subscription and not yet heard the end of. Past either, senders wait. The
	// defaults are 10,000 and 32 MiB. One key may take no more than it leaves free.
	// WindowBytes also limits what is on its way to one node's listeners, which miss the messages past it.
	WindowMessages int
	WindowBytes    int

	// AllSides lets every side of a partition run entities, so a key can have an owner on each. By
	// default only the side with most of the members does. Give every node the same setting.
	AllSides bool
}

const (
	maxWindowMessages = 100_000
	maxWindowBytes    = 256 << 20
	maxNameBytes      = 255
	maxLabelBytes     = 16 << 10
)

func invalidf(format string, args ...any) error {
	return fmt.Errorf("%w: cluster: %w", actors.ErrInvalid, fmt.Errorf(format, args...))
}

// checked returns a copy of c with its defaults, or every problem with it.
func (c Config) checked(name string) (Config, error) {
	c.WindowMessages, c.WindowBytes = cmp.Or(c.WindowMessages, 10_000), cmp.Or(c.WindowBytes, 32<<20)
	c.Labels, c.Seeds = maps.Clone(c.Labels), slices.Clone(c.Seeds)
	var problems []error
	need := func(ok bool, format string, args ...any) {
		if !ok {
			problems = append(problems, invalidf(format, args...))
		}
	}
	need(len(name) <= maxNameBytes && utf8.ValidString(name), "the node's name must be UTF-8, and at most %d bytes", maxNameBytes)
	need(c.WindowMessages > 0 && c.WindowMessages <= maxWindowMessages, "WindowMessages: give 1 to %d", maxWindowMessages)
	need(c.WindowBytes > 0 && c.WindowBytes <= maxWindowBytes, "WindowBytes: give 1 to %d", maxWindowBytes)
	size := 0
	for key, value := range c.Labels {
		size += len(key) + len(value)
		need(utf8.ValidString(key) && utf8.ValidString(value), "the label %q is not UTF-8", key)
	}
	need(size <= maxLabelBytes, "Labels: they have %d bytes, and the most is %d", size, maxLabelBytes)
	c.Seeds = slices.DeleteFunc(c.Seeds, func(seed string) bool { return strings.TrimSpace(seed) == "" }) // as from splitting an empty list
	for _, seed := range c.Seeds {
		_, _, err := splitAddr(seed, 1)
		need(err == nil, "the seed %q: %w", seed, err)
	}
	return c, errors.Join(problems...)
}

// splitAddr reads "host", "host:port" or ":port".
func splitAddr(addr string, defaultPort uint16) (host string, port uint16, err error) {
	addr = strings.TrimSpace(addr)
	if ip, err := netip.ParseAddr(strings.Trim(addr, "[]")); err == nil {
		return ip.String(), defaultPort, nil
	}
	if !strings.Contains(addr, ":") {
		addr += ":" + strconv.Itoa(int(defaultPort))
	}
	host, digits, err := net.SplitHostPort(addr)
	number, badPort := strconv.ParseUint(digits, 10, 16)
	if err != nil || badPort != nil || strings.ContainsAny(host, " ,/") {
		return "", 0, errors.New("give one host, or host:port")
	}
	return cmp.Or(host, "127.0.0.1"), uint16(number), nil
}

// resolve returns the addresses behind a name, IPv4 first. memberlist is only
// ever given these: it would take a name as "every interface".
func resolve(ctx context.Context, machine host.Host, addr string, defaultPort uint16) ([]netip.AddrPort, error) {
	name, port, err := splitAddr(addr, defaultPort)
	if err != nil {
		return nil, err
	}
	ips, err := machine.Resolve(ctx, name)
	var addrs []netip.AddrPort
	for _, ip := range ips {
		addrs = append(addrs, netip.AddrPortFrom(ip.Unmap(), port))
	}
	slices.SortFunc(addrs, netip.AddrPort.Compare)
	return addrs, err
}

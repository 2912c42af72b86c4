package cluster_test

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/check"
)

// All but the rotation run on real sockets.

func TestBadConfigs(t *testing.T) {
	c := newCluster(t)
	n := c.system("a")
	for want, change := range map[string]func(*cluster.Config){
		"missing or weak": func(cfg *cluster.Config) { cfg.Secret = "" },
		"weak":            func(cfg *cluster.Config) { cfg.Secret = "correct horse battery" },
		"NewSecret":       func(cfg *cluster.Config) { cfg.Secret = strings.Repeat("password12", 4) },
		"random":          func(cfg *cluster.Config) { cfg.OtherSecrets = []string{strings.Repeat("a", 63) + "b"} },
		"give Advertise":  func(cfg *cluster.Config) { cfg.Bind = "0.0.0.0:0" },
		"host:port":       func(cfg *cluster.Config) { cfg.Seeds = []string{"127.0.0.1:1,127.0.0.1:2"} },
		"WindowBytes":     func(cfg *cluster.Config) { cfg.WindowBytes = -1 },
	} {
		err := c.tryJoin(n, change)
		check.Is(t, err, actors.ErrInvalid)
		check.Says(t, err, want)
	}
	c.join(n, func(cfg *cluster.Config) { cfg.Bind, cfg.Secret = "localhost:0", cfg.Secret+"\n" })
	check.True(t, strings.HasPrefix(n.Addr(), "127.0.0.1:"), "it is at %s", n.Addr())
	check.Is(t, check.Err(cluster.Join(bg, n.System, cluster.Config{Secret: c.secret})), actors.ErrNameTaken)
	check.Equal(t, c.start("b").names(), "a b")
}

func TestAWrongSecretSaysSo(t *testing.T) {
	c := newCluster(t)
	a, other := c.start("a"), cluster.NewSecret()
	for _, others := range [][]string{nil, {c.secret}} {
		err := c.tryJoin(c.system("b"), func(cfg *cluster.Config) { cfg.Secret, cfg.OtherSecrets = other, others })
		check.Is(t, err, cluster.ErrRejected)
		check.Says(t, err, "secret", a.Addr())
	}
	check.Equal(t, a.names(), "a")
}

func TestAClientWithoutTheSecretGetsNothing(t *testing.T) {
	c := newCluster(t)
	a := c.start("a")
	for _, dial := range []func() (net.Conn, error){
		func() (net.Conn, error) { return net.Dial("tcp", a.Addr()) },
		func() (net.Conn, error) { return tls.Dial("tcp", a.Addr(), &tls.Config{InsecureSkipVerify: true}) },
		func() (net.Conn, error) { return net.Dial("udp", a.Addr()) },
	} {
		conn := check.Must(dial())
		_, _ = conn.Write(bytes.Repeat([]byte("hello"), 20))
		check.OK(t, conn.SetDeadline(time.Now().Add(200*time.Millisecond)))
		got, _ := io.ReadAll(conn)
		check.Equal(t, string(got), "")
		_ = conn.Close() // TLS cannot say goodbye if the node has hung up
	}
	check.Equal(t, c.start("b").names(), "a b")
}

func TestTheSecretRotatesWithNoDowntime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, s := newCluster(t), newSequence(t)
		a, b := c.start("a"), s.worker(c, "b")
		stop := s.stream(a)
		old, fresh := c.secret, cluster.NewSecret()
		for _, step := range [][]string{{old, fresh}, {fresh, old}, {fresh}} {
			for _, n := range []*node{a, b} {
				check.OK(t, n.SetSecrets(step[0], step[1:]...))
				s.progress("b")
			}
		}
		stop()
		check.Is(t, c.tryJoin(c.system("old")), cluster.ErrRejected)
		c.secret = fresh
		check.Equal(t, c.start("d").names(), "a b d")
	})
}

func ownTLS() *tls.Config {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der := check.Must(x509.CreateCertificate(rand.Reader, template, template, public, private))
	pool := x509.NewCertPool()
	pool.AddCert(check.Must(x509.ParseCertificate(der)))
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}, RootCAs: pool, ClientCAs: pool}
}

func TestOwnCertificatesComeOnTopOfTheSecret(t *testing.T) {
	c, own := newCluster(t), ownTLS()
	use := func(cfg *cluster.Config) { cfg.TLS = own }
	a, b := c.start("a", use), c.start("b", use)
	answerName[int](b)
	check.Equal(t, ask(a, 0), "b")
	check.Is(t, c.tryJoin(c.system("x"), func(cfg *cluster.Config) { cfg.TLS = ownTLS() }), cluster.ErrRejected)
	check.Says(t, c.tryJoin(c.system("y"), use, func(cfg *cluster.Config) { cfg.Secret = cluster.NewSecret() }), "another secret")
}

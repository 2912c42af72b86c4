//go:build unix

package pgtest

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
)

// Pooler is PgBouncer in transaction mode, in front of a server.
type Pooler struct {
	server *Server
	port   int
}

// Round robin gives a client another server connection at almost every
// transaction, so whatever leans on a session's state fails at once.
const poolerConfig = `[databases]
* = host=127.0.0.1 port=%d
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = trust
auth_file = %s
pool_mode = transaction
server_round_robin = 1
server_idle_timeout = 2
max_client_conn = 900
log_connections = 0
log_disconnections = 0
`

// StartPooler returns a pooler that lasts as long as the test. If PgBouncer is
// absent it skips the test, or fails it when MAILROOM_TEST_SERVERS is "required".
//
// Each database has up to 20 server connections. Idle ones soon close, so many databases can be used in turn.
func (s *Server) StartPooler(t testing.TB) *Pooler {
	t.Helper()
	program := filepath.Join(servertest.Installed(t, "pgbouncer"), "usr/sbin/pgbouncer")
	p := &Pooler{s, servertest.Port(t)}
	users, config := filepath.Join(s.dir, "users"), filepath.Join(s.dir, fmt.Sprint("pooler", p.port))
	for path, text := range map[string]string{users: `"postgres" ""` + "\n", config: fmt.Sprintf(poolerConfig, s.port, p.port, users)} {
		check.OK(t, os.WriteFile(path, []byte(text), 0o644)) //nolint:gosec // PgBouncer may run as another user
	}
	args := []string{config}
	if s.owner != nil {
		args = append(args, "-u", "postgres") // it too refuses to run as root
	}
	servertest.Start(t, p.port, nil, program, args...)
	return p
}

// NewDatabase returns a URL that leads through the pooler to an empty database.
func (p *Pooler) NewDatabase() (string, error) { return p.server.newDatabaseAt(p.port) }

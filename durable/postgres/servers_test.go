//go:build unix

package postgres_test

import (
	"database/sql"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/durabletest"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
)

func conform(t *testing.T, newDatabase func() (url string, err error)) {
	t.Helper()
	durabletest.Run(t, func(*testing.T) durabletest.Database {
		url := check.Must(newDatabase())
		return func() (*sql.DB, durable.Dialect, error) { return postgres.Connect(url) }
	})
}

// askAnew runs a query on a connection of its own.
func askAnew(t *testing.T, url, query string) (answer int) {
	t.Helper()
	conn := check.Must(pgx.Connect(t.Context(), url))
	defer conn.Close(t.Context())
	check.OK(t, conn.QueryRow(t.Context(), query, pgx.QueryExecModeSimpleProtocol).Scan(&answer))
	return answer
}

func TestConformanceOn18(t *testing.T) {
	t.Parallel()
	server := pgtest.Start18(t)
	check.Equal(t, askAnew(t, check.Must(server.NewDatabase()), "SELECT current_setting('server_version_num')::int / 10000"), 18)
	conform(t, server.NewDatabase)
}

func TestConformanceThroughPgBouncer(t *testing.T) {
	t.Parallel()
	conform(t, pgtest.Start(t).StartPooler(t).NewDatabase)
}

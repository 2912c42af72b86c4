//go:build unix

package postgres_test

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"testing"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
	"github.com/mailroom/mailroom/supervisor"
)

// managed is a database that an administrator looks after.
type managed struct {
	*testing.T
	url string
	db  *sql.DB
}

func (m managed) run(statements string) {
	m.Helper()
	check.OK(m.T, check.Err(m.db.ExecContext(m.Context(), statements)))
}

func (m managed) ask(query string) (answer string) {
	m.Helper()
	check.OK(m.T, m.db.QueryRowContext(m.Context(), query).Scan(&answer))
	return answer
}

func (m managed) as(role string) string { return strings.Replace(m.url, "postgres@", role+"@", 1) }

func (m managed) open(url string) error {
	store, err := postgres.Open(m.Context(), url)
	if err != nil {
		return err
	}
	return store.Close()
}

// works stores, answers and settles a message, and keeps and discards a dead letter.
func (m managed) works(url string) {
	m.Helper()
	store, err := postgres.Open(m.Context(), url)
	check.OK(m.T, err)
	defer store.Close()
	sys := check.Must(actors.NewSystem(durable.WithStore(store)))
	defer sys.Close()
	check.OK(m.T, actors.Register[string](sys, "word", actors.Via(store), actors.Key(strings.ToLower)))
	check.Must(actors.Handle(sys, "words", func(_ context.Context, word string) error {
		if word == "bad" {
			return supervisor.Permanent(errors.New("refused"))
		}
		return nil
	}))
	check.OK(m.T, actors.Send(m.Context(), sys, "bad"))
	check.OK(m.T, actors.Send(m.Context(), sys, "good", actors.ID("1"), actors.Confirm()))
	check.Await(m.T, "a letter to discard", func() bool { return check.Must(sys.DeadLetters().Discard(m.Context(), actors.Filter{})) == 1 })
	check.OK(m.T, sys.Health(m.Context()))
}

func TestManagedDatabases(t *testing.T) {
	t.Parallel()
	const publish = `CREATE PUBLICATION everything FOR ALL TABLES`
	const older = `CREATE TABLE mailroom_schema (version INTEGER NOT NULL); INSERT INTO mailroom_schema VALUES (0)`
	server := pgtest.Start(t)
	for name, test := range map[string]func(managed){
		"ARoleThatCannotCreateUsesTablesThatExist": func(m managed) {
			check.OK(m.T, m.open(m.url))
			m.run(`CREATE ROLE app LOGIN; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app`)
			m.works(m.as("app"))
			m.run(`UPDATE mailroom_schema SET version = 9999`)
			check.Is(m.T, m.open(m.as("app")), durable.ErrNewerSchema)
		},
		"ARoleThatLacksRightsIsToldTheCure": func(m managed) {
			m.run(`CREATE ROLE guest LOGIN`)
			for _, step := range []string{`SELECT`, older, `GRANT ALL ON mailroom_schema TO guest`} {
				m.run(step)
				err := m.open(m.as("guest"))
				check.Is(m.T, err, actors.ErrInvalid)
				check.Says(m.T, err, "permission denied", "mailroom_", "open the store once as a role that may")
			}
			check.Equal(m.T, m.ask(`SELECT version FROM mailroom_schema`), "0")
		},
		"EachSchemaHasItsOwnTables": func(m managed) {
			check.OK(m.T, m.open(m.url))
			m.run(`CREATE SCHEMA tenant`)
			check.OK(m.T, m.open(m.url+"&search_path=tenant,public"))
			check.Equal(m.T, m.ask(`SELECT count(*) FROM tenant.mailroom_messages`), "0")
		},
		"NewTablesUnderAPublication": func(m managed) {
			m.run(publish)
			m.works(m.url)
			// Without a primary key, a published table takes no update and no delete.
			check.Equal(m.T, m.ask(`SELECT coalesce(string_agg(relname, ' '), '') FROM pg_class c
				WHERE relkind = 'r' AND relname LIKE 'mailroom%' AND relname <> 'mailroom_schema'
				AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)`), "")
		},
		"AMigrationUnderAPublication": func(m managed) {
			m.run(older + ";" + publish)
			m.works(m.url)
			check.Equal(m.T, m.ask(`SELECT count(*) = 1 AND min(version) > 0 FROM mailroom_schema`), "true")
		},
	} {
		t.Run(name, func(t *testing.T) {
			url := check.Must(server.NewDatabase())
			db, _, err := postgres.Connect(url)
			check.OK(t, err)
			defer db.Close()
			m := managed{t, url, db}
			m.run(`REVOKE CREATE ON SCHEMA public FROM PUBLIC`) // as it is from version 15
			test(m)
		})
	}
}

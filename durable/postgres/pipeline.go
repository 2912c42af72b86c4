package postgres

import (
	"context"
	"database/sql"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/mailroom/mailroom/durable"
)

// pipeline is the Dialect's.
func (s *server) pipeline(ctx context.Context, conn *sql.Conn, statements []durable.Statement) (succeeded int, err error) {
	err = conn.Raw(func(raw any) error {
		own, ok := raw.(*stdlib.Conn)
		if !ok {
			return fmt.Errorf("the connection is a %T; use the database that Connect returned, or set the Pipeline of its dialect to nil", raw)
		}
		succeeded, err = s.run(ctx, own.Conn(), statements)
		return err
	})
	return succeeded, err
}

// needsSync is true of each statement that may take a lock, where pgx's batch has one Sync for all. Only after a Sync does the server
// time an idle transaction, and a node that is cut off in the middle of its statements must not keep its locks. Each costs a packet.
func needsSync(statements []durable.Statement, i int) bool {
	sql := statements[i].SQL
	return i == len(statements)-1 || sql != begin && !strings.HasPrefix(sql, "SELECT set_config(")
}

func (s *server) run(ctx context.Context, conn *pgx.Conn, statements []durable.Statement) (succeeded int, err error) {
	described, args := make([]*pgconn.StatementDescription, len(statements)), make([]pgx.ExtendedQueryBuilder, len(statements))
	for i, one := range statements {
		if described[i], err = s.describe(ctx, conn, one.SQL); err != nil {
			return 0, err
		} else if err = args[i].Build(conn.TypeMap(), described[i], one.Args); err != nil {
			return 0, err
		}
	}
	p := conn.PgConn().StartPipeline(ctx)
	for i, d := range described {
		if a := &args[i]; d.Name != "" {
			p.SendQueryPrepared(d.Name, a.ParamValues, a.ParamFormats, a.ResultFormats)
		} else {
			p.SendQueryParams(d.SQL, a.ParamValues, d.ParamOIDs, a.ParamFormats, a.ResultFormats)
		}
		if needsSync(statements, i) {
			p.SendPipelineSync()
		}
	}
	for err = p.Flush(); err == nil && succeeded < len(statements); {
		if err = readResult(conn, p, statements[succeeded]); err == nil {
			if succeeded++; needsSync(statements, succeeded-1) {
				_, err = p.GetResults()
			}
		}
	}
	if closeErr := p.Close(); err == nil {
		err = closeErr
	}
	return succeeded, err
}

func readResult(conn *pgx.Conn, p *pgconn.Pipeline, statement durable.Statement) error {
	result, err := p.GetResults()
	reader, ok := result.(*pgconn.ResultReader)
	if err != nil {
		return err
	} else if !ok {
		return fmt.Errorf("the server gave a %T in place of a result", result)
	}
	rows := pgx.RowsFromResultReader(conn.TypeMap(), reader)
	defer rows.Close()
	for scan := rows.Scan; statement.Row != nil && rows.Next(); {
		if err := statement.Row(scan); err != nil {
			return err
		}
	}
	if rows.Close(); statement.Changed != nil {
		*statement.Changed = rows.CommandTag().RowsAffected()
	}
	return rows.Err()
}

// describe prepares a statement. Behind a pooler it only asks for its types, once for all connections.
func (s *server) describe(ctx context.Context, conn *pgx.Conn, text string) (*pgconn.StatementDescription, error) {
	if !s.isPooled.Load() {
		return conn.Prepare(ctx, text, text)
	} else if known, ok := s.described.Load(text); ok {
		return known.(*pgconn.StatementDescription), nil //nolint:forcetypeassert // it holds nothing else
	}
	d, err := conn.PgConn().Prepare(ctx, "", text, nil)
	if err == nil {
		s.described.Store(text, d)
	}
	return d, err
}

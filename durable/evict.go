package durable

import (
	"context"
	"log/slog"
)

// evict ends the open transactions of a node whose lease has run out. If that is frozen, or its machine is gone, the database
// would keep their locks, and the next run of each message would wait for the rows that the last has written.
//
// Nothing that is committed depends on it, so it runs beside the keeper, and a database that refuses it stops nothing else.
func (s *Store) evict(client string) {
	if client == "" || client == s.dialect.Client || s.dialect.Evict == "" {
		return
	}
	s.tasks.Go(func() {
		ctx, cancel := context.WithTimeout(s.ctx, writeLimit)
		defer cancel()
		reader := writer{store: s}
		defer reader.release()
		if err := reader.transact(ctx, func(t *txn) { t.run(s.dialect.Evict, client) }); err != nil && s.ctx.Err() == nil {
			s.log(slog.LevelWarn, "the transactions of a lost node could not be ended, so messages may wait for their locks", "client", client, "error", err)
		}
	})
}

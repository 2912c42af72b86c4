package durable

import (
	"context"
	"fmt"
	"strings"
	"time"
)

// The SQLSTATEs of a role that lacks a right, and of a change to a published table that has no primary key.
const (
	notAllowed        = "42501"
	noReplicaIdentity = "55000"
)

// migrate tries to create before it looks, since a look alone could find another schema's tables on the search path.
func (s *Store) migrate(ctx context.Context) error {
	const create = `CREATE TABLE IF NOT EXISTS @schema (version INTEGER NOT NULL)`
	var err error
	for limit, mayWait := time.Now().Add(migrationLimit), true; mayWait; {
		isOld := s.dialect.Busy != nil && s.isOld(ctx) // before the try, since another's migration may end just after that
		err = s.migrateAfter(ctx, create)
		mayWait = isOld && err != nil && s.dialect.Busy(err) && time.Now().Before(limit)
	}
	if sqlState(err) == noReplicaIdentity { // every other table has a primary key
		err = s.migrateAfter(ctx, `ALTER TABLE @schema REPLICA IDENTITY FULL`)
	}
	if sqlState(err) != notAllowed {
		return err
	}
	// PostgreSQL wants the right to create even for a table that exists.
	if again := s.migrateAfter(ctx, ""); !strings.HasPrefix(sqlState(again), notAllowed[:2]) { // the class has missing tables too
		return again
	}
	refusal := strings.TrimPrefix(err.Error(), ErrUnavailable.Error()+": ") // since waiting will not help
	return invalidf("this role may not create, migrate or read the %s tables; open the store once as a role that may, "+
		"and grant this one SELECT, INSERT, UPDATE and DELETE on them: %s", s.prefix, refusal)
}

// migrateAfter starts with a statement, unless that is empty. It is one transaction, so a kill undoes it. It holds
// the lock that version 1 takes too, so nodes that start together take turns.
func (s *Store) migrateAfter(ctx context.Context, first string) error {
	w := &writer{store: s}
	defer w.disconnect()
	steps, version, hasVersion := migrations(), 0, false
	err := w.transact(ctx, func(t *txn) {
		if t.lock(eventsLock); first != "" {
			t.execEach(first)
		}
		t.query(`SELECT version FROM @schema`, nil, func(scan scanner) { scan(&version); hasVersion = true })
		if version >= len(steps) {
			return
		}
		if hasVersion { // before the steps, so that no long migration is undone for want of a replica identity
			t.exec(`UPDATE @schema SET version = ?`, len(steps))
		} else {
			t.exec(`INSERT INTO @schema VALUES (?)`, len(steps))
		}
		for _, step := range steps[version:] {
			step(t)
		}
	})
	if err == nil && version > len(steps) {
		return fmt.Errorf("%w: the %s tables are at version %d, and it knows up to %d; upgrade it", ErrNewerSchema, s.prefix, version, len(steps))
	}
	return err
}

// migrationLimit is how long Open waits for another process that may be migrating a database with one writer.
const migrationLimit = 10 * time.Minute

func (s *Store) isOld(ctx context.Context) bool {
	version := 0
	return s.read(ctx, `SELECT version FROM @schema`, nil, func(scan scanner) { scan(&version) }) == nil && version < len(migrations())
}

// convertMessages gives the rows of version 1 their keys' hashes, a page at a time. Its leases go to one session,
// which lasts as long as they would have, since the node that has them may still be running its handlers.
func (t *txn) convertMessages() {
	const session = 1
	t.run(`INSERT INTO @epoch (id, latest) VALUES (1, {now})`)
	t.run(`UPDATE @messages SET state = 1, due = retry_at, lease = 0 WHERE state = 2 AND retry_at > due`)
	t.run(`INSERT INTO @sessions (id, generation, expires) SELECT CAST(? AS BIGINT), 1, due FROM @messages WHERE state IN (2, 3) ORDER BY due DESC LIMIT 1`, session)
	t.run(`UPDATE @messages SET holder = ?, lease = -1 WHERE state IN (2, 3)`, session)
	for from, count := int64(0), maxBatch; count == maxBatch && t.err == nil; {
		var rows [][]any
		first := from + 1
		count = 0
		t.query(`SELECT seq, state, priority, line IS NOT NULL, due, CASE WHEN line IS NOT NULL OR state = 0 THEN envelope END FROM @messages
			WHERE seq > ? ORDER BY seq LIMIT ?`, []any{from, maxBatch}, func(scan scanner) {
			var state, priority, due int64
			var hasLine bool
			var envelope []byte
			scan(&from, &state, &priority, &hasLine, &due, &envelope)
			count++
			p := parcel{stored: decodeStored(envelope)}
			switch isStaged := state == scheduled && due == 0; {
			case isStaged:
				rows = append(rows, []any{from, int64(firstState(p.keyHash())), p.keyHash()})
			case hasLine && state == ready && priority > 0:
				rows = append(rows, []any{from, int64(inLine), hashKey(p.stored.GetEnvelope().GetKey())})
			case hasLine:
				rows = append(rows, []any{from, state, hashKey(p.stored.GetEnvelope().GetKey())})
			}
		})
		t.forRows([]column{{"seq", number}, {"state", number}, {"key_hash", number}}, rows, `UPDATE @messages AS m
			SET state = v.state, key_hash = nullif(v.key_hash, 0) FROM {rows} WHERE m.seq = v.seq AND m.seq BETWEEN ? AND ?`, []any{first, from}, nil)
	}
	t.run(`INSERT INTO @blocks (seq, queue, key_hash, state)
		SELECT seq, queue, key_hash, CASE WHEN holder = 0 THEN 0 ELSE 1 END FROM @messages WHERE key_hash IS NOT NULL AND state <> 6`)
}

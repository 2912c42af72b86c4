package durable

import (
	"context"
	"fmt"
	"strings"
)

// The states of a row of messages. They are stored, and stand as digits in the
// SQL, since a partial index is not used for a parameter.
const (
	scheduled = 0 // not yet in a queue; it goes to its target at due
	waiting   = 1 // for its retry, at due
	leased    = 2 // until due
	committed = 3 // its handler's transaction has; until due, its worker will delete it
	ready     = 4
	suspect   = 5 // ready, but two workers died while they had it
	behind    = 6 // an earlier row has its line
	// 7 is a row that is a dead letter, and keeps its line until that is replayed or discarded.
)

// migrations has the statements that make each version of the schema from the one
// before. A version that has been released never changes. Times are Unix
// microseconds by the store's clock, and blobs are in proto/mailroom/v1/store.proto.
func migrations() [][]string {
	return [][]string{{
		`CREATE TABLE @subscriptions (type TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (type, name))`,
		`CREATE TABLE @messages (
			seq {serial},
			queue TEXT NOT NULL,
			state INTEGER NOT NULL,
			priority INTEGER NOT NULL,
			line {bytes},
			ticket {bytes},
			created BIGINT NOT NULL,
			due BIGINT NOT NULL,
			retry_at BIGINT NOT NULL DEFAULT 0,
			lease BIGINT NOT NULL DEFAULT 0,
			attempts INTEGER NOT NULL DEFAULT 0,
			crashes INTEGER NOT NULL DEFAULT 0,
			envelope {bytes} NOT NULL,
			body {bytes})`,
		`CREATE INDEX @messages_ready ON @messages (queue, priority, seq) WHERE state = 4`,
		`CREATE INDEX @messages_suspect ON @messages (queue, seq) WHERE state = 5`,
		`CREATE INDEX @messages_due ON @messages (due, seq) WHERE state < 4`,
		`CREATE INDEX @messages_line ON @messages (queue, line, seq) WHERE line IS NOT NULL`,
		`CREATE INDEX @messages_ticket ON @messages (ticket) WHERE ticket IS NOT NULL`,
		`CREATE TABLE @homes (queue TEXT PRIMARY KEY, holder BIGINT NOT NULL, expires BIGINT NOT NULL)`,
		`CREATE TABLE @seen (id {bytes} PRIMARY KEY, expires BIGINT NOT NULL)`,
		`CREATE INDEX @seen_expires ON @seen (expires)`,
		`CREATE TABLE @results (id {bytes} PRIMARY KEY, expires BIGINT NOT NULL, ending {bytes})`,
		`CREATE INDEX @results_expires ON @results (expires)`,
		`CREATE TABLE @schedules (
			name TEXT PRIMARY KEY,
			spec TEXT NOT NULL,
			zone TEXT NOT NULL,
			paused INTEGER NOT NULL DEFAULT 0,
			due BIGINT NOT NULL,
			envelope {bytes} NOT NULL,
			body {bytes})`,
		`CREATE INDEX @schedules_due ON @schedules (due) WHERE paused = 0`,
		`CREATE TABLE @letters (serial {bytes} PRIMARY KEY, actor {bytes} NOT NULL, id {bytes} NOT NULL, letter {bytes} NOT NULL)`,
		`CREATE INDEX @letters_actor ON @letters (actor, serial)`,
		`CREATE TABLE @events (
			position {serial},
			stream {bytes} NOT NULL,
			version BIGINT NOT NULL,
			commit_key {bytes},
			created BIGINT NOT NULL,
			kind TEXT NOT NULL,
			envelope {bytes} NOT NULL,
			body {bytes})`,
		`CREATE UNIQUE INDEX @events_stream ON @events (stream, version)`,
		`CREATE UNIQUE INDEX @events_commit ON @events (commit_key) WHERE commit_key IS NOT NULL`,
		`CREATE TABLE @snapshots (stream {bytes} PRIMARY KEY, version BIGINT NOT NULL, revision BIGINT NOT NULL, body {bytes})`,
		`CREATE TABLE @sagas (id {bytes} PRIMARY KEY, version BIGINT NOT NULL, saga {bytes})`,
		`CREATE TABLE @checkpoints (name TEXT PRIMARY KEY, turn BIGINT NOT NULL, held_until BIGINT NOT NULL, checkpoint {bytes})`,
	}}
}

// The SQLSTATEs of a role that lacks a right, and of a change to a published table that has no primary key.
const (
	notAllowed        = "42501"
	noReplicaIdentity = "55000"
)

// migrate tries to create before it looks, since a look alone could find another schema's tables on the search path.
func (s *Store) migrate(ctx context.Context) error {
	err := s.migrateAfter(ctx, `CREATE TABLE IF NOT EXISTS @schema (version INTEGER NOT NULL)`)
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

// migrateAfter starts with a statement, unless that is empty. It holds the store's
// lock throughout, so nodes that start together take turns.
func (s *Store) migrateAfter(ctx context.Context, first string) error {
	w := &writer{store: s}
	defer w.disconnect()
	steps, version, hasVersion := migrations(), 0, false
	err := w.transact(ctx, func(t *txn) {
		if t.lock(); first != "" {
			t.execOnce(first)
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
			for _, statement := range step {
				t.execOnce(statement)
			}
		}
	})
	if err == nil && version > len(steps) {
		return fmt.Errorf("%w: the %s tables are at version %d, and it knows up to %d; upgrade it", ErrNewerSchema, s.prefix, version, len(steps))
	}
	return err
}

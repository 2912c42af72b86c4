package durable

// The states of a row of messages. They are stored, and stand as digits in the
// SQL, since a partial index is not used for a parameter.
const (
	scheduled = 0 // not yet in a queue; it goes to its target at due
	waiting   = 1 // for its retry, at due
	leased    = 2 // to the session that is its holder
	committed = 3 // its handler's transaction has, and its holder will delete it
	ready     = 4 // for any node that takes it
	suspect   = 5 // ready, but two workers died while they had it
	inLine    = 6 // it has a key, whose owner leases it in its turn
	// 7 is a row that is a dead letter, and blocks its line until that is replayed or discarded.
)

// migrations makes each version of the schema from the one before. A version that has been released
// never changes. Times are Unix microseconds by the store's clock, and blobs are in proto/mailroom/v1/store.proto.
func migrations() []func(*txn) { return []func(*txn){(*txn).createVersion1, (*txn).migrateToVersion2} }

func (t *txn) createVersion1() {
	t.execEach(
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
	)
}

// migrateToVersion2 drops the column line and the table homes, so a node of version 1 can neither send nor claim.
func (t *txn) migrateToVersion2() {
	t.execEach(
		`DROP INDEX @messages_line`,
		`DROP INDEX @messages_due`,
		`DROP INDEX @messages_ready`,
		`ALTER TABLE @messages ADD COLUMN key_hash BIGINT`,
		`ALTER TABLE @messages ADD COLUMN holder BIGINT NOT NULL DEFAULT 0`,
		`ALTER TABLE @messages ADD COLUMN written BIGINT NOT NULL DEFAULT 0`,
		`ALTER TABLE @messages ADD COLUMN flow_key BIGINT NOT NULL DEFAULT 0`,
		`ALTER TABLE @results ADD COLUMN written BIGINT NOT NULL DEFAULT 0`,
		`CREATE TABLE @epoch (id INTEGER PRIMARY KEY, latest BIGINT NOT NULL)`,
		`CREATE TABLE @sessions (id BIGINT PRIMARY KEY, generation BIGINT NOT NULL, expires BIGINT NOT NULL, client TEXT)`,
		`CREATE TABLE @members (id BIGINT PRIMARY KEY, session BIGINT NOT NULL, shards BIGINT NOT NULL, member {bytes} NOT NULL)`,
		`CREATE TABLE @blocks (seq BIGINT PRIMARY KEY, queue TEXT NOT NULL, key_hash BIGINT NOT NULL, state INTEGER NOT NULL, written BIGINT NOT NULL DEFAULT 0)`,
		`CREATE TABLE @entities (key_hash BIGINT NOT NULL, name TEXT NOT NULL, entity_key {bytes} NOT NULL, entity {bytes} NOT NULL, PRIMARY KEY (key_hash, name))`,
		`CREATE INDEX @entities_key ON @entities (name, entity_key)`,
		`CREATE TABLE @controls (name TEXT PRIMARY KEY, version BIGINT NOT NULL, control {bytes})`,
		`CREATE TABLE @permits (
			id {bytes} NOT NULL,
			holder BIGINT NOT NULL,
			session BIGINT NOT NULL,
			version BIGINT NOT NULL,
			period BIGINT NOT NULL,
			held BIGINT NOT NULL,
			needs BIGINT NOT NULL,
			contested INTEGER NOT NULL,
			written BIGINT NOT NULL,
			expires BIGINT NOT NULL DEFAULT 0,
			PRIMARY KEY (id, holder))`,
		`CREATE INDEX @permits_session ON @permits (session) WHERE session <> 0`,
		`CREATE INDEX @permits_contested ON @permits (written) WHERE contested = 1`,
		`CREATE INDEX @permits_expires ON @permits (expires) WHERE expires > 0`,
		`CREATE TABLE @spent (id {bytes} NOT NULL, expires BIGINT NOT NULL, holder BIGINT NOT NULL, amount BIGINT NOT NULL, PRIMARY KEY (id, expires, holder))`,
		`CREATE INDEX @spent_expires ON @spent (expires) WHERE expires > 0`,
	)
	t.convertMessages()
	t.execEach(
		`DROP TABLE @homes`,
		`ALTER TABLE @messages DROP COLUMN line`,
		`ALTER TABLE @messages DROP COLUMN retry_at`,
		`CREATE INDEX @messages_due ON @messages (due, seq) WHERE state < 2`,
		`CREATE INDEX @messages_ready ON @messages (queue, flow_key, priority, seq) WHERE state = 4`,
		`CREATE INDEX @messages_ready_flows ON @messages (queue, priority, seq) WHERE state + 0 = 4 AND flow_key <> 0`,
		`CREATE INDEX @messages_in_flow ON @messages (queue, flow_key, seq) WHERE state + 0 = 6 AND flow_key <> 0`,
		`CREATE INDEX @messages_held ON @messages (holder) WHERE holder <> 0`,
		`CREATE INDEX @messages_in_line ON @messages (queue, seq) WHERE state = 6`,
		`CREATE INDEX @messages_line ON @messages (key_hash, queue, seq) WHERE state = 6 AND key_hash IS NOT NULL`,
		`CREATE INDEX @messages_written ON @messages (written, queue, (state + 0)) WHERE written > 0`,
		`CREATE INDEX @results_written ON @results (written) WHERE written > 0`,
		`CREATE INDEX @blocks_line ON @blocks (key_hash)`,
		`CREATE INDEX @blocks_watched ON @blocks (queue) WHERE state = 1`,
		`CREATE INDEX @blocks_ended ON @blocks (queue) WHERE state = 2`,
		`CREATE INDEX @blocks_written ON @blocks (written) WHERE written > 0`,
	)
}

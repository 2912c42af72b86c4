package durable

// A key's owner orders its rows in memory. When the first row leaves the owner's hands, as for a retry, a park or a
// move of its shard, the store records a block on its key. The owner forgets that line, and leases no row of it.
//
// A block is watched once its row is gone, or might go without a word. The owner deletes the watched blocks
// that have no row, and reads their lines again. So no key's order depends on a lock.

// block stops the lines of the keyed rows that meet a condition, until those are deleted.
func (t *txn) block(condition query) {
	t.send(sqlf(`INSERT INTO @blocks (seq, queue, key_hash, is_watched)
		SELECT seq, queue, key_hash, 0 FROM @messages WHERE ? AND key_hash + 0 > 0 {for update}
		ON CONFLICT (seq) DO UPDATE SET is_watched = 0`, condition), nil)
}

// blockHeld is block for rows that a worker may be settling, or have locked.
func (t *txn) blockHeld(condition query) {
	t.send(sqlf(`INSERT INTO @blocks (seq, queue, key_hash, is_watched)
		SELECT seq, queue, key_hash, 1 FROM @messages WHERE ? AND key_hash + 0 > 0 ON CONFLICT (seq) DO NOTHING`, condition), nil)
}

// unblock follows the deletion of rows that may have blocks.
func (t *txn) unblock(seqs []int64) {
	if len(seqs) > 0 {
		t.unblocks = true
		t.send(sqlf(`UPDATE @blocks SET is_watched = 1 WHERE seq ?`, t.store.amongNumbers(seqs)), nil)
	}
}

// isBlockedIn is a condition that a key has a block in one of these queues.
func isBlockedIn(queues []string, key string) query {
	return sqlf(`(SELECT 1 FROM @blocks AS b WHERE b.key_hash = `+key+` AND b.queue IN (?) LIMIT 1) IS NOT NULL`, listOf(queues))
}

// selectEndedBlocks selects those of a consumer's keys whose rows are gone.
func selectEndedBlocks(queues []string, shards shardSet) query {
	return sqlf(`SELECT seq FROM @blocks AS b WHERE is_watched = 1 AND queue IN (?) AND ?
		AND (SELECT 1 FROM @messages AS m WHERE m.seq = b.seq) IS NULL`, listOf(queues), shards.holds())
}

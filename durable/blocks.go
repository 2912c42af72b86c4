package durable

// A key's owner orders its rows in memory. When the first row leaves the owner's hands, as for a retry, a park or a
// move of its shard, the store records a block on its key. The owner forgets that line, and leases no row of it.
//
// Whoever deletes the row ends its block. The owner deletes the blocks that have ended, and reads their lines again. So no key's order depends on a lock.
//
// The state of a block is 0 while it stands, 2 once it has ended, and 1 if it must be watched, since its row might go without a word.

// block stops the lines of the keyed rows that meet a condition, until those are deleted.
func (t *txn) block(condition query) {
	t.send(sqlf(`INSERT INTO @blocks (seq, queue, key_hash, state)
		SELECT seq, queue, key_hash, 0 FROM @messages WHERE ? AND key_hash + 0 > 0 {for update}
		ON CONFLICT (seq) DO UPDATE SET state = 0`, condition), nil)
}

// blockHeld is block for rows that a worker may be settling, or have locked.
func (t *txn) blockHeld(condition query) {
	t.send(sqlf(`INSERT INTO @blocks (seq, queue, key_hash, state)
		SELECT seq, queue, key_hash, 1 FROM @messages WHERE ? AND key_hash + 0 > 0 ON CONFLICT (seq) DO NOTHING`, condition), nil)
}

// unblock follows the deletion of rows that may have blocks. One that was not deleted after all keeps its block.
func (t *txn) unblock(seqs []int64) {
	if len(seqs) > 0 {
		t.unblocks = true
		t.send(sqlf(`UPDATE @blocks SET state = 2, written = {txid} WHERE seq ? AND (SELECT 1 FROM @messages AS m WHERE m.seq = @blocks.seq) IS NULL`, t.store.amongNumbers(seqs)), nil)
	}
}

// isBlockedIn is a condition that a key has a block in one of these queues.
func isBlockedIn(queues []string, key string) query {
	return sqlf(`(SELECT 1 FROM @blocks AS b WHERE b.key_hash = `+key+` AND b.queue IN (?) LIMIT 1) IS NOT NULL`, listOf(queues))
}

// selectEndedBlocks selects those that meet a condition and whose rows are gone. It leaves out any that a snapshot saw end.
func selectEndedBlocks(since snapshot, condition query) query {
	const columns = `seq, queue, key_hash`
	ended := sqlf(`SELECT `+columns+` FROM @blocks WHERE state = 2 AND ?`, condition)
	if since.isTaken() {
		ended = writtenSince(since, columns, `@blocks`, condition)
	}
	return sqlf(`SELECT `+columns+` FROM @blocks AS b WHERE state = 1 AND ? AND (SELECT 1 FROM @messages AS m WHERE m.seq = b.seq) IS NULL UNION ALL ?`, condition, ended)
}

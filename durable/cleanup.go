package durable

import "time"

const (
	cleanEvery = time.Second
	// cleanAllEvery is how often a cleaning starts from the beginning, for rows that committed after they had expired.
	cleanAllEvery = 10 * time.Minute
)

// cleaning is how far the deletion of expired rows has come in each table, so that it does not pass over the deleted ones again.
type cleaning struct {
	from         [4]micros
	began        time.Time
	isUnfinished bool
}

// cleanUp takes more rows at a time than a transaction can add, so it keeps up under load.
func (t *txn) cleanUp(c *cleaning) {
	const limit = 2 * maxBatch
	if c.isUnfinished = false; time.Since(c.began) > cleanAllEvery {
		*c = cleaning{began: time.Now()}
	}
	for i, table := range []struct{ name, key, isIndexed string }{
		{"@seen", "id", ""}, {"@results", "id", ""}, {"@permits", "{row}", " AND expires > 0"}, {"@spent", "{row}", " AND expires > 0"},
	} {
		expired := sqlf(`SELECT `+table.key+` FROM `+table.name+` WHERE expires BETWEEN ? AND {now}`+table.isIndexed+` ORDER BY expires LIMIT ? {skip locked}`, c.from[i], limit)
		deleted := 0
		t.send(sqlf(`DELETE FROM `+table.name+` WHERE `+table.key+` ? RETURNING expires`, t.store.among(expired)), func(scan scanner) {
			var expires micros
			scan(&expires)
			deleted++
			c.from[i], c.isUnfinished = max(c.from[i], min(expires, after(t.now, -writeLimit))), c.isUnfinished || deleted == limit
		})
	}
}

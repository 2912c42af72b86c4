package durable

import (
	"database/sql"
	"maps"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/journal"
)

// commit is a journal.Commit on its way into the store.
type commit struct {
	*journal.Commit
	announced [][]*parcel // of each Append
	loose     []*parcel
	conflict  error // set by commitAll
}

// ledger is what the commits of one transaction depend on, as the earlier ones have left it, and what they write.
// Its maps are by digest, so no two kinds of key meet.
type ledger struct {
	isKnown  map[string]bool  // IDs in seen, and commit keys
	versions map[string]int64 // of streams and sagas

	seen    [][]any
	events  [][]any
	parcels []*parcel
}

// commitAll reads once for all the commits, under the lock of events. So concurrent saves share
// a sync and two round trips, and events get their positions in the order in which they commit.
func (t *txn) commitAll(commits []*commit) {
	if len(commits) == 0 {
		return
	}
	l := t.readLedger(commits)
	for _, c := range commits {
		c.conflict = t.commit(c, l)
	}
	if l.seen != nil {
		t.beImpatient()
	}
	t.forRows([]column{{"id", blob}, {"keep", number}}, l.seen, recordIDs(`{rows}`, `1 = 1`), nil, nil)
	t.forRows([]column{{"stream", blob}, {"version", number}, {"commit_key", blob}, {"created", number}, {"kind", text}, {"envelope", blob}, {"body", blob}},
		l.events, `INSERT INTO @events (stream, version, commit_key, created, kind, envelope, body) SELECT * FROM {rows}`, nil, nil)
	t.insert(l.parcels)
}

func (t *txn) readLedger(commits []*commit) *ledger {
	var ids, keys, sagas [][]byte
	streams := map[string][]any{}
	for _, c := range commits {
		if c.Once != "" {
			ids = append(ids, onceKey(c.Once))
		}
		if c.Saga != nil {
			sagas = append(sagas, sagaKey(c.Saga.ID))
		}
		for _, a := range c.Appends {
			keys, streams[a.Stream] = append(keys, commitKey(a)), []any{streamKey(a.Stream)}
		}
	}
	l := &ledger{isKnown: map[string]bool{}, versions: map[string]int64{}}
	noteKnown := func(scan scanner) {
		var key []byte
		scan(&key)
		l.isKnown[string(key)] = true
	}
	noteVersion := func(scan scanner) {
		var key []byte
		var version sql.NullInt64
		scan(&key, &version)
		l.versions[string(key)] = version.Int64
	}
	t.lock(eventsLock)
	forList(t, slices.Concat(ids, sagas), `SELECT id FROM @seen WHERE id {in list}`, nil, noteKnown)
	forList(t, keys, `SELECT commit_key FROM @events WHERE commit_key {in list}`, nil, noteKnown)
	forList(t, sagas, `SELECT id, version FROM @sagas WHERE id {in list}`, nil, noteVersion)
	t.forRows([]column{{"stream", blob}}, slices.Collect(maps.Values(streams)),
		`SELECT stream, (SELECT max(e.version) FROM @events AS e WHERE e.stream = v.stream) FROM {rows}`, nil, noteVersion)
	t.flush()
	return l
}

// commit checks everything before it writes anything, since others share the transaction.
func (t *txn) commit(c *commit, l *ledger) error {
	if c.Once != "" && l.isKnown[string(onceKey(c.Once))] {
		return nil
	}
	var fresh []int
	for i, a := range c.Appends {
		if l.isKnown[string(commitKey(a))] {
			continue
		}
		fresh = append(fresh, i)
		if version := l.versions[string(streamKey(a.Stream))]; version != a.Expected {
			return &journal.ConflictError{Stream: a.Stream, Expected: a.Expected, Actual: version}
		}
	}
	if len(fresh) == 0 && len(c.Appends) > 0 {
		return nil
	}
	if c.Saga != nil {
		if err := t.saveSaga(c.Saga, l); err != nil {
			return err
		}
	}
	if c.Once != "" {
		l.see(onceKey(c.Once), t.store.inboxWindow)
	}
	for _, i := range fresh {
		t.append(c.Appends[i], l)
		l.parcels = append(l.parcels, c.announced[i]...)
	}
	l.parcels = append(l.parcels, c.loose...)
	return nil
}

func (l *ledger) see(id []byte, window time.Duration) {
	if !l.isKnown[string(id)] {
		l.isKnown[string(id)], l.seen = true, append(l.seen, []any{id, window.Microseconds()})
	}
}

func commitKey(a *journal.Append) []byte {
	return digest("commit", slices.Concat(streamKey(a.Stream), []byte(a.CommitID)))
}

func (t *txn) append(a *journal.Append, l *ledger) {
	stream, key := streamKey(a.Stream), commitKey(a)
	for _, e := range a.Events {
		l.events = append(l.events, []any{stream, e.Envelope.GetVersion(), key, e.Envelope.GetUnixMicros(), e.Kind, encode(e.Envelope), e.Body})
		if l.versions[string(stream)] = e.Envelope.GetVersion(); key != nil {
			l.isKnown[string(key)], key = true, nil
		}
	}
	if s := a.Snapshot; s != nil {
		t.run(`INSERT INTO @snapshots (stream, version, revision, body) VALUES (?, ?, ?, ?)
			ON CONFLICT (stream) DO UPDATE SET version = excluded.version, revision = excluded.revision, body = excluded.body`, stream, s.Version, s.Revision, s.Body)
	}
}

func (t *txn) saveSaga(s *journal.Saga, l *ledger) error {
	id := sagaKey(s.ID)
	version := l.versions[string(id)]
	if l.isKnown[string(id)] {
		version = -1 // see readSaga
	}
	switch {
	case version != s.Version:
		return &journal.ConflictError{Stream: s.ID, Expected: s.Version, Actual: version}
	case s.Ended:
		t.run(`DELETE FROM @sagas WHERE id = ?`, id)
		l.see(id, t.store.inboxWindow)
	default:
		l.versions[string(id)] = version + 1
		t.run(`INSERT INTO @sagas (id, version, saga) VALUES (?, ?, ?)
			ON CONFLICT (id) DO UPDATE SET version = excluded.version, saga = excluded.saga`, id, version+1, encode(s.Saga))
	}
	return nil
}

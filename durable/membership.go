package durable

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// Between its rounds, the keeper brings its node's members up to date, and ends the sessions that have run out. Each member takes
// free shards up to its share, and gives up those beyond it. Every change is made under one lock, and raises the store's
// epoch, by which the other nodes notice it. Sends and claims never take that lock.

// turnLength is the least time for which one build has the keys of an Entities while another waits with commands of its own.
const turnLength = time.Second

// census is one reading of who is there.
type census struct {
	roster
	epoch, now micros
	expired    []int64 // the sessions of other nodes
	hasOwn     bool
}

// update is what is to become of a source's member.
type update struct {
	source   *source
	member   member
	serving  shardSet
	isGone   bool
	isNeeded bool    // the store has something else
	outside  []*hold // whose keys are not in its shards, and have no block
}

// consumedQueues returns those that any node consumed at the last census.
func (k *keeper) consumedQueues() []string {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.consumed
}

// wantSync may be called with any lock held.
func (k *keeper) wantSync() {
	k.needsSync.Store(true)
	k.poke()
}

// syncIfDue fails the waiting writes if it fails, since no round takes them until it has succeeded.
func (k *keeper) syncIfDue() error {
	k.mu.Lock()
	isDue := k.needsSync.Load() || !time.Now().Before(k.nextSync)
	hasOutcomesFirst := k.session.isLost && slices.ContainsFunc(k.outcomes, outcome.isDue) // whose messages would otherwise run again
	k.mu.Unlock()
	if !isDue || hasOutcomesFirst {
		return nil
	}
	err := k.sync()
	if err != nil {
		k.mu.Lock()
		k.fault = err
		k.mu.Unlock()
		k.failWrites(unavailable(errors.New(strings.TrimPrefix(err.Error(), ErrUnavailable.Error()+": "))), 0)
	}
	return err
}

// sync writes only if it must, since every node does it after every change.
func (k *keeper) sync() error {
	release, err := k.store.takeTurn(k.store.ctx)
	if err != nil {
		return err
	}
	k.mu.Lock()
	k.needsSync.Store(false)
	old := k.session
	k.inRound, k.nextSync = true, time.Now().Add(time.Hour)
	k.mu.Unlock()

	var c census
	var updates []update
	next, start, hasWritten := old.pass, time.Now(), false
	err = k.transact(&k.writer, func(t *txn) {
		c = t.takeCensus(old.id)
		isOver := old.id != 0 && (old.isLost || !c.hasOwn)
		if !isOver && old.doubtful == nil && c.expired == nil {
			if updates = k.decide(t, c, old.id); !slices.ContainsFunc(updates, func(u update) bool { return u.isNeeded }) && (old.id == 0 || updates != nil) {
				return
			}
		}
		t.lock(membersLock)
		if isOver {
			k.mu.Lock()
			lost := k.loseSession()
			k.mu.Unlock()
			k.revoke(lost)
			c.expired, next = append(c.expired, old.id), pass{}
		}
		for _, id := range c.expired {
			t.endSession(id, id == old.id)
		}
		if next.id != 0 && old.doubtful != nil {
			next = t.raiseGeneration(old)
		}
		start, hasWritten = time.Now(), true
		next, c, updates = k.writeMembers(t, next)
	})
	release()
	k.concludeSync(err, func() {
		if next.id != old.id {
			k.session = session{}
			k.session.extend(start, k.store.lease)
		}
		k.session.pass, k.session.doubtful, k.epoch, k.consumed = next, nil, c.epoch, c.queues()
		for _, u := range updates {
			u.apply(c.epoch)
		}
		if hasWritten { // one of its own members may want what another has given up
			k.look = true
			k.wantSync()
		}
	})
	return err
}

func (k *keeper) concludeSync(err error, apply func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.inRound, k.hasSyncFailed = false, err != nil
	broadcast(&k.changed)
	if err == nil {
		apply()
	} else {
		k.needsSync.Store(true)
	}
}

// takeCensus leaves out the members of sessions that have been ended, but not of those that have only run out.
func (t *txn) takeCensus(own int64) (c census) {
	t.ask(`SELECT latest, {now} FROM @epoch`, nil, func(scan scanner) { scan(&c.epoch, &c.now) })
	t.ask(`SELECT id, generation, expires FROM @sessions`, nil, func(scan scanner) {
		var id, generation, expires int64
		if scan(&id, &generation, &expires); id == own {
			c.hasOwn = generation > 0
		} else if expires <= c.now {
			c.expired = append(c.expired, id)
		}
	})
	t.query(selectMembers, nil, c.collect)
	return c
}

// raiseGeneration shuts out the session's earlier transactions, and frees the rows that they may have leased.
func (t *txn) raiseGeneration(s session) pass {
	next := pass{s.id, randomID()}
	t.lock(sessionLock(s.id))
	t.run(`UPDATE @sessions SET generation = ? WHERE id = ? AND generation > 0`, next.generation, s.id)
	doubtful := sqlf(`holder = ? AND holder <> 0 AND lease ?`, s.id, t.store.amongNumbers(s.doubtful))
	t.returnToLine(sqlf(`? AND due < 0 AND key_hash + 0 > 0`, doubtful), 0)
	t.putBack(doubtful, sqlf(released))
	return next
}

// writeMembers needs the members' lock. It begins a session if the node has members and none, and ends one that has no more.
func (k *keeper) writeMembers(t *txn, own pass) (pass, census, []update) {
	c, isNew := t.takeCensus(own.id), own.id == 0
	if isNew {
		own = pass{randomID(), 1}
	} else if !c.hasOwn { // it has been ended meanwhile, which the next census will find
		return own, c, nil
	}
	updates := k.decide(t, c, own.id)
	for _, u := range updates {
		if len(u.outside) > 0 {
			t.blockHeld(sqlf(`seq ?`, t.store.amongNumbers(seqsOf(u.outside))))
		}
		if m := u.member; u.isNeeded && u.isGone {
			t.run(`DELETE FROM @members WHERE id = ?`, m.id)
		} else if u.isNeeded {
			t.run(`INSERT INTO @members (id, session, shards, member) VALUES (?, ?, ?, ?)
				ON CONFLICT (id) DO UPDATE SET session = excluded.session, shards = excluded.shards, member = excluded.member`,
				m.id, own.id, m.shards.stored(), encode(m.Member))
		}
	}
	if updates == nil {
		t.endSession(own.id, true)
		own = pass{}
	} else if isNew {
		t.run(`INSERT INTO @sessions (id, generation, expires) VALUES (?, ?, {now} + ?)`, own.id, own.generation, t.store.lease.Microseconds())
	}
	t.members = true
	t.query(`UPDATE @epoch SET latest = CASE WHEN latest < {now} THEN {now} ELSE latest + 1 END RETURNING latest`, nil, func(scan scanner) { scan(&c.epoch) })
	return own, c, updates
}

// decide returns an update for each source. A shard that is to go is served no more from here on, whatever becomes of the transaction.
func (k *keeper) decide(t *txn, c census, session int64) (updates []update) {
	var strays []transport.Consumer
	var outsiders []int
	k.mu.Lock()
	for s := range k.sources {
		if t.err != nil {
			break
		}
		u, hasStrays := s.decide(c.roster, session)
		if hasStrays {
			strays = append(strays, s.tenure.entities)
		}
		if s.tenure != nil && u.serving == 0 && !u.member.GetLeaving() {
			outsiders = append(outsiders, len(updates))
		}
		updates = append(updates, u)
		c.roster = append(slices.DeleteFunc(slices.Clone(c.roster), func(m member) bool { return m.id == s.id }), u.member)
	}
	k.mu.Unlock()
	for _, entities := range strays {
		entities.Rebalance()
	}
	for _, i := range outsiders {
		k.considerTurn(t, c, &updates[i])
	}
	return updates
}

// decide needs the keeper's lock.
func (s *source) decide(r roster, session int64) (u update, hasStrays bool) {
	recorded, isRecorded := r.find(s.id)
	m := member{Member: s.describe(), id: s.id, session: session}
	if recorded.session == session {
		m.shards = s.owned & recorded.shards
	}
	rivals := r.rivalsOf(m)
	share := rivals.shareOf(m)
	if m.shards&rivals.shards() != 0 { // it has gained a queue whose keys another has, so it must start afresh
		m.Queues, share = recorded.GetQueues(), 0
	}
	if s.tenure == nil {
		m.shards = m.shards.first(share)
		u.serving = m.shards
	} else {
		if m.GetLeaving() && !s.tenure.isClosed { // it is draining
			share = m.shards.count()
		}
		m.shards, u.serving, hasStrays = s.tenure.shed(m.shards, s.slowShards(), s.pinnedShards(), share)
		if m.shards.count() > share {
			s.keeper.syncSoon()
		}
	}
	s.owned = m.shards
	s.serve(s.serving&u.serving, s.queues)

	var gained shardSet
	if !m.GetLeaving() {
		gained = (^(rivals.shards() | m.shards)).first(share - m.shards.count())
	}
	m.shards, u.serving = m.shards|gained, u.serving|gained
	u.source, u.member, u.isGone = s, m, m.GetLeaving() && m.shards == 0
	for _, h := range s.holds {
		if h.key != 0 && !h.isBlocking && !m.shards.hasKey(h.key) {
			u.outside = append(u.outside, h)
		}
	}
	if u.isGone {
		u.isNeeded = isRecorded
	} else {
		u.isNeeded = recorded.session != session || recorded.shards != m.shards || !proto.Equal(recorded.Member, m.Member) ||
			gained != 0 || s.tenure != nil && s.tenure.leased() != u.serving
	}
	return u, hasStrays
}

// describe needs the keeper's lock.
func (s *source) describe() *wire.Member {
	m := &wire.Member{Queues: s.wanted, Leaving: s.closed || s.keeper.draining || s.givesWay()}
	if s.intake != nil {
		m.Types = s.intake.types
	}
	for revision := 1; s.set != nil && revision <= s.set.revision; revision++ { // so that the build which reads the most owns the keys
		m.Types = append(m.Types, fmt.Sprint("revision ", revision))
	}
	if s.tenure != nil {
		m.Entities, m.AskedMicros = s.tenure.name, s.tenure.asked
	}
	return m
}

// apply acts on an update that has been committed. It needs the keeper's lock.
func (u update) apply(epoch micros) {
	s, k := u.source, u.source.keeper
	for _, h := range u.outside {
		h.isBlocking = true
	}
	if s.owned = u.member.shards; s.tenure != nil {
		s.tenure.serve(u.serving, epoch, k.session.term)
	}
	s.serve(u.serving, u.member.GetQueues())
	s.isListed = !u.isGone
	s.leaveIfDone()
}

// syncSoon needs the lock.
func (k *keeper) syncSoon() { k.nextSync = time.Now().Add(pollEvery) }

// considerTurn has an Entities ask for the keys, if commands wait that only its build takes.
func (k *keeper) considerTurn(t *txn, c census, u *update) {
	rivals := c.rivalsOf(u.member)
	leader, exists := rivals.leader()
	if !exists || u.member.takesAllOf(leader) || rivals.surpasses(u.member) {
		return
	}
	isWaiting := false
	if hasSettled := rivals.shards().count() == shardCount && c.now > after(c.epoch, turnLength); hasSettled {
		for _, queue := range u.member.GetQueues() {
			isWaiting = isWaiting || !slices.Contains(leader.GetQueues(), queue) && t.hasWork(queue)
		}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.syncSoon(); isWaiting {
		u.source.tenure.asked, u.member.AskedMicros, u.isNeeded = c.now, c.now, true
	}
}

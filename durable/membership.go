package durable

import (
	"errors"
	"slices"
	"strings"
	"time"
)

// Between its rounds, the keeper brings its node's members up to date, and ends the sessions that have run out. Each member takes
// free shards up to its share, and gives up those beyond it. Every change is made under one lock, and raises the store's
// epoch, by which the other nodes notice it. Sends and claims never take that lock.

// census is one reading of who is there.
type census struct {
	roster
	epoch, now micros
	expired    []int64 // the sessions of other nodes
	hasOwn     bool
	commands   commands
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
	var clients []string // of the sessions that it has ended
	next, start, hasWritten := old.pass, time.Now(), false
	err = k.transact(&k.writer, func(t *txn) {
		c, clients = t.takeCensus(old.id), nil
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
			clients = append(clients, t.endSession(id, id == old.id))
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
		for _, client := range clients {
			k.store.evict(client)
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
	c.commands = commands{}
	t.ask(selectCommands, nil, c.commands.collect)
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
			t.recordCommands(m, c.commands)
		}
	}
	if updates == nil {
		k.mu.Lock()
		k.loseSession() // its term must be over before its permits are free; with no sources, it has no holds to revoke
		k.mu.Unlock()
		t.endSession(own.id, true)
		own = pass{}
	} else if isNew {
		t.run(`INSERT INTO @sessions (id, generation, expires, client) VALUES (?, ?, {now} + ?, ?)`, own.id, own.generation, t.store.lease.Microseconds(), t.store.dialect.Client)
	}
	t.members = true
	t.query(`UPDATE @epoch SET latest = CASE WHEN latest < {now} THEN {now} ELSE latest + 1 END RETURNING latest`, nil, func(scan scanner) { scan(&c.epoch) })
	return own, c, updates
}

package durable

import (
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// turnLength is the least time for which one build has the keys of an Entities while another waits with commands of its own.
const turnLength = time.Second

// update is what is to become of a source's member.
type update struct {
	source   *source
	member   member
	serving  shardSet
	foreign  []string // see [source.foreign]
	isGone   bool
	isNeeded bool    // the store has something else
	outside  []*hold // whose keys are not in its shards, and have no block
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
		if u.foreign = c.commands.lackedBy(u.member); hasStrays {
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
		u.serving = m.shards.first(share)
		m.shards = u.serving | m.shards&s.debouncedShards()
	} else {
		if s.candidacy != nil {
			share = rivals.singletonShare(m)
		} else if m.GetLeaving() && !s.tenure.isClosed { // it is draining
			share = m.shards.count()
		}
		m.shards, u.serving, hasStrays = s.tenure.shed(m.shards, s.slowShards(), s.pinnedShards(), share)
	}
	if m.shards.count() > share {
		s.keeper.syncSoon()
	}
	s.owned = m.shards
	s.serve(s.serving&u.serving, s.queues, s.foreign)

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
	m := &wire.Member{Queues: s.wanted, Leaving: s.closed || s.keeper.draining || s.givesWay() || s.candidacy.isStandingDown()}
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
		s.candidacy.announce(s.tenure)
	}
	s.serve(u.serving, slices.Concat(u.member.GetQueues(), u.foreign), u.foreign)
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

package tally

import (
	"errors"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/internal/wire"
)

// Board is one mailbox's use of the tally. A node has one claim on an ID, so a later board takes it over from an earlier.
type Board struct {
	tally    *Tally
	number   uint64
	wake     func()
	news     idSet // that have changed since it last read them
	disputed idSet // on which its own claim is not contested, and another's is
}

type idSet map[permits.ID]struct{}

func (s *idSet) add(id permits.ID) {
	if *s == nil {
		*s = idSet{}
	}
	(*s)[id] = struct{}{}
}

// remove frees an empty set, since a map does not shrink.
func (s *idSet) remove(id permits.ID) {
	if delete(*s, id); len(*s) == 0 {
		*s = nil
	}
}

func (b *Board) setDisputed(id permits.ID, isDisputed bool) {
	if isDisputed {
		b.disputed.add(id)
	} else {
		b.disputed.remove(id)
	}
}

// tellBoard says that the entry has changed, if this node has a claim on it.
func (e *entry) tellBoard() {
	if b := e.board; b != nil {
		b.news.add(e.id)
		b.wake()
	}
}

var errReplaced = errors.New("mailroom: a later actor of the same name has taken over the shared limit")

// Post records claims under the node's present term, and feeds them to its peers. If it fails, it has done nothing.
func (b *Board) Post(claims []permits.Claim) error {
	t := b.tally
	for i := range claims {
		if b.isReplacedOn(t.entries[claims[i].ID]) && !claims[i].IsEmpty() {
			return errReplaced
		}
	}
	t.self.version++
	now, limits := t.clock.Now(), make([]*wire.Limit, len(claims))
	for i := range claims {
		e := t.entry(claims[i].ID)
		e.prune(now)
		limits[i] = b.post(e, &claims[i], now)
		t.tidy(e)
	}
	t.publish(limits)
	return nil
}

func (b *Board) isReplacedOn(e *entry) bool {
	return e != nil && e.board != nil && e.board.number > b.number
}

func (b *Board) post(e *entry, c *permits.Claim, now clock.Time) *wire.Limit {
	t, news := b.tally, &wire.Limit{Id: e.id[:]}
	spend := func(count int, per time.Duration, freeAt clock.Time) {
		if count > 0 && freeAt > now {
			step := max(per/permits.Steps, 1)
			freeAt = freeAt.Add((step - time.Duration(freeAt)%step) % step)
			s := t.spentAt(e, spent{holder: t.self.holder, step: int64(freeAt), freeAt: freeAt})
			s.count += count
			news.Spent = append(news.Spent, s.toWire(now))
		}
	}
	for _, s := range c.Spent {
		spend(s.Count, c.Per, now.Add(s.FreeIn))
	}
	if b.isReplacedOn(e) {
		return news
	}
	if old := e.claimOf(t.self); old != nil && e.board != b { // which ended without withdrawing it
		spend(old.held, old.per, now.Add(old.per))
		e.board.disputed.remove(e.id)
	}
	own := claim{node: t.self, version: t.self.version, term: t.term, per: c.Per, held: c.Held, needs: c.Needs, isContested: c.IsContested}
	t.setClaim(e, own, now)
	if e.board = b; c.IsEmpty() {
		b.news.remove(e.id)
	}
	news.Claims = []*wire.PermitClaim{own.toWire(now)}
	return news
}

// Read returns how some IDs stand, and adds a batch of the board's news and one of its disputed IDs.
func (b *Board) Read(ids []permits.ID) map[permits.ID]permits.Standing {
	now, standings := b.tally.clock.Now(), make(map[permits.ID]permits.Standing, len(ids))
	read := func(id permits.ID) {
		standings[id] = b.standing(id, now)
		b.news.remove(id)
	}
	for _, id := range ids {
		read(id)
	}
	for _, more := range []idSet{b.news, b.disputed} {
		most := len(standings) + permits.MaxBatch
		for id := range more {
			if len(standings) == most {
				break
			}
			read(id)
		}
	}
	if len(b.news) > 0 {
		b.wake()
	}
	return standings
}

// standing has all of an ID spent for a second, if the tally has no room for it.
func (b *Board) standing(id permits.ID, now clock.Time) permits.Standing {
	t := b.tally
	e := t.entries[id]
	switch {
	case (e == nil || e.isSurplus) && t.isFull():
		return permits.Standing{Spent: maxCount, FreeIn: time.Second}
	case e == nil:
		return permits.Standing{}
	case e.isSurplus:
		e.isSurplus = false
		t.surplus--
	}
	return t.standing(e, b, now)
}

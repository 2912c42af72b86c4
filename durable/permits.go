package durable

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/transport"
)

// board is one mailbox's view of the tables permits and spent. A claim is a row of permits, and lasts as long as its session.
//
// A Read begins after the commit of the last Post. So of two mailboxes that post at once, the one that commits later sees the other,
// and neither needs a lock on the limit. Each row has its holder in its key, so no node waits for another's rows either.
type board struct {
	store   *Store
	holder  int64
	version int64 // of the last Post

	// A Read looks for contested claims among those that were written since the last, and on the watched IDs.
	since   snapshot
	watched map[permits.ID]struct{} // it has an uncontested claim on each, which limits them
}

// NewBoard implements permits.Boards. A mailbox finds the news by polling.
func (l *listener) NewBoard(func()) permits.Board {
	return &board{store: l.store, holder: randomID(), watched: map[permits.ID]struct{}{}}
}

func (b *board) Holder() uint64 { return uint64(b.holder) } //nolint:gosec // it is positive

func (b *board) Term() *transport.Term {
	term, _ := b.store.keeper.presentTerm()
	return term
}

// presentTerm returns the session's term and ID, or nil and 0.
func (k *keeper) presentTerm() (*transport.Term, int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if s := &k.session; s.id != 0 && !s.isLost && !s.term.IsOver() {
		return s.term, s.id
	}
	return nil, 0
}

// keepWithdrawing goes on with the last post of a mailbox that has stopped. Its claims would otherwise stand for as long as the session.
func (s *Store) keepWithdrawing(last post) {
	for s.keeper.commit(s.ctx, &write{post: new(last), isFenced: true}) != nil {
		select {
		case <-time.After(pollEvery):
		case <-s.ctx.Done():
			return
		}
	}
}

var errTermOver = fmt.Errorf("%w: the node's lease has run out, so it can claim no permits", ErrUnavailable)

func (b *board) Post(ctx context.Context, term *transport.Term, claims []permits.Claim) error {
	b.version++
	p := &post{holder: b.holder, version: b.version, claims: slices.Clone(claims)} // the keeper may have it for longer than ctx lasts
	for i, c := range claims {
		p.claims[i].Spent = slices.Clone(c.Spent)
		if !c.IsEmpty() && p.session == 0 {
			present, session := b.store.keeper.presentTerm()
			if term == nil || term != present {
				return errTermOver
			}
			p.session = session
		}
	}
	err := b.store.keeper.commit(ctx, &write{post: p, isFenced: true})
	if err == nil && p.session != 0 && !p.hasSession {
		err = errTermOver
	} else if err != nil && term == nil && b.store.ctx.Err() == nil {
		last := post{holder: p.holder, version: p.version, claims: p.claims}
		b.store.tasks.Go(func() { b.store.keepWithdrawing(last) })
		return nil
	}
	for _, c := range claims {
		if !c.IsEmpty() && !c.IsContested {
			b.watched[c.ID] = struct{}{}
		} else if err == nil {
			delete(b.watched, c.ID)
		}
	}
	return err
}

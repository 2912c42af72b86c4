package cluster

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/mailroom/mailroom/cluster/internal/tally"
	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/transport"
)

// This file joins the roster, which says whether the node may use a shared limit at all,
// and the tally, which says what the others have of it, to the mailboxes that have such limits.

// sharing is a node's part in shared limits.
type sharing struct {
	tally     *tally.Tally
	term      atomic.Pointer[transport.Term] // the roster's, for those that cannot take the lock
	hasBoards bool                           // it has ever had one
}

var errNoTerm = errors.New("mailroom: this node's lease in its cluster has ended, or has yet to begin")

// stepSharing follows the terms of this node and the others.
func (n *Node) stepSharing() {
	term, number := n.roster.Term()
	if term == nil {
		number = 0
	}
	n.sharing.term.Store(term)
	n.sharing.tally.Step(number)
}

// lacksPosts reports whether a node has yet to acknowledge this one's posts up to a version.
func (n *Node) lacksPosts(id string, version uint64) bool {
	p := n.peers[id]
	return (p == nil || !p.keepsNoPermits) && n.sharing.tally.SeenBy(id) < version
}

func (n *Node) isSeenByAll(version uint64) bool {
	for id := range n.roster.Others {
		if n.lacksPosts(id, version) {
			return false
		}
	}
	return true
}

// silentOnPosts returns the names of the members that hold up this node's boards, or "".
func (n *Node) silentOnPosts() string {
	var names []string
	for id, name := range n.roster.Silent() {
		if n.sharing.hasBoards && n.lacksPosts(id, n.sharing.tally.Version()) {
			names = append(names, name)
		}
	}
	return quoteAll(names)
}

// board is a permits.Board.
type board struct {
	node  *Node
	board *tally.Board
}

var _ permits.Boards = (*carrier)(nil)

func (c *carrier) NewBoard(wake func()) permits.Board {
	n := (*Node)(c)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sharing.hasBoards = true
	return &board{n, n.sharing.tally.NewBoard(wake)}
}

func (b *board) Holder() uint64 { return tally.HolderOf(b.node.self.id) }

func (b *board) Term() *transport.Term {
	if term := b.node.sharing.term.Load(); term != nil && !term.IsOver() {
		return term
	}
	return nil
}

// Post does not wait, so a mailbox can withdraw its claims though its context has ended.
func (b *board) Post(_ context.Context, term *transport.Term, claims []permits.Claim) error {
	b.node.mu.Lock()
	defer b.node.mu.Unlock()
	if term == nil || term != b.Term() {
		for i := range claims {
			if !claims[i].IsEmpty() {
				return errNoTerm
			}
		}
	}
	return b.board.Post(claims)
}

// Read fails if the node has no term, or once that has ended.
func (b *board) Read(ctx context.Context, ids []permits.ID) (permits.View, error) {
	n := b.node
	n.mu.Lock()
	defer n.unlockAndMove()
	term, version := b.Term(), n.sharing.tally.Version()
	isOver := func() bool { return term == nil || term.IsOver() }
	n.await(ctx, 0, func() bool { return isOver() || n.isSeenByAll(version) })
	switch {
	case isOver():
		return permits.View{}, errNoTerm
	case n.isSeenByAll(version):
		return permits.View{Now: n.roster.Now(), Standings: b.board.Read(ids)}, nil
	case ctx.Err() != nil:
		return permits.View{}, ctx.Err()
	}
	return permits.View{}, errLeft
}

package permits

import (
	"container/heap"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/wait"
)

// Host is the mailbox of a Sharer. Its lock guards both, and is held for all its other methods.
type Host[D any] interface {
	sync.Locker
	// Demand returns how many messages wait for a permit of the key, and how many have been told of one and not yet started.
	Demand(k *Key[D]) (waiting, woken int)
	// Freed says that the key may have more permits.
	Freed(k *Key[D])
	// Leave calls the key's.
	Leave(k *Key[D])
	// Lapsed says that the term has ended, so other nodes may use the permits of the messages that are running.
	Lapsed()
}

// Sharer keeps the claims of one mailbox's shared limits on a board. It has
// a goroutine while it has any claim. Until it has a board, the limits are local.
type Sharer[D any] struct {
	host   Host[D]
	clock  *clock.Clock
	atOnce int
	tables []*Table[D]
	turn   chan struct{} // for a change of boards
	wake   chan struct{}

	boards Boards
	board  Board
	holder uint64
	term   *message.Term // under which its permits were allowed; nil only if none are
	skew   int64         // of the board's time from the clock's, in microseconds
	byID   map[ID]*Key[D]
	looks  looks[D]
	run    *run // nil while it has no goroutine
}

// run is the life of a Sharer's goroutine.
type run struct {
	stop context.CancelFunc
	done chan struct{}
}

// pollEvery is how often it asks what other nodes lack, tries again after a failure, and looks at its term.
const pollEvery = 100 * time.Millisecond

// NewSharer returns one for a mailbox that can run so many messages at once.
func NewSharer[D any](host Host[D], clk *clock.Clock, atOnce int) *Sharer[D] {
	return &Sharer[D]{host: host, clock: clk, atOnce: atOnce, turn: make(chan struct{}, 1), wake: make(chan struct{}, 1), byID: map[ID]*Key[D]{}}
}

// Add shares a new table with those of this name on other nodes.
func (s *Sharer[D]) Add(t *Table[D], name string) {
	t.sharer, t.name, s.tables = s, name, append(s.tables, t)
}

// IsSharing reports whether it has a board. s may be nil.
func (s *Sharer[D]) IsSharing() bool { return s != nil && s.board != nil }

// Term returns that of the permits which can be taken now, or nil if it has no board. s may be nil.
func (s *Sharer[D]) Term() *message.Term {
	if !s.IsSharing() {
		return nil
	}
	return s.term
}

// Use moves its claims to a new board or, with nil, ends them. It is called without the lock, and ctx limits the withdrawal of the old ones.
func (s *Sharer[D]) Use(ctx context.Context, boards Boards) {
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	if boards == s.boards {
		return
	}
	var board Board
	var holder uint64
	if boards != nil {
		board = boards.NewBoard(func() { wait.Poke(s.wake) })
		holder = board.Holder()
	}
	s.host.Lock()
	if r := s.run; r != nil { // and it stays set, so that no other starts
		r.stop()
		s.host.Unlock()
		<-r.done
		s.host.Lock()
	}
	old, last := s.board, s.withdrawAll()
	s.boards, s.board, s.holder, s.term, s.run = boards, board, holder, nil, nil
	for _, t := range s.tables {
		for _, k := range slices.Collect(t.keys.Values) {
			s.adopt(k)
		}
	}
	s.host.Unlock()
	for claims := range slices.Chunk(last, MaxBatch) {
		if old.Post(ctx, nil, claims) != nil { // the end of its term does the same, later
			return
		}
	}
}

// withdrawAll returns the claims that leave nothing on the board but what has been spent.
func (s *Sharer[D]) withdrawAll() (last []Claim) {
	now := s.clock.Now()
	for len(s.looks) > 0 {
		k := s.looks[len(s.looks)-1]
		c := k.share.claim
		last = append(last, Claim{ID: c.ID, Per: c.Per, Spent: appendSpent(c.Spent, k.starts.Expiries(now), c.Per, now)})
		s.dropShare(k)
	}
	return last
}

// adopt brings a key under the present board, if there is one.
func (s *Sharer[D]) adopt(k *Key[D]) {
	if waiting, _ := s.host.Demand(k); s.board == nil {
		s.host.Freed(k)
	} else if waiting+k.busy(s.clock.Now()) > 0 {
		s.shareOf(k)
		s.lookNow(k)
	}
}

func (s *Sharer[D]) boardTime(now clock.Time) int64 {
	return max(time.Duration(now).Microseconds()+s.skew, 0)
}

// lookNow has a key planned as soon as can be.
func (s *Sharer[D]) lookNow(k *Key[D]) {
	sh := k.share
	if sh.isLookAsked {
		return
	}
	sh.isLookAsked, sh.lookAt = true, min(sh.lookAt, s.clock.Now())
	heap.Fix(&s.looks, sh.index)
	if s.run != nil {
		wait.Poke(s.wake)
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	s.run = &run{stop, make(chan struct{})}
	go s.keepClaims(ctx, s.run, s.board)
}

// keepClaims goes on until there are none, or its run is stopped.
func (s *Sharer[D]) keepClaims(ctx context.Context, r *run, board Board) {
	var watch sync.WaitGroup
	defer close(r.done)
	defer watch.Wait()
	defer r.stop()
	watch.Go(func() { s.watchTerm(ctx) })
	for {
		wake, pause := s.wake, pollEvery
		isDone := s.exchange(ctx, board)
		s.host.Lock()
		isOver := ctx.Err() != nil || len(s.looks) == 0
		switch {
		case ctx.Err() != nil:
		case isOver:
			s.run, s.byID, s.looks = nil, map[ID]*Key[D]{}, nil
		case isDone:
			pause = min(pause, s.clock.Until(s.looks[0].share.lookAt))
		default:
			wake = nil
		}
		s.host.Unlock()
		if isOver || !sleep(ctx, pause, wake) {
			return
		}
	}
}

func sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-wake:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// exchange plans the keys that are due, posts their claims, and then reads the others'. It reports whether it could.
func (s *Sharer[D]) exchange(ctx context.Context, board Board) bool {
	term := board.Term()
	if term == nil || term.IsOver() {
		return false
	}
	ids, claims := s.planDue(term)
	var view View
	var err error
	if claims != nil {
		err = board.Post(ctx, term, claims)
	}
	isPosted := err == nil
	if isPosted {
		view, err = board.Read(ctx, ids)
	}

	s.host.Lock()
	defer s.host.Unlock()
	now := s.clock.Now()
	for i := 0; isPosted && i < len(claims); i++ {
		sh := s.byID[claims[i].ID].share
		sh.isPosted, sh.claim.Spent = true, nil
	}
	if err != nil { // the store or cluster reports its own faults
		for _, id := range ids {
			s.lookNow(s.byID[id])
		}
		return false
	}
	s.skew = view.Now - time.Duration(now).Microseconds()
	for _, id := range ids {
		s.see(s.byID[id], view.Standings[id], now)
		delete(view.Standings, id)
	}
	for id, standing := range view.Standings {
		if k := s.byID[id]; k != nil {
			s.see(k, standing, now)
		}
	}
	return true
}

// planDue returns the keys that it has planned, and those of their claims that the board lacks.
func (s *Sharer[D]) planDue(term *message.Term) (ids []ID, claims []Claim) {
	s.host.Lock()
	defer s.host.Unlock()
	now := s.clock.Now()
	if term != s.term {
		s.term = term
		s.host.Lapsed()
		for _, k := range s.looks { // with one time for all, it stays a heap
			k.share.allowed, k.share.isPosted, k.share.lookAt = 0, false, now
		}
	}
	for len(ids) < MaxBatch && len(s.looks) > 0 && s.looks[0].share.lookAt <= now {
		k := s.looks[0]
		sh := k.share
		sh.lookAt, sh.isLookAsked = clock.Never, false
		heap.Fix(&s.looks, 0)
		s.plan(k, now)
		if ids = append(ids, sh.claim.ID); !sh.isPosted {
			claims = append(claims, sh.claim)
		}
	}
	return ids, claims
}

// watchTerm does not depend on keepClaims, which may be waiting for the board.
func (s *Sharer[D]) watchTerm(ctx context.Context) {
	var ended *message.Term
	for pause := pollEvery; sleep(ctx, pause, nil); {
		s.host.Lock()
		pause = pollEvery
		switch term := s.term; {
		case term == nil || term == ended: // Use does not wait for a run that has ended by itself, so it can have cleared the term
		case term.IsOver():
			ended = term
			s.host.Lapsed()
		default:
			pause = min(pause, term.Left())
		}
		s.host.Unlock()
	}
}

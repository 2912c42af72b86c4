package broker

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// session drives one consumer, and knows each message that it has not acknowledged.
type session struct {
	feed      *feed
	consumer  Session
	unhurried bool
	lazy      Lazy    // nil unless the consumer is one
	limited   Limited // the same
	ctx       context.Context
	fail      context.CancelCauseFunc
	intake    context.Context
	pause     context.CancelFunc
	wantsRoom atomic.Bool // some of its messages wait for room in a mailbox

	seated    *tenure   // of the seat under which it runs, if any
	exclusive Exclusive // nil unless the consumer is one
	renewals  sync.WaitGroup

	repeats repeatList // only if the broker is Uncounted
	docket  docket     // the same

	toMove  chan struct{}                // enough messages wait for some to be moved
	fenced  []string                     // the last diversions that the mover has found overdue
	stuckAt atomic.Pointer[roster.Claim] // set if a handler has paused it for a node that takes this

	turn        sync.Mutex // to put messages in mailboxes, and to use these:
	waiting     waitingList
	leftFor     []roster.Claim // set if it has paused for a node that takes these
	lastSuspect time.Time
	returns     roster.Returns
	moveErr     error             // of the last try at moving messages to a side queue
	diverting   map[lane]uint64   // the lanes that are being diverted, each with the serial of its last message that goes
	giving      transport.Message // kept for its memory

	mu       sync.Mutex
	holds    map[*hold]struct{}
	shares   map[any]share
	room     room
	serial   uint64
	open     int     // holds that are neither acknowledged nor released
	settled  []*hold // and waiting to be acknowledged
	left     []*hold // unsettled when it ended
	losses   []func(any) bool
	toAck    chan struct{}
	ackTimer *time.Timer
	changed  chan struct{} // a hold has gone
}

// hold is a message that a session has received. The session's lock guards what changes.
type hold struct {
	Delivery
	session *session
	serial  uint64
	at      time.Time
	acked   chan struct{} // of a suspect; closed when the hold has gone
	blame   int           // of a suspect; the session's turn guards it

	tenure *tenure // of a message for Entities; set before a mailbox has it

	diversion  string   // that brought it to the side queue
	laneHash   uint64   // by which the diversion lists it
	scouted    scouting // of a fence
	movedFor   string   // the one subscription for which it was moved out of an inbox
	cameBefore bool     // to its main queue's consumers, before it was moved

	place    place
	givenKey string // with which a mailbox has been given it
	endTrial func(settled bool)
	retryAt  time.Time
	owed     int // by mailboxes, and by the pump until it has delivered it
	held     []transport.Held
	released bool
	gone     bool
}

func newSession(f *feed) *session {
	s := &session{feed: f, holds: map[*hold]struct{}{}, toAck: make(chan struct{}, 1), changed: make(chan struct{}, 1)}
	s.waiting, s.toMove = newWaitingList(), make(chan struct{}, 1)
	s.room = room{fetching: f.fetching, keys: map[string]*keyShare{}}
	s.ctx, s.fail = context.WithCancelCause(f.ctx)
	s.intake, s.pause = context.WithCancel(s.ctx)
	s.ackTimer = time.NewTimer(gatherAcks)
	s.repeats.turn, s.docket.turn = wait.NewTurn(), wait.NewTurn()
	s.shares = map[any]share{}
	return s
}

// run returns when the session has failed, or its intake has ended and nothing is left to wait for.
func (s *session) run() error {
	if s.seated != nil {
		defer context.AfterFunc(s.seated.ctx, func() { s.fail(errNotOwner) })()
	}
	var tasks, mover sync.WaitGroup
	mover.Go(s.keepMoving)
	tasks.Go(s.acknowledge)
	tasks.Go(s.keep)
	tasks.Go(s.review)
	unhook := context.AfterFunc(s.feed.intake, s.pause)
	if err := s.pump(s.intake); s.intake.Err() == nil && s.feed.intake.Err() == nil {
		s.fail(err)
	}
	unhook()
	s.pause()
	mover.Wait()
	s.releaseWaiting()
	if s.ctx.Err() == nil {
		if s.feed.intake.Err() == nil {
			defer time.AfterFunc(s.feed.broker.deadline, func() { s.fail(errGivenBack) }).Stop()
			defer context.AfterFunc(s.feed.intake, s.feed.hush)()
		} else {
			s.feed.hush()
		}
		s.awaitMoving()
	}
	s.fail(errGivenBack)
	s.mu.Lock()
	s.left = slices.DeleteFunc(s.inOrder(), func(h *hold) bool { return h.owed == 0 && !h.released })
	revoke := s.dropAll(s.left)
	s.mu.Unlock()
	revoke() // now, since an Ack may take its time to fail
	s.vacate()
	tasks.Wait()
	return context.Cause(s.ctx)
}

// lookInterval is how often a session that is ending looks at its mailboxes, which do not say when a message comes to rest.
const lookInterval = 20 * time.Millisecond

// awaitMoving returns once no message is running or about to. Those that wait for a retry or behind
// a park are not waited for, since no other consumer gets the queue's keys until this one has gone.
func (s *session) awaitMoving() {
	for s.ctx.Err() == nil {
		ctx, cancel := context.WithTimeout(s.ctx, lookInterval)
		isEmpty := wait.Until(ctx, &s.mu, s.changed, func() bool { return s.open == 0 })
		cancel()
		f := s.feed
		hasNoSuccessor := f.queue.Temporary || f.queue.Sole && f.intake.Err() != nil
		if isEmpty || !hasNoSuccessor && !s.isMoving() {
			return
		}
	}
}

// isMoving asks the earliest first, since one that ends meanwhile can only set later ones moving.
func (s *session) isMoving() bool {
	var held []transport.Held
	s.mu.Lock()
	for _, h := range s.inOrder() {
		held = append(held, h.held...)
	}
	s.mu.Unlock()
	return slices.ContainsFunc(held, isMoving)
}

func isMoving(h transport.Held) bool {
	watched, ok := h.(transport.WatchedHeld)
	return !ok || watched.IsMoving()
}

func (s *session) pump(ctx context.Context) error {
	// Messages that run long must not keep free workers idle, so any room will do.
	room := 0
	for wait.Until(ctx, &s.mu, s.changed, func() bool { room, s.losses = s.room.free(), nil; return room > 0 }) {
		deliveries, err := s.consumer.Receive(ctx, room)
		holds := s.add(deliveries)
		hasRepeats := err == nil && s.noteRepeats(ctx, holds)
		if err = s.deliverAll(ctx, holds, err); err != nil {
			return err
		}
		if hasRepeats {
			s.passTrial(ctx, nil)
			s.gatherRoom(ctx)
		}
	}
	return ctx.Err()
}

// deliverAll gives back the messages that follow an error, and all if it is given one.
func (s *session) deliverAll(ctx context.Context, holds []*hold, err error) error {
	s.turn.Lock()
	defer s.turn.Unlock()
	for _, h := range holds {
		h.excuse(ctx)
		if err = cmp.Or(err, ctx.Err()); err == nil && !h.isGone() {
			err = s.deliver(ctx, h)
		}
		h.pay(err != nil)
	}
	if err == nil && len(s.waiting.waiters) > 0 {
		s.reportWaiting()
	}
	return err
}

func (s *session) deliver(ctx context.Context, h *hold) error {
	if f, isFence := h.asFence(); isFence {
		return s.offer(ctx, waiter{hold: h, lane: lane{Actor: fenceType}, try: func(ctx context.Context, _ bool) error { return h.passFence(ctx, f) }})
	}
	return s.feed.deliver(ctx, h)
}

func (s *session) add(deliveries []Delivery) []*hold {
	holds, now := make([]*hold, 0, len(deliveries)), time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range deliveries {
		if slices.ContainsFunc(s.losses, func(which func(any) bool) bool { return which(d.Token) }) {
			continue
		}
		s.serial++
		h := &hold{Delivery: d, session: s, serial: s.serial, at: now, owed: 1, place: place{size: len(d.Body)}}
		if s.feed.isSide() {
			h.restore()
		}
		s.room.add(&h.place)
		if d.Count > suspectAfter {
			h.acked = make(chan struct{})
		}
		holds, s.holds[h] = append(holds, h), struct{}{}
		s.open++
	}
	return holds
}

func (h *hold) isGone() bool {
	h.session.mu.Lock()
	defer h.session.mu.Unlock()
	return h.gone
}

// give puts the message in a mailbox, which then owes it an outcome.
// In an inbox, which several actors share, it does not wait for room, and an actor's messages with no key count as one key.
func (h *hold) give(ctx context.Context, to *listener, m *transport.Message, receipt transport.Receipt) error {
	s, key := h.session, m.Key
	isInbox := s.feed.queue.Sole
	if isInbox && key == "" {
		key = to.endpoint.Name
	}
	s.mu.Lock()
	h.owed++
	h.givenKey, s.room.isGiving = m.Key, true
	if !h.gone {
		s.room.addToKey(&h.place, key)
	}
	s.mu.Unlock()
	wait := transport.Block
	if isInbox {
		wait = transport.NoWait
	}
	held, err := to.consumer.Deliver(ctx, m, receipt, wait)
	s.mu.Lock()
	s.room.isGiving = false
	lost := h.gone
	if held != nil && err == nil {
		h.held = append(h.held, held)
	}
	s.mu.Unlock()
	if err != nil {
		h.pay(false) // the caller says what becomes of it
	} else if lost && held != nil {
		held.Revoke()
	}
	return err
}

// pay ends one party's part. After the last, the message is acknowledged unless one has released it.
func (h *hold) pay(release bool) {
	s := h.session
	s.mu.Lock()
	defer s.mu.Unlock()
	h.released = h.released || release
	switch h.owed--; {
	case h.owed > 0 || h.gone:
	case h.released:
		s.open--
		wait.Poke(s.changed)
		switch f := s.feed; {
		case f.intake.Err() != nil || s.intake.Err() != nil:
		case f.queue.Sole: // the other actors of an inbox finish what they have
			s.pause()
		default: // all go back together, which keeps their order
			s.fail(errGivenBack)
		}
	default:
		s.queueAck(h)
	}
}

// drop forgets a hold, with the lock held.
func (h *hold) drop(acknowledged bool) {
	s := h.session
	if h.gone {
		return
	}
	if h.gone = true; h.owed > 0 || !h.released {
		s.open--
	}
	if delete(s.holds, h); h.acked != nil {
		close(h.acked)
	}
	if h.endTrial != nil {
		h.endTrial(acknowledged)
	}
	s.room.remove(&h.place)
	if s.wantsRoom.Load() {
		wait.Poke(s.feed.news)
	}
	wait.Poke(s.changed)
}

func tokensOf(holds []*hold) []any {
	tokens := make([]any, len(holds))
	for i, h := range holds {
		tokens[i] = h.Token
	}
	return tokens
}

func byArrival(a, b *hold) int { return cmp.Compare(a.serial, b.serial) }

// inOrder returns the holds in the order of their arrival, with the lock held.
func (s *session) inOrder() []*hold {
	return slices.SortedFunc(maps.Keys(s.holds), byArrival)
}

func (s *session) keep() {
	deadline := s.feed.broker.deadline
	ticker := time.NewTicker(keepInterval(deadline))
	defer ticker.Stop()
	defer s.feed.isStopped.Store(false)
	for {
		select {
		case <-ticker.C:
		case <-s.ctx.Done():
			return
		}
		isAtLimit := s.limited != nil && s.limited.IsAtLimit()
		s.mu.Lock()
		holds := s.inOrder()
		s.room.noteStillKeys()
		s.feed.isStopped.Store(s.room.noteStop(isAtLimit))
		s.mu.Unlock()
		wait.Poke(s.changed)
		ctx, cancel := context.WithTimeout(s.ctx, deadline)
		err := s.consumer.Keep(ctx, tokensOf(holds))
		if cancel(); err != nil {
			s.fail(err)
		}
	}
}

const maxLosses = 1000 // during one Receive

// takeBack revokes the messages that match, and returns their shares.
func (s *session) takeBack(which func(any) bool) []share {
	s.mu.Lock()
	if s.losses = append(s.losses, which); len(s.losses) > maxLosses {
		s.fail(errors.New("the broker keeps taking messages back"))
	}
	revoke := s.dropAll(slices.DeleteFunc(s.inOrder(), func(h *hold) bool { return !which(h.Token) }))
	shares := s.takeShares(which)
	s.mu.Unlock()
	revoke()
	wait.Poke(s.feed.news) // some may have been waiting
	return shares
}

// dropAll forgets holds, with the lock held. Its result takes them out of their
// mailboxes, the latest first so that none can start in the place of an earlier one.
func (s *session) dropAll(holds []*hold) (revoke func()) {
	var held []transport.Held
	for _, h := range holds {
		h.drop(false)
		held = append(held, h.held...)
	}
	return func() {
		for _, h := range slices.Backward(held) {
			h.Revoke()
		}
	}
}

// close acknowledges what it still can, and gives the rest back to the broker.
func (s *session) close() {
	f := s.feed
	s.fail(nil)
	ctx, cancel := context.WithTimeout(f.broker.last, closeLimit)
	defer cancel()
	err := s.flush(ctx)
	s.mu.Lock()
	left := append(s.left, s.inOrder()...) //nolint:gocritic // it is not used again
	s.dropAll(left)
	s.mu.Unlock()
	slices.SortFunc(left, byArrival)
	s.vouchFor(ctx, left)
	if err = errors.Join(err, s.consumer.Close(ctx, tokensOf(left))); err != nil && f.trouble.Load() == nil {
		f.log(slog.LevelWarn, "a consumer did not close cleanly, so its messages may come again late", "error", err)
	}
}

package broker

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/internal/roster"
	"github.com/mailroom/mailroom/transport/internal/wait"
)

// Messages that wait for another build would fill a session's room, and stop the types that
// this one takes. So once there are enough, those with no key are moved to side queues.
// The queue is made, then recorded, then confirms the copy, and only then is the message acknowledged.
//
// One with a key is never moved, since nothing would keep its key's order between the two queues.
const (
	moveAtCount = 1000
	moveAtBytes = 4 << 20
	movesAtOnce = 64
)

// canMove reports whether a waiter may go to a side queue.
func (w *waiter) canMove() bool { return w.isLacking && w.lane.key == "" && !w.hold.isUnmovable }

// hasSides reports whether the feed's queue can have side queues.
func (f *feed) hasSides() bool { return !f.isSide() && !f.queue.Sole && !f.queue.Temporary }

// keepMoving returns once the intake has ended, and each message that it took is settled or back on the waiting list.
func (s *session) keepMoving() {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	// A send that is cut short may leave a copy, so those under way get a little time.
	defer context.AfterFunc(s.intake, func() { _ = wait.For(ctx, closeLimit/2); cancel() })()
	for failures := 0; ; {
		select {
		case <-s.toMove:
		case <-s.intake.Done():
			return
		}
		err := s.moveAll(ctx)
		s.turn.Lock()
		s.moveErr = err
		s.turn.Unlock()
		if err == nil || s.intake.Err() != nil {
			failures = 0
			continue
		}
		if failures == 0 {
			s.feed.log(slog.LevelWarn, "messages that wait for another build cannot be moved to a side queue; trying again", "error", err)
		}
		backOff(s.intake, failures)
		failures++
		wait.Poke(s.feed.news) // and so toMove, if they still wait
	}
}

func (s *session) moveAll(ctx context.Context) (err error) {
	f := s.feed
	s.turn.Lock()
	claims := slices.Collect(maps.Keys(s.waiting.movable))
	isDue := s.waiting.needsMoving()
	s.turn.Unlock()
	for _, claim := range claims {
		// Other nodes look for the side queues of recorded types only.
		if !isDue || !f.broker.roster.Latest().Takes(f.rosterQueue(), claim) {
			continue
		}
		to := f.broker.sideQueue(f.rosterQueue(), claim.Type)
		failure := guard.Call(func() error { return f.prepareSide(s.intake, to, claim) })
		if failure == nil {
			failure = s.move(ctx, to, claim)
		}
		err = errors.Join(err, failure)
	}
	return err
}

// prepareSide returns once a side queue exists and the roster has it.
func (f *feed) prepareSide(ctx context.Context, q Queue, claim roster.Claim) error {
	b := f.broker
	if b.roster.Latest().Takes(rosterQueueOf(q), claim) {
		return nil
	}
	err := b.declareNow(ctx, q)
	if b.manual {
		err = b.explain("finding", q, b.probe(ctx, q))
	}
	if err != nil {
		return err
	}
	f.log(slog.LevelInfo, "moving the messages of a type that no running node takes to a side queue", "type", claim.Type, "to", q.Topic)
	return b.explain("writing to", b.rosterBox(), b.roster.Amend(ctx, rosterQueueOf(q), roster.Role{Takes: []roster.Claim{claim}}))
}

// move sends the movable messages of a type. It holds no turn meanwhile, so that the rest go on.
func (s *session) move(ctx context.Context, to Queue, claim roster.Claim) error {
	s.turn.Lock()
	batch := s.waiting.takeMovable(claim)
	s.turn.Unlock()

	results := make([]error, len(batch))
	starts, stop := context.WithCancelCause(s.intake)
	defer stop(nil)
	var sends sync.WaitGroup
	turns := make(chan struct{}, movesAtOnce)
	for i, one := range batch {
		turns <- struct{}{}
		sends.Go(func() {
			defer func() { <-turns }()
			if results[i] = context.Cause(starts); results[i] == nil && !one.hold.isGone() {
				results[i] = guard.Call(func() error { return one.hold.copyTo(ctx, to) })
			}
			if err := results[i]; err == nil {
				one.hold.pay(false)
			} else if !errors.Is(err, sentinel.ErrTooLarge) {
				stop(err)
			}
		})
	}
	sends.Wait()

	s.turn.Lock()
	defer s.turn.Unlock()
	for i, one := range batch {
		if results[i] != nil {
			one.hold.isUnmovable = errors.Is(results[i], sentinel.ErrTooLarge)
			s.waiting.waiters = append(s.waiting.waiters, one)
		}
	}
	wait.Poke(s.feed.news) // to count them again
	return context.Cause(starts)
}

func (w *waitingList) needsMoving() bool {
	var all load
	for _, one := range w.movable {
		all = load{all.count + one.count, all.bytes + one.bytes}
	}
	return all.count >= moveAtCount || all.bytes >= moveAtBytes
}

// takeMovable takes waiters off the list. They count as lacking until it is next tried.
func (w *waitingList) takeMovable(claim roster.Claim) (taken []waiter) {
	delete(w.movable, claim)
	w.waiters = slices.DeleteFunc(w.waiters, func(one waiter) bool {
		goes := one.claim == claim && one.canMove()
		if goes {
			taken = append(taken, one)
		}
		return goes
	})
	return taken
}

// A moved message has this content type. Its body is a URL query with all but the body that
// came, a line feed, and that body. Another program's headers may not be fit to send as they are.
const movedType = "application/vnd.mailroom.moved"

func (h *hold) copyTo(ctx context.Context, q Queue) error {
	b := h.session.feed.broker
	e, _ := b.read(&h.Delivery)
	about := url.Values{"type": {h.ContentType}, "id": {h.ID}, "age": {strconv.FormatInt(int64(h.waited()), 10)}}
	if h.Count > 1 {
		about.Set("repeat", "1")
	}
	for name, value := range h.Headers {
		about.Set("h."+name, value)
	}
	out := Outgoing{To: q, ID: e.ID(), Record: Record{ContentType: movedType, Body: slices.Concat([]byte(about.Encode()+"\n"), h.Body)}}
	if len(out.Body)+otherHeaders > b.profile.MaxSize {
		return sentinel.ErrTooLarge
	}
	return b.persist(ctx, q, true, func(ctx context.Context) error { return b.driver.Send(ctx, out) })
}

// restore makes a moved message what it was in its main queue.
func (h *hold) restore() {
	line, body, isWhole := bytes.Cut(h.Body, []byte("\n"))
	if h.ContentType != movedType || !isWhole {
		return
	}
	about, _ := url.ParseQuery(string(line))
	age, _ := strconv.ParseInt(about.Get("age"), 10, 64)
	h.Record = Record{Headers: map[string]string{}, ContentType: about.Get("type"), Body: body}
	h.ID, h.Key, h.Age, h.cameBefore = about.Get("id"), "", max(h.Age, 0)+time.Duration(age), about.Has("repeat")
	for name := range about {
		if header, ok := strings.CutPrefix(name, "h."); ok {
			h.Headers[header] = about.Get(name)
		}
	}
}

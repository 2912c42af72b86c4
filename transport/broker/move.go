package broker

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// Messages that wait for another build would fill a session's room, and stop the types that
// this one takes. So once there are enough, those with no key are moved to side queues.
// The queue is made, then recorded, then confirms the copy, and only then is the message acknowledged.
// See divert.go for those with a key, and for inboxes.
const (
	moveAtCount = 1000
	moveAtBytes = 4 << 20
	movesAtOnce = 64
)

func (l load) needsMoving() bool { return l.count >= moveAtCount || l.bytes >= moveAtBytes }

// canMove reports whether a waiter may go to the side queue of its type.
func (w *waiter) canMove() bool {
	f := w.hold.session.feed
	return w.isLacking && w.lane.Key == "" && !w.isTooLarge && !f.isSide() && !f.queue.Sole && !f.queue.Temporary
}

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
		err := errors.Join(s.moveAll(ctx), guard.Call(func() error { return errors.Join(s.divert(ctx), s.fenceOverdue(ctx), s.buryTooLarge(ctx)) }))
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
		failure := guard.Call(func() error { return f.prepareSide(s.intake, to, roster.Role{Takes: []roster.Claim{claim}}) })
		if failure == nil {
			failure = s.move(ctx, to, claim)
		}
		err = errors.Join(err, failure)
	}
	return err
}

// prepareSide returns once a side queue exists and the roster has it.
func (f *feed) prepareSide(ctx context.Context, q Queue, role roster.Role) error {
	b, view := f.broker, f.broker.roster.Latest()
	isMissing := func(c roster.Claim) bool { return !view.Takes(rosterQueueOf(q), c) }
	if !roster.HasOther(role.Knows, view.Known(rosterQueueOf(q))) && !slices.ContainsFunc(role.Takes, isMissing) {
		return nil
	}
	err := b.declareNow(ctx, q)
	if b.manual {
		err = b.explain("finding", q, b.probe(ctx, q))
	}
	if err != nil {
		return err
	}
	f.log(slog.LevelInfo, "moving messages that no running node takes to a side queue", "to", q.Topic)
	defer b.roster.Changed()
	return b.explain("writing to", b.rosterBox(), b.roster.Amend(ctx, rosterQueueOf(q), role))
}

// move sends the movable messages of a type.
func (s *session) move(ctx context.Context, to Queue, claim roster.Claim) error {
	s.turn.Lock()
	batch := s.waiting.takeMovable(claim)
	s.turn.Unlock()
	left, _, err := s.copyRuns(ctx, to, slices.Collect(slices.Chunk(batch, 1)), roster.Diversion{})
	s.putBack(left)
	return err
}

// copyRuns moves several runs at once, each in its order, and returns the waiters that stay.
// One that stays may have a copy all the same. It holds no turn, so that the rest go on meanwhile.
func (s *session) copyRuns(ctx context.Context, to Queue, runs [][]waiter, d roster.Diversion) (left []waiter, mayHaveCopied bool, err error) {
	starts, stop := context.WithCancelCause(s.intake)
	defer stop(nil)
	isPast := func(t time.Time) bool { return d.Serial != "" && time.Now().After(t) }
	rests := slices.Clone(runs)
	var sends sync.WaitGroup
	var mayHaveArrived atomic.Bool
	turns := make(chan struct{}, movesAtOnce)
	for i := range rests {
		turns <- struct{}{}
		sends.Go(func() {
			defer func() { <-turns }()
			for ; len(rests[i]) > 0 && starts.Err() == nil && !isPast(d.StartBy) && !rests[i][0].hold.isGone(); rests[i] = rests[i][1:] {
				one := &rests[i][0]
				err := guard.Call(func() error { return one.copyTo(ctx, to, d.Serial) })
				if err == nil || errors.Is(err, sentinel.ErrOutcomeUnknown) {
					mayHaveArrived.Store(true)
				}
				if one.isTooLarge = errors.Is(err, sentinel.ErrTooLarge); err != nil && !one.isTooLarge {
					stop(err)
				}
				if err != nil || isPast(d.ConfirmBy) {
					return
				}
				one.hold.pay(false)
			}
		})
	}
	sends.Wait()
	return slices.Concat(rests...), mayHaveArrived.Load(), context.Cause(starts)
}

// putBack ends a move, and returns the waiters that stay to their places.
func (s *session) putBack(left []waiter) {
	s.turn.Lock()
	defer s.turn.Unlock()
	w := &s.waiting
	for _, one := range left {
		if one.lane.Key != "" {
			w.blocked[one.lane] = true
		}
	}
	w.waiters, s.diverting = append(w.waiters, left...), nil
	slices.SortStableFunc(w.waiters, func(a, b waiter) int { return byArrival(a.hold, b.hold) })
	wait.Poke(s.feed.news) // to count them again
}

// buryTooLarge makes dead letters of what cannot be moved, once the whole queue would otherwise wait for another build.
func (s *session) buryTooLarge(ctx context.Context) (err error) {
	s.turn.Lock()
	defer s.turn.Unlock()
	if !s.isFull() || len(s.lacks()) == 0 {
		return nil
	}
	f := s.feed
	cause := &transport.RemoteError{Node: f.broker.nodeName(), Text: "it is too large to wait in a side queue; replay it once a build that takes its type runs"}
	s.waiting.waiters = slices.DeleteFunc(s.waiting.waiters, func(one waiter) bool {
		if !one.isTooLarge || err != nil || one.hold.isGone() {
			return false
		}
		e, _ := f.broker.read(&one.hold.Delivery)
		if err = one.hold.bury(ctx, &e, cmp.Or(one.lane.Actor, f.queue.Name), cause); err == nil {
			one.hold.pay(false)
			wait.Poke(f.news)
		}
		return err == nil
	})
	return err
}

// needsMoving counts those with a key too, since a driver may hold little more than moveAtCount in all.
func (w *waitingList) needsMoving() bool {
	all := w.divertible
	for _, one := range w.movable {
		all = load{all.count + one.count, all.bytes + one.bytes}
	}
	return all.needsMoving()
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

func (w *waiter) copyTo(ctx context.Context, q Queue, diversion string) error {
	h, b := w.hold, w.hold.session.feed.broker
	e, _ := b.read(&h.Delivery)
	about := url.Values{"type": {h.ContentType}, "id": {h.ID}, "age": {strconv.FormatInt(int64(h.waited()), 10)}}
	if q.Ordered {
		maps.Copy(about, url.Values{"key": {h.Key}, "actor": {w.lane.Actor}, "diversion": {diversion}, "lane": {strconv.FormatUint(w.lane.Hash(), 10)}})
	}
	if h.Count > 1 || h.cameBefore {
		about.Set("repeat", "1")
	}
	for name, value := range h.Headers {
		about.Set("h."+name, value)
	}
	out := Outgoing{To: q, ID: e.ID(), Record: Record{ContentType: movedType, Body: slices.Concat([]byte(about.Encode()+"\n"), h.Body)}}
	if q.Ordered {
		out.Key = trackKey(w.lane.Hash())
	}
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
	h.ID, h.Key, h.Age, h.cameBefore = about.Get("id"), about.Get("key"), max(h.Age, 0)+time.Duration(age), about.Has("repeat")
	h.movedFor, h.diversion = about.Get("actor"), about.Get("diversion")
	h.laneHash, _ = strconv.ParseUint(about.Get("lane"), 10, 64)
	for name := range about {
		if header, ok := strings.CutPrefix(name, "h."); ok {
			h.Headers[header] = about.Get(name)
		}
	}
}

//go:build unix

package entity_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
)

// These are of requests from the node that owns the key, which have no row unless something is in their way.
func TestRequestsAtTheOwner(t *testing.T) {
	onBothDatabases(t, map[string]func(*testing.T, string){
		"HaveNoRow":                    haveNoRow,
		"RunOnceForAnID":               runOnceForAnID,
		"KeepTheirPlaceAmongSends":     keepTheirPlaceAmongSends,
		"YieldToAnIDThatIsStoredFirst": yieldToAnIDThatIsStoredFirst,
		"CommitNothingUnderALostLease": commitNothingUnderALostLease,
		"AreRetriedByTheirPolicy":      areRetriedByTheirPolicy,
		"ParkTheirKeyInTheStore":       parkTheirKeyInTheStore,
		"LeaveALetterUnderALostLease":  leaveALetterUnderALostLease,
		"CommitAheadOfAPark":           commitAheadOfAPark,
		"KeepNothingOfAFailedAttempt":  keepNothingOfAFailedAttempt,
		"DieWithTheirAsker":            dieWithTheirAsker,
		"AreRefusedForABadKey":         areRefusedForABadKey,
	})
}

// own is host that returns once the node has the keys.
func (n *node) own(more func(context.Context, *tally, add) error, opts ...actors.Option) *entity.Set[tally] {
	set := n.host(func(ctx context.Context, s *tally, c add) error {
		if c.Key == "first" {
			return nil
		}
		return more(ctx, s, c)
	}, opts...)
	check.Must(n.ask(add{Key: "first"}))
	return set
}

func haveNoRow(t *testing.T, where string) {
	n := open(t, where)
	set := n.own(func(context.Context, *tally, add) error {
		check.Equal(t, n.count(`SELECT count(*) FROM mailroom_messages`), 0)
		return nil
	})
	check.Equal(t, check.Must(n.ask(add{"a", 1})), 1)
	check.Equal(t, check.Must(n.ask(add{"a", 2}, actors.ID("two"))), 3)
	check.Equal(t, read(t, set, "a").Sum, 3)
	n.stop()
	n = open(t, where)
	n.host(nil)
	check.Equal(t, check.Must(n.ask(add{"a", 2}, actors.ID("two"))), 3)
}

// A node that runs no entities gets the same answer.
func areRefusedForABadKey(t *testing.T, where string) {
	owner := open(t, where)
	owner.own(func(context.Context, *tally, add) error { return nil })
	longest := strings.Repeat("k", 1000)
	for i, n := range []*node{owner, open(t, where)} {
		for key, why := range map[string]string{"": "empty key", longest + "k": "1000 bytes"} {
			err := check.Err(n.ask(add{key, 1}, actors.ID(fmt.Sprint(i, why))))
			check.Is(t, err, actors.ErrInvalid)
			check.Says(t, err, why)
			check.Equal(t, check.Must(n.ask(add{longest, 0}, actors.ID(fmt.Sprint(i, why)))), 0) // its ID is free
		}
	}
	owner.awaitIdle()
	letters := func() int { return len(check.Must(owner.DeadLetters().List(t.Context(), actors.Filter{}))) }
	check.Equal(t, letters(), 0)

	owner.send("", 1) // with nobody to tell, each becomes a letter
	owner.send(longest+"k", 1)
	owner.awaitIdle()
	check.Equal(t, letters(), 2)
}

func runOnceForAnID(t *testing.T, where string) {
	n := open(t, where)
	var runs atomic.Int32
	n.own(func(context.Context, *tally, add) error { runs.Add(1); return nil })
	for round := range 10 {
		var askers sync.WaitGroup
		for range 4 {
			askers.Go(func() { check.Equal(t, check.Must(n.ask(add{"a", 1}, actors.ID(fmt.Sprint(round)))), round+1) })
		}
		askers.Wait()
	}
	check.Equal(t, check.Must(n.ask(add{"a", 1}, actors.ID("0"))), 1)
	check.Equal(t, runs.Load(), 10)
}

// Each sender has a key, and mixes sends and requests from two nodes.
func keepTheirPlaceAmongSends(t *testing.T, where string) {
	const senders, count = 6, 40
	owner, other := open(t, where), open(t, where)
	set := owner.own(func(context.Context, *tally, add) error { return nil })
	var all sync.WaitGroup
	for sender := range uint64(senders) {
		all.Go(func() {
			random, key := rand.New(rand.NewPCG(sender, 0)), fmt.Sprint(sender)
			for i := range count {
				switch random.IntN(5) {
				case 0:
					owner.send(key, i)
				case 1:
					other.send(key, i)
				default:
					check.Equal(t, check.Must(owner.ask(add{key, i})), i*(i+1)/2)
				}
			}
		})
	}
	all.Wait()
	owner.awaitIdle()
	for sender := range senders {
		check.Equal(t, read(t, set, fmt.Sprint(sender)).Seen, upTo(count))
	}
}

func yieldToAnIDThatIsStoredFirst(t *testing.T, where string) {
	owner, other := open(t, where), open(t, where)
	var once sync.Once
	set := owner.own(func(context.Context, *tally, add) error {
		once.Do(func() {
			check.OK(t, actors.Send(t.Context(), other.System, add{"a", 5}, actors.ID("same"), actors.After(time.Second)))
		})
		return nil
	})
	check.Is(t, check.Err(owner.ask(add{"a", 1}, actors.ID("same"))), actors.ErrNoReply) // the send has the ID, and keeps no reply
	check.OK(t, owner.Health(t.Context()))
	owner.awaitIdle()
	check.Equal(t, read(t, set, "a").Seen, []int{5})
}

// Its session ends while it runs, and its node is not told.
func commitNothingUnderALostLease(t *testing.T, where string) {
	owner, other := open(t, where, durable.Lease(time.Hour)), open(t, where)
	var once sync.Once
	set := owner.own(func(_ context.Context, s *tally, _ add) error {
		once.Do(func() {
			s.Sum = 100
			other.exec(`UPDATE mailroom_sessions SET generation = 0`)
		})
		return nil
	})
	reply := make(chan int, 1)
	go func() { reply <- check.Must(owner.ask(add{"a", 1})) }()
	check.Await(t, "a row or a reply", func() bool { return other.count(`SELECT count(*) FROM mailroom_messages`)+len(reply) > 0 })
	other.exec(`UPDATE mailroom_sessions SET expires = 0`)
	other.host(nil)
	check.Equal(t, <-reply, 1)
	check.Equal(t, read(t, set, "a"), tally{Sum: 1, Seen: []int{1}})
}

func areRetriedByTheirPolicy(t *testing.T, where string) {
	n := open(t, where)
	var attempts check.Log[int]
	set := n.own(func(ctx context.Context, _ *tally, _ add) error {
		if attempts.Add(actors.MessageOf(ctx).Attempt); attempts.Len() != 3 {
			return errRefused
		}
		return nil
	}, actors.WithSupervisor(supervisor.Retry(3, supervisor.Delays(time.Millisecond))))
	check.Equal(t, check.Must(n.ask(add{"a", 1})), 1)
	check.Is(t, check.Err(n.ask(add{"a", 1})), errRefused)
	check.Equal(t, attempts.All(), []int{1, 2, 3, 1, 2, 3})
	check.Equal(t, read(t, set, "a").Seen, []int{1})
}

func parkTheirKeyInTheStore(t *testing.T, where string) {
	n := open(t, where)
	n.own(func(context.Context, *tally, add) error { return errRefused }, parksAll)
	check.Is(t, check.Err(n.ask(add{"a", 1})), errRefused)
	n.send("a", 2)
	n.stop()

	n = open(t, where)
	set := n.host(nil)
	n.answersSoon("b")
	check.Equal(t, read(t, set, "a").Sum, 0)
	check.Equal(t, check.Must(n.DeadLetters().Replay(t.Context(), actors.Filter{})), 1)
	n.awaitIdle()
	check.Equal(t, read(t, set, "a").Seen, []int{1, 2})
}

var parksAll = actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Park))

func leaveALetterUnderALostLease(t *testing.T, where string) {
	owner, other := open(t, where, durable.Lease(time.Hour)), open(t, where)
	var once sync.Once
	owner.own(func(context.Context, *tally, add) error {
		once.Do(func() { other.exec(`UPDATE mailroom_sessions SET generation = 0`) })
		return errRefused
	}, parksAll)
	failure := make(chan error, 1)
	go func() { failure <- check.Err(owner.ask(add{"a", 1})) }()
	check.Await(t, "a row or a reply", func() bool { return other.count(`SELECT count(*) FROM mailroom_messages`)+len(failure) > 0 })
	other.exec(`UPDATE mailroom_sessions SET expires = 0`)
	other.host(func(context.Context, *tally, add) error { return errRefused }, parksAll)
	check.Is(t, <-failure, errRefused)
	check.Equal(t, len(check.Must(other.DeadLetters().List(t.Context(), actors.Filter{}))), 1)
}

// Each key's second request fails on the state that its first has left, while other keys keep the store busy.
func commitAheadOfAPark(t *testing.T, where string) {
	const keys = 20
	n := open(t, where)
	var askers sync.WaitGroup
	set := n.own(func(_ context.Context, _ *tally, c add) error {
		if c.N < 0 {
			return errRefused
		}
		askers.Go(func() { check.Is(t, check.Err(n.ask(add{c.Key, -1})), errRefused) })
		time.Sleep(50 * time.Millisecond) // for that to get behind it; nothing fails if it does not
		return nil
	}, parksAll)
	for key := range keys {
		askers.Go(func() {
			check.Equal(t, check.Must(n.ask(add{fmt.Sprint(key), 1})), 1)
			check.Equal(t, read(t, set, fmt.Sprint(key)).Seen, []int{1})
		})
	}
	askers.Wait()
}

func keepNothingOfAFailedAttempt(t *testing.T, where string) {
	n := open(t, where)
	failsOnce := actors.Around(func(ctx context.Context, msg any, next func(context.Context, any) error) error {
		if err := next(ctx, msg); err != nil || actors.MessageOf(ctx).Attempt > 1 {
			return err
		}
		return errRefused
	})
	set := n.own(func(context.Context, *tally, add) error { return nil },
		actors.WithStages(failsOnce), actors.WithSupervisor(supervisor.Retry(2, supervisor.Delays(time.Millisecond))))
	check.Equal(t, check.Must(n.ask(add{"a", 1})), 1)
	check.Equal(t, read(t, set, "a").Seen, []int{1})
}

func dieWithTheirAsker(t *testing.T, where string) {
	n := open(t, where)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Hour)
	defer cancel()
	set := n.own(func(_ context.Context, _ *tally, c add) error {
		if c.N < 0 {
			cancel()
			return errRefused
		}
		return nil
	}, actors.WithSupervisor(supervisor.Retry(2, supervisor.Delays(time.Hour))))
	check.Is(t, check.Err(actors.Request[int](ctx, n.System, add{"a", -1})), context.Canceled)
	n.answersSoon("a")
	check.Equal(t, slices.Contains(read(t, set, "a").Seen, -1), false)
}

//go:build unix

package entity_test

import (
	"context"
	"fmt"
	"math/rand/v2"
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
	n.own(func(context.Context, *tally, add) error { return errRefused }, actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Park)))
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

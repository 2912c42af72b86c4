//go:build unix

package entity_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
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

func TestCommits(t *testing.T) {
	onBothDatabases(t, map[string]func(*testing.T, string){
		"StateOutlastsItsNode":                     stateOutlastsItsNode,
		"AFailedCommandLeavesNothing":              aFailedCommandLeavesNothing,
		"ARepeatGetsTheFirstReply":                 aRepeatGetsTheFirstReply,
		"NothingIsSeenBeforeItsCommit":             nothingIsSeenBeforeItsCommit,
		"ARetryHoldsTheCommandsBehindIt":           aRetryHoldsTheCommandsBehindIt,
		"AParkHoldsTheCommandsBehindIt":            aParkHoldsTheCommandsBehindIt,
		"ACommandThatKillsItsNodeIsBlamedAlone":    aCommandThatKillsItsNodeIsBlamedAlone,
		"EachCommandCountsOnceThroughJoinsAndEnds": eachCommandCountsOnceThroughJoinsAndEnds,
		"EntitiesAreListedAndDeleted":              entitiesAreListedAndDeleted,
		"WhatCannotBeCommittedIsRefused":           whatCannotBeCommittedIsRefused,
	})
}

func stateOutlastsItsNode(t *testing.T, where string) {
	first := open(t, where)
	first.host(func(ctx context.Context, _ *tally, c add) error { check.Equal(t, entity.Key(ctx), c.Key); return nil })
	check.Equal(t, check.Must(first.ask(add{"a", 2})), 2)
	first.stop()
	n := open(t, where)
	set := n.host(nil)
	check.Equal(t, check.Must(n.ask(add{"a", 3})), 5)
	check.Equal(t, read(t, set, "a"), tally{Sum: 5, Seen: []int{2, 3}})
	_, found, err := set.Read(t.Context(), "b")
	check.True(t, !found && err == nil, "an entity that has had no command was found: %v", err)
}

// sendAll sends one of each kind.
func sendAll(ctx context.Context, n *node, c add) error {
	return errors.Join(actors.Publish(ctx, n.System, added(c)), actors.Publish(ctx, n.System, noted(c)), entity.Remind(ctx, strconv.Itoa(c.N), time.Hour, c))
}

func (n *node) listen(log *check.Log[string]) {
	check.Must(actors.Subscribe(n.System, "stored", func(_ context.Context, c added) error { log.Add(fmt.Sprint("added ", c.N)); return nil }))
	check.Must(actors.Subscribe(n.System, "in memory", func(_ context.Context, c noted) error { log.Add(fmt.Sprint("noted ", c.N)); return nil }))
}

func aFailedCommandLeavesNothing(t *testing.T, where string) {
	n := open(t, where)
	var heard check.Log[string]
	n.listen(&heard)
	set := n.host(func(ctx context.Context, s *tally, c add) error {
		if s.Marks == nil {
			s.Marks = map[string]int{}
		}
		s.Marks[strconv.Itoa(c.N)], s.Seen[0] = c.N, c.N
		check.OK(t, sendAll(ctx, n, c))
		switch c.N {
		case 2:
			return errRefused
		case 3:
			panic("no")
		}
		return nil
	})
	check.Must(n.ask(add{"a", 1}))
	check.Is(t, check.Err(n.ask(add{"a", 2})), errRefused)
	check.Says(t, check.Err(n.ask(add{"a", 3})), "panic")
	check.Equal(t, read(t, set, "a"), tally{1, []int{1}, map[string]int{"1": 1}})
	check.Equal(t, check.Must(n.ask(add{"a", 4})), 5)
	check.Await(t, "only two reminders to be left", func() bool { return fmt.Sprint(n.queues()) == "map[handler:add:2]" })
	check.Equal(t, slices.Sorted(slices.Values(heard.All())), []string{"added 1", "added 4", "noted 1", "noted 4"})
}

func aRepeatGetsTheFirstReply(t *testing.T, where string) {
	nodes := []*node{open(t, where), open(t, where)}
	set := nodes[0].host(nil)
	nodes[1].host(nil)
	var askers sync.WaitGroup
	for i := range 8 {
		askers.Go(func() { check.Equal(t, check.Must(nodes[i%2].ask(add{"a", 7}, actors.ID("once"))), 7) })
	}
	askers.Wait()
	check.Must(nodes[0].ask(add{"a", 1}))
	check.Equal(t, check.Must(nodes[1].ask(add{"a", 7}, actors.ID("once"))), 7)
	check.Equal(t, read(t, set, "a").Sum, 8)

	_, err := nodes[0].ask(add{"b", 7}, actors.ID("once"))
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, `"once"`, "another key")
	check.Equal(t, read(t, set, "b").Sum, 0)
}

// The commands behind the first run while nothing can be committed, and then their node dies.
func nothingIsSeenBeforeItsCommit(t *testing.T, where string) {
	const count = 10
	first, other := open(t, where, durable.Lease(2*time.Second)), open(t, where)
	var heard check.Log[string]
	first.listen(&heard)
	first.send("a", upTo(count)...)
	var ran atomic.Int32
	hidden := make(chan struct{})
	rename := func(from, to string) {
		check.Await(t, "a table to be renamed", func() bool {
			return check.Err(other.store.DB().ExecContext(t.Context(), "ALTER TABLE "+from+" RENAME TO "+to)) == nil
		})
	}
	first.host(func(ctx context.Context, _ *tally, c add) error {
		if c.N == 0 {
			<-hidden
		}
		defer ran.Add(1)
		return sendAll(ctx, first, c)
	})
	check.Await(t, "all to be leased", func() (all bool) {
		return other.store.DB().QueryRowContext(t.Context(), `SELECT count(*) = $1 FROM mailroom_messages WHERE state = 2`, count).Scan(&all) == nil && all
	})
	rename("mailroom_entities", "hidden")
	close(hidden)
	check.Await(t, "all to have run", func() bool { return ran.Load() == count })
	first.die()
	rename("hidden", "mailroom_entities")
	check.Equal(t, heard.Len(), 0)
	check.Equal(t, other.queues(), map[string]int{"handler:add": count})

	set := other.host(nil)
	other.awaitIdle()
	check.Equal(t, read(t, set, "a").Seen, upTo(count))
}

func aRetryHoldsTheCommandsBehindIt(t *testing.T, where string) {
	const count = 300
	n := open(t, where)
	n.send("a", upTo(count)...)
	set := n.host(func(ctx context.Context, _ *tally, c add) error {
		if c.N%40 == 7 && actors.MessageOf(ctx).Attempt < 3 {
			return errRefused
		}
		return nil
	}, actors.WithSupervisor(supervisor.Retry(3, supervisor.Delays(time.Millisecond))))
	n.awaitIdle()
	check.Equal(t, read(t, set, "a").Seen, upTo(count))
}

func aParkHoldsTheCommandsBehindIt(t *testing.T, where string) {
	n := open(t, where)
	n.send("a", upTo(20)...)
	var isMended atomic.Bool
	set := n.host(func(_ context.Context, _ *tally, c add) error {
		if c.N == 5 && !isMended.Load() {
			return supervisor.Permanent(errRefused)
		}
		return nil
	}, actors.WithSupervisor(supervisor.On(supervisor.Any(), supervisor.Park)))
	check.Await(t, "the letter", func() bool { return len(check.Must(n.DeadLetters().List(t.Context(), actors.Filter{}))) == 1 })
	check.Must(n.ask(add{"b", 1}))
	check.Equal(t, read(t, set, "a").Seen, upTo(5))
	isMended.Store(true)
	check.Equal(t, check.Must(n.DeadLetters().Replay(t.Context(), actors.Filter{})), 1)
	n.awaitIdle()
	check.Equal(t, read(t, set, "a").Seen, upTo(20))
}

func aCommandThatKillsItsNodeIsBlamedAlone(t *testing.T, where string) {
	const count, poison = 12, 4
	sender := open(t, where)
	sender.send("a", upTo(count)...)
	for deaths := 0; ; deaths++ {
		check.True(t, deaths <= 6, "it has killed %d nodes", deaths)
		n := open(t, where, durable.Lease(time.Hour))
		var isPoisoned atomic.Bool
		set := n.host(func(_ context.Context, _ *tally, c add) error {
			if c.N == poison {
				isPoisoned.Store(true)
				<-t.Context().Done()
			}
			return nil
		})
		check.Await(t, "a death or an end", func() bool { return isPoisoned.Load() || len(n.queues()) == 0 })
		if !isPoisoned.Load() {
			check.Equal(t, read(t, set, "a").Seen, slices.Delete(upTo(count), poison, poison+1))
			return
		}
		n.die()
		check.Must(sender.store.DB().ExecContext(t.Context(), `UPDATE mailroom_sessions SET expires = 0 WHERE id IN (SELECT holder FROM mailroom_messages)`))
	}
}

// Each command passes its number on to another entity, which is a send that must commit with it.
func eachCommandCountsOnceThroughJoinsAndEnds(t *testing.T, where string) {
	const keys, each = 12, 60
	random, sender := rand.New(rand.NewPCG(1, 2)), open(t, where)
	start := func() (*node, *entity.Set[tally]) {
		n := open(t, where, durable.Lease(2*time.Second))
		return n, n.host(func(ctx context.Context, _ *tally, c add) error {
			if c.N%9 == 4 && actors.MessageOf(ctx).Attempt == 1 {
				return errRefused
			} else if c.Key[0] == '>' {
				return nil
			}
			return actors.Send(ctx, n.System, add{">" + c.Key, c.N})
		}, actors.WithSupervisor(supervisor.Retry(5, supervisor.Delays(time.Millisecond))))
	}
	_, set := start()
	var senders sync.WaitGroup
	for key := range keys {
		senders.Go(func() {
			for i := range each {
				sender.send(strconv.Itoa(key), i)
				time.Sleep(20 * time.Millisecond)
			}
		})
	}
	for round := range 4 {
		n, _ := start()
		if time.Sleep(time.Duration(200+random.IntN(300)) * time.Millisecond); round%2 == 0 {
			n.stop()
		} else {
			n.die()
		}
	}
	senders.Wait()
	sender.awaitIdle()
	for key := range keys {
		check.Equal(t, read(t, set, strconv.Itoa(key)).Seen, upTo(each))
		check.Equal(t, read(t, set, ">"+strconv.Itoa(key)).Seen, upTo(each))
	}
}

func entitiesAreListedAndDeleted(t *testing.T, where string) {
	n := open(t, where)
	set := n.host(func(ctx context.Context, _ *tally, c add) error {
		if c.N < 0 {
			return entity.Delete(ctx)
		}
		return entity.Remind(ctx, "later", time.Hour, c)
	})
	keys := []string{"\x00", "B", "a", "a'; --", "b", "é"}
	for _, key := range slices.Backward(keys) {
		check.Must(n.ask(add{key, 1}))
	}
	check.Must(n.ask(add{"b", -1}))
	var listed []string
	for page := check.Must(set.List(t.Context(), "", 2)); len(page) > 0; page = check.Must(set.List(t.Context(), page[len(page)-1].Key, 2)) {
		for _, entry := range page {
			listed = append(listed, entry.Key)
			check.Equal(t, entry.State.Sum, 1)
		}
	}
	check.Equal(t, listed, slices.Delete(keys, 4, 5))
	check.Equal(t, n.queues(), map[string]int{"handler:add": 5}) // its reminder went with it
	check.Equal(t, check.Must(n.ask(add{"b", 3})), 3)
	check.Is(t, check.Err(set.List(t.Context(), "", 1001)), actors.ErrInvalid)
}

func whatCannotBeCommittedIsRefused(t *testing.T, where string) {
	n := open(t, where)
	ref := check.Must(actors.Subscribe(n.System, "noted", func(context.Context, noted) error { return nil }))
	var late atomic.Pointer[context.Context]
	n.host(func(ctx context.Context, _ *tally, c add) error {
		late.Store(&ctx)
		for _, err := range []error{
			check.Err(n.ask(add{}, actors.To("elsewhere"))), check.Err(actors.Request[int](ctx, n.System, add{"b", 1})),
			actors.Send(ctx, n.System, add{"b", 1}, actors.Confirm()), actors.Send(ctx, n.System, 7), ref.Tell(ctx, noted(c)),
			entity.Remind(ctx, "other", time.Hour, add{"b", 1}), entity.Remind(ctx, "type", time.Hour, added(c)), entity.Remind(ctx, "", time.Hour, c),
			n.store.PauseSchedule(ctx, "any"),
		} {
			check.Is(t, err, actors.ErrInvalid)
		}
		return nil
	})
	check.Must(n.ask(add{"a", 1}))
	check.Is(t, entity.Delete(*late.Load()), actors.ErrInvalid)
	check.Is(t, entity.Delete(t.Context()), actors.ErrInvalid)
	check.Says(t, check.Err(n.ask(add{string(make([]byte, 1001)), 1})), "1000 bytes")
	check.Equal(t, n.queues(), map[string]int{})
}

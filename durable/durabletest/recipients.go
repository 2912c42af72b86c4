package durabletest

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

// recipientCases has the outbox's messages for subscribers in memory, which differ between builds and in their pace.
func recipientCases() []testCase {
	return []testCase{
		{"OutboxReachesTheSubscriberOfANewBuild", outboxReachesANewSubscriber(false)},
		{"OutboxReachesTheLocalSubscriberOfANewBuild", outboxReachesANewSubscriber(true)},
		{"OutboxWaitsForASubscriberUntilItIsDeleted", outboxWaitsUntilDeleted},
		{"OutboxWaitsForATypeUntilItIsRetired", outboxWaitsUntilRetired},
		{"OutboxLeavesACopyToABuildWithItsBroker", outboxLeavesACopy},
		{"StoredSubscriptionIsDeletedBesideItsNamesake", storedSubscriptionBesideItsNamesake},
		{"OutboxKeepsOrderAsASubscriberStarts", outboxKeepsOrderAsASubscriberStarts},
		{"OutboxRowOfTheFirstReleaseWaitsForItsCount", outboxRowOfTheFirstRelease},
		{"OutboxThroughACleanClose", outboxThroughACleanClose},
		{"OutboxTakesBackWhatAStopLeaves", outboxTakesBackWhatAStopLeaves},
		{"OutboxLetsABrokerConfirmAtClose", outboxLetsABrokerConfirm},
		{"OutboxPassesAPausedSubscriber", outboxPassesAPausedSubscriber},
		{"OutboxPassesAPausedHandler", outboxPassesAPausedHandler},
		{"OutboxPassesWhatWaitsForARetry", outboxPassesRetries},
		{"OutboxCountsAHandlersAttempts", outboxCountsAttempts},
		{"OutboxPassesASilentBroker", outboxPassesASilentBroker},
		{"NewTypeOfAnInterfaceSubscriptionIsLeftToItsBuild", newTypeIsLeftToItsBuild},
	}
}

// memoryNode is start, with job and chore in memory.
func (w *world) memoryNode() *node {
	n := w.start()
	check.OK(w.T, actors.Register[job](n.System, "job", actors.Key(jobKey)))
	check.OK(w.T, actors.Register[chore](n.System, "chore"))
	return n
}

// publishJobs commits jobs with the numbers below count, each with its number modulo keys as its key.
func (w *world) publishJobs(n *node, count, keys int, opts ...actors.SendOption) {
	w.commitTx(n, func(tx *sql.Tx) {
		for i := range count {
			check.OK(w.T, durable.Publish(w.Context(), n.store, tx, job{i, strconv.Itoa(i % keys)}, opts...))
		}
	})
}

// hasEachInOrder requires the jobs of publishJobs, once each and in the order of their keys.
func (w *world) hasEachInOrder(got *check.Log[int], count, keys int) {
	w.Helper()
	byKey := func(numbers []int) []int {
		slices.SortStableFunc(numbers, func(a, b int) int { return a%keys - b%keys })
		return numbers
	}
	check.Equal(w.T, got.Len(), count)
	check.Equal(w.T, byKey(got.All()), byKey(numbersBelow(count)))
}

func (w *world) awaitOutbox(n *node, rows int) {
	w.Helper()
	w.await(fmt.Sprint(rows, " rows in the outbox"), func() bool { return check.Must(n.store.Queues(w.Context()))["outbox"] == rows })
}

func outboxReachesANewSubscriber(isStored bool) func(*world) {
	return func(w *world) {
		const count, keys = 100, 10
		start := w.memoryNode
		if isStored {
			start = func() *node { return w.jobNode() }
		}
		var both, added check.Log[int]
		old, next := start(), start()
		w.subscribeJobs(old, "both", noteJobs(&both))
		w.subscribeJobs(old, "dropped", noteJobs(new(check.Log[int])), actors.Local()) // so the builds have as many
		w.subscribeJobs(next, "both", noteJobs(&both))
		w.subscribeJobs(next, "added", noteJobs(&added), actors.Local())
		w.publishJobs(next, count, keys, actors.After(300*time.Millisecond))
		check.OK(w.T, next.stop(time.Minute))
		w.await("the subscriber of both builds", func() bool { return both.Len() >= count })
		w.subscribeJobs(start(), "added", noteJobs(&added), actors.Local())
		w.awaitNoRows(old)
		w.hasEachInOrder(&both, count, keys)
		w.hasEachInOrder(&added, count, keys)
	}
}

func outboxWaitsUntilDeleted(w *world) {
	var both check.Log[int]
	old, next := w.memoryNode(), w.memoryNode()
	w.subscribeJobs(old, "both", noteJobs(&both))
	w.subscribeJobs(next, "both", noteJobs(&both))
	w.subscribeJobs(next, "added", noteJobs(new(check.Log[int])), actors.Paused())
	w.publishJobs(next, 6, 2)
	w.publishJobs(next, 1, 1, actors.After(time.Hour))
	w.await("the subscriber of both builds", func() bool { return both.Len() == 6 })
	check.Is(w.T, next.store.DeleteSubscription(w.Context(), "added"), actors.ErrInvalid)
	w.await("the old build to hear of the subscriber", func() bool { return old.Health(w.Context()) == nil && w.countRows(old, "members") >= 3 })
	check.OK(w.T, next.stop(time.Minute))

	w.awaitWaiting(old, "outbox", `"added"`, `"job"`, "DeleteSubscription")
	w.awaitOutbox(old, 6+1)
	check.OK(w.T, old.store.DeleteSubscription(w.Context(), "added"))
	w.awaitOutbox(old, 1) // the other's, which is not yet due
	check.OK(w.T, old.Health(w.Context()))
	w.hasEachInOrder(&both, 6, 2)
	check.Equal(w.T, len(w.storedLetters(old, actors.Filter{})), 0)
}

func outboxWaitsUntilRetired(w *world) {
	var got check.Log[int]
	next := w.memoryNode()
	check.Must(actors.Subscribe(next.System, "all", noteNumbers(&got), actors.Paused()))
	w.commitTx(next, func(tx *sql.Tx) {
		for _, m := range []numbered{job{0, "a"}, chore{1}, job{2, "a"}} {
			check.OK(w.T, durable.Publish(w.Context(), next.store, tx, m, actors.ByKey("a")))
		}
	})
	check.OK(w.T, next.stop(time.Minute))
	old := w.start()
	check.OK(w.T, actors.Register[job](old.System, "job", actors.Key(jobKey)))
	w.subscribeNumbers(old, &got)
	w.awaitWaiting(old, "outbox", `"all"`, `"chore"`, "RetireType")
	check.Equal(w.T, got.All(), []int{0})
	check.Is(w.T, old.store.RetireType(w.Context(), "all", "job"), actors.ErrInvalid)
	check.OK(w.T, old.store.RetireType(w.Context(), "all", "chore"))
	w.awaitNoRows(old)
	check.Equal(w.T, got.All(), []int{0, 2})
	check.OK(w.T, old.Health(w.Context()))
}

func outboxLeavesACopy(w *world) {
	var here check.Log[int]
	var copies atomic.Int64
	start := func() *node {
		n, broker := w.start(), &saleBroker{confirm: func(context.Context, string, int) error { copies.Add(1); return nil }}
		(*router.System)(n.System).Attach(broker)
		check.OK(w.T, actors.Register[job](n.System, "job", actors.Key(jobKey), actors.AlsoTo(broker)))
		w.subscribeJobs(n, "here", noteJobs(&here))
		return n
	}
	old, next := w.memoryNode(), start()
	w.subscribeJobs(old, "here", noteJobs(&here))
	w.publishJobs(next, 10, 2, actors.After(300*time.Millisecond))
	check.OK(w.T, next.stop(time.Minute))
	w.await("the subscriber", func() bool { return here.Len() == 10 })
	w.awaitNoRows(start())
	w.hasEachInOrder(&here, 10, 2)
	check.Equal(w.T, copies.Load(), 10)
}

// Its type has moved from the store into memory.
func storedSubscriptionBesideItsNamesake(w *world) {
	var got check.Log[int]
	before := w.jobNode()
	w.subscribeJobs(before, "jobs", noteJobs(&got), actors.Paused())
	check.OK(w.T, actors.Publish(w.Context(), before.System, job{N: 9}))
	check.OK(w.T, before.stop(time.Minute))
	n := w.memoryNode()
	ref := w.subscribeJobs(n, "jobs", noteJobs(&got), actors.Paused())
	w.publishJobs(n, 2, 1)
	check.OK(w.T, n.store.DeleteSubscription(w.Context(), "jobs"))
	ref.Resume()
	w.awaitNoRows(n)
	check.Equal(w.T, got.All(), []int{0, 1})
}

func outboxKeepsOrderAsASubscriberStarts(w *world) {
	n := w.registerSale(w.start())
	w.publishSales(n, 0, 1, 2)
	w.awaitWaiting(n, "outbox", `"sale"`)
	var got check.Log[int]
	check.Must(actors.Subscribe(n.System, "sales", logSales(&got)))
	w.publishSales(n, 3, 4)
	w.awaitNoRows(n)
	check.Equal(w.T, got.All(), numbersBelow(5))
}

func outboxRowOfTheFirstRelease(w *world) {
	n := w.memoryNode()
	write := func(number int, audience uint32) {
		envelope := check.Must(proto.Marshal(&wire.Stored{
			Envelope: wire.EnvelopeOf(&transport.Message{Payload: transport.Payload{Type: "chore", ContentType: "application/json"}, GivenID: strconv.Itoa(number)}),
			Target:   &wire.Target{Kind: uint32(transport.Subscription)}, Audience: audience,
		}))
		w.commitTx(n, func(tx *sql.Tx) {
			check.OK(w.T, durable.Publish(w.Context(), n.store, tx, chore{number}))
			check.Must(tx.ExecContext(w.Context(), `UPDATE mailroom_messages SET envelope = $1`, envelope))
		})
	}
	var first, second check.Log[int]
	check.Must(actors.Subscribe(n.System, "first", noteNumbers(&first)))
	write(0, 2)
	w.awaitWaiting(n, "outbox", `"chore"`, "StopCounting")
	check.Must(actors.Subscribe(n.System, "second", noteNumbers(&second)))
	w.awaitNoRows(n)
	write(1, 3)
	w.awaitWaiting(n, "which is 3")
	check.OK(w.T, n.store.StopCounting(w.Context(), "chore"))
	w.awaitNoRows(n)
	check.Equal(w.T, [][]int{first.All(), second.All()}, [][]int{{0, 1}, {0, 1}})
	check.OK(w.T, n.Health(w.Context()))
}

func outboxThroughACleanClose(w *world) {
	const count, keys = 90, 30
	var got check.Log[int]
	first, second := w.memoryNode(), w.memoryNode()
	w.subscribeJobs(first, "slow", func(_ context.Context, j job) error {
		time.Sleep(20 * time.Millisecond)
		got.Add(j.N)
		return nil
	})
	w.publishJobs(first, count, keys)
	w.await("a start", func() bool { return got.Len() >= 3 })
	w.subscribeJobs(second, "slow", noteJobs(&got))
	check.OK(w.T, first.stop(time.Minute))
	w.awaitNoRows(second)
	w.hasEachInOrder(&got, count, keys)
	check.Equal(w.T, len(w.storedLetters(second, actors.Filter{})), 0)
}

func outboxTakesBackWhatAStopLeaves(w *world) {
	var got check.Log[int]
	n := w.memoryNode()
	ref := w.subscribeJobs(n, "jobs", noteJobs(&got), actors.Paused())
	w.publishJobs(n, 10, 5)
	w.await("the first of each key", func() bool { return ref.Stats().Pending == 5 })
	check.OK(w.T, ref.Stop(w.Context()))
	ref = w.subscribeJobs(n, "jobs", noteJobs(&got), actors.Paused())
	w.await("the same again", func() bool { return ref.Stats().Pending == 5 })
	check.OK(w.T, n.stop(time.Minute))
	n = w.memoryNode()
	w.subscribeJobs(n, "jobs", noteJobs(&got))
	w.awaitNoRows(n)
	w.hasEachInOrder(&got, 10, 5)
	check.Equal(w.T, len(w.storedLetters(n, actors.Filter{})), 0)
}

func outboxLetsABrokerConfirm(w *world) {
	var got check.Log[int]
	n := w.routeToBroker(w.start(), func(ctx context.Context, _ string, number int) error {
		got.Add(number)
		select {
		case <-time.After(200 * time.Millisecond):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	w.publishSales(n, 0)
	w.await("the send", func() bool { return got.Len() == 1 })
	check.OK(w.T, n.stop(time.Minute))
	check.Equal(w.T, w.countRows(w.start(), "messages"), 0)
}

const crowd = 100 // more than a relay takes from a queue at first

// choreGoesOn requires a message of another type to pass what waits, though it has the same key as some.
func (w *world) choreGoesOn(n *node) {
	w.Helper()
	var got check.Log[int]
	check.Must(actors.Handle(n.System, "chores", func(_ context.Context, c chore) error { got.Add(c.N); return nil }))
	w.commitTx(n, func(tx *sql.Tx) { check.OK(w.T, durable.Send(w.Context(), n.store, tx, chore{1}, actors.ByKey("0"))) })
	w.await("the chore", func() bool { return got.Len() == 1 })
}

func outboxPassesAPausedSubscriber(w *world) {
	var paused, running check.Log[int]
	n := w.memoryNode()
	ref := w.subscribeJobs(n, "paused", noteJobs(&paused), actors.Paused())
	w.subscribeJobs(n, "running \xff", noteJobs(&running)) // a name that no column could hold
	w.publishJobs(n, 2*crowd, crowd)
	w.choreGoesOn(n)
	w.awaitOutbox(n, 2*crowd)
	w.hasEachInOrder(&running, 2*crowd, crowd)
	check.OK(w.T, n.Health(w.Context()))
	ref.Resume()
	w.awaitNoRows(n)
	w.hasEachInOrder(&paused, 2*crowd, crowd)
}

func outboxPassesAPausedHandler(w *world) {
	var got check.Log[int]
	n := w.memoryNode()
	ref := w.handleJobs(n, noteJobs(&got), actors.Paused())
	w.commitTx(n, func(tx *sql.Tx) {
		for i := range crowd {
			check.OK(w.T, durable.Send(w.Context(), n.store, tx, job{i, strconv.Itoa(i)}))
		}
	})
	w.choreGoesOn(n)
	ref.Resume()
	w.awaitNoRows(n)
	w.hasEachInOrder(&got, crowd, crowd)
}

func outboxPassesRetries(w *world) {
	var got check.Log[int]
	n := w.memoryNode()
	w.subscribeJobs(n, "failing", func(_ context.Context, j job) error {
		if j.N < crowd-1 {
			return errJobFailed
		}
		got.Add(j.N)
		return nil
	}, actors.WithMailbox(mailbox.OrderedBy(jobKey)), actors.WithSupervisor(supervisor.Retry(3, supervisor.Delays(time.Hour))))
	w.publishJobs(n, crowd, crowd)
	w.choreGoesOn(n)
	w.await("the subscriber's other key", func() bool { return got.Len() == 1 })
}

func outboxCountsAttempts(w *world) {
	var calls check.Log[string]
	n := w.memoryNode()
	w.subscribeJobs(n, "failing", func(ctx context.Context, j job) error {
		if calls.Add(fmt.Sprint(j.N, "/", actors.MessageOf(ctx).Attempt)); j.N == 0 {
			return errJobFailed
		}
		return nil
	}, actors.WithSupervisor(supervisor.Retry(3, supervisor.Delays(time.Millisecond))))
	w.publishJobs(n, 2, 1)
	w.awaitNoRows(n)
	check.Equal(w.T, calls.All(), []string{"0/1", "0/2", "0/3", "1/1"})
	dead := w.storedLetters(n, actors.Filter{})
	check.Equal(w.T, len(dead), 1)
	check.Equal(w.T, []any{dead[0].Actor, dead[0].Attempts}, []any{"failing", 3})
}

func (*saleBroker) Features() transport.Features { return transport.Features{Topics: true} }

func outboxPassesASilentBroker(w *world) {
	var here check.Log[int]
	var copies atomic.Int64
	back := make(chan struct{})
	broker := &saleBroker{confirm: func(ctx context.Context, _ string, _ int) error {
		select {
		case <-back:
			copies.Add(1)
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}}
	n := w.start()
	(*router.System)(n.System).Attach(broker)
	check.OK(w.T, actors.Register[job](n.System, "job", actors.Key(jobKey), actors.AlsoTo(broker)))
	check.OK(w.T, actors.Register[chore](n.System, "chore"))
	w.subscribeJobs(n, "here", noteJobs(&here))
	w.publishJobs(n, 2*crowd, crowd)
	w.choreGoesOn(n)
	w.awaitOutbox(n, 2*crowd)
	close(back)
	w.awaitNoRows(n)
	w.hasEachInOrder(&here, 2*crowd, crowd)
	check.Equal(w.T, copies.Load(), 2*crowd)
}

func newTypeIsLeftToItsBuild(w *world) {
	var byOld, byNext check.Log[int]
	old, next := w.subscribeNumbers(w.jobNode(), &byOld), w.subscribeNumbers(w.choreNode(), &byNext)
	publisher := w.choreNode()
	for i := range crowd {
		check.OK(w.T, actors.Publish(w.Context(), publisher.System, chore{i}))
	}
	w.awaitNoRows(next)
	w.hasEachInOrder(&byNext, crowd, crowd)
	check.Equal(w.T, byOld.Len()+len(w.storedLetters(old, actors.Filter{})), 0)
}

package durabletest

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
)

// deployCases has builds that differ in their types. Only the new one has chore.
func deployCases() []testCase {
	return []testCase{
		{"RowWaitsInItsKeysOrderForABuildThatTakesIt", rowWaitsForABuild},
		{"RetiredTypeIsDropped", retiredTypeIsDropped},
		{"SubscriptionOfOneTypeLeavesAnother", subscriptionOfOneTypeLeavesAnother},
		{"AliasIsTaken", aliasIsTaken},
		{"SubscriptionThatNobodyRunsIsInHealth", subscriptionThatNobodyRuns},
		{"HandlerThatNobodyRunsIsInHealth", handlerThatNobodyRuns},
		{"EntityWaitsAtACommandOfAnotherBuild", entityWaitsAtACommand},
		{"OutboxRowWaitsForABuildThatKnowsIt", outboxRowWaitsForABuild},
		{"OldRelayKeepsNewFields", oldRelayKeepsNewFields},
	}
}

func (w *world) choreNode() *node {
	n := w.jobNode()
	check.OK(w.T, actors.Register[chore](n.System, "chore", actors.Via(n.store)))
	return n
}

func (w *world) subscribeNumbers(n *node, log *check.Log[int]) *node {
	check.Must(actors.Subscribe(n.System, "all", noteNumbers(log)))
	return n
}

// awaitWaiting returns once Health says, with all these words, that messages wait for another build.
func (w *world) awaitWaiting(n *node, words ...string) {
	w.Helper()
	w.await(fmt.Sprint("Health to name ", words), func() bool {
		err := n.Health(w.Context())
		return errors.Is(err, actors.ErrWaiting) && !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(err.Error(), word) })
	})
}

const choreBacklog = 700 // more than one transaction sets aside

// rollBack leaves the old build alone with a backlog of chores. Key "a" is 0, the chores 1 and 2, and 3.
func (w *world) rollBack(got *check.Log[int]) (old, publisher *node) {
	check.OK(w.T, w.subscribeNumbers(w.choreNode(), got).stop(time.Minute))
	publisher = w.choreNode()
	check.OK(w.T, actors.Publish(w.Context(), publisher.System, job{0, "a"}))
	check.Must(actors.PublishAll(w.Context(), publisher.System, []chore{{1}, {2}}, actors.ByKey("a")))
	check.OK(w.T, actors.Publish(w.Context(), publisher.System, job{3, "a"}))
	w.commitTx(publisher, func(tx *sql.Tx) {
		for range choreBacklog {
			check.OK(w.T, durable.Publish(w.Context(), publisher.store, tx, chore{-1}))
		}
	})
	w.await("the backlog", func() bool { return check.Must(publisher.store.Queues(w.Context()))["outbox"] == 0 })
	check.OK(w.T, actors.Publish(w.Context(), publisher.System, job{100, "b"}))
	old = w.subscribeNumbers(w.jobNode(), got)
	w.await("the rows that the old build takes", func() bool { return got.Len() >= 2 })
	w.awaitWaiting(old, `"all"`, `"chore"`, "RetireType")
	check.Equal(w.T, got.All(), []int{0, 100})
	return old, publisher
}

func rowWaitsForABuild(w *world) {
	var got check.Log[int]
	old, _ := w.rollBack(&got)
	check.OK(w.T, actors.Register[chore](old.System, "chore", actors.Via(old.store))) // as late as it likes
	w.awaitNoRows(old)
	check.Equal(w.T, got.Len(), 5+choreBacklog)
	check.Equal(w.T, slices.DeleteFunc(got.All(), func(n int) bool { return n < 0 }), []int{0, 100, 1, 2, 3})
	check.Equal(w.T, len(w.storedLetters(old, actors.Filter{})), 0)
	check.OK(w.T, old.Health(w.Context()))
}

func retiredTypeIsDropped(w *world) {
	var got check.Log[int]
	old, publisher := w.rollBack(&got)
	check.OK(w.T, actors.Publish(w.Context(), publisher.System, chore{4}, actors.After(time.Hour)))
	confirmed := make(chan error, 1)
	go func() { confirmed <- actors.Publish(w.Context(), publisher.System, chore{5}, actors.Confirm()) }()
	w.await("the awaited chore", func() bool { return w.countRows(old, "messages WHERE ticket IS NOT NULL") == 1 })

	check.Is(w.T, publisher.store.RetireType(w.Context(), "all", "job"), actors.ErrInvalid) // which a node takes
	check.OK(w.T, old.store.RetireType(w.Context(), "all", "chore"))
	check.Is(w.T, <-confirmed, actors.ErrOutcomeUnknown)
	check.OK(w.T, actors.Publish(w.Context(), publisher.System, chore{6}))
	w.awaitNoRows(old)
	check.Equal(w.T, got.All(), []int{0, 100, 3})
	check.OK(w.T, old.Health(w.Context()))
}

func subscriptionOfOneTypeLeavesAnother(w *world) {
	var got check.Log[int]
	check.OK(w.T, w.subscribeNumbers(w.choreNode(), &got).stop(time.Minute))
	old := w.choreNode()
	w.subscribeJobs(old, "all", noteJobs(&got))
	check.OK(w.T, actors.Publish(w.Context(), old.System, chore{1}))
	check.OK(w.T, actors.Publish(w.Context(), old.System, job{N: 0}, actors.Confirm()))
	w.awaitWaiting(old, `"all"`, `"chore"`)
	w.subscribeNumbers(w.choreNode(), &got)
	w.awaitNoRows(old)
	check.Equal(w.T, got.All(), numbersBelow(2))
}

func aliasIsTaken(w *world) {
	var got check.Log[int]
	check.OK(w.T, w.subscribeNumbers(w.jobNode(), &got).stop(time.Minute))
	check.OK(w.T, actors.Publish(w.Context(), w.jobNode().System, job{N: 7}))
	n := w.start()
	check.OK(w.T, actors.Register[job](n.System, "task", actors.Via(n.store), actors.Alias("job")))
	w.awaitNoRows(w.subscribeNumbers(n, &got))
	check.Equal(w.T, got.All(), []int{7})
}

func subscriptionThatNobodyRuns(w *world) {
	var got check.Log[int]
	gone := w.jobNode()
	w.subscribeJobs(gone, "extra", noteJobs(&got))
	check.OK(w.T, gone.stop(time.Minute))
	w.subscribeJobs(w.jobNode(), "paused", noteJobs(&got), actors.Paused())
	old := w.jobNode()
	for i := range 10 {
		check.OK(w.T, actors.Publish(w.Context(), old.System, job{N: i}))
	}
	w.awaitWaiting(old, `"extra"`, "DeleteSubscription")
	check.OK(w.T, old.store.DeleteSubscription(w.Context(), "extra"))
	w.await("Health to be nil", func() bool { return old.Health(w.Context()) == nil })
}

func handlerThatNobodyRuns(w *world) {
	newer, old := w.choreNode(), w.jobNode()
	check.Must(actors.Handle(newer.System, "chores", func(context.Context, chore) error { return nil }, actors.Paused()))
	check.OK(w.T, actors.Send(w.Context(), newer.System, chore{}))
	w.await("the handler to be recorded", func() bool { return w.countRows(old, "controls") == 1 })
	check.OK(w.T, old.Health(w.Context()))
	check.Is(w.T, old.store.RetireType(w.Context(), durable.Handler, "chore"), actors.ErrInvalid)
	check.OK(w.T, newer.stop(time.Minute))
	w.awaitWaiting(old, `"chore"`, "RetireType with durable.Handler")
	check.OK(w.T, old.store.RetireType(w.Context(), durable.Handler, "chore"))
	w.awaitNoRows(old)
	check.OK(w.T, old.Health(w.Context()))
}

type numberedEntity func(context.Context, numbered) error

func (e numberedEntity) Receive(ctx context.Context, m numbered) error { return e(ctx, m) }

func entityWaitsAtACommand(w *world) {
	var got check.Log[int]
	newBuild := func() *node {
		n := w.jobNode()
		check.OK(w.T, actors.Register[chore](n.System, "chore", actors.Via(n.store), actors.Key(func(chore) string { return "a" })))
		return n
	}
	host := func(n *node) *node {
		create := func(context.Context, string) (numberedEntity, error) { return noteNumbers(&got), nil }
		check.Must(actors.Entities(n.System, "entities", func(numbered) string { return "a" }, create))
		return n
	}
	newer := host(newBuild())
	w.sendJob(newer, job{0, "a"}, actors.Confirm())
	check.OK(w.T, newer.stop(time.Minute))
	sender := newBuild()
	w.sendJob(sender, job{1, "a"})
	check.OK(w.T, actors.Send(w.Context(), sender.System, chore{2}))
	w.sendJob(sender, job{3, "a"})

	old := host(w.jobNode())
	w.await("the key to wait", func() bool { return w.countRows(old, "messages WHERE state = 4") == 1 })
	w.awaitWaiting(old, `"chore"`)
	check.Equal(w.T, got.All(), []int{0, 1})
	host(sender)
	w.awaitNoRows(old)
	check.Equal(w.T, got.All(), []int{0, 1, 2, 3})
}

// leaveInOutbox has a build write a row that it has nobody to relay to, and stop.
func leaveInOutbox[T any](w *world, wireName string, msg T) {
	n := w.start()
	check.OK(w.T, actors.Register[T](n.System, wireName))
	w.commitTx(n, func(tx *sql.Tx) { check.OK(w.T, durable.Publish(w.Context(), n.store, tx, msg, actors.ByKey("a"))) })
	check.OK(w.T, n.stop(time.Minute))
}

func outboxRowWaitsForABuild(w *world) {
	leaveInOutbox(w, "chore", chore{1})
	var got check.Log[int]
	old := w.subscribeNumbers(w.jobNode(), &got)
	w.commitTx(old, func(tx *sql.Tx) { check.OK(w.T, durable.Publish(w.Context(), old.store, tx, job{2, "a"})) })
	w.awaitWaiting(old, "outbox", `"chore"`, "RetireType")
	check.Equal(w.T, got.Len(), 0)
	check.OK(w.T, old.store.RetireType(w.Context(), durable.Outbox, "chore"))
	w.awaitNoRows(old)
	check.Equal(w.T, got.All(), []int{2})
	check.OK(w.T, old.Health(w.Context()))
}

func oldRelayKeepsNewFields(w *world) {
	type localJob struct {
		N           int
		Key, Locale string
	}
	var got check.Log[localJob]
	subscribe := func() *node {
		n := w.start()
		check.OK(w.T, actors.Register[localJob](n.System, "job", actors.Via(n.store)))
		check.Must(actors.Subscribe(n.System, "new", func(_ context.Context, j localJob) error { got.Add(j); return nil }))
		return n
	}
	check.OK(w.T, subscribe().stop(time.Minute))
	leaveInOutbox(w, "job", localJob{1, "a", "fr"})
	old := w.jobNode()
	w.await("the old build's relay", func() bool { return check.Must(old.store.Queues(w.Context()))["outbox"] == 0 })
	w.awaitNoRows(subscribe())
	check.Equal(w.T, got.All(), []localJob{{1, "a", "fr"}})
}

package durabletest

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// flowCases has mailboxes that limit, debounce or take turns by a type's FlowKey.
func flowCases() []testCase {
	return []testCase{
		{"FlowKeyIsStoredOnEveryWayIn", flowKeyIsStored},
		{"FlowsTakeTurnsWithinPriority", flowsTakeTurns},
		{"NewFlowPassesABacklog", func(w *world) { newFlowPassesABacklog(w, func(int) string { return "" }) }},
		{"NewFlowPassesABacklogWithKeys", func(w *world) { newFlowPassesABacklog(w, strconv.Itoa) }},
		{"NewRowsWaitBehindTheirFlowsBacklog", newRowsWaitBehindTheirFlow},
		{"KeyKeepsItsOrderAcrossFlows", keyKeepsItsOrderAcrossFlows},
		{"FlowsFitASmallMailbox", flowsFitASmallMailbox},
		{"OneFlowRunsOnEveryNode", oneFlowRunsOnEveryNode},
		{"FlowsAreRetried", flowsAreRetried},
		{"MailboxWithNoKeysTakesFlowsInOrder", plainMailboxTakesFlowsInOrder},
		{"FlowWaitsForABuildThatTakesIt", flowWaitsForABuild},
		{"SuspectDoesNotWaitForAFlowsLimit", suspectDoesNotWaitForALimit},
		{"BacklogIsDebouncedToItsNewest", backlogIsDebounced},
		{"BurstMovesWithItsShard", burstMovesWithItsShard},
		{"DebouncedFlowLeavesRoomForOthers", debouncedFlowLeavesRoom},
		{"DebouncedRowKeepsItsShardUntilItHasRun", debouncedRowKeepsItsShard},
		{"DebouncedRowAtItsLimitMovesWithItsShard", debouncedRowAtItsLimitMoves},
		{"DebouncedHandlerOfSeveralQueuesIsRefused", debouncedHandlerOfSeveralQueues},
	}
}

// notice is the stored message of these cases. Its flow key is its tenant.
type notice struct {
	Tenant string
	N      int
}

func (n notice) number() int { return n.N }

func tenantOf(n notice) string { return n.Tenant }

func (w *world) noticeNode(opts ...durable.Option) *node {
	w.Helper()
	n := w.start(opts...)
	check.OK(w.T, actors.Register[notice](n.System, "notice", actors.Via(n.store), actors.FlowKey(tenantOf)))
	return n
}

// handleNotices has a node log each notice.
func (w *world) handleNotices(n *node, log *check.Log[notice], behaviors ...mailbox.Behavior) *actors.Ref[notice] {
	w.Helper()
	return check.Must(actors.Handle(n.System, "notices", func(_ context.Context, m notice) error { log.Add(m); return nil }, actors.WithMailbox(behaviors...)))
}

func (w *world) sendNotices(n *node, tenant string, count int, opts ...actors.SendOption) {
	w.Helper()
	for i := range count {
		check.OK(w.T, actors.Send(w.Context(), n.System, notice{tenant, i}, opts...))
	}
}

// copyLastRow makes a backlog more quickly than sends would. If the row has a key, each copy has another.
func (w *world) copyLastRow(n *node, copies int) {
	w.Helper()
	check.Must(n.store.DB().ExecContext(w.Context(), `WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < `+strconv.Itoa(copies)+`)
		INSERT INTO mailroom_messages (queue, state, priority, key_hash, flow_key, created, due, envelope, body)
		SELECT queue, state, priority, key_hash + n, flow_key, created, due, envelope, body
		FROM copies, (SELECT * FROM mailroom_messages ORDER BY seq DESC LIMIT 1) AS last`))
}

// ageRows makes it seem that they were sent long ago.
func (w *world) ageRows(n *node) {
	w.Helper()
	check.Must(n.store.DB().ExecContext(w.Context(), `UPDATE mailroom_messages SET created = 1`))
}

func numbersOf(log *check.Log[notice], tenant string) (numbers []int) {
	for _, m := range log.All() {
		if m.Tenant == tenant {
			numbers = append(numbers, m.N)
		}
	}
	return numbers
}

func flowKeyIsStored(w *world) {
	n, ctx, m := w.noticeNode(), w.Context(), notice{Tenant: "acme"}
	failing := check.Must(actors.Handle(n.System, "notices", func(context.Context, notice) error { return supervisor.Permanent(errors.New("refused")) }))
	w.sendNotices(n, m.Tenant, 1)
	w.awaitNoRows(n)
	check.OK(w.T, failing.Stop(ctx))
	check.OK(w.T, check.Must(actors.Subscribe(n.System, "audit", func(context.Context, notice) error { return nil })).Stop(ctx))

	check.Equal(w.T, check.Must(n.DeadLetters().Replay(ctx, actors.Filter{})), 1)
	check.OK(w.T, actors.Send(ctx, n.System, m))
	check.OK(w.T, actors.Send(ctx, n.System, m, actors.After(time.Millisecond)))
	check.OK(w.T, actors.Publish(ctx, n.System, m))
	check.Must(durable.Submit(ctx, check.Must(durable.NewFutures(n.System, durable.FutureConfig{Store: n.store})), m))
	w.commitTx(n, func(tx *sql.Tx) { check.OK(w.T, durable.Publish(ctx, n.store, tx, m)) })
	const ready = "messages WHERE state = 4 AND queue <> 'outbox'"
	w.await("a row for each", func() bool { return w.countRows(n, ready) == 6 })
	check.OK(w.T, durable.Repeat(ctx, n.store, "often", durable.Every(10*time.Millisecond), m))
	w.await("a tick", func() bool { return w.countRows(n, ready) > 6 })
	check.Equal(w.T, w.countRows(n, "messages WHERE flow_key = 0 OR flow_key <> (SELECT max(flow_key) FROM mailroom_messages)"), 0)
}

func flowsTakeTurns(w *world) {
	const backlog, each = 300, 5
	n := w.noticeNode()
	w.sendNotices(n, "big", 1)
	w.copyLastRow(n, backlog-1)
	w.sendNotices(n, "small", each)
	w.sendNotices(n, "", each)
	w.sendNotices(n, "urgent", 3*each, actors.Priority(1))
	var got check.Log[notice]
	w.handleNotices(n, &got, mailbox.FairBy(tenantOf), mailbox.Priorities(3))
	w.awaitNoRows(n)
	check.Equal(w.T, got.Len(), backlog+5*each)
	for i, m := range got.All() {
		check.True(w.T, (m.Tenant == "urgent") == (i < 3*each) && (m.Tenant == "big" || i < 12*each), "%v ran in place %d", m, i)
	}
}

// The backlog's flow is at its limit. Another's rows are there as the node starts, and a third's come later.
func newFlowPassesABacklog(w *world, keyOf func(int) string) {
	const backlog, limit = 2500, 3
	sender := w.noticeNode()
	send := func(tenant string, count int) {
		for i := range count {
			var opts []actors.SendOption
			if key := keyOf(i); key != "" {
				opts = append(opts, actors.ByKey(tenant+key))
			}
			check.OK(w.T, actors.Send(w.Context(), sender.System, notice{tenant, i}, opts...))
		}
	}
	send("big", 1)
	w.copyLastRow(sender, backlog)
	send("early", limit)
	var got check.Log[notice]
	n := w.noticeNode()
	w.handleNotices(n, &got, mailbox.ThroughputBy(tenantOf, limit, time.Hour), mailbox.Concurrent(8))
	w.await("the first two flows", func() bool { return got.Len() == 2*limit })
	send("late", limit)
	send("", limit)
	w.await("the others", func() bool { return got.Len() == 4*limit })
	leased := w.countRows(n, "messages WHERE state = 2 AND flow_key = (SELECT flow_key FROM mailroom_messages ORDER BY seq LIMIT 1)")
	check.True(w.T, leased < 50, "a flow that is at its limit has %d rows leased", leased)
	n.die() // or it would sit out the limit
}

// The handler sends the new rows, so they come while the flow's room grows and the prefetch has more to spare.
func newRowsWaitBehindTheirFlow(w *world) {
	const backlog, added = 100, 5
	n := w.noticeNode()
	w.sendNotices(n, "big", 1)
	w.copyLastRow(n, backlog-1)
	var got check.Log[int]
	check.Must(actors.Handle(n.System, "notices", func(ctx context.Context, m notice) error {
		if got.Add(m.N); got.Len() > added {
			return nil
		}
		return actors.Send(ctx, n.System, notice{"big", 1})
	}, actors.WithMailbox(mailbox.FairBy(tenantOf)), actors.Prefetch(10*backlog)))
	w.await("every row", func() bool { return got.Len() == backlog+added })
	check.Equal(w.T, slices.Index(got.All(), 1), backlog)
}

// The key's first row is beyond the first page of the scan, in the flow that has the backlog. Its later ones are the first of their flow.
func keyKeepsItsOrderAcrossFlows(w *world) {
	const backlog = 2100
	n := w.noticeNode()
	w.sendNotices(n, "big", 1, actors.ByKey("first"))
	w.copyLastRow(n, backlog)
	check.Must(n.store.DB().ExecContext(w.Context(), `UPDATE mailroom_messages SET key_hash = (SELECT min(key_hash) FROM mailroom_messages)`))
	for i, tenant := range []string{"big", "small", "small", "", "small"} {
		check.OK(w.T, actors.Send(w.Context(), n.System, notice{tenant, i + 1}, actors.ByKey("shared")))
	}
	var got check.Log[int]
	check.Must(actors.Handle(n.System, "notices", func(ctx context.Context, m notice) error {
		if m.N == 0 {
			<-ctx.Done()
			return ctx.Err()
		}
		got.Add(m.N)
		return nil
	}, actors.WithMailbox(mailbox.FairBy(tenantOf), mailbox.Concurrent(4))))
	w.await("the shared key", func() bool { return got.Len() == 5 })
	check.Equal(w.T, got.All(), []int{1, 2, 3, 4, 5})
	n.die()
}

// The limit is by a finer key than the flow's, so the source cannot tell that more of the flow's rows would only wait.
func flowsFitASmallMailbox(w *world) {
	const capacity = 12
	n := w.noticeNode()
	w.sendNotices(n, "big", 1)
	w.copyLastRow(n, 100)
	var got check.Log[notice]
	w.handleNotices(n, &got, mailbox.ThroughputBy(func(m notice) string { return fmt.Sprint(m) }, 1, time.Hour), mailbox.Capacity(capacity))
	w.await("the big flow to fill its share", func() bool { return got.Len() == 1 && w.countRows(n, "messages WHERE state = 2") >= capacity/3 })
	w.sendNotices(n, "small", 2*capacity)
	w.await("the small flow", func() bool { return w.countRows(n, "messages") == 100 })
	leased := w.countRows(n, "messages WHERE state = 2")
	check.True(w.T, leased <= capacity/2, "one flow has %d rows of a mailbox for %d", leased, capacity)
	n.die()
}

func oneFlowRunsOnEveryNode(w *world) {
	const each = 3
	var running atomic.Int64
	resume := make(chan struct{})
	var n *node
	for range 2 {
		n = w.noticeNode()
		check.Must(actors.Handle(n.System, "notices", func(ctx context.Context, _ notice) error {
			running.Add(1)
			select {
			case <-resume:
			case <-ctx.Done():
			}
			return nil
		}, actors.WithMailbox(mailbox.ConcurrentBy(tenantOf, each), mailbox.Concurrent(4))))
	}
	w.sendNotices(n, "big", 30)
	w.await("both nodes to reach the limit", func() bool { return running.Load() == 2*each })
	close(resume)
	w.awaitNoRows(n)
	check.Equal(w.T, running.Load(), 30)
}

func flowsAreRetried(w *world) {
	const count = 10
	n := w.noticeNode()
	var got check.Log[notice]
	check.Must(actors.Handle(n.System, "notices", func(ctx context.Context, m notice) error {
		if m.N%3 == 0 && actors.MessageOf(ctx).Attempt < 3 {
			return errors.New("not yet")
		}
		got.Add(m)
		return nil
	}, actors.WithMailbox(mailbox.ConcurrentBy(tenantOf, 2), mailbox.Concurrent(4)), actors.WithSupervisor(supervisor.Retry(5, supervisor.Delays(5*time.Millisecond)))))
	w.sendNotices(n, "keyless", count)
	w.sendNotices(n, "keyed", count, actors.ByKey("a"))
	w.awaitNoRows(n)
	check.Equal(w.T, slices.Sorted(slices.Values(numbersOf(&got, "keyless"))), numbersBelow(count))
	check.Equal(w.T, numbersOf(&got, "keyed"), numbersBelow(count))
}

func plainMailboxTakesFlowsInOrder(w *world) {
	n := w.noticeNode()
	var want []notice
	for i := range 12 {
		want = append(want, notice{[]string{"a", "", "b"}[i%3], i})
		check.OK(w.T, actors.Send(w.Context(), n.System, want[i]))
	}
	var got check.Log[notice]
	w.handleNotices(n, &got)
	w.awaitNoRows(n)
	check.Equal(w.T, got.All(), want)
}

// The old build does not take notices, which share their flow with the chores that it does take.
func flowWaitsForABuild(w *world) {
	const backlog = 50
	var got check.Log[any]
	choreNode := func() *node {
		n := w.start()
		check.OK(w.T, actors.Register[chore](n.System, "chore", actors.Via(n.store), actors.FlowKey(func(chore) string { return "acme" })))
		return n
	}
	takeNotices := func(n *node) {
		check.OK(w.T, actors.Register[notice](n.System, "notice", actors.Via(n.store), actors.FlowKey(tenantOf)))
	}
	subscribe := func(n *node) *actors.Ref[numbered] {
		return check.Must(actors.Subscribe(n.System, "all", func(_ context.Context, m numbered) error { got.Add(m); return nil },
			actors.WithMailbox(mailbox.FairBy(func(numbered) string { return "acme" }))))
	}
	publisher := choreNode()
	takeNotices(publisher)
	check.OK(w.T, subscribe(publisher).Stop(w.Context()))
	check.OK(w.T, actors.Publish(w.Context(), publisher.System, notice{"acme", 0}))
	w.copyLastRow(publisher, backlog-1)
	check.OK(w.T, actors.Publish(w.Context(), publisher.System, chore{1}))

	old := choreNode()
	subscribe(old)
	w.await("the chore", func() bool { return got.Len() > 0 })
	w.awaitWaiting(old, `"all"`, `"notice"`)
	check.Equal(w.T, got.All(), []any{chore{1}})
	takeNotices(old)
	w.awaitNoRows(old)
	check.Equal(w.T, got.Len(), 1+backlog)
}

// A suspect runs alone, so the rows that wait for their limit must make way for it.
func suspectDoesNotWaitForALimit(w *world) {
	n := w.noticeNode()
	var got check.Log[notice]
	ref := w.handleNotices(n, &got, mailbox.ThroughputBy(tenantOf, 1, time.Hour))
	w.sendNotices(n, "big", 5)
	w.await("a row to wait for the limit", func() bool { return got.Len() == 1 && ref.Stats().Pending > 0 })
	w.sendNotices(n, "suspect", 1, actors.After(time.Hour))
	check.Must(n.store.DB().ExecContext(w.Context(), `UPDATE mailroom_messages SET state = 5, crashes = 2 WHERE state = 0`))
	w.sendNotices(n, "late", 1)
	w.await("the suspect and the next flow", func() bool { return got.Len() == 3 })
	w.await("the big flow's rows to be the only ones", func() bool { return w.countRows(n, "messages") == 4 })
	n.die()
}

// There are more flows than the mailbox has room for, and their rows are older than they may wait.
func backlogIsDebounced(w *world) {
	const tenants, each = 12, 8
	n := w.noticeNode()
	for tenant := range tenants {
		w.sendNotices(n, strconv.Itoa(tenant), each)
	}
	w.ageRows(n)
	var got check.Log[notice]
	w.handleNotices(n, &got, mailbox.Debounce(tenantOf, time.Minute, time.Hour), mailbox.Capacity(9))
	w.awaitNoRows(n)
	for tenant := range tenants {
		check.Equal(w.T, numbersOf(&got, strconv.Itoa(tenant)), []int{each - 1})
	}
}

// A node joins in the middle of the bursts, and then both stop. A third finds that the bursts have ended.
func burstMovesWithItsShard(w *world) {
	const tenants = 16
	var got check.Log[notice]
	start := func() (*node, *actors.Ref[notice]) {
		n := w.noticeNode()
		return n, w.handleNotices(n, &got, mailbox.Debounce(tenantOf, time.Hour, 2*time.Hour))
	}
	sendEach := func(n *node, number int) {
		w.sendToTenants(n, tenants, number)
		w.await("each flow to be held by one node", func() bool {
			return w.countRows(n, "messages WHERE state <> 2") == 0 &&
				w.countRows(n, "messages AS m WHERE holder <> (SELECT max(holder) FROM mailroom_messages WHERE flow_key = m.flow_key)") == 0
		})
	}
	first, _ := start()
	sendEach(first, 0)
	second, ref := start()
	w.await("some bursts to move", func() bool { return ref.Stats().Pending > 0 })
	sendEach(first, 1)
	sendEach(second, 2)
	check.OK(w.T, first.stop(time.Minute))
	check.OK(w.T, second.stop(time.Minute))
	check.Equal(w.T, got.Len(), 0)

	w.ageRows(w.noticeNode())
	last, _ := start()
	w.awaitNoRows(last)
	for tenant := range tenants {
		check.Equal(w.T, numbersOf(&got, strconv.Itoa(tenant)), []int{2})
	}
}

// The debounce key is finer than the flow's, so no row replaces another.
func debouncedFlowLeavesRoom(w *world) {
	const capacity = 12
	n := w.noticeNode()
	w.handleNotices(n, new(check.Log[notice]), mailbox.Debounce(func(m notice) string { return fmt.Sprint(m) }, time.Hour, time.Hour), mailbox.Capacity(capacity))
	w.sendNotices(n, "big", 2*capacity)
	w.await("the big flow to fill its share", func() bool { return w.countRows(n, "messages WHERE state = 2") >= capacity/3 })
	leased := w.countRows(n, "messages WHERE state = 2")
	check.True(w.T, leased <= capacity/2, "one flow has %d rows of a mailbox for %d", leased, capacity)
	w.sendNotices(n, "small", 1)
	w.await("the small flow", func() bool {
		return w.countRows(n, "messages WHERE state = 2 AND seq = (SELECT max(seq) FROM mailroom_messages)") == 1
	})
}

// sendToTenants sends one notice to each of so many flows.
func (w *world) sendToTenants(n *node, tenants, number int) {
	w.Helper()
	for tenant := range tenants {
		check.OK(w.T, actors.Send(w.Context(), n.System, notice{strconv.Itoa(tenant), number}))
	}
}

// The first node's bursts have ended, and wait for its one worker, when a second joins and newer rows come.
func debouncedRowKeepsItsShard(w *world) {
	const tenants = 8
	debounce := mailbox.Debounce(tenantOf, time.Nanosecond, time.Nanosecond)
	var got check.Log[notice]
	resume := make(chan struct{})
	first := w.noticeNode()
	w.sendToTenants(first, tenants, 0)
	check.Must(actors.Handle(first.System, "notices", func(ctx context.Context, m notice) error {
		select {
		case <-resume:
		case <-ctx.Done():
		}
		got.Add(m)
		return nil
	}, actors.WithMailbox(debounce)))
	w.await("the first node to hold them", func() bool { return w.countRows(first, "messages WHERE state = 2") == tenants })
	second := w.noticeNode()
	w.handleNotices(second, &got, debounce)
	w.sendToTenants(second, 3*tenants, 1)
	w.await("the second node to run a flow", func() bool { return got.Len() > 0 })
	close(resume)
	w.awaitNoRows(first)
	for tenant := range tenants {
		numbers := numbersOf(&got, strconv.Itoa(tenant))
		check.True(w.T, slices.IsSorted(numbers) && slices.Contains(numbers, 1), "flow %d ran %v", tenant, numbers)
	}
}

// The limit is each node's own, so a row runs as soon as the second node has it.
func debouncedRowAtItsLimitMoves(w *world) {
	const tenants = 8
	var got check.Log[notice]
	start := func() *node {
		n := w.noticeNode()
		w.handleNotices(n, &got, mailbox.Debounce(tenantOf, time.Nanosecond, time.Nanosecond), mailbox.ThroughputBy(tenantOf, 1, time.Hour))
		return n
	}
	first := start()
	w.sendToTenants(first, tenants, 0)
	w.awaitNoRows(first)
	w.sendToTenants(first, tenants, 1)
	w.await("the first node to hold them", func() bool { return w.countRows(first, "messages WHERE state = 2") == tenants })
	second := start()
	w.await("a row to move", func() bool { return got.Len() > tenants })
	first.die() // or it would sit out the limit
	second.die()
}

func debouncedHandlerOfSeveralQueues(w *world) {
	n := w.start()
	check.OK(w.T, actors.Register[notice](n.System, "notice", actors.Via(n.store), actors.FlowKey(tenantOf), actors.Alias("memo")))
	ignore, debounce := func(context.Context, notice) error { return nil }, actors.WithMailbox(mailbox.Debounce(tenantOf, time.Second, time.Minute))
	err := check.Err(actors.Handle(n.System, "notices", ignore, debounce))
	check.Is(w.T, err, errors.ErrUnsupported)
	check.Says(w.T, err, `"memo"`, "Subscribe")
	check.Must(actors.Subscribe(n.System, "notices", ignore, debounce))

	n = w.noticeNode()
	check.OK(w.T, actors.Register[chore](n.System, "chore", actors.Via(n.store), actors.FlowKey(func(chore) string { return "acme" })))
	err = check.Err(actors.Handle(n.System, "all", func(context.Context, numbered) error { return nil },
		actors.WithMailbox(mailbox.Debounce(func(numbered) string { return "acme" }, time.Second, time.Minute))))
	check.Is(w.T, err, errors.ErrUnsupported)
}

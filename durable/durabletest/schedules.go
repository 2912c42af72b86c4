package durabletest

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
)

func scheduleCases() []testCase {
	return []testCase{
		{"ScheduleFiresOncePerCluster", scheduleFiresOncePerCluster},
		{"ScheduleFiresUnaided", scheduleFiresUnaided},
		{"ScheduleAfterDowntime", scheduleAfterDowntime},
		{"SchedulePauseAndDelete", schedulePauseAndDelete},
		{"ScheduleAcrossClockChanges", scheduleAcrossClockChanges},
		{"ScheduleRefusals", scheduleRefusals},
	}
}

func scheduleEpoch() time.Time { return time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC) }

// startTicking starts a node that logs the ID of each run.
func (w *world) startTicking(runs *check.Log[string]) futuresNode {
	n := w.startFutures(durable.FutureConfig{})
	check.Must(actors.Handle(n.System, "ticks", func(ctx context.Context, _ sum) error {
		runs.Add(actors.MessageOf(ctx).ID)
		return nil
	}))
	return n
}

// runDue returns once what is due has run.
func (n futuresNode) runDue() {
	n.w.readClock(n.node)
	n.w.awaitNoRows(n.node)
}

func scheduleFiresOncePerCluster(w *world) {
	clock := w.useHandClock(scheduleEpoch())
	tickID := func(i int) string {
		return "report@" + scheduleEpoch().Add(time.Duration(i)*time.Minute).Format(time.RFC3339)
	}
	var runs check.Log[string]
	var victim atomic.Int32 // from 1
	var nodes []futuresNode
	for i := range int32(3) {
		n := w.startFutures(durable.FutureConfig{}, durable.Lease(time.Hour)) // which the clock's jumps do not use up
		nodes = append(nodes, n)
		check.Must(actors.Handle(n.System, "ticks", func(ctx context.Context, _ sum) error {
			id := actors.MessageOf(ctx).ID
			if id == tickID(10) && victim.CompareAndSwap(0, i+1) {
				<-w.Context().Done()
				return nil
			}
			if runs.Add(id); id == tickID(5) {
				return supervisor.Permanent(errOddSum)
			}
			return nil
		}))
		check.OK(w.T, durable.Repeat(w.Context(), n.store, "report", durable.Every(time.Minute), sum{}))
	}
	var want []string
	for i := 1; i <= 20; i++ {
		clock.advance(time.Minute)
		var racing sync.WaitGroup
		for _, n := range nodes {
			racing.Go(func() { w.readClock(n.node) })
		}
		racing.Wait()
		if want = append(want, tickID(i)); i == 10 {
			w.await("tick 10", func() bool { return victim.Load() > 0 })
			dead := int(victim.Load() - 1)
			check.OK(w.T, nodes[dead].store.Close())
			check.Must(clock.db.ExecContext(w.Context(), `UPDATE mailroom_sessions SET expires = 0 WHERE id IN (SELECT holder FROM mailroom_messages)`))
			nodes = slices.Delete(nodes, dead, dead+1)
			continue
		}
		w.awaitNoRows(nodes[0].node)
	}
	check.Equal(w.T, runs.All(), want)
	dead := w.storedLetters(nodes[0].node, actors.Filter{})
	check.Equal(w.T, len(dead), 1)
	check.Equal(w.T, dead[0].ID, tickID(5))
}

func scheduleFiresUnaided(w *world) {
	var runs check.Log[string]
	n, start := w.startTicking(&runs), time.Now()
	check.OK(w.T, durable.Repeat(w.Context(), n.store, "s", durable.Every(30*time.Millisecond), sum{}))
	w.await("five runs", func() bool { return runs.Len() >= 5 })
	check.True(w.T, time.Since(start) >= 149*time.Millisecond, "five runs took only %v", time.Since(start))
}

func scheduleAfterDowntime(w *world) {
	clock, ctx := w.useHandClock(scheduleEpoch()), w.Context()
	var runs check.Log[string]
	n := w.startTicking(&runs)
	check.OK(w.T, durable.Repeat(ctx, n.store, "cron", durable.Cron("15 * * * *", "UTC"), sum{}))
	check.OK(w.T, durable.Repeat(ctx, n.store, "every", durable.Every(time.Hour), sum{}))
	check.OK(w.T, n.stop(time.Minute))

	clock.advance(100*time.Hour + 30*time.Minute)
	n = w.startTicking(&runs)
	check.OK(w.T, durable.Repeat(ctx, n.store, "every", durable.Every(time.Hour), sum{}))
	n.runDue()
	check.Equal(w.T, runs.All(), []string{"cron@2020-01-01T00:15:00Z", "every@2020-01-01T01:00:00Z"})
	list := check.Must(n.store.Schedules(ctx))
	check.Equal(w.T, len(list), 2)
	check.Equal(w.T, list[0].Timing, durable.Cron("15 * * * *", "UTC"))
	check.Equal(w.T, list[0].Next.Sub(clock.now), 45*time.Minute)
	check.Equal(w.T, list[1].Next.Sub(clock.now), 30*time.Minute)
}

func schedulePauseAndDelete(w *world) {
	clock, ctx := w.useHandClock(scheduleEpoch()), w.Context()
	n := w.startFutures(durable.FutureConfig{})
	var runs check.Log[int]
	check.Must(actors.Handle(n.System, "ticks", func(_ context.Context, s sum) error { runs.Add(s.A); return nil }))
	after := func(d time.Duration, want ...int) {
		w.Helper()
		clock.advance(d)
		n.runDue()
		check.Equal(w.T, runs.All(), want)
	}
	check.OK(w.T, durable.Repeat(ctx, n.store, "s", durable.Every(time.Hour), sum{A: 1}))
	after(time.Hour, 1)
	check.OK(w.T, n.store.PauseSchedule(ctx, "s"))
	check.OK(w.T, durable.Repeat(ctx, n.store, "s", durable.Every(time.Hour), sum{A: 2}))
	after(5*time.Hour, 1)
	check.Equal(w.T, check.Must(n.store.Schedules(ctx))[0].Paused, true)
	check.OK(w.T, n.store.ResumeSchedule(ctx, "s"))
	after(0, 1, 2)
	check.OK(w.T, durable.Repeat(ctx, n.store, "s", durable.Every(3*time.Hour), sum{A: 3}))
	after(3*time.Hour-time.Microsecond, 1, 2)
	after(time.Microsecond, 1, 2, 3)
	check.OK(w.T, n.store.DeleteSchedule(ctx, "s"))
	after(24*time.Hour, 1, 2, 3)
	check.Equal(w.T, len(check.Must(n.store.Schedules(ctx))), 0)
}

func scheduleAcrossClockChanges(w *world) {
	clock := w.useHandClock(scheduleEpoch())
	var runs check.Log[string]
	n := w.startTicking(&runs)
	for _, c := range []struct {
		expression string
		from       time.Time
	}{{"30 2 * * *", time.Date(2027, 3, 13, 0, 0, 0, 0, time.UTC)}, {"30 1 * * *", time.Date(2027, 11, 6, 0, 0, 0, 0, time.UTC)}} {
		clock.set(c.from)
		check.OK(w.T, durable.Repeat(w.Context(), n.store, "s", durable.Cron(c.expression, "America/New_York"), sum{}))
		for range 3 {
			clock.set(check.Must(n.store.Schedules(w.Context()))[0].Next)
			n.runDue()
		}
		check.OK(w.T, n.store.DeleteSchedule(w.Context(), "s"))
	}
	check.Equal(w.T, runs.All(), []string{
		"s@2027-03-13T07:30:00Z", "s@2027-03-14T07:00:00Z", "s@2027-03-15T06:30:00Z",
		"s@2027-11-06T05:30:00Z", "s@2027-11-07T05:30:00Z", "s@2027-11-08T06:30:00Z",
	})
}

func scheduleRefusals(w *world) {
	n, ctx, hourly := w.startFutures(durable.FutureConfig{}), w.Context(), durable.Every(time.Hour)
	for _, err := range []error{
		durable.Repeat(ctx, n.store, "", hourly, sum{}),
		durable.Repeat(ctx, n.store, "a\x00", hourly, sum{}),
		durable.Repeat(ctx, n.store, "s", durable.Timing{}, sum{}),
		durable.Repeat(ctx, n.store, "s", hourly, "not stored"),
		durable.Repeat(ctx, n.store, "s", hourly, sum{}, actors.ID("x")),
		durable.Repeat(ctx, n.store, "s", hourly, sum{}, actors.After(time.Hour)),
		durable.Repeat(ctx, n.store, "s", hourly, sum{}, actors.Confirm()),
		durable.Repeat(ctx, nil, "s", hourly, sum{}),
	} {
		check.Is(w.T, err, actors.ErrInvalid)
	}
	check.Is(w.T, n.store.PauseSchedule(ctx, "s"), durable.ErrUnknownSchedule)
	check.Is(w.T, n.store.DeleteSchedule(ctx, "\xff"), durable.ErrUnknownSchedule)
}

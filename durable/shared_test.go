//go:build unix

package durable_test

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

const (
	sharedSlots  = 2
	sharedRate   = 10
	sharedPeriod = 500 * time.Millisecond
)

// limitJournals have an entry as each handler starts, and as one with a slot ends: its process, and the time in microseconds.
type limitJournals struct{ slots, ends, rate journal }

func limitJournalsIn(dir string) limitJournals {
	return limitJournals{journal(filepath.Join(dir, "slots")), journal(filepath.Join(dir, "ends")), journal(filepath.Join(dir, "rate"))}
}

// shareLimits handles entries, which keep their slots until they are cancelled, and echoes, at a rate.
func shareLimits(ctx context.Context, s site, j limitJournals) {
	now := func() entry { return entry{strconv.Itoa(os.Getpid()), int(time.Now().UnixMicro())} }
	check.Must(actors.Handle(s.System, "slots", func(running context.Context, _ entry) error {
		check.Must(0, j.slots.add(ctx, now()))
		select {
		case <-running.Done():
		case <-ctx.Done():
		}
		return j.ends.add(ctx, now())
	}, actors.WithMailbox(mailbox.Shared(mailbox.Concurrent(sharedSlots)))))
	check.Must(actors.Handle(s.System, "rate", func(context.Context, echo) error { return j.rate.add(ctx, now()) },
		actors.WithMailbox(mailbox.Shared(mailbox.Throughput(sharedRate, sharedPeriod)))))
}

func holdPermits(t *testing.T, where, dir string) {
	shareLimits(t.Context(), openSite(t, where, durable.Lease(childLease)), limitJournalsIn(dir))
	select {}
}

// timesOf returns those of one process, or with 0 of all, in order.
func timesOf(j journal, pid int) (times []time.Time) {
	for _, e := range j.entries() {
		if pid == 0 || e.Key == strconv.Itoa(pid) {
			times = append(times, time.UnixMicro(int64(e.N)))
		}
	}
	slices.SortFunc(times, time.Time.Compare)
	return times
}

func TestSharedLimitsOutliveAKilledProcess(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, func(t *testing.T, where string) {
		sharedLimitsOutlive(t, where, func(c *child) { c.kill(t) }, func(*child, limitJournals, func()) {})
	})
}

func TestSharedLimitsOutliveAFrozenProcess(t *testing.T) {
	t.Parallel()
	onBothDatabases(t, func(t *testing.T, where string) {
		sharedLimitsOutlive(t, where, func(c *child) { freeze(t, c.cmd.Process, where) }, func(c *child, j limitJournals, feed func()) {
			pid := c.cmd.Process.Pid
			before := len(timesOf(j.rate, pid))
			check.OK(t, c.cmd.Process.Signal(syscall.SIGCONT))
			waitUntil(t, "the thawed process to give up its slots, and get a part of the rate", func() bool {
				feed()
				return len(timesOf(j.ends, pid)) >= sharedSlots && len(timesOf(j.rate, pid)) >= before+sharedRate
			})
			c.kill(t)
		})
	})
}

// sharedLimitsOutlive has a child take every slot and a part of the rate. It stops the child, and waits for this process to have them all.
func sharedLimitsOutlive(t *testing.T, where string, stop func(*child), afterwards func(c *child, j limitJournals, feed func())) {
	s, dir := openSite(t, where), t.TempDir()
	j, self, sent := limitJournalsIn(dir), os.Getpid(), 0
	feed := func() {
		var senders sync.WaitGroup
		for goal := len(j.rate.entries()) + 8*sharedRate; sent < goal; sent++ {
			senders.Go(func() { _ = actors.Send(t.Context(), s.System, echo{}) }) // a busy file may refuse a few
		}
		senders.Wait()
	}
	for range 10 * sharedSlots {
		check.OK(t, actors.Send(t.Context(), s.System, entry{}))
	}
	c := startChild(t, "holder of permits", where, dir)
	waitUntil(t, "the child to have every slot", func() bool { return c.hasEnded() || len(j.slots.entries()) >= sharedSlots })
	shareLimits(t.Context(), s, j)
	waitUntil(t, "both to have a part of the rate", func() bool {
		feed()
		return c.hasEnded() || min(len(timesOf(j.rate, self)), len(timesOf(j.rate, c.cmd.Process.Pid))) >= sharedRate
	})
	check.Equal(t, len(j.slots.entries()), sharedSlots)

	stop(c)
	stopped := time.Now()
	waitUntil(t, "the child's slots", func() bool { return len(timesOf(j.slots, self)) >= sharedSlots })
	took := timesOf(j.slots, self)[sharedSlots-1].Sub(stopped)
	const slack = 4 * time.Second // for a busy machine, and for PostgreSQL to end a frozen transaction
	check.True(t, took < childLease+slack, "the slots came back after %v", took)
	waitUntil(t, "the whole rate", func() bool {
		feed()
		own := timesOf(j.rate, self)
		return len(own) > 2*sharedRate && own[len(own)-1].Sub(own[len(own)-1-2*sharedRate]) < 2*sharedPeriod*10/9
	})

	afterwards(c, j, feed)
	check.Equal(t, len(j.slots.entries()), 2*sharedSlots)
	const workers = 2 // each of which may have taken its permit before a span began
	all := timesOf(j.rate, 0)
	for i := sharedRate + workers; i < len(all); i++ {
		span := all[i].Sub(all[i-sharedRate-workers])
		check.True(t, span >= sharedPeriod, "%d starts came within %v", sharedRate+workers+1, span)
	}
	t.Logf("the slots came back after %v, with a lease of %v", took, childLease)
	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_ = s.Shutdown(brief) // it reports the handlers that it cancelled
}

//go:build unix

package durable_test

import (
	"context"
	"database/sql"
	"flag"
	"fmt"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
	"github.com/mailroom/mailroom/mailbox"
)

// These tests take minutes, and their times mean nothing under the race detector:
//
//	go test ./durable -run Million -million -v
var atScale = flag.Bool("million", false, "run the tests that have a million rows")

const million = 1_000_000

// onBothDatabasesAtScale runs one at a time, since the tests measure time and memory.
func onBothDatabasesAtScale(t *testing.T, test func(t *testing.T, where string)) {
	if !*atScale {
		t.Skip("it needs -million")
	}
	t.Run("sqlite", func(t *testing.T) { test(t, filepath.Join(t.TempDir(), "store.db")) })
	t.Run("postgres", func(t *testing.T) { test(t, check.Must(pgtest.Start(t).NewDatabase())) })
}

// copyLastRow gives some columns of each copy values, in which n is its number.
func copyLastRow(t *testing.T, db *sql.DB, copies int, columns, values string) {
	check.Must(db.ExecContext(t.Context(), fmt.Sprintf(`WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < %d)
		INSERT INTO mailroom_messages (%s) SELECT %s FROM copies, (SELECT * FROM mailroom_messages ORDER BY seq DESC LIMIT 1) AS last`, copies, columns, values)))
	check.Must(db.ExecContext(t.Context(), `ANALYZE`))
}

// peakHeapDuring returns by how many bytes the live heap grew at most.
func peakHeapDuring(work func()) (peak int64) {
	defer debug.SetGCPercent(debug.SetGCPercent(100))
	live := func() int64 {
		sample := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
		metrics.Read(sample)
		return int64(sample[0].Value.Uint64()) //nolint:gosec // no heap is that large
	}
	runtime.GC()
	before, done := live(), make(chan struct{})
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for ; !check.Closed(done); time.Sleep(10 * time.Millisecond) {
			peak = max(peak, live()-before)
		}
	})
	work()
	close(done)
	watcher.Wait()
	return peak
}

type tenantJob struct{ Tenant string }

func tenantOf(j tenantJob) string { return j.Tenant }

// fillBacklog leaves a million rows of the tenant "big". Their key_hash and flow_key are as given.
func fillBacklog(t *testing.T, s site, keys string, opts ...actors.SendOption) {
	check.OK(t, actors.Send(t.Context(), s.System, tenantJob{"big"}, opts...))
	check.OK(t, s.Close()) // or it would wait for the copying
	copyLastRow(t, s.store.DB(), million, `queue, state, priority, created, due, envelope, body, key_hash, flow_key`, `queue, state, priority, created, due, envelope, body, `+keys)
	check.OK(t, s.store.Close())
}

func openTenants(t *testing.T, where string) site {
	s := openSite(t, where)
	check.OK(t, actors.Register[tenantJob](s.System, "tenant job", actors.Via(s.store), actors.FlowKey(tenantOf)))
	return s
}

func TestNewFlowIsServedBehindAMillionRows(t *testing.T) {
	for name, backlog := range map[string]struct {
		keys    string
		isKeyed bool
	}{"no key": {`NULL, flow_key`, false}, "one key": {`key_hash, flow_key`, true}, "a million keys": {`key_hash + n, flow_key`, true}} {
		t.Run(name, func(t *testing.T) {
			onBothDatabasesAtScale(t, func(t *testing.T, where string) { serveNewFlows(t, where, backlog.keys, backlog.isKeyed) })
		})
	}
}

func serveNewFlows(t *testing.T, where, keys string, isKeyed bool) {
	const rate = 200
	byKey := func(key string) (opts []actors.SendOption) {
		if isKeyed {
			opts = append(opts, actors.ByKey(key))
		}
		return opts
	}
	fillBacklog(t, openTenants(t, where), keys, byKey("big")...)
	s, served := openTenants(t, where), make(chan string, 1)
	timeOf := func(tenant string, begin func()) {
		start := time.Now()
		begin()
		select {
		case <-served:
		case <-time.After(time.Minute):
		}
		t.Logf("%s: served in %v", tenant, time.Since(start).Round(time.Millisecond))
		check.True(t, time.Since(start) < time.Second, "that is too late")
	}
	send := func(tenant string) {
		check.OK(t, actors.Send(t.Context(), s.System, tenantJob{tenant}, byKey(tenant)...))
	}
	var handled atomic.Int64
	send("at the start")
	timeOf("at the start", func() {
		check.Must(actors.Handle(s.System, "jobs", func(_ context.Context, j tenantJob) error {
			if handled.Add(1); j.Tenant != "big" {
				served <- j.Tenant
			}
			return nil
		}, actors.WithMailbox(mailbox.ThroughputBy(tenantOf, rate, time.Second), mailbox.Concurrent(8))))
	})
	for i := range 3 {
		time.Sleep(time.Second)
		tenant := fmt.Sprint("later ", i)
		timeOf(tenant, func() { send(tenant) })
	}
	const span = 5
	before := handled.Load()
	time.Sleep(span * time.Second)
	got := (handled.Load() - before) / span
	t.Logf("the backlog ran at %d a second, with a limit of %d", got, rate)
	check.True(t, got >= rate*9/10 || keys == `key_hash, flow_key`, "that is too slow") // one key waits for a commit after each
}

func TestAMillionFlowsNeedBoundedMemory(t *testing.T) {
	onBothDatabasesAtScale(t, func(t *testing.T, where string) {
		const count = 100_000
		fillBacklog(t, openTenants(t, where), `NULL, flow_key + n`)
		s, start := openTenants(t, where), time.Now()
		var handled atomic.Int64
		heap := peakHeapDuring(func() {
			check.Must(actors.Handle(s.System, "jobs", func(context.Context, tenantJob) error { handled.Add(1); return nil },
				actors.WithMailbox(mailbox.FairBy(tenantOf), mailbox.Concurrent(8))))
			waitUntil(t, "the first flows", func() bool { return handled.Load() >= count })
		})
		t.Logf("%d ran in %v, and the heap grew by %d MB", count, time.Since(start), heap>>20)
		check.True(t, heap < 32<<20, "the heap grew by %d MB", heap>>20)
	})
}

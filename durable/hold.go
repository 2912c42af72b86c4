package durable

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// hold is a row that this process has leased, and its transport.Receipt. Every
// write about it names its lease, so one from a stale worker changes nothing.
type hold struct {
	source *source
	fence
	priority       int
	line, ticket   []byte
	attempts       int
	crashes        int
	suspect        bool
	accepted       time.Time
	envelope, body []byte
	stored         *wire.Stored     // set before it is delivered
	stay           *transport.Lease // of a message for Entities
	committed      atomic.Bool      // by its handler's transaction

	// Guarded by the keeper's lock:
	held       transport.Held
	validUntil time.Time
	reported   bool // its last outcome is on its way
	revoked    bool
	gone       bool
}

// fence is a row, and the lease under which it was claimed.
type fence struct{ seq, lease int64 }

func (f fence) claim() fence { return f }

// fenced queues an UPDATE or DELETE of the rows that still have their leases. Those are in its result once it has run.
func fenced[R interface{ claim() fence }](t *txn, rows []R, statement string, args ...any) map[fence]bool {
	changed, byLease := map[fence]bool{}, map[int64][]int64{}
	for _, r := range rows {
		f := r.claim()
		byLease[f.lease] = append(byLease[f.lease], f.seq)
	}
	for lease, seqs := range byLease {
		forList(t, seqs, statement+` WHERE lease = ? AND seq {in list} RETURNING seq`, append(slices.Clip(args), lease), func(scan scanner) {
			var seq int64
			scan(&seq)
			changed[fence{seq, lease}] = true
		})
	}
	return changed
}

// outcome is something to record about a hold.
type outcome struct {
	hold     *hold
	ending   *ending       // if it is done with
	wait     time.Duration // before its retry, if attempts is set
	attempts int
	deferred bool
}

func (h *hold) decode() *wire.Stored {
	if h.stored == nil {
		h.stored = decodeStored(h.envelope)
	}
	return h.stored
}

// message decodes the row.
func (h *hold) message() *transport.Message {
	e := h.decode().GetEnvelope()
	m := e.Message()
	m.Body, m.Durable, m.Attempts, m.Crashes, m.Accepted = h.body, true, h.attempts, h.crashes, h.accepted
	m.Repeat, m.Redelivered = e.GetRedelivered(), h.crashes > 0
	m.Retry = transport.Retry{Attempts: int(h.stored.GetAttempts()), Wait: time.Duration(h.stored.GetWaitNanos())}
	if left := e.GetNanosLeft(); left > 0 {
		m.Deadline = h.accepted.Add(time.Duration(left))
	}
	if m.Want == transport.Outcome {
		m.Want = transport.Settlement // its sender may be long gone, so a failure is a dead letter too
	}
	if !h.suspect {
		m.Crashes = 0 // or the mailbox would run it alone
	}
	return &m
}

func (h *hold) report(o outcome) {
	k := h.source.keeper
	o.hold = h
	k.mu.Lock()
	if !h.gone && !h.reported {
		k.outcomes, h.reported = append(k.outcomes, o), true
	}
	k.mu.Unlock()
	k.poke()
}

// Instant says that Settle only queues the outcome. The row keeps its line until that is committed.
func (*hold) Instant() {}

func (h *hold) Settle(_ context.Context, r transport.Result) error {
	e := &ending{fence: h.fence, queue: h.source.queue, line: h.line, ticket: h.ticket}
	if r.Err != nil {
		e.forget = identity(e.queue, h.stored.GetEnvelope())
	}
	if h.ticket != nil {
		e.keepFor = keepFor(h.stored)
		e.result = &wire.Ending{Error: wire.ErrorOf(r.Err), Reply: wire.ReplyOf(r.Reply), Attempts: uint32(h.attempts + 1)}
		if r.Err != nil {
			e.result.Node = r.Err.Node
		}
	}
	h.report(outcome{ending: e})
	return nil
}

// Defer takes the row back, so that nothing but the rest of its key waits for the retry.
func (h *hold) Defer(ctx context.Context, until time.Time, attempts int) (bool, error) {
	if h.committed.Load() {
		return true, h.Settle(ctx, transport.Result{})
	}
	h.attempts = attempts
	h.report(outcome{deferred: true, wait: time.Until(until), attempts: attempts})
	return true, nil
}

func (h *hold) Release(ctx context.Context) error {
	if h.committed.Load() {
		return h.Settle(ctx, transport.Result{})
	}
	h.report(outcome{})
	return nil
}

// record returns the rows that it has deleted, once it has run.
func (t *txn) record(outcomes []outcome) map[fence]bool {
	var endings []ending
	for _, o := range outcomes {
		if o.ending != nil {
			endings = append(endings, *o.ending)
		}
	}
	deleted := t.finish(endings)
	for _, o := range outcomes {
		h := o.hold
		switch {
		case o.ending != nil:
		case o.deferred:
			t.timers = true
			t.run(`UPDATE @messages SET state = 1, attempts = ?, crashes = 0, due = {now} + ?, lease = 0 WHERE seq = ? AND lease = ? AND state = 2`,
				o.attempts, o.wait.Microseconds(), h.seq, h.lease)
		default:
			t.timers = true
			t.touch(h.source.queue)
			t.run(`UPDATE @messages SET state = CASE WHEN retry_at > {now} THEN 1 WHEN crashes > 1 THEN 5 ELSE 4 END, due = retry_at, lease = 0
				WHERE seq = ? AND lease = ? AND state = 2`, h.seq, h.lease)
		}
	}
	return deleted
}

// drop forgets a hold, with the keeper's lock held.
func (h *hold) drop() {
	if h.gone {
		return
	}
	s := h.source
	h.gone, s.bytes = true, s.bytes-len(h.body)
	if delete(s.holds, h.seq); len(s.holds) == 0 {
		s.alone, s.maybe = false, true // a suspect may have been waiting for this
	}
}

// revoke takes messages out of their mailboxes, and cancels their handlers.
func (k *keeper) revoke(holds []*hold) {
	for _, h := range holds {
		k.mu.Lock()
		var held transport.Held
		if !h.gone && !h.reported {
			held, h.revoked = h.held, true
		}
		h.drop()
		broadcast(&k.changed)
		k.mu.Unlock()
		if held != nil {
			held.Revoke()
		}
	}
}

// watchLeases asks for renewals, and gives up the holds that have had none. It
// does not depend on the keeper, which may be stuck on the database.
func (k *keeper) watchLeases() {
	lease := k.store.lease
	ticker := time.NewTicker(min(lease/4, time.Second))
	defer ticker.Stop()
	for takersRenewed := time.Now(); ; {
		select {
		case <-ticker.C:
		case <-k.store.ctx.Done():
			return
		}
		var holds []*hold
		k.mu.Lock()
		maps.DeleteFunc(k.sources, func(_ string, s *source) bool { return s.closed && len(s.holds) == 0 })
		subscribes := false
		for _, s := range k.sources {
			holds, subscribes = s.appendHolds(holds), subscribes || s.intake != nil
		}
		// A future is looked at every time, since it may have been cancelled on another node.
		k.renew = k.renew || slices.ContainsFunc(holds, func(h *hold) bool { return h.ticket != nil || time.Until(h.validUntil) < lease*3/4 })
		now := time.Now()
		if !k.soleWriterSince.IsZero() {
			now = k.soleWriterSince
		}
		holds = slices.DeleteFunc(holds, func(h *hold) bool { return h.validUntil.After(now) })
		k.mu.Unlock()
		if subscribes && time.Since(takersRenewed) >= lease/5 {
			takersRenewed = time.Now()
			k.later((*txn).renewTakers)
		}
		k.poke()
		k.revoke(holds)
		k.failWrites(unavailable(errors.New("a transaction has kept its write lock for too long")), writeLimit)
	}
}

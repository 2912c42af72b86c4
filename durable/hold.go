package durable

import (
	"context"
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
	id               int64  // its row's seq, or a negative number if it is direct
	asker            *asker // if it is direct
	queue            string
	priority         int
	key              int64 // its hash, or 0
	flow             int64 // likewise
	ticket           []byte
	loaded           *cell // if it came with its entity's state
	isSetAside       bool  // and so it is held no more
	hasMore          bool  // see transport.Message
	attempts         int
	crashes          int
	suspect          bool
	claimedAt        time.Time
	accepted         time.Time
	envelope, body   []byte
	stored           *wire.Stored     // set before it is delivered
	stay             *transport.Lease // of a message for Entities
	committed        atomic.Bool      // by its handler's transaction
	mayHaveCommitted atomic.Bool
	flowShare

	// Guarded by the keeper's lock:
	held       transport.Held
	cell       *cell   // of a durable entity; set before it is delivered
	effect     *effect // of its latest run, if that has succeeded
	isInLine   bool    // its source's lines count it as running
	isBlocking bool    // the store has a block for it
	reported   bool    // its last outcome is on its way
	revoked    bool
	gone       bool
}

// fence is a row, and the lease under which it was claimed.
type fence struct{ seq, lease int64 }

func (f fence) isDirect() bool { return f.seq < 0 }

func (h *hold) place() place { return place{h.priority, h.seq, h.flow} }

func seqsOf(holds []*hold) (seqs []int64) {
	for _, h := range holds {
		seqs = append(seqs, h.seq)
	}
	return seqs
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
	m.Place, m.HasMore = max(h.seq, 0), h.hasMore
	m.Retry = transport.Retry{Attempts: int(h.stored.GetAttempts()), Wait: time.Duration(h.stored.GetWaitNanos())}
	if left := e.GetNanosLeft(); left > 0 {
		m.Deadline = h.accepted.Add(time.Duration(left))
	}
	if m.Want == transport.Outcome {
		m.Want = transport.Settlement // its sender may be long gone, so a failure is a dead letter too
	}
	m.KeepsReply = h.isReplayedCommand() // for a repeat
	if !h.suspect {
		m.Crashes = 0 // or the mailbox would run it alone
	}
	return &m
}

func (h *hold) report(o outcome) {
	k := h.source.keeper
	o.hold = h
	var behind []transport.Held
	k.mu.Lock()
	if !h.gone && !h.reported {
		if o.isSuccess && h.effect != nil {
			if o.effect = h.effect; o.effect.isChanged {
				h.cell.record = o.effect.record
			}
		}
		if k.outcomes, h.reported = append(k.outcomes, o), true; o.ending == nil {
			behind = h.cutLine()
		}
	}
	k.mu.Unlock()
	k.poke()
	revokeAll(behind)
}

// Instant says that Settle only queues the outcome. The next row of its key starts once that is committed.
func (*hold) Instant() {}

func (h *hold) Settle(ctx context.Context, r transport.Result) error {
	if h.isPipelined() && r.Err != nil && !r.DeadLettered && h.stay.HasLapsed() { // its context had ended, and it has left nothing behind
		return h.Release(ctx)
	}
	h.report(outcome{ending: h.endingOf(r), isSuccess: r.IsHandled && r.Err == nil, isDeadLetter: r.DeadLettered})
	return nil
}

func (h *hold) endingOf(r transport.Result) *ending {
	e := &ending{fence: h.fence, queue: h.queue}
	if r.Err != nil {
		e.forget = idToFree(e.queue, h.stored.GetEnvelope(), h.ticket)
	}
	if len(h.ticket) == resultTicketSize {
		if e.ticket, e.keepFor = h.ticket, keepFor(h.stored); h.source.set != nil && h.stored.GetHasOwnId() {
			e.keepFor = max(e.keepFor, h.source.keeper.store.dedupWindow) // for a repeat
		}
		e.result = &wire.Ending{Error: wire.ErrorOf(r.Err), Reply: wire.ReplyOf(r.Reply), Attempts: uint32(h.attempts + 1)}
		if h.isPipelined() && !h.stored.GetEnvelope().GetKeyIsFinal() {
			e.result.KeyHash = h.key
		}
		if r.Err != nil {
			e.result.Node = r.Err.Node
		}
	}
	if h.isDirect() { // its ID has yet to be recorded, and only a repeat needs its result
		if e.forget = nil; r.Err != nil || !h.stored.GetHasOwnId() {
			e.ticket = nil
		}
	}
	return e
}

// Defer takes the row back, so that nothing but the rest of its key waits for the retry.
func (h *hold) Defer(ctx context.Context, until time.Time, attempts int) (bool, error) {
	if h.committed.Load() {
		return true, h.Settle(ctx, transport.Result{})
	} else if h.isDirect() {
		return h.retryDirect(), nil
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

// leaveLine lets its key's next row be leased, in the transaction that records its outcome. It needs the keeper's lock.
func (h *hold) leaveLine(isDone bool) {
	if ls := h.source.lines; h.isInLine {
		if h.isInLine = false; !isDone && !h.isDirect() && h.source.serving.hasKey(h.key) {
			ls.reread(h.key)
		}
		ls.end(h.key, isDone && !h.isDirect())
	}
}

// drop forgets a hold, with the keeper's lock held.
func (h *hold) drop() {
	if h.gone {
		return
	}
	s := h.source
	h.leaveLine(false)
	if s.flows != nil {
		s.flows.removeHold(h)
	}
	if h.leaveCell(); s.owned != s.serving && (h.cell != nil || h.goesByFlowShard() && !s.serving.hasKey(h.flow)) { // a shard may have been waiting for it
		s.keeper.wantSync()
	}
	h.gone, s.bytes = true, s.bytes-len(h.body)
	if h.isDirect() {
		delete(s.keeper.direct, string(h.ticket))
		if close(h.asker.done); s.isHungry() { // for the rows that it has kept waiting
			s.keeper.poke()
		}
	}
	if delete(s.holds, h.id); len(s.holds) == 0 {
		if s.alone || s.hasSuspects {
			s.mayHave |= readyRows
		}
		s.alone = false
		s.leaveIfDone()
	}
}

// revoke takes messages out of their mailboxes, and cancels their handlers.
func (k *keeper) revoke(holds []*hold) {
	for _, h := range holds {
		k.mu.Lock()
		var held transport.Held
		if !h.gone && !h.reported { // or its outcome may yet be recorded
			held, h.revoked = h.held, true
			h.drop()
		}
		broadcast(&k.changed)
		k.mu.Unlock()
		if held != nil {
			held.Revoke()
		}
	}
}

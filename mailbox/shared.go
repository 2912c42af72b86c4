package mailbox

import (
	"context"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/permits"
)

// Share has the limits that are Shared hold through a store or cluster or, with nil, no longer.
// ctx limits how long it takes to give back what it holds elsewhere.
func (m *Mailbox[T]) Share(ctx context.Context, boards permits.Boards) {
	if m.hasFlows && m.more.flows.sharer != nil {
		m.more.flows.sharer.Use(ctx, boards)
	}
}

// runningTerm returns the term with which a handler that starts now must end, or nil.
func (m *Mailbox[T]) runningTerm() *message.Term {
	if !m.hasFlows || !m.more.flows.sharesRunning {
		return nil
	}
	return m.more.flows.sharer.Term()
}

// sharerHost is a mailbox as a permits.Host.
type sharerHost[T any] Mailbox[T]

func (h *sharerHost[T]) Lock()              { h.mu.Lock() }
func (h *sharerHost[T]) Freed(key *flowKey) { (*Mailbox[T])(h).wakeKey(key) }
func (h *sharerHost[T]) Leave(key *flowKey) { (*Mailbox[T])(h).leaveKey(key) }

func (h *sharerHost[T]) Unlock() {
	h.hasChanged = h.hasChanged || h.state.isDraining() // a drain may have no more to wait for
	(*Mailbox[T])(h).unlockAndAct()
}

// Demand is none for a mailbox that is paused or stopped, so that other nodes get its permits.
func (h *sharerHost[T]) Demand(key *flowKey) (waiting, woken int) {
	if held := key.Data.held; held != nil && h.state.isWorking() {
		return held.waiting, held.woken
	}
	return 0, 0
}

func (h *sharerHost[T]) Lapsed() {
	for _, c := range (*Mailbox[T])(h).handlers() {
		c.HasLapsed()
	}
}

// wantAgain asks for the permits that messages were waiting for, when a mailbox goes back to work.
func (m *Mailbox[T]) wantAgain() {
	for key := range m.more.flows.heldKeys {
		key.Want(false)
	}
}

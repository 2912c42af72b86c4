package roster

import (
	"context"
	"slices"
	"time"
)

// What is kept of repeats, of all queues together. Only time tells that a dead node's are of no more use.
const (
	maxRepeats        = 1000    // entries
	maxRepeatMessages = 100_000 // in them
	repeatsLast       = 24 * time.Hour
)

// repeats is the messages that one consumer holds and that had been delivered before.
type repeats struct {
	Queue
	Holder   string   `json:"holder"`   // a member's ID
	Messages []uint32 `json:"messages"` // in order; each identifies a message
}

// Hold records that this node has these messages of q, which may be none, in place of the entry
// that it was last given. It returns the entry to give next time, even if it fails.
func (r *Roster) Hold(ctx context.Context, q Queue, messages []uint32, last string) (serial string, err error) {
	if len(messages) > 0 {
		err = r.inTurn(ctx, func(ctx context.Context) (err error) {
			serial, err = r.put(ctx, entry{Repeats: &repeats{q, r.id, slices.Sorted(slices.Values(messages))}})
			return err
		})
	}
	if err != nil {
		r.end(serial)
		return last, err
	}
	r.end(last)
	return serial, r.DeleteEnded(ctx)
}

// HeldByOthers returns a test of whether another node recorded a message of q that has come here at
// that time, and has not taken that back. The test is of the last reading if there is an error.
func (r *Roster) HeldByOthers(ctx context.Context, q Queue, received time.Time) (func(message uint32) bool, error) {
	v, err := r.For(ctx, Queue{}, received) // no lease covers that queue, so the reading is later than the message
	var lists [][]uint32
	for _, e := range v.entries {
		if held := e.Repeats; held != nil && held.Queue == q && held.Holder != r.id {
			lists = append(lists, held.Messages)
		}
	}
	return func(message uint32) bool {
		return slices.ContainsFunc(lists, func(list []uint32) bool {
			_, has := slices.BinarySearch(list, message)
			return has
		})
	}, err
}

// staleRepeats returns those past the limits. They are given in order of serial.
func (v *View) staleRepeats(entries []*entry) (serials []string) {
	later := 0 // messages
	for i, e := range slices.Backward(entries) {
		if i < len(entries)-maxRepeats || later >= maxRepeatMessages || v.began.Sub(e.seen) > repeatsLast {
			serials = append(serials, e.serial)
		}
		later += len(e.Repeats.Messages)
	}
	return serials
}

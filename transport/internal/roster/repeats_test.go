package roster_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// heldByOthers returns those of the messages that the node finds on another's list.
func (n node) heldByOthers(t *testing.T, q roster.Queue, messages ...uint32) (held []uint32) {
	time.Sleep(time.Second) // so that it reads again
	isHeld := check.Must(n.HeldByOthers(t.Context(), q, time.Now()))
	for _, m := range messages {
		if isHeld(m) {
			held = append(held, m)
		}
	}
	return held
}

func TestRepeatsLastUntilTheyAreReplacedOrADayHasPassed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, role := newBox(1), roster.Role{Takes: claims("placed")}
		holder, other := b.start(t, audit, role), b.start(t, audit, role)
		first := check.Must(holder.Hold(t.Context(), audit, []uint32{2, 1}, ""))
		check.Equal(t, other.heldByOthers(t, audit, 1, 2, 3), []uint32{1, 2})
		check.Equal(t, holder.heldByOthers(t, audit, 1, 2, 3), nil)
		check.Equal(t, other.heldByOthers(t, roster.Queue{Topic: "orders", Name: "mail"}, 1, 2, 3), nil)

		check.Must(holder.Hold(t.Context(), audit, []uint32{3, 2}, first))
		holder.crash()
		time.Sleep(23 * time.Hour)
		check.Equal(t, other.heldByOthers(t, audit, 1, 2, 3), []uint32{2, 3})
		time.Sleep(2 * time.Hour)
		check.Equal(t, other.heldByOthers(t, audit, 1, 2, 3), nil)
	})
}

func TestTheOldestRepeatsMakeWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, role := newBox(1), roster.Role{Takes: claims("placed")}
		holder, other := b.start(t, audit, role), b.start(t, audit, role)
		for i := range uint32(12) {
			messages := make([]uint32, 10_000)
			messages[0] = i + 1
			check.Must(holder.Hold(t.Context(), audit, messages, ""))
		}
		time.Sleep(deadline)
		check.Equal(t, other.heldByOthers(t, audit, 1, 2, 3, 12), []uint32{3, 12})
	})
}

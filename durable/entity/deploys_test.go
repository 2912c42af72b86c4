//go:build unix

package entity_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/internal/check"
)

// Only the newer build has added as a command, and has been rolled back.
func TestACommandThatTheBuildLacks(t *testing.T) {
	onBothDatabases(t, map[string]func(*testing.T, string){
		"HoldsItsKeyUntilABuildTakesIt": holdsItsKeyUntilABuildTakesIt,
		"HoldsItsKeyUntilItIsRetired":   holdsItsKeyUntilItIsRetired,
		"HoldsNothingOnceAHandlerHasIt": holdsNothingOnceAHandlerHasIt,
	})
}

func (n *node) hostNewer() {
	note := func(s *tally, number int) error { s.Seen = append(s.Seen, number); return nil }
	check.Must(entity.Start(n.System, entity.Config{Name: "tallies", Store: n.store},
		entity.Respond(func(s *tally, _ context.Context, c add) (int, error) { return 0, note(s, c.N) }),
		entity.Handle(func(s *tally, _ context.Context, c added) error { return note(s, c.N) })))
}

const heldKeys = 5

// rollBack leaves each key the numbers up to 8, of which 3 and 6 are the newer build's, and waits for the old build to do all that it can.
func rollBack(t *testing.T, where string) (*node, *entity.Set[tally]) {
	newer := open(t, where)
	newer.hostNewer()
	newer.answersSoon("other")
	newer.stop()
	old := open(t, where)
	for i := range 8 {
		for key := range heldKeys {
			if i == 3 || i == 6 {
				check.OK(t, actors.Send(t.Context(), old.System, added{fmt.Sprint(key), i}))
			} else {
				old.send(fmt.Sprint(key), i)
			}
		}
	}
	set := old.host(nil)
	old.answersSoon("other")
	check.Await(t, "the keys to wait", func() bool { return old.count(`SELECT count(*) FROM mailroom_messages WHERE state = 4`) == heldKeys })
	check.Is(t, old.Health(t.Context()), actors.ErrWaiting)
	checkSeen(t, set, 0, 1, 2)
	return old, set
}

func checkSeen(t *testing.T, set *entity.Set[tally], want ...int) {
	t.Helper()
	for key := range heldKeys {
		check.Equal(t, read(t, set, fmt.Sprint(key)).Seen, want)
	}
}

func holdsItsKeyUntilABuildTakesIt(t *testing.T, where string) {
	old, set := rollBack(t, where)
	open(t, where).hostNewer()
	old.awaitIdle()
	checkSeen(t, set, upTo(8)...)
}

func holdsItsKeyUntilItIsRetired(t *testing.T, where string) {
	old, set := rollBack(t, where)
	check.OK(t, old.store.RetireType(t.Context(), durable.Handler, "added"))
	old.awaitIdle()
	checkSeen(t, set, 0, 1, 2, 4, 5, 7)
}

func holdsNothingOnceAHandlerHasIt(t *testing.T, where string) {
	old, set := rollBack(t, where)
	check.Must(actors.Handle(open(t, where).System, "handler", func(context.Context, added) error { return nil }, actors.Paused()))
	check.Await(t, "the other commands", func() bool { return old.queues()["handler:add"] == 0 })
	checkSeen(t, set, 0, 1, 2, 4, 5, 7)
}

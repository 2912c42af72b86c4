package roster

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/internal/check"
)

func TestMembersThatHaveGoneAreForgottenWhileOthersComeAndGo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var nodes []*Roster
		told := map[[2]*Roster]uint64{}
		for i := range 100 { // a day in which one of three nodes is replaced every quarter of an hour
			if nodes = append(nodes, New(nameOf(i), nameOf(i), nameOf(i), false)); len(nodes) > 3 {
				for _, r := range nodes[1:3] {
					r.MarkGone(nodes[0].self.id)
				}
				nodes = nodes[1:]
			}
			for range 15 * 60 / 5 {
				for _, from := range nodes {
					from.Seeded(time.Now(), 0)
					for _, to := range nodes {
						if link := [2]*Roster{from, to}; from != to {
							ping, version := from.Ping(told[link])
							pong, _ := to.Answer(from.self.id, ping)
							told[link] = version
							from.Answered(to.self.id, pong)
						}
					}
					from.Step()
				}
				time.Sleep(5 * time.Second)
			}
		}
		check.True(t, len(nodes[0].members) < 20, "it remembers %d members", len(nodes[0].members))
	})
}

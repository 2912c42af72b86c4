package transporttest

import (
	"context"
	"strings"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/broker"
)

// In each of these, an old build is left with so much of a newer one's type that it moves that to a side queue.
func sideCases() []testCase {
	return []testCase{
		{"DeploySideQueueIsDrained", sideQueueIsDrained},
		{"DeploySideQueueIsRetiredAndDeleted", sideQueueIsRetiredAndDeleted},
	}
}

// scanned is the new build's event. The last of a run of them takes it past 4 MiB.
type scanned struct {
	N    int
	Scan string
}

const scanSize, scanRun = 150 << 10, 28

func (e scanned) asStep() step { return step{N: e.N} }

// rollback is a deploy whose new build has come and gone.
type rollback struct {
	*deploy
	shop, old *node
	scans     check.Log[int]
}

func rollBack(w *world) *rollback {
	r := &rollback{deploy: &deploy{world: w, sharesATopic: true}}
	r.shop = r.build("shop", know[placed], know[scanned])
	if _, isBroker := r.shop.Carrier.(*broker.Broker); !isBroker {
		w.Skip("only a broker's consumer holds what waits")
	}
	check.OK(w.T, r.scanner("new").stop(patience))
	r.old = r.oldBuild("old")
	return r
}

// scanner starts the new build.
func (r *rollback) scanner(name string) *node {
	n := r.build(name, know[placed], know[scanned])
	r.ok(actors.Subscribe(n.System, "audit", func(ctx context.Context, e orderEvent) error {
		s, isScan := e.(scanned)
		if !isScan {
			return r.handle(ctx, e)
		}
		m := actors.MessageOf(ctx)
		check.Equal(r.T, []any{len(s.Scan), m.Headers["tenant"]}, []any{scanSize, "a&b é"})
		r.scans.Add(s.N)
		return nil
	}))
	return n
}

// fill publishes a run, and waits until the old build has moved it.
func (r *rollback) fill(first ...actors.SendOption) {
	for i := range scanRun {
		check.OK(r.T, actors.Publish(r.Context(), r.shop.System, scanned{i, strings.Repeat("x", scanSize)}, append(first, actors.Header("tenant", "a&b é"))...))
		first = nil
	}
	r.await("the old build to hold none of them", func() bool {
		err := r.old.Health(r.Context())
		return err != nil && strings.Contains(err.Error(), "side queue") && !strings.Contains(err.Error(), "hold up")
	})
	r.handles("what the old build takes", emit[placed](r.deploy, r.shop, "k"))
}

func sideQueueIsDrained(w *world) {
	r := rollBack(w)
	r.fill()
	check.OK(w.T, r.old.stop(patience))
	again := r.oldBuild("old2")
	again.showsWaiting("audit", w.name("scanned"), "side queue")
	r.scanner("new2")
	w.await("what was moved", func() bool { return len(distinct(r.scans.All())) == scanRun }) // a stop may cut a move short, and repeat it
	again.becomesHealthy()
	again.letters(0)
}

func sideQueueIsRetiredAndDeleted(w *world) {
	r := rollBack(w)
	r.fill(actors.OnlyFor("audit"), actors.ID("only"))
	check.OK(w.T, r.shop.retire("audit", "scanned"))
	check.Equal(w.T, r.old.letters(1)[0].ID, "only") // which has no other copy
	r.old.becomesHealthy()
	check.OK(w.T, r.old.stop(patience))
	r.shop.deleteSubscription("audit")
	r.shop.becomesHealthy()
}

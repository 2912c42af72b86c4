package transporttest

import (
	"context"
	"fmt"
	"strings"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/broker"
)

// These are the cases of sideCases for messages that must keep their order.
func diversionCases() []testCase {
	return []testCase{
		{"DeploySideQueueKeepsEachKeysOrder", sideQueueKeepsEachKeysOrder},
		{"DeploySideQueueOfKeysIsRetiredAndDeleted", sideQueueOfKeysIsRetiredAndDeleted},
		{"DeploySideQueueOfAnInbox", sideQueueOfAnInbox},
	}
}

// filmed is a new build's event with a key. The last of a run of them takes it past 4 MiB.
type filmed struct {
	Step step
	Film string
}

func (e filmed) asStep() step { return e.Step }

// film publishes a run, each with a key of its own.
func (d *deploy) film(from *node, opts ...actors.SendOption) (steps []step) {
	for i := range scanRun {
		s := d.next(fmt.Sprint("k", i))
		check.OK(d.T, actors.Publish(d.Context(), from.System, filmed{s, strings.Repeat("x", scanSize)}, opts...))
		steps = append(steps, s)
	}
	return steps
}

// holdsNoneOf waits until messages wait in a side queue, and none in the queue of this topic.
func (n *node) holdsNoneOf(topic string) {
	n.w.Helper()
	n.w.await("the move to a side queue", func() bool {
		says := fmt.Sprint(n.Health(n.w.Context()))
		return strings.Contains(says, n.w.space+".waiting.") && !strings.Contains(says, fmt.Sprintf("topic %q", topic))
	})
}

// rollBackKeys returns once an old build has moved a run of the new one's events.
func rollBackKeys(w *world) (d *deploy, shop, old *node, moved []step) {
	d = &deploy{world: w, sharesATopic: true, keyed: true}
	shop = d.build("shop", know[placed], know[filmed])
	if _, isBroker := shop.Carrier.(*broker.Broker); !isBroker {
		w.Skip("only a broker's consumer holds what waits")
	}
	check.OK(w.T, d.audit(d.build("new", know[placed], know[filmed])).stop(patience))
	old = d.oldBuild("old")
	moved = d.film(shop)
	old.holdsNoneOf(w.name("orders"))
	return d, shop, old, moved
}

func sideQueueKeepsEachKeysOrder(w *world) {
	d, shop, old, waiting := rollBackKeys(w)
	w.quiet() // for its acknowledgements
	old.die()
	again := d.oldBuild("old2")
	waiting = append(waiting, d.load(shop, 2, emit[placed], emit[placed])...)
	d.handles("another key", emit[placed](d, shop, "other"))
	again.showsWaiting("audit", w.name("filmed"))
	check.Equal(w.T, d.countHandled(waiting...), 0)

	next := d.audit(d.build("new2", know[placed], know[filmed]))
	d.handles("what waited, and what follows it", append(waiting, d.load(shop, 2, emit[placed], emit[placed])...)...)
	again.becomesHealthy()
	check.OK(w.T, next.stop(patience))
	d.handles("a key that no longer waits", emit[placed](d, shop, "k0"))
	again.letters(0)
}

func sideQueueOfKeysIsRetiredAndDeleted(w *world) {
	d, shop, old, moved := rollBackKeys(w)
	_ = d.handle(w.Context(), placed(moved[0])) // for the order of its key
	behind := emit[placed](d, shop, moved[0].Key)
	d.handles("another key", emit[placed](d, shop, "other"))
	check.Equal(w.T, d.countHandled(behind), 0)
	check.OK(w.T, shop.retire("audit", "filmed"))
	d.handles("what waited behind a retired type", behind)
	old.becomesHealthy()
	old.letters(0)
	check.OK(w.T, old.stop(patience))
	shop.deleteSubscription("audit")
	shop.becomesHealthy()
}

// sideQueueOfAnInbox has a node come back with one of its two subscriptions.
func sideQueueOfAnInbox(w *world) {
	d := &deploy{world: w, keyed: true}
	shop := d.build("shop", know[placed], know[filmed])
	if !shop.Targeted {
		w.Skip("it is declared to have no inbox")
	}
	var seen check.Log[int]
	start := func() *node {
		n := d.build("a", know[placed], know[filmed])
		w.ok(actors.Subscribe(n.System, "viewer", func(_ context.Context, e orderEvent) error { seen.Add(e.asStep().N); return nil }))
		return n
	}
	check.OK(w.T, d.audit(start()).stop(patience))
	old := start()
	waiting := d.film(shop, actors.To(old.Name()))
	old.holdsNoneOf(w.space + ".node." + old.Name())

	behind := d.next("k0")
	check.OK(w.T, actors.Publish(w.Context(), shop.System, placed(behind), actors.To(old.Name())))
	w.gets(&seen, upTo(1, scanRun+2)...)
	d.audit(old)
	d.handles("what waited", append(waiting, behind)...)
	old.becomesHealthy()
	check.Equal(w.T, seen.Len(), scanRun+1)
	old.letters(0)
}

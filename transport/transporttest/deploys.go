package transporttest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport/broker"
)

// In each of these, two builds of a program run together under load, and then the old one comes back alone.
func deployCases() []testCase {
	return []testCase{
		{"DeployAddsAType", func(w *world) { addsAType(&deploy{world: w, sharesATopic: true}) }},
		{"DeployAddsATypeWithAKey", func(w *world) { addsAType(&deploy{world: w, sharesATopic: true, keyed: true}) }},
		{"DeployAddsATypeOnItsOwnTopic", func(w *world) { addsAType(&deploy{world: w}) }},
		{"DeployAddsATypeThatOldNodesKnow", addsATypeThatOldNodesKnow},
		{"DeployIsRolledBackAfterACrash", rolledBackAfterACrash},
		{"DeploySwapsAType", swapsAType},
		{"DeployRenamesAType", func(w *world) { renamesAType(w, false) }},
		{"DeployRenamesATypeAndKeepsItsTopic", func(w *world) { renamesAType(w, true) }},
		{"DeployRenamesATypeWithAnotherProgramsBacklog", renamesATypeWithAnotherProgramsBacklog},
		{"DeployRetiresATopicsLastType", func(w *world) { retiresATopicsLastType(&deploy{world: w}) }},
		{"DeployRetiresATopicsLastTypeWithAKey", func(w *world) { retiresATopicsLastType(&deploy{world: w, keyed: true}) }},
		{"DeployAddsAField", addsAField},
		{"DeployAddsASubscription", addsASubscription},
		{"DeployRegistersLate", registersLate},
		{"DeployStartsTargetedActorsLate", startsTargetedActorsLate},
	}
}

// The events of the program. The old build has only placed.
type (
	placed   step
	paid     step
	refunded step

	orderEvent interface{ asStep() step }
)

func (e placed) asStep() step   { return step(e) }
func (e paid) asStep() step     { return step(e) }
func (e refunded) asStep() step { return step(e) }

// retirer is a store or broker.
type retirer interface {
	RetireType(ctx context.Context, subscription, wireName string) error
}

// deploy is the builds of a program whose subscription "audit" takes every orderEvent that it knows.
type deploy struct {
	*world
	sharesATopic, keyed bool

	mu      sync.Mutex
	sent    map[string][]step // by key, in order
	handled map[step]bool
	serial  int
}

func know[T orderEvent](d *deploy, n *node) {
	d.Helper()
	var opts []actors.TypeOption
	if d.sharesATopic && n.Topics {
		opts = append(opts, actors.Topic(d.name("orders")))
	}
	if d.keyed {
		opts = append(opts, actors.Key(func(e T) string { return e.asStep().Key }))
	}
	d.needs(!d.keyed || n.Order, register[T](n, nameOf[T](), opts...))
}

func nameOf[T any]() string {
	_, name, _ := strings.Cut(fmt.Sprintf("%T", *new(T)), ".")
	return name
}

// build starts a node that registers some types.
func (d *deploy) build(name string, types ...func(*deploy, *node)) *node {
	d.Helper()
	n := d.start(name)
	for _, know := range types {
		know(d, n)
	}
	return n
}

func (d *deploy) audit(n *node) *node {
	d.Helper()
	var opts []actors.Option
	if d.keyed {
		opts = append(opts, actors.WithMailbox(mailbox.OrderedBy(func(e orderEvent) string { return e.asStep().Key }), mailbox.Concurrent(keys)))
	}
	d.ok(actors.Subscribe(n.System, "audit", d.handle, opts...))
	return n
}

func (d *deploy) oldBuild(name string) *node { d.Helper(); return d.audit(d.build(name, know[placed])) }

func (d *deploy) newBuild(name string) *node {
	d.Helper()
	return d.audit(d.build(name, know[placed], know[paid]))
}

// handle checks, if the events have keys, that none overtakes an earlier one of its key.
func (d *deploy) handle(_ context.Context, e orderEvent) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := e.asStep()
	if i := slices.Index(d.sent[s.Key], s); d.keyed && i > 0 && !d.handled[d.sent[s.Key][i-1]] {
		d.Errorf("%T %v overtook %v", e, s, d.sent[s.Key][i-1])
	}
	if d.handled == nil {
		d.handled = map[step]bool{}
	}
	d.handled[s] = true
	return nil
}

// emit publishes the next event of a key.
func emit[T interface {
	orderEvent
	~struct {
		Key string
		N   int
	}
}](d *deploy, from *node, key string) step {
	d.Helper()
	s := d.next(key)
	check.OK(d.T, actors.Publish(d.Context(), from.System, T(s)))
	return s
}

// next returns the step of the next event of a key.
func (d *deploy) next(key string) step {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.serial++
	s := step{key, d.serial}
	if d.sent == nil {
		d.sent = map[string][]step{}
	}
	d.sent[key] = append(d.sent[key], s)
	return s
}

// load publishes rounds of two kinds of event, by turns in each key.
func (d *deploy) load(from *node, rounds int, first, second func(*deploy, *node, string) step) (steps []step) {
	d.Helper()
	for range rounds {
		for i := range keys {
			key := fmt.Sprint("k", i)
			steps = append(steps, first(d, from, key), second(d, from, key))
		}
	}
	return steps
}

func (d *deploy) countHandled(steps ...step) (n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range steps {
		if d.handled[s] {
			n++
		}
	}
	return n
}

func (d *deploy) handles(what string, steps ...step) {
	d.Helper()
	d.await(what, func() bool { return d.countHandled(steps...) == len(steps) })
}

// showsWaiting waits until Health says that messages wait, and names these.
func (n *node) showsWaiting(names ...string) {
	n.w.Helper()
	n.w.await(fmt.Sprint("Health to name ", names), func() bool {
		err := n.Health(n.w.Context())
		return errors.Is(err, actors.ErrWaiting) && !slices.ContainsFunc(names, func(name string) bool { return !strings.Contains(err.Error(), name) })
	})
}

func (n *node) becomesHealthy() {
	n.w.Helper()
	n.w.await("health", func() bool { return n.Health(n.w.Context()) == nil })
}

func (n *node) retire(subscription, name string) error {
	carrier, ok := n.Carrier.(retirer)
	if !ok {
		n.w.Fatal("the carrier has no RetireType")
	}
	return carrier.RetireType(n.w.Context(), subscription, n.w.name(name))
}

func addsAType(d *deploy) {
	shop, old := d.build("shop", know[placed], know[paid]), d.oldBuild("old")
	d.handles("the old build's events", d.load(shop, 1, emit[placed], emit[placed])...)
	next := d.newBuild("new")
	d.handles("the events of two builds", d.load(shop, 6, emit[placed], emit[paid])...)
	check.Is(d.T, old.retire("audit", "paid"), actors.ErrInvalid) // since the new build runs

	// The old build is left alone. It does what it can, and the rest waits.
	check.OK(d.T, next.stop(patience))
	waiting := []step{emit[paid](d, shop, "k0")}
	if d.keyed {
		waiting = append(waiting, emit[placed](d, shop, "k0"))
	}
	d.handles("another key", emit[placed](d, shop, "k1"))
	old.showsWaiting("audit", d.name("paid"))
	check.Equal(d.T, d.countHandled(waiting...), 0)

	// The new build comes back, and goes again.
	next = d.newBuild("new2")
	d.handles("what waited", waiting...)
	old.becomesHealthy()
	check.OK(d.T, next.stop(patience))

	// This time it is gone for good.
	dropped := emit[paid](d, shop, "k2")
	_ = d.handle(d.Context(), paid(dropped)) // for the order of its key
	behind := emit[placed](d, shop, "k2")
	old.showsWaiting(d.name("paid"))
	check.OK(d.T, shop.retire("audit", "paid"))
	d.handles("what waited behind a retired type", behind)
	old.becomesHealthy()
	old.letters(0)
}

// addsATypeThatOldNodesKnow has an old build that registers the type, for another purpose.
func addsATypeThatOldNodesKnow(w *world) {
	d := &deploy{world: w, sharesATopic: true}
	old := d.build("old", know[placed], know[paid])
	w.ok(actors.Subscribe(old.System, "audit", func(ctx context.Context, e placed) error { return d.handle(ctx, e) }))
	unwanted := emit[paid](d, old, "k")
	d.handles("what follows a type that no build takes", emit[placed](d, old, "k"))
	check.OK(w.T, old.Health(w.Context()))
	time.Sleep(w.AckDeadline / 2) // for its acknowledgement
	d.newBuild("new")
	d.handles("a run of the new type, which nodes that take turns must share", d.load(old, 2, emit[paid], emit[paid])...)
	d.handles("the events of two builds", d.load(old, 4, emit[placed], emit[paid])...)
	check.Equal(w.T, d.countHandled(unwanted), 0)
	old.letters(0)
}

func rolledBackAfterACrash(w *world) {
	d := &deploy{world: w, sharesATopic: true, keyed: true}
	shop, old, next := d.build("shop", know[placed], know[paid]), d.oldBuild("old"), d.newBuild("new")
	d.handles("the events of two builds", d.load(shop, 2, emit[placed], emit[paid])...)
	w.quiet()
	next.die()
	var waiting []step
	for range 4 {
		waiting = append(waiting, emit[paid](d, shop, "late"), emit[placed](d, shop, "late"))
	}
	d.handles("another key", emit[placed](d, shop, "other"))
	old.showsWaiting(w.name("paid"))
	check.OK(w.T, old.stop(patience))
	d.newBuild("new2")
	d.handles("what waited", waiting...)
	shop.letters(0)
}

// swapsAType has two builds of which neither can do all the work.
func swapsAType(w *world) {
	d := &deploy{world: w, sharesATopic: true, keyed: true}
	shop := d.build("shop", know[placed], know[paid], know[refunded])
	d.audit(d.build("old", know[placed], know[refunded]))
	d.newBuild("new")
	d.handles("the events of two builds", d.load(shop, 1, emit[refunded], emit[paid])...)
	d.handles("more of them", d.load(shop, 1, emit[refunded], emit[placed])...)
	shop.letters(0)
}

// renamesAType has a backlog under the old wire name, and an old build that goes on sending.
func renamesAType(w *world, keepsTopic bool) {
	var handled, audited check.Log[int]
	listen := func(n *node) {
		w.ok(actors.Handle(n.System, "handler", record(&handled)))
		w.ok(actors.Subscribe(n.System, "audit", record(&audited)))
	}
	send := func(from *node, i int) {
		check.OK(w.T, actors.Send(w.Context(), from.System, job{i}))
		from.publish(i, i+1)
	}
	shop, old := w.withJobs("shop"), w.withJobs("old")
	listen(old)
	check.OK(w.T, old.stop(patience))
	send(shop, 0)

	next, opts := w.start("new"), []actors.TypeOption{actors.Alias(w.name("job"), w.name("unused"))}
	if keepsTopic && next.Topics {
		opts = append(opts, actors.Topic(w.name("job")))
	}
	check.OK(w.T, register[job](next, "task", opts...))
	listen(next)
	send(shop, 1)
	send(next, 2)
	w.gets(&audited, 0, 1, 2)
	w.gets(&handled, 0, 1, 2)
	next.becomesHealthy()
	next.letters(0)

	// The next build drops the alias.
	check.OK(w.T, next.stop(patience))
	last := w.start("last")
	check.OK(w.T, register[job](last, "task", opts[1:]...))
	listen(last)
	check.OK(w.T, last.retire("audit", "job"))
	last.becomesHealthy()
}

// renamesATypeWithAnotherProgramsBacklog reaches the backlog so late that its messages could be taken for copies.
func renamesATypeWithAnotherProgramsBacklog(w *world) {
	const count = 300
	w.needsPlain()
	old := w.withJobs("old")
	check.OK(w.T, actors.Send(w.Context(), old.System, job{0})) // which makes the old name's queue
	for i := 1; i < count; i++ {
		w.Plain.Publish(w.T, w.name("job"), broker.Record{Body: fmt.Appendf(nil, `{"N":%d}`, i)})
	}
	next := w.start("new")
	check.OK(w.T, register[job](next, "task", actors.Alias(w.name("job")), actors.Topic(w.name("job"))))
	var got check.Log[int]
	w.ok(actors.Handle(next.System, "handler", func(_ context.Context, j job) error {
		if got.Add(j.N); got.Len() == 1 {
			w.quiet()
		}
		return nil
	}, actors.Prefetch(1)))
	for i := range count { // they come one at a time, so a slow server has patience for each
		w.await("the backlog", func() bool { return len(distinct(got.All())) > i })
	}
}

// retiresATopicsLastType has the call delete a queue, in which one message has no other copy.
func retiresATopicsLastType(d *deploy) {
	shop := d.build("shop", know[placed], know[paid])
	if _, isBroker := shop.Carrier.(*broker.Broker); !isBroker {
		d.Skip("only a broker has a queue for each topic")
	}
	check.OK(d.T, d.newBuild("new").stop(patience))
	emit[paid](d, shop, "k0")
	check.OK(d.T, actors.Publish(d.Context(), shop.System, paid{Key: "k1"}, actors.OnlyFor("audit"), actors.ID("only")))
	check.OK(d.T, d.start("admin").retire("audit", "paid"))
	l := shop.letters(1)[0]
	check.Equal(d.T, []any{l.ID, l.Actor, l.Message}, []any{"only", "audit", paid{Key: "k1"}})
}

func addsAField(w *world) {
	type (
		oldMail struct{ N int }
		newMail struct {
			N      int
			Locale string
		}
	)
	old, next := w.start("old"), w.start("new")
	check.OK(w.T, errors.Join(register[oldMail](old, "mail"), register[newMail](next, "mail")))
	var whole check.Log[int]
	var refused atomic.Int64
	w.ok(actors.Subscribe(old.System, "send", func(context.Context, oldMail) error { refused.Add(1); return permanent("no locale") }))
	send := func(from, to int) {
		for i := from; i < to; i++ {
			check.OK(w.T, actors.Publish(w.Context(), next.System, newMail{i, "fr"}))
		}
	}
	send(0, 3)
	old.letters(3)
	w.ok(actors.Subscribe(next.System, "send", func(_ context.Context, m newMail) error {
		check.Equal(w.T, m.Locale, "fr")
		whole.Add(m.N)
		return nil
	}))
	send(3, 12)
	w.await("both builds", func() bool { return whole.Len()+int(refused.Load()) >= 12 })
	check.OK(w.T, old.stop(patience))

	// The old build comes back only to replay its letters, which the new one then gets whole.
	again := w.start("old2")
	check.OK(w.T, register[oldMail](again, "mail"))
	w.ok(again.DeadLetters().Replay(w.Context(), actors.Filter{}))
	w.await("every mail", func() bool { return len(distinct(whole.All())) == 12 })
}

func addsASubscription(w *world) {
	var audited, billed check.Log[int]
	build := func(name string, bills bool) *node {
		n := w.withJobs(name)
		if w.ok(actors.Subscribe(n.System, "audit", record(&audited))); bills {
			w.ok(actors.Subscribe(n.System, "billing", record(&billed)))
		}
		return n
	}
	reach := func(log *check.Log[int], count int) {
		w.Helper()
		w.await(fmt.Sprint(count, " jobs"), func() bool { return len(distinct(log.All())) == count })
	}
	old, next := build("old", false), build("new", true)
	old.publish(0, 15)
	next.publish(15, 30)
	reach(&audited, 30)
	reach(&billed, 30)

	w.quiet()
	check.OK(w.T, next.stop(patience))
	old.publish(30, 35)
	reach(&audited, 35)
	old.showsWaiting("billing")
	next = build("new2", true)
	reach(&billed, 35)
	old.becomesHealthy()

	check.OK(w.T, next.stop(patience))
	old.publish(35, 36)
	old.showsWaiting("billing")
	old.deleteSubscription("billing")
	old.becomesHealthy()
	old.letters(0)
}

func registersLate(w *world) {
	d := &deploy{world: w, sharesATopic: true, keyed: true}
	shop := d.build("shop", know[placed], know[paid])
	check.OK(w.T, d.newBuild("first").stop(patience))
	backlog := d.load(shop, 4, emit[paid], emit[placed])

	late := d.oldBuild("late")
	d.handles("a key with nothing of the late type", emit[placed](d, shop, "other"))
	late.showsWaiting(w.name("paid"))
	w.quiet()
	check.Equal(w.T, d.countHandled(backlog...), 0)
	know[paid](d, late)
	d.handles("the backlog", backlog...)
	late.becomesHealthy()
	late.letters(0)
}

func startsTargetedActorsLate(w *world) {
	sender, first := w.withJobs("sender"), w.withJobs("a")
	var early, late, handled check.Log[int]
	w.ok(actors.Subscribe(first.System, "early", record(&early)))
	to := actors.To(first.Name())
	_, err := actors.Request[int](w.Context(), sender.System, job{}, to)
	if !sender.Targeted {
		w.needs(false, err)
	}
	check.Is(w.T, err, actors.ErrNoHandler)
	w.ok(actors.Subscribe(first.System, "late", record(&late)))
	w.ok(actors.Handle(first.System, "handler", record(&handled)))
	check.OK(w.T, first.stop(patience))
	check.OK(w.T, errors.Join(actors.Publish(w.Context(), sender.System, job{1}, to), actors.Send(w.Context(), sender.System, job{2}, to)))

	again := w.withJobs("a")
	w.ok(actors.Subscribe(again.System, "early", record(&early)))
	w.gets(&early, 1)
	again.showsWaiting("late")
	w.ok(actors.Subscribe(again.System, "late", record(&late)))
	w.ok(actors.Handle(again.System, "handler", record(&handled)))
	w.gets(&late, 1)
	w.gets(&handled, 2)
	w.gets(&early, 1)
	again.becomesHealthy()
	again.letters(0)
}

func (n *node) deleteSubscription(name string) {
	n.w.Helper()
	switch c := n.Carrier.(type) {
	case interface {
		DeleteSubscription(context.Context, string, ...string) error
	}:
		check.OK(n.w.T, c.DeleteSubscription(n.w.Context(), name))
	case interface {
		DeleteSubscription(context.Context, string) error
	}:
		check.OK(n.w.T, c.DeleteSubscription(n.w.Context(), name))
	}
}

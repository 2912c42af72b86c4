package transporttest

import (
	"context"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/broker"
)

func ownerCases() []testCase {
	return []testCase{
		{"OwnerHandsOverOnceStopped", ownerHandsOverOnceStopped},
		{"OwnerThatIsCutOffStops", ownerThatIsCutOffStops},
		{"OwnerThatIsIdleStopsWhenItsKeysMove", ownerThatIsIdleStops},
		{"OwnerOfSeveralQueues", ownerOfSeveralQueues},
		{"OwnerLacksACommand", ownerLacksACommand},
		{"OwnerThroughARename", ownerThroughARename},
		{"OwnerGetsWhatIsSentToAnotherNode", ownerGetsWhatIsSentToAnotherNode},
		{"OwnerIsReachedByEveryCall", ownerIsReachedByEveryCall},
		{"OwnerNeedsOneRouteAndOneKey", ownerNeedsOneRouteAndOneKey},
	}
}

type (
	command interface{ account() string }
	credit  struct{ Key, Then string }
	debit   struct{ Key string }
)

func (c credit) account() string { return c.Key }
func (d debit) account() string  { return d.Key }

// bank sees all the entities of a case, and fails it if two of one key are alive at once.
type bank struct {
	w       *world
	handled atomic.Int64

	mu     sync.Mutex
	live   map[string]context.Context
	epochs map[string]uint64
}

func newBank(w *world) *bank {
	return &bank{w: w, live: map[string]context.Context{}, epochs: map[string]uint64{}}
}

type account[T command] struct {
	*bank
	key     string
	stopped context.CancelFunc
}

func openAccounts[T command](b *bank, n *node) (*actors.Ref[T], error) {
	return actors.Entities(n.System, "accounts", func(c T) string { return c.account() }, func(ctx context.Context, key string) (*account[T], error) {
		b.mu.Lock()
		defer b.mu.Unlock()
		if other := b.live[key]; other != nil && other.Err() == nil {
			b.w.Errorf("%s made a second entity of %s", n.Name(), key)
		}
		epoch := actors.Self(ctx).Epoch()
		if epoch <= b.epochs[key] {
			b.w.Errorf("the epoch of %s went from %d to %d", key, b.epochs[key], epoch)
		}
		life, stopped := context.WithCancel(context.Background())
		b.live[key], b.epochs[key] = life, epoch
		return &account[T]{b, key, stopped}, nil
	})
}

func (a *account[T]) Receive(ctx context.Context, c T) error {
	a.handled.Add(1)
	if c, ok := any(c).(credit); ok && c.Then != "" {
		self, err := actors.SelfRef[T](ctx)
		if err != nil {
			return err
		}
		next, _ := any(credit{Key: c.Then}).(T)
		return self.Tell(ctx, next)
	}
	return nil
}

func (a *account[T]) OnStop(context.Context) error {
	time.Sleep(200 * time.Millisecond) // a successor that does not wait starts meanwhile
	a.stopped()
	return nil
}

func (b *bank) reaches(count int64) {
	b.w.Helper()
	b.w.await(fmt.Sprint(count, " commands"), func() bool { return b.handled.Load() >= count })
}

func (b *bank) isEmpty() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, life := range b.live {
		if life.Err() == nil {
			return false
		}
	}
	return true
}

// withCredits ends the case if the carrier has no Entities.
func (w *world) withCredits(name, wireName string, opts ...actors.TypeOption) *node {
	w.Helper()
	n := w.start(name)
	w.needs(n.Order, register[credit](n, wireName, append(opts, actors.Key(credit.account))...))
	if !n.Entities {
		w.needs(false, check.Err(openAccounts[credit](newBank(w), n)))
	}
	return n
}

func (n *node) creditAll(opts ...actors.SendOption) {
	n.w.Helper()
	for key := range keys {
		check.OK(n.w.T, actors.Send(n.w.Context(), n.System, credit{Key: fmt.Sprint("k", key)}, opts...))
	}
}

// sharesKeys reports whether a broker gives each node some keys of a queue. Its Entities can have only one queue.
func (n *node) sharesKeys() bool {
	_, isBroker := n.Carrier.(*broker.Broker)
	return isBroker && n.AnyKey
}

func ownerHandsOverOnceStopped(w *world) {
	b, first, second := newBank(w), w.withCredits("a", "credit"), w.withCredits("b", "credit")
	w.ok(openAccounts[credit](b, first))
	second.creditAll()
	b.reaches(keys)
	w.ok(openAccounts[credit](b, second))
	sent := int64(keys)
	for stopped := make(chan error, 1); len(stopped) == 0; time.Sleep(50 * time.Millisecond) {
		second.creditAll()
		if sent += keys; sent == 20*keys {
			go func() { stopped <- first.stop(patience) }()
		}
	}
	second.creditAll()
	b.reaches(sent + keys)
}

func ownerThatIsCutOffStops(w *world) {
	b, first, second := newBank(w), w.withCredits("a", "credit"), w.withCredits("b", "credit")
	w.ok(openAccounts[credit](b, first))
	second.creditAll(actors.Confirm())
	first.Crash()
	w.await("the entities to stop, with no further message", b.isEmpty)
	second.creditAll() // which arrive while the Entities are being registered
	w.ok(openAccounts[credit](b, second))
	b.reaches(2 * keys)
}

// The other node takes more commands, so it gets the keys.
func ownerThatIsIdleStops(w *world) {
	before, first, second := newBank(w), w.withCredits("a", "credit"), w.withCredits("b", "credit")
	if first.sharesKeys() {
		w.Skip("it moves only some of the keys")
	}
	w.ok(openAccounts[command](before, first))
	first.creditAll(actors.Confirm())
	after := newBank(w)
	before.mu.Lock()
	maps.Copy(after.epochs, before.epochs)
	before.mu.Unlock()
	check.OK(w.T, register[debit](second, "debit", actors.Key(debit.account)))
	w.ok(openAccounts[command](after, second))
	check.OK(w.T, actors.Send(w.Context(), second.System, debit{"k0"}))
	after.reaches(1)
	w.await("the first node's entities to stop", before.isEmpty)
}

func ownerOfSeveralQueues(w *world) {
	b, first, second := newBank(w), w.withCredits("a", "credit"), w.withCredits("b", "credit")
	check.OK(w.T, register[debit](second, "debit", actors.Key(debit.account)))
	if second.sharesKeys() {
		w.needs(false, check.Err(openAccounts[command](b, second)))
	}
	w.ok(openAccounts[command](b, first))
	second.creditAll(actors.Confirm())
	w.ok(openAccounts[command](b, second)) // the only one that takes a debit
	check.OK(w.T, actors.Send(w.Context(), second.System, debit{"k0"}))
	first.creditAll()
	b.reaches(2*keys + 1)
}

func ownerLacksACommand(w *world) {
	b, first, second := newBank(w), w.withCredits("a", "credit"), w.start("b")
	if first.sharesKeys() {
		w.Skip("each queue has owners of its own")
	}
	w.ok(openAccounts[credit](b, first))
	first.creditAll(actors.Confirm())
	check.OK(w.T, register[debit](second, "debit", actors.Key(debit.account)))
	w.ok(openAccounts[debit](b, second))
	check.OK(w.T, actors.Send(w.Context(), second.System, debit{"k0"}))
	if bus, isBroker := first.Carrier.(*broker.Broker); isBroker { // on a store they take turns
		w.await("Health to say that a debit waits", func() bool { return strings.Contains(fmt.Sprint(bus.Health()), w.name("debit")) })
		check.OK(w.T, first.stop(patience))
	}
	b.reaches(keys + 1)
}

func ownerThroughARename(w *world) {
	b, old := newBank(w), w.withCredits("a", "credit")
	renamed := w.withCredits("b", "payment", actors.Alias(w.name("credit")))
	if renamed.sharesKeys() {
		w.needs(false, check.Err(openAccounts[credit](b, renamed)))
	}
	w.ok(openAccounts[credit](b, old))
	old.creditAll(actors.Confirm())
	w.ok(openAccounts[credit](b, renamed))
	renamed.creditAll()
	old.creditAll()
	b.reaches(3 * keys)
}

func ownerGetsWhatIsSentToAnotherNode(w *world) {
	b, first, second := newBank(w), w.withCredits("a", "credit"), w.withCredits("b", "credit")
	w.ok(openAccounts[credit](b, first))
	w.ok(openAccounts[credit](b, second))
	if !first.Targeted {
		w.needs(false, actors.Send(w.Context(), first.System, credit{Key: "k0"}, actors.To(second.Name())))
	}
	first.creditAll(actors.To(first.Name()), actors.Confirm())
	first.creditAll(actors.To(second.Name()), actors.Confirm())
	b.reaches(2 * keys)
}

// The Ref and SelfRef go through the carrier, so what they are told outlives the node.
func ownerIsReachedByEveryCall(w *world) {
	b, n := newBank(w), w.withCredits("a", "credit")
	ref, err := openAccounts[command](b, n)
	check.OK(w.T, err)
	check.Is(w.T, ref.Tell(w.Context(), debit{"k0"}), actors.ErrInvalid) // it is not registered
	check.OK(w.T, ref.Tell(w.Context(), credit{Key: "k0", Then: "k1"}))
	b.reaches(2)
	if !n.DelayKeyed {
		return
	}
	check.OK(w.T, ref.Tell(w.Context(), credit{Key: "k2"}, actors.After(time.Second)))
	check.OK(w.T, n.stop(patience))
	next := w.withCredits("b", "credit")
	w.ok(openAccounts[command](b, next))
	b.reaches(3)
	check.True(w.T, register[debit](next, "debit") != nil, "a command with no Key was accepted")
}

func ownerNeedsOneRouteAndOneKey(w *world) {
	b, mixed := newBank(w), w.withCredits("a", "credit")
	check.OK(w.T, actors.Register[debit](mixed.System, w.name("debit"), actors.Key(debit.account)))
	check.Says(w.T, check.Err(openAccounts[command](b, mixed)), "different routes")

	n := w.start("b")
	check.OK(w.T, register[debit](n, "debit", actors.Key(func(debit) string { return "other" })))
	w.ok(openAccounts[debit](b, n))
	check.Says(w.T, actors.Send(w.Context(), n.System, debit{"k0"}, actors.Confirm()), "give both the same function")
	check.Equal(w.T, b.handled.Load(), 0)
}

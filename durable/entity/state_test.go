//go:build unix

package entity_test

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/internal/check"
)

// build runs one command of a build whose state is an S, and returns the state afterwards.
func build[S any](t *testing.T, where string, cfg entity.Config, change func(*S)) (*S, error) {
	t.Helper()
	n := open(t, where)
	defer n.stop()
	cfg.Name, cfg.Store = "things", n.store
	var after *S
	check.Must(entity.Start(n.System, cfg, entity.Respond(func(s *S, _ context.Context, _ add) (int, error) {
		change(s)
		after = s
		return 0, nil
	})))
	_, err := n.ask(add{Key: "a"})
	return after, err
}

func TestAnOldBuildKeepsTheFieldsOfANewOne(t *testing.T) {
	t.Parallel()
	type (
		oldItem struct{ N int }
		newItem struct{ N, Extra int }
		older   struct {
			Big   int64
			Inner oldItem
			ByKey map[string]oldItem
			Items []oldItem
		}
		newer struct {
			Big, Extra int64
			Inner      newItem
			ByKey      map[string]newItem
			Items      []newItem
		}
	)
	const big = 1<<62 + 1
	where := newFile(t)
	check.Must(build(t, where, entity.Config{}, func(s *newer) {
		*s = newer{1, big, newItem{1, 7}, map[string]newItem{"kept": {1, 7}, "gone": {2, 8}}, []newItem{{1, 7}, {2, 8}}}
	}))
	check.Must(build(t, where, entity.Config{}, func(s *older) {
		s.Big, s.Inner.N, s.ByKey, s.Items = big, 2, map[string]oldItem{"kept": {3}, "new": {4}}, append(s.Items, oldItem{3})
	}))
	check.Must(build(t, where, entity.Config{}, func(s *older) { s.Items = s.Items[1:] }))
	check.Is(t, check.Err(build(t, where, entity.Config{}, func(s *older) { s.Big, s.Items[0].N = 0, 9 })), entity.ErrUnreadable)
	check.Equal(t, *check.Must(build(t, where, entity.Config{}, func(*newer) {})),
		newer{big, big, newItem{2, 7}, map[string]newItem{"kept": {3, 7}, "new": {4, 0}}, []newItem{{2, 8}, {3, 0}}})
}

func TestAnOldBuildKeepsTheFieldsOfAStructThatItEmpties(t *testing.T) {
	t.Parallel()
	type (
		older struct {
			Home struct {
				City  string
				Phone struct{ Number string }
			} `json:"home,omitzero"`
			Work *struct{ City string } `json:",omitzero"`
		}
		newer struct {
			Home struct {
				City, Zip string
				Phone     struct{ Number, Country string }
			} `json:"home,omitzero"`
			Work *struct{ City, Zip string } `json:",omitzero"`
		}
	)
	where := newFile(t)
	var want newer
	want.Home.Zip, want.Home.Phone.Country = "0150", "NO"
	check.Must(build(t, where, entity.Config{}, func(s *newer) {
		*s = want
		s.Home.City, s.Home.Phone.Number, s.Work = "Oslo", "1", &struct{ City, Zip string }{"Bergen", "5003"}
	}))
	check.Must(build(t, where, entity.Config{}, func(s *older) { *s = older{} }))
	check.Equal(t, *check.Must(build(t, where, entity.Config{}, func(*newer) {})), want)
}

func TestAStateIsUpgradedOnceAndNeverReadByAnOlderBuild(t *testing.T) {
	t.Parallel()
	type (
		first struct{ A int }
		third struct{ C int }
	)
	where, steps := newFile(t), 0
	latest := entity.Config{Revision: 2, Upgrade: func(revision int, state []byte) ([]byte, error) {
		steps++
		return bytes.Replace(state, []byte{byte('A' + revision)}, []byte{byte('B' + revision)}, 1), nil
	}}
	check.Must(build(t, where, entity.Config{}, func(s *first) { s.A = 5 }))
	failing := entity.Config{Revision: 1, Upgrade: func(int, []byte) ([]byte, error) { panic("no") }}
	check.Says(t, check.Err(build(t, where, failing, func(*third) {})), "cannot be read", "no")
	check.Equal(t, check.Must(build(t, where, latest, func(*third) {})).C, 5)
	_, err := build(t, where, entity.Config{}, func(s *first) { s.A = 0 })
	check.Is(t, err, entity.ErrUnreadable)
	check.Says(t, err, "revision 2", `"a"`)
	check.Equal(t, check.Must(build(t, where, latest, func(*third) {})).C, 5)
	check.Equal(t, steps, 2)
}

func TestAStateThatCannotBeDecodedHoldsItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		where := newFile(t)
		n := open(t, where)
		n.host(nil)
		check.Must(n.ask(add{"a", 1}))
		n.stop()

		n = open(t, where)
		type wrong struct{ Sum string }
		set := check.Must(entity.Start(n.System, entity.Config{Name: "tallies", Store: n.store}, entity.Handle(func(*wrong, context.Context, add) error { return nil })))
		n.send("a", 2, 3)
		n.send("b", 1)
		time.Sleep(20 * time.Minute)
		check.Equal(t, n.queues(), map[string]int{"handler:add": 2})
		check.Is(t, n.Health(t.Context()), actors.ErrWaiting, entity.ErrUnreadable)
		check.Says(t, n.Health(t.Context()), `"a"`, "Sum")
		check.Is(t, check.Must(set.List(t.Context(), "", 0))[0].Err, entity.ErrUnreadable)
		n.stop()

		n = open(t, where)
		tallies := n.host(nil)
		time.Sleep(10 * time.Second)
		check.Equal(t, read(t, tallies, "a").Seen, []int{1, 2, 3})
		n.stop()
	})
}

func TestAStateHasALimit(t *testing.T) {
	t.Parallel()
	where, small := newFile(t), entity.Config{MaxStateSize: 10}
	check.Must(build(t, where, small, func(s *wrapperspb.StringValue) { s.Value = "short" }))
	check.Says(t, check.Err(build(t, where, small, func(s *wrapperspb.StringValue) { s.Value = "much too long" })), "MaxStateSize")
	check.Equal(t, check.Must(build(t, where, small, func(*wrapperspb.StringValue) {})).GetValue(), "short")
}

func TestStartListsEveryProblem(t *testing.T) {
	t.Parallel()
	type (
		hidden   struct{ secret int }
		unknown  struct{}
		keyless  struct{}
		occupied struct{}
	)
	n := open(t, newFile(t))
	check.OK(t, errors.Join(actors.Register[keyless](n.System, "keyless", actors.Via(n.store)),
		actors.Register[occupied](n.System, "occupied", actors.Via(n.store), actors.Key(func(occupied) string { return "k" })),
		check.Err(actors.Handle(n.System, "rival", func(context.Context, occupied) error { return nil }))))
	_, err := entity.Start(n.System, entity.Config{Name: "bad", Store: n.store, Revision: 1},
		entity.Handle(func(h *hidden, _ context.Context, _ unknown) error { h.secret++; return nil }), ignore[hidden, keyless](), ignore[hidden, noted](),
		ignore[hidden, occupied](), ignore[hidden, add](), ignore[hidden, add](), entity.Command[hidden]{})
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, "secret is unexported", "needs an Upgrade", "unknown is not registered", "keyless has no key", "noted is not stored", `"rival"`, "add is given twice", "no method")

	n.host(nil)
	check.Is(t, check.Err(actors.Handle(n.System, "later", func(context.Context, add) error { return nil })), actors.ErrNameTaken)
	check.Says(t, check.Err(entity.Start(n.System, entity.Config{Name: "twin", Store: n.store}, ignore[tally, added]())), "a type of its own")
	check.Must(entity.Start(n.System, entity.Config{Name: "second", Store: n.store}, ignore[int, added]()))
	check.OK(t, actors.Send(t.Context(), n.System, added{Key: "a"}, actors.Confirm()))
	check.Is(t, actors.Send(t.Context(), n.System, unknown{}), actors.ErrNoHandler)
}

func ignore[S, C any]() entity.Command[S] {
	return entity.Handle(func(*S, context.Context, C) error { return nil })
}

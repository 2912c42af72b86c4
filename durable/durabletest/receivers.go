package durabletest

import (
	"context"
	"database/sql"
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// receiverCases has the kinds of actor and message that a store must treat specially.
func receiverCases() []testCase {
	return []testCase{
		{"EntitiesNeedAKey", entitiesNeedAKey},
		{"EntityHasOneState", entityHasOneState},
		{"AnEntityWithATimerLivesOnOneNode", entityWithATimerLivesOnOneNode},
		{"EntitiesMoveAtOnceAfterACleanStop", entitiesMoveAtOnceAfterACleanStop},
		{"EntityStaysWhileItsHandlerRuns", entityStaysWhileItsHandlerRuns},
		{"NoDuplicatesIsRefused", noDuplicatesIsRefused},
		{"BacklogWaitsForItsTypeToBeRegistered", backlogWaitsForItsType},
		{"OutboxWaitsForItsSubscribersToStart", outboxWaitsForItsSubscribers},
		{"OwnHandlerOutranksAnInterfaces", ownHandlerOutranksAnInterfaces},
		{"SendFollowsACommittedOne", sendFollowsACommittedOne},
		{"ConfirmOfADuplicateClaimsNothing", confirmOfADuplicate},
		{"AnyPriorityIsStored", anyPriorityIsStored},
		{"OddBytesSurvive", oddBytesSurvive},
		{"EmptyProtobuf", emptyProtobuf},
	}
}

// numbered is an interface of two stored types.
type numbered interface{ number() int }

type chore struct{ N int }

func (j job) number() int   { return j.N }
func (c chore) number() int { return c.N }

func noteNumbers(log *check.Log[int]) func(context.Context, numbered) error {
	return func(_ context.Context, m numbered) error {
		log.Add(m.number())
		return nil
	}
}

// A sender with no Entities of its own knows only the type's key.
func entitiesNeedAKey(w *world) {
	n := w.start()
	check.OK(w.T, actors.Register[job](n.System, "job", actors.Via(n.store)))
	for i := range 3 {
		w.sendJob(n, job{i, "a"})
	}
	var got check.Log[int]
	_, err := actors.Entities(n.System, "entities", jobKey, func(context.Context, string) (entityFunc, error) {
		return func(ctx context.Context, j job) error {
			if j.N == 0 && actors.MessageOf(ctx).Attempt == 1 {
				return errJobFailed
			}
			got.Add(j.N)
			return nil
		}, nil
	})
	if err == nil {
		w.awaitNoRows(n)
		w.Fatalf("Entities took a type with no Key, and ran one key in the order %v", got.All())
	}
	check.Is(w.T, err, actors.ErrInvalid)
}

func backlogWaitsForItsType(w *world) {
	var got check.Log[int]
	start := func() *node {
		n := w.start()
		check.Must(actors.Subscribe(n.System, "all", noteNumbers(&got)))
		check.OK(w.T, actors.Register[job](n.System, "job", actors.Via(n.store)))
		time.Sleep(100 * time.Millisecond)
		check.OK(w.T, actors.Register[chore](n.System, "chore", actors.Via(n.store)))
		return n
	}
	check.OK(w.T, start().stop(time.Minute))
	publisher := w.jobNode()
	check.OK(w.T, actors.Register[chore](publisher.System, "chore", actors.Via(publisher.store)))
	check.OK(w.T, actors.Publish(w.Context(), publisher.System, chore{0}))
	check.OK(w.T, actors.Publish(w.Context(), publisher.System, job{N: 1}))
	n := start()
	w.awaitNoRows(n)
	check.Equal(w.T, len(w.storedLetters(n, actors.Filter{})), 0)
	check.Equal(w.T, slices.Sorted(slices.Values(got.All())), numbersBelow(2)) // they have no key, so neither waits for the other
}

func ownHandlerOutranksAnInterfaces(w *world) {
	for _, ownFirst := range []bool{true, false} {
		n := w.jobNode()
		var own, general check.Log[int]
		var ref *actors.Ref[job]
		if ownFirst {
			ref = w.handleJobs(n, noteJobs(&own))
		}
		check.Must(actors.Handle(n.System, "general", noteNumbers(&general)))
		if !ownFirst {
			ref = w.handleJobs(n, noteJobs(&own))
			time.Sleep(100 * time.Millisecond) // for a claim that was under way
		}
		check.OK(w.T, actors.Send(w.Context(), n.System, job{N: 1}, actors.Confirm()))
		check.OK(w.T, ref.Stop(w.Context()))
		check.OK(w.T, actors.Send(w.Context(), n.System, job{N: 2}, actors.Confirm()))
		check.Equal(w.T, [][]int{own.All(), general.All()}, [][]int{{1}, {2}})
		check.OK(w.T, n.stop(time.Minute))
	}
}

func sendFollowsACommittedOne(w *world) {
	const rounds = 20
	n := w.jobNode()
	check.OK(w.T, actors.Register[chore](n.System, "chore", actors.Via(n.store)))
	var got check.Log[int]
	w.handleJobs(n, noteJobs(&got))
	first := durable.Transactional(n.store, func(ctx context.Context, _ *sql.Tx, c chore) error {
		return actors.Send(ctx, n.System, job{2 * c.N, "a"})
	})
	check.Must(actors.Handle(n.System, "chores", func(ctx context.Context, c chore) error {
		return errors.Join(first(ctx, c), actors.Send(ctx, n.System, job{2*c.N + 1, "a"}))
	}))
	for i := range rounds {
		check.OK(w.T, actors.Send(w.Context(), n.System, chore{i}, actors.Confirm()))
	}
	w.awaitNoRows(n)
	check.Equal(w.T, got.All(), numbersBelow(2*rounds))
}

func anyPriorityIsStored(w *world) {
	n := w.jobNode()
	w.sendJob(n, job{N: 9})
	for i, priority := range []int{1 << 21, math.MaxInt32, math.MaxInt} {
		if err := actors.Send(w.Context(), n.System, job{N: i}, actors.Priority(priority)); !errors.Is(err, actors.ErrInvalid) {
			check.OK(w.T, err)
		}
	}
	var got check.Log[int]
	w.handleJobs(n, noteJobs(&got))
	w.awaitNoRows(n)
	check.Equal(w.T, got.All()[got.Len()-1], 9)
}

func oddBytesSurvive(w *world) {
	n := w.start()
	odd := "a\x00\xff" + strings.Repeat("x", 100_000)
	check.OK(w.T, actors.Register[chore](n.System, "chore", actors.Via(n.store), actors.Key(func(chore) string { return odd })))
	var calls atomic.Int64
	check.Must(actors.Subscribe(n.System, "odd", func(ctx context.Context, _ chore) error {
		if m := actors.MessageOf(ctx); m.ID != odd || m.Key != odd || m.Headers[odd] != odd {
			w.Error("the envelope changed")
		}
		if calls.Add(1) == 1 {
			return supervisor.Permanent(errors.New(odd))
		}
		return nil
	}))
	check.OK(w.T, actors.Publish(w.Context(), n.System, chore{}, actors.ID(odd), actors.Header(odd, odd)))
	w.awaitNoRows(n)
	check.Equal(w.T, check.Must(n.DeadLetters().Replay(w.Context(), actors.Filter{ID: odd, Key: odd})), 1)
	w.awaitNoRows(n)
	check.Equal(w.T, calls.Load(), 2)
}

func emptyProtobuf(w *world) {
	n := w.start()
	check.OK(w.T, actors.Register[*emptypb.Empty](n.System, "empty", actors.Via(n.store)))
	check.Must(actors.Respond(n.System, "echo", func(_ context.Context, e *emptypb.Empty) (*emptypb.Empty, error) { return e, nil }))
	futures := check.Must(durable.NewFutures(n.System, durable.FutureConfig{Store: n.store}))
	id := check.Must(durable.Submit(w.Context(), futures, new(emptypb.Empty), actors.After(time.Millisecond)))
	check.True(w.T, check.Must(durable.Await[*emptypb.Empty](w.Context(), futures, id)) != nil, "the reply is nil")
}

func confirmOfADuplicate(w *world) {
	n := w.jobNode()
	w.sendJob(n, job{}, actors.ID("x"))
	ctx, cancel := context.WithTimeout(w.Context(), 500*time.Millisecond)
	defer cancel()
	check.Is(w.T, actors.Send(ctx, n.System, job{}, actors.ID("x"), actors.Confirm()), actors.ErrOutcomeUnknown)
}

func entityHasOneState(w *world) {
	var counts check.Log[int]
	var made atomic.Int64
	host := func(n *node) *actors.Ref[job] {
		return check.Must(actors.Entities(n.System, "counters", jobKey, func(context.Context, string) (entityFunc, error) {
			made.Add(1)
			count := counts.Len() // as if it were loaded
			return func(context.Context, job) error { counts.Add(count); count++; return nil }, nil
		}))
	}
	a, b := w.jobNode(), w.jobNode()
	host(a)
	w.sendJob(a, job{0, "a"}, actors.Confirm())
	time.Sleep(1100 * time.Millisecond) // it stays while it is idle
	w.sendJob(a, job{1, "a"}, actors.Confirm())
	check.Equal(w.T, made.Load(), 1)
	host(b)
	for _, n := range []*node{b, a, b} {
		time.Sleep(1100 * time.Millisecond)
		w.sendJob(n, job{2, "a"}, actors.Confirm())
		w.sendJob(a, job{3, "a"}, actors.Confirm())
	}
	check.Equal(w.T, counts.All(), numbersBelow(8))
}

// hostSavers runs entities that count their jobs, and save the count with a timer and as they stop.
func (w *world) hostSavers(n *node, saved, made *atomic.Int64) {
	check.Must(actors.Entities(n.System, "counters", jobKey, func(ctx context.Context, key string) (*saver, error) {
		made.Add(1)
		_, err := actors.Every(ctx, 50*time.Millisecond, job{-1, key})
		return &saver{saved.Load(), saved}, err
	}))
}

type saver struct {
	count int64
	saved *atomic.Int64
}

func (s *saver) Receive(_ context.Context, j job) error {
	if j.N < 0 {
		s.saved.Store(s.count)
	} else {
		s.count++
	}
	return nil
}

func (s *saver) OnStop(context.Context) error {
	time.Sleep(400 * time.Millisecond)
	s.saved.Store(s.count)
	return nil
}

func entityWithATimerLivesOnOneNode(w *world) {
	var saved, made atomic.Int64
	nodes := []*node{w.jobNode(), w.jobNode()}
	for _, n := range nodes {
		w.hostSavers(n, &saved, &made)
	}
	for i := range 4 {
		w.sendJob(nodes[i%2], job{i, "a"}, actors.Confirm())
		time.Sleep(1300 * time.Millisecond)
	}
	check.Equal(w.T, made.Load(), 1)
	check.Await(w.T, "the count to be saved", func() bool { return saved.Load() == 4 })
}

func entitiesMoveAtOnceAfterACleanStop(w *world) {
	var saved, made atomic.Int64
	first, second := w.jobNode(durable.Lease(time.Hour)), w.jobNode(durable.Lease(time.Hour))
	w.hostSavers(first, &saved, &made)
	w.sendJob(second, job{0, "a"}, actors.Confirm())
	w.hostSavers(second, &saved, &made)
	stopped, sent := make(chan error, 1), int64(1)
	go func() { stopped <- first.stop(time.Minute) }()
	for ; len(stopped) == 0; sent++ {
		w.sendJob(second, job{1, "a"}, actors.Confirm())
	}
	check.OK(w.T, <-stopped)
	w.sendJob(second, job{2, "a"}, actors.Confirm())
	check.OK(w.T, second.stop(time.Minute))
	check.Equal(w.T, []int64{saved.Load(), made.Load()}, []int64{sent + 1, 2})
}

// The second node takes more types, so it is to own every key.
func entityStaysWhileItsHandlerRuns(w *world) {
	var slow check.Log[string]
	var quickOnSecond atomic.Int64
	finish := make(chan struct{})
	host := func(n *node, name string) *node {
		check.Must(actors.Entities(n.System, "counters", jobKey, func(_ context.Context, key string) (entityFunc, error) {
			return func(context.Context, job) error {
				if key == "slow" {
					slow.Add(name)
					<-finish
				} else if name == "second" {
					quickOnSecond.Add(1)
				}
				return nil
			}, nil
		}, actors.WithMailbox(mailbox.Concurrent(8))))
		return n
	}
	first, second := host(w.jobNode(), "first"), w.start()
	w.sendJob(first, job{0, "slow"})
	w.sendJob(first, job{1, "slow"})
	check.Await(w.T, "the slow handler", func() bool { return slow.Len() == 1 })
	check.OK(w.T, actors.Register[job](second.System, "job", actors.Via(second.store), actors.Key(jobKey), actors.Alias("task")))
	host(second, "second")
	w.await("keys to move", func() bool {
		w.sendToKeys(first, 300) // some share a shard with the slow one
		return quickOnSecond.Load() > 0
	})
	w.sendToKeys(first, 300)
	check.Equal(w.T, slow.All(), []string{"first"})
	close(finish)
	w.await("the slow key to move", func() bool {
		w.sendJob(first, job{2, "slow"}, actors.Confirm())
		return slices.Contains(slow.All(), "second")
	})
}

// sendToKeys returns once a job of each of so many keys has been handled.
func (w *world) sendToKeys(n *node, keys int) {
	ctx, cancel := context.WithTimeout(w.Context(), time.Minute)
	defer cancel()
	var senders sync.WaitGroup
	for key := range keys {
		senders.Go(func() {
			if err := actors.Send(ctx, n.System, job{key, strconv.Itoa(key)}, actors.Confirm()); err != nil {
				w.Error(err)
			}
		})
	}
	senders.Wait()
}

func noDuplicatesIsRefused(w *world) {
	_, err := actors.Handle(w.jobNode().System, "jobs", noteJobs(new(check.Log[int])), actors.WithMailbox(mailbox.NoDuplicates(jobKey)))
	check.Is(w.T, err, actors.ErrInvalid)
	check.Says(w.T, err, "actors.ID")
}

func outboxWaitsForItsSubscribers(w *world) {
	var first, second check.Log[int]
	start := func(opts ...actors.Option) *node {
		n := w.start()
		check.OK(w.T, actors.Register[chore](n.System, "chore"))
		check.Must(actors.Subscribe(n.System, "first", noteNumbers(&first), opts...))
		time.Sleep(300 * time.Millisecond) // for the relay to try
		check.Must(actors.Subscribe(n.System, "second", noteNumbers(&second), opts...))
		return n
	}
	n := start(actors.Paused())
	tx := check.Must(n.store.DB().BeginTx(w.Context(), nil))
	check.OK(w.T, errors.Join(durable.Publish(w.Context(), n.store, tx, chore{1}),
		durable.Publish(w.Context(), n.store, tx, chore{2}, actors.After(150*time.Millisecond)), tx.Commit())) // which is first seen by the next start
	_ = n.stop(time.Second) // it may report what the paused mailboxes had
	n = start()
	w.awaitNoRows(n)
	check.Equal(w.T, [][]int{slices.Sorted(slices.Values(first.All())), slices.Sorted(slices.Values(second.All()))}, [][]int{{1, 2}, {1, 2}})
}

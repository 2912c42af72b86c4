package actors_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

// door stashes all that comes until it is told "open". A message is a key of one letter, and then a word.
type door struct {
	isOpen bool
	passed *check.Log[string]
}

func (d *door) Receive(ctx context.Context, msg string) error {
	switch msg[1:] {
	case "open":
		d.isOpen = true
		return actors.Unstash(ctx)
	case "panic":
		panic("as told")
	case "stop":
		actors.Self(ctx).Stop()
		return nil
	}
	if !d.isOpen {
		return actors.Stash(ctx)
	}
	d.passed.Add(msg)
	return actors.Reply(ctx, "passed "+msg)
}

func firstLetter(msg string) string { return msg[:1] }

// eachDoor runs a test with each kind of actor that can stash. opensAgain says that a later state is open from the start.
func eachDoor(t *testing.T, opensAgain bool, test func(*testing.T, *actors.System, *actors.Ref[string], *check.Log[string]), opts ...actors.Option) {
	for _, kind := range []string{"spawned", "ordered", "entities"} {
		t.Run(kind, func(t *testing.T) {
			inBareSystem(t, func(t *testing.T, sys *actors.System) {
				var passed check.Log[string]
				var made check.Log[bool]
				create := func(context.Context) (*door, error) { return &door{made.Add(true) > 1 && opensAgain, &passed}, nil }
				var ref *actors.Ref[string]
				switch kind {
				case "spawned":
					ref = check.Must(actors.Spawn[string](sys, "door", create, opts...))
				case "ordered":
					ref = check.Must(actors.Spawn[string](sys, "door", create, append(opts, actors.WithMailbox(mailbox.OrderedBy(firstLetter)))...))
				default:
					ref = check.Must(actors.Entities(sys, "door", firstLetter, func(ctx context.Context, _ string) (*door, error) { return create(ctx) }, opts...))
				}
				test(t, sys, ref, &passed)
			})
		})
	}
}

func TestAStashComesBackAtTheFrontInOrder(t *testing.T) {
	eachDoor(t, false, func(t *testing.T, sys *actors.System, ref *actors.Ref[string], passed *check.Log[string]) {
		var asker sync.WaitGroup
		tell(t, ref, "a1")
		asker.Go(func() { check.Equal(t, check.Must(actors.Ask[string](bg, ref, "a2")), "passed a2") })
		pass(time.Second)
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 2, Pending: 2})
		info := check.Must(sys.Actor("door"))
		check.True(t, info.Stashed == 2 && info.Waiting == actors.WaitStash, "%+v", info)
		ref.Pause()
		tell(t, ref, "a3", "aopen", "a4", "a5")
		ref.Resume()
		asker.Wait()
		pass(0)
		check.Equal(t, passed.All(), []string{"a1", "a2", "a3", "a4", "a5"})
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 6, Handled: 6})
	})
}

func TestAStashGoesToTheNextStateBeforeLaterMessages(t *testing.T) {
	eachDoor(t, true, func(t *testing.T, _ *actors.System, ref *actors.Ref[string], passed *check.Log[string]) {
		tell(t, ref, "a1", "a2", "apanic", "a3")
		ref.Resume()
		pass(time.Second)
		check.Equal(t, passed.All(), []string{"a1", "a2", "a3"})
	}, actors.Paused())
}

func TestAStopEndsWhatIsStashed(t *testing.T) {
	eachDoor(t, false, func(t *testing.T, sys *actors.System, ref *actors.Ref[string], _ *check.Log[string]) {
		var asker sync.WaitGroup
		tell(t, ref, "a1", "a2")
		asker.Go(func() { check.Is(t, check.Err(actors.Ask[string](bg, ref, "a3")), actors.ErrStopped) })
		pass(0)
		began := time.Now()
		stop, _ := errors.AsType[*actors.StopError](ref.Stop(bg))
		asker.Wait()
		check.True(t, stop != nil && time.Since(began) == 0, "the stop took %v, and gave %v", time.Since(began), stop)
		check.Equal(t, messagesOf[string](letters(sys)), []string{"a1", "a2"})
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 3, Dead: 2, Failed: 1})
	})
}

func TestAStashedRequestDiesWithItsAsker(t *testing.T) {
	eachDoor(t, false, func(t *testing.T, _ *actors.System, ref *actors.Ref[string], passed *check.Log[string]) {
		check.Is(t, check.Err(actors.Ask[string](within(t, time.Second), ref, "a1")), context.DeadlineExceeded)
		tell(t, ref, "aopen", "a2")
		pass(0)
		check.Equal(t, passed.All(), []string{"a2"})
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 3, Handled: 2, Failed: 1})
	})
}

func TestAStashLeavesRoomForTheMessageThatEndsIt(t *testing.T) {
	eachDoor(t, false, func(t *testing.T, sys *actors.System, ref *actors.Ref[string], passed *check.Log[string]) {
		for range 20 {
			tell(t, ref, "a1")
		}
		check.OK(t, ref.Tell(within(t, time.Second), "aopen"))
		pass(0)
		refused := letters(sys)
		check.True(t, passed.Len() >= 5 && passed.Len()+len(refused) == 20, "%d passed, and %d were refused", passed.Len(), len(refused))
		check.Is(t, refused[0].Err, actors.ErrMailboxFull)
	}, actors.WithMailbox(mailbox.Capacity(10)))
}

func TestAnEntityWithAStashNeitherIdlesNorTakesAnothersStash(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		var passed, made check.Log[string]
		ref := check.Must(actors.Entities(sys, "door", firstLetter, func(_ context.Context, key string) (*door, error) {
			made.Add(key)
			return &door{passed: &passed}, nil
		}, actors.IdleAfter(time.Second), actors.MaxEntities(2)))
		for _, msg := range []string{"a1", "bopen", "copen"} { // of which the last stops the second
			tell(t, ref, msg)
			pass(0)
		}
		pass(time.Hour)
		check.Equal(t, check.Must(sys.Actor("door")).Children, 1)
		tell(t, ref, "aopen")
		pass(time.Minute)
		check.Equal(t, passed.All(), []string{"a1"})
		check.Equal(t, made.All(), []string{"a", "b", "c"})
		check.Equal(t, check.Must(sys.Actor("door")).Children, 0)
	})
}

// clerk defers its reply to every message but "now", and passes on the means to answer.
type clerk struct{ slips chan slip }

type slip struct {
	ctx    context.Context
	answer func(string, error)
}

func (c *clerk) Receive(ctx context.Context, msg string) error {
	switch msg {
	case "now":
		return actors.Reply(ctx, "at once")
	case "panic":
		panic("as told")
	}
	answer, err := actors.DeferReply[string](ctx)
	c.slips <- slip{ctx, answer}
	return err
}

func spawnClerk(sys *actors.System) (*actors.Ref[string], chan slip) {
	slips := make(chan slip, 10)
	return check.Must(actors.Spawn[string](sys, "clerk", func(context.Context) (*clerk, error) { return &clerk{slips}, nil })), slips
}

func TestAnActorGoesOnWhileAReplyIsDeferred(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		ref, slips := spawnClerk(sys)
		var asker sync.WaitGroup
		asker.Go(func() { check.Equal(t, check.Must(actors.Ask[string](bg, ref, "later")), "first") })
		s := <-slips
		check.Equal(t, check.Must(actors.Ask[string](s.ctx, ref, "now")), "at once") // with the handler's context, and no deadlock
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 2, Handled: 1, Pending: 1})
		check.Equal(t, check.Must(sys.Actor("clerk")).Waiting, actors.WaitAnswer)
		s.answer("first", nil)
		s.answer("second", nil)
		asker.Wait()
		check.Is(t, s.ctx.Err(), context.Canceled)
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 2, Handled: 2})
	})
}

func TestADeferredErrorGoesToTheAskerOrMakesADeadLetter(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		ref, slips := spawnClerk(sys)
		go func() {
			for range 2 {
				s := <-slips
				time.Sleep(time.Second)
				s.answer("", errBoom)
			}
		}()
		tell(t, ref, "told")
		check.Is(t, check.Err(actors.Ask[string](bg, ref, "asked")), errBoom)
		check.Equal(t, messagesOf[string](letters(sys)), []string{"told"})
	})
}

func TestADeferredReplyEndsWithItsAskerOrItsActor(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		ref, slips := spawnClerk(sys)
		check.Is(t, check.Err(actors.Ask[string](within(t, time.Second), ref, "given up")), context.DeadlineExceeded)
		s := <-slips
		check.True(t, s.ctx.Err() != nil, "its context lives on")
		s.answer("too late", nil)
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 1, Failed: 1})

		var asker sync.WaitGroup
		asker.Go(func() {
			check.Is(t, check.Err(actors.Ask[string](bg, ref, "stopped")), actors.ErrStopped, actors.ErrOutcomeUnknown)
		})
		tell(t, ref, "told")
		pass(0)
		check.OK(t, ref.Stop(bg))
		asker.Wait()
		check.Equal(t, messagesOf[string](letters(sys)), []string{"told"})
	})
}

func TestADeferredRequestOutlastsARestart(t *testing.T) {
	inBareSystem(t, func(t *testing.T, sys *actors.System) {
		ref, slips := spawnClerk(sys)
		var asker sync.WaitGroup
		asker.Go(func() { check.Equal(t, check.Must(actors.Ask[string](bg, ref, "asked")), "done") })
		s := <-slips
		tell(t, ref, "told", "panic")
		pass(time.Second)
		s.answer("done", nil)
		asker.Wait()
		check.Equal(t, len(letters(sys)), 2) // nothing would ever end the one that nobody waits for
	})
}

func TestAResponderCanDeferItsReply(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		check.Must(actors.Respond(sys, "shout", func(ctx context.Context, msg string) (string, error) {
			answer, err := actors.DeferReply[string](ctx)
			answer(strings.ToUpper(msg), nil)
			return "ignored", err
		}))
		check.Equal(t, check.Must(actors.Request[string](bg, sys, "hi")), "HI")
	})
}

func TestSettingAsideIsRefusedWhereItMeansNothing(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		check.Is(t, actors.Stash(bg), actors.ErrInvalid)
		check.Must(actors.Subscribe(sys, "plain", func(ctx context.Context, _ int) error {
			check.Says(t, actors.Stash(ctx), "use Spawn or Entities")
			check.Says(t, check.Err(actors.DeferReply[int](ctx)), "gives no replies")
			return nil
		}))
		check.OK(t, actors.Publish(bg, sys, 1, actors.Confirm()))

		var kept context.Context
		ref := check.Must(actors.Spawn[int](sys, "twice", func(ctx context.Context) (*script[int], error) {
			check.Says(t, actors.Stash(ctx), "the context of a handler")
			return &script[int]{receive: func(ctx context.Context, _ int) error {
				kept = ctx
				check.OK(t, actors.Stash(ctx))
				check.Says(t, check.Err(actors.DeferReply[int](ctx)), "already")
				return errBoom // which undoes the stash
			}}, nil
		}))
		check.Is(t, ref.Tell(bg, 1, actors.Confirm()), errBoom)
		check.Is(t, actors.Stash(kept), actors.ErrInvalid)
		check.Is(t, actors.Unstash(kept), actors.ErrInvalid)
		check.Equal(t, ref.Stats().Pending, 0)
	})
}

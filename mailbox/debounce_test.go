package mailbox_test

import (
	"context"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

func TestAKeysNewestMessageRunsOnceItIsQuiet(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := l.subscribe(sys, mailbox.Debounce(prefix, time.Second, time.Minute), mailbox.Capacity(2), mailbox.WhenFull(mailbox.Reject))
		tell(t, ref, "a1", "b1")
		pass(500 * time.Millisecond)
		tell(t, ref, "a2", "a3") // which need no room
		check.Equal(t, check.Must(sys.Actor("flow")).Waiting, actors.WaitDebounce)
		pass(time.Minute)
		check.Equal(t, l.String(), "b1@1s a3@1.5s")
		check.Equal(t, ref.Stats(), actors.Stats{Accepted: 4, Handled: 2, Dropped: 2})
	})
}

func TestAKeyThatIsNeverQuietRunsAtMostSoLongAfterItsFirst(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := l.subscribe(sys, mailbox.Debounce(prefix, time.Second, 2*time.Second))
		for i := range 7 {
			tell(t, ref, "a"+strconv.Itoa(i))
			pass(600 * time.Millisecond)
		}
		pass(time.Minute)
		check.Equal(t, l.String(), "a3@2s a6@4.4s")
	})
}

func TestTheSendersOfReplacedMessagesShareTheOutcome(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		ref := check.Must(actors.Respond(sys, "flow", func(_ context.Context, msg string) (string, error) {
			if msg == "b3" {
				return "", errBoom
			}
			return "saw " + msg, nil
		}, actors.WithMailbox(mailbox.Debounce(prefix, time.Second, time.Minute))))
		var senders sync.WaitGroup
		for _, msg := range []string{"a1", "a2", "a3"} {
			senders.Go(func() { check.Equal(t, check.Must(actors.Ask[string](bg, ref, msg)), "saw a3") })
			pass(0)
		}
		for _, msg := range []string{"b1", "b2", "b3"} {
			senders.Go(func() { check.Is(t, ref.Tell(bg, msg, actors.Confirm()), errBoom) })
			pass(0)
		}
		senders.Wait()
	})
}

func TestARequestThatIsGivenUpStillRunsForTheMessageThatItReplaced(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := check.Must(actors.Respond(sys, "flow", func(ctx context.Context, msg string) (string, error) {
			return "", l.handle(ctx, msg)
		}, actors.WithMailbox(mailbox.Debounce(prefix, time.Second, time.Minute))))
		tell(t, ref, "a1")
		check.Is(t, check.Err(actors.Ask[string](within(t, time.Millisecond), ref, "a2")), context.DeadlineExceeded)
		pass(time.Minute)
		check.Equal(t, l.String(), "a2@1s")
	})
}

func TestAMessageForLaterIsDebouncedWhenItIsDue(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := l.subscribe(sys, mailbox.Debounce(prefix, time.Second, time.Minute))
		check.OK(t, ref.Tell(bg, "a2", actors.After(500*time.Millisecond)))
		check.OK(t, ref.Tell(bg, "a3", actors.After(5*time.Second)))
		tell(t, ref, "a1")
		pass(time.Minute)
		check.Equal(t, l.String(), "a2@1.5s a3@6s")
	})
}

func TestAStopRunsWhatIsBeingDebounced(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := l.subscribe(sys, mailbox.Debounce(prefix, time.Hour, mailbox.Forever))
		tell(t, ref, "a1", "a2")
		check.OK(t, ref.Stop(within(t, time.Second)))
		check.Equal(t, l.String(), "a2@0s")
	})
}

func TestASenderCanGiveUpAfterItsMessageIsReplaced(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		ref := check.Must(actors.Respond(sys, "flow", func(_ context.Context, msg string) (string, error) { return msg, nil },
			actors.WithMailbox(mailbox.Debounce(prefix, time.Second, time.Minute))))
		var senders sync.WaitGroup
		for i := range 6 {
			senders.Go(func() {
				if msg := "a" + strconv.Itoa(i); i == 1 || i == 4 {
					check.Equal(t, check.Must(actors.Ask[string](bg, ref, msg)), "a5")
				} else {
					check.Is(t, check.Err(actors.Ask[string](within(t, 500*time.Millisecond), ref, msg)), context.DeadlineExceeded)
				}
			})
			pass(time.Millisecond)
		}
		senders.Wait()
	})
}

func TestANewerBurstTakesThePlaceOfOneThatStillWaits(t *testing.T) {
	inSystem(t, func(t *testing.T, sys *actors.System) {
		l := newTimeline(0)
		ref := l.subscribe(sys, mailbox.Debounce(prefix, time.Second, time.Second), mailbox.Throughput(1, 10*time.Second))
		var senders sync.WaitGroup
		for _, msg := range []string{"a1", "a2", "b1", "a3", "a4"} {
			senders.Go(func() { check.OK(t, ref.Tell(within(t, time.Minute), msg, actors.Confirm())) })
			pass(1500 * time.Millisecond)
		}
		senders.Wait()
		check.Equal(t, l.String(), "a1@1s a4@11s b1@21s")
	})
}

func TestAnOlderMessageIsNotRetriedAfterANewer(t *testing.T) {
	for name, takes := range map[string]time.Duration{"waiting for its retry": 0, "still running": 5 * time.Second} {
		t.Run(name, func(t *testing.T) {
			inSystem(t, func(t *testing.T, sys *actors.System) {
				l := newTimeline(takes)
				ref := check.Must(actors.Subscribe(sys, "flow", func(ctx context.Context, msg string) error {
					if _ = l.handle(ctx, msg); msg == "a1" {
						return errBoom
					}
					return nil
				}, actors.WithMailbox(mailbox.Concurrent(2), mailbox.Debounce(prefix, time.Second, time.Second)),
					actors.WithSupervisor(supervisor.Retry(3, supervisor.Delays(10*time.Second)))))
				tell(t, ref, "a1")
				pass(2 * time.Second)
				tell(t, ref, "a2")
				pass(time.Minute)
				check.Equal(t, l.String(), "a1@1s a2@3s")
				check.Equal(t, ref.Stats(), actors.Stats{Accepted: 2, Handled: 1, Dropped: 1})
			})
		})
	}
}

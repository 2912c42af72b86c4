package durabletest

import (
	"context"
	"errors"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

// debounceCases has bursts whose messages do not simply run.
func debounceCases() []testCase {
	return []testCase{
		{"BurstOutlastsARequestThatIsGivenUp", burstOutlastsARequest},
		{"NewerBurstReplacesARetry", newerBurstReplacesARetry},
	}
}

// The actor is paused, so the request is given up before it can start, however slow the machine is.
func burstOutlastsARequest(w *world) {
	n := w.noticeNode()
	var got check.Log[notice]
	ref := check.Must(actors.Respond(n.System, "notices", func(_ context.Context, m notice) (int, error) { return got.Add(m), nil },
		actors.Paused(), actors.WithMailbox(mailbox.Debounce(tenantOf, 50*time.Millisecond, time.Hour))))
	w.sendNotices(n, "a", 3)
	ctx, giveUp := context.WithCancel(w.Context())
	defer giveUp()
	asked := make(chan error, 1)
	go func() { asked <- check.Err(actors.Request[int](ctx, n.System, notice{"a", 3})) }()
	w.await("the request to replace the others", func() bool { return ref.Stats().Dropped == 3 })
	giveUp()
	check.Is(w.T, <-asked, context.Canceled)
	w.await("the request's end", func() bool { return ref.Stats().Released > 0 })
	ref.Resume()
	w.awaitNoRows(n)
	ran := numbersOf(&got, "a")
	check.True(w.T, len(ran) > 0 && ran[len(ran)-1] == 2, "%v ran, and the last to be sent was 2", ran)
}

func newerBurstReplacesARetry(w *world) {
	n := w.noticeNode()
	var got check.Log[notice]
	check.Must(actors.Handle(n.System, "notices", func(_ context.Context, m notice) error {
		if got.Add(m); m.N == 0 {
			return errors.New("the first always fails")
		}
		return nil
	}, actors.WithMailbox(mailbox.Debounce(tenantOf, 10*time.Millisecond, time.Hour)), actors.WithSupervisor(supervisor.Retry(2, supervisor.Delays(time.Hour)))))
	w.sendNotices(n, "a", 1)
	w.await("the first attempt", func() bool { return got.Len() == 1 })
	check.OK(w.T, actors.Send(w.Context(), n.System, notice{"a", 1}))
	w.awaitNoRows(n)
	check.Equal(w.T, numbersOf(&got, "a"), []int{0, 1})
}

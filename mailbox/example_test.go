package mailbox_test

import (
	"context"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/mailbox"
)

func ExamplePriorities() {
	ctx := context.Background()
	sys, _ := actors.NewSystem()
	defer sys.Close()

	ref, _ := actors.Subscribe(sys, "print", func(_ context.Context, job string) error {
		fmt.Println(job)
		return nil
	}, actors.WithMailbox(mailbox.Priorities(2)), actors.Paused())
	_ = ref.Tell(ctx, "routine")
	_ = ref.Tell(ctx, "urgent", actors.Priority(1))
	ref.Resume()
	// Output:
	// urgent
	// routine
}

func ExampleWhenFull() {
	sys, _ := actors.NewSystem()
	defer sys.Close()

	ref, _ := actors.Subscribe(sys, "latest", func(_ context.Context, price int) error {
		fmt.Println(price)
		return nil
	}, actors.WithMailbox(mailbox.Capacity(1), mailbox.WhenFull(mailbox.DropOldest)), actors.Paused())
	_, _ = actors.PublishAll(context.Background(), sys, []int{101, 102, 103})
	ref.Resume()
	// Output: 103
}

type alert struct{ Tenant, Text string }

func tenant(a alert) string { return a.Tenant }

func printAlert(_ context.Context, a alert) error {
	fmt.Println(a.Tenant, a.Text)
	return nil
}

func ExampleFairBy() {
	sys, _ := actors.NewSystem()
	defer sys.Close()

	ref, _ := actors.Subscribe(sys, "alerts", printAlert, actors.WithMailbox(mailbox.FairBy(tenant)), actors.Paused())
	_, _ = actors.PublishAll(context.Background(), sys, []alert{{"big", "1"}, {"big", "2"}, {"big", "3"}, {"small", "1"}})
	ref.Resume()
	// Output:
	// big 1
	// small 1
	// big 2
	// big 3
}

func ExampleDebounce() {
	sys, _ := actors.NewSystem()
	defer sys.Close() // which ends the wait

	_, _ = actors.Subscribe(sys, "alerts", printAlert, actors.WithMailbox(mailbox.Debounce(tenant, time.Minute, time.Hour)))
	_, _ = actors.PublishAll(context.Background(), sys, []alert{{"acme", "disk 91% full"}, {"acme", "disk 95% full"}})
	// Output: acme disk 95% full
}

func ExampleLimitBy() {
	ctx := context.Background()
	sys, _ := actors.NewSystem()
	defer sys.Close()

	perHour := map[string]int{"free": 1, "gold": 100}
	plan := func(a alert) (string, int) { return a.Tenant, perHour[a.Tenant] }
	// With no store or cluster, a shared limit is local.
	ref, _ := actors.Subscribe(sys, "alerts", printAlert, actors.WithMailbox(mailbox.Shared(mailbox.LimitBy(plan, time.Hour))))
	_, _ = actors.PublishAll(ctx, sys, []alert{{"free", "1"}, {"free", "2"}, {"gold", "1"}})
	_ = ref.Tell(ctx, alert{"gold", "2"}, actors.Confirm())

	info, _ := sys.Actor("alerts")
	fmt.Println(info.WaitingKey, "waits for", info.WaitingLimit)
	// Output:
	// free 1
	// gold 1
	// gold 2
	// free waits for Shared(LimitBy(1h0m0s))
}

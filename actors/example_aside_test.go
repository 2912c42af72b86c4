package actors_test

import (
	"context"
	"fmt"
	"strings"

	"github.com/mailroom/mailroom/actors"
)

// uplink keeps its messages back until it is connected.
type uplink struct{ isConnected bool }

func (u *uplink) Receive(ctx context.Context, msg string) error {
	switch {
	case msg == "connected":
		u.isConnected = true
		return actors.Unstash(ctx)
	case !u.isConnected:
		return actors.Stash(ctx)
	}
	fmt.Println("sent", msg)
	return nil
}

func ExampleStash() {
	ctx := context.Background()
	sys, _ := actors.NewSystem()
	defer sys.Close()

	ref, _ := actors.Spawn[string](sys, "uplink", func(context.Context) (*uplink, error) { return &uplink{}, nil })
	for _, msg := range []string{"first", "second", "connected", "third"} {
		_ = ref.Tell(ctx, msg)
	}
	// Output:
	// sent first
	// sent second
	// sent third
}

// frontDesk asks another actor for each answer, and takes its next message meanwhile.
type frontDesk struct{ office *actors.Ref[string] }

func (d *frontDesk) Receive(ctx context.Context, question string) error {
	answer, err := actors.DeferReply[string](ctx)
	if err != nil {
		return err
	}
	office := d.office // the goroutine must not touch the state
	go func() { answer(actors.Ask[string](ctx, office, question)) }()
	return nil
}

func ExampleDeferReply() {
	sys, _ := actors.NewSystem()
	defer sys.Close()

	office, _ := actors.Respond(sys, "office", func(_ context.Context, q string) (string, error) { return strings.ToUpper(q), nil })
	desk, _ := actors.Spawn[string](sys, "desk", func(context.Context) (*frontDesk, error) { return &frontDesk{office}, nil })
	fmt.Println(actors.Ask[string](context.Background(), desk, "hello"))
	// Output: HELLO <nil>
}

func ExampleGather() {
	type countSessions struct{}
	sys, _ := actors.NewSystem(actors.NodeName("web-1")) // in a cluster, every node that runs the handler answers
	defer sys.Close()

	_, _ = actors.Respond(sys, "sessions", func(context.Context, countSessions) (int, error) { return 42, nil })
	fmt.Println(actors.Gather[int](context.Background(), sys, countSessions{}))
	// Output: map[web-1:42] <nil>
}

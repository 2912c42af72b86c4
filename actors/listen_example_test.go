package actors_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/mailroom/mailroom/actors"
)

func ExampleListen() {
	type Said struct{ Text string }
	ctx := context.Background() // in a server, that of the connection
	sys, _ := actors.NewSystem()
	defer sys.Close()

	listener, _ := actors.Listen(ctx, sys, "room:123", func(_ context.Context, m Said) error {
		if m.Text == "bye" {
			return errors.New("the socket is closed")
		}
		fmt.Println("heard:", m.Text)
		return nil
	})

	_ = actors.Publish(ctx, sys, Said{"hello"}, actors.OnTopic("room:123"))
	_ = actors.Publish(ctx, sys, Said{"anybody here?"}, actors.OnTopic("room:456"))
	_ = actors.Publish(ctx, sys, Said{"bye"}, actors.OnTopic("room:123"))
	<-listener.Done()
	fmt.Println("ended:", listener.Err())
	// Output:
	// heard: hello
	// ended: the socket is closed
}

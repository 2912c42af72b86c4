// Command chat is a terminal chat with no server. Each line goes to everybody in your
// room, "/join room" moves you to another, and "@name text" goes to one person.
//
//	go run ./examples/chat -name ann     # prints the command for the next person
package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"strings"
	"unicode"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/mailbox"
)

type (
	said      struct{ From, Text string }
	whispered said
)

func main() {
	name := flag.String("name", "", "your name, which nobody else in the chat may have")
	seed := flag.String("join", "", "the address of somebody who is in the chat")
	bind := flag.String("bind", "", "the address to listen on; by default, one that only this machine can reach")
	flag.Parse()
	secret := os.Getenv("CHAT_SECRET")
	if *name == "" || *seed != "" && secret == "" {
		log.Fatal("give -name, and with -join also set CHAT_SECRET")
	}
	cfg := cluster.Config{Bind: *bind, Seeds: []string{*seed}, Secret: cmp.Or(secret, cluster.NewSecret())}
	if err := chat(context.Background(), *name, cfg, os.Stdin, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func chat(ctx context.Context, name string, cfg cluster.Config, in io.Reader, out io.Writer) error {
	show := func(format string, args ...any) error {
		_, err := fmt.Fprintln(out, strings.Map(printable, fmt.Sprintf(format, args...)))
		return err
	}
	sys, err := actors.NewSystem(actors.NodeName(name), actors.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return err
	}
	defer sys.Close()
	// A node is sent only what is said in its own room. If it falls behind, it skips the oldest lines.
	enter := func(room string) (*actors.Ref[said], error) {
		hear := func(_ context.Context, m said) error { return show("[%s] %s: %s", room, m.From, m.Text) }
		return actors.Listen(ctx, sys, "room:"+room, hear, actors.WithMailbox(mailbox.WhenFull(mailbox.DropOldest)))
	}
	room := "lobby"
	listener, err1 := enter(room)
	_, err2 := actors.Handle(sys, "ear", func(_ context.Context, m whispered) error { return show("%s, to you: %s", m.From, m.Text) })
	cfg.OnEvent = func(e cluster.Event) { _ = show("* %s %s", e.Member.Name, e.Kind) }
	node, err3 := cluster.Join(ctx, sys, cfg)
	if err := errors.Join(err1, err2, err3); err != nil {
		return err
	}
	_ = show("* others join with: CHAT_SECRET=%s go run ./examples/chat -join %s -name NAME", cfg.Secret, node.Addr())

	lines := bufio.NewScanner(in)
	for lines.Scan() {
		switch first, rest, _ := strings.Cut(lines.Text(), " "); {
		case first == "/join":
			var next *actors.Ref[said]
			if next, err = enter(rest); err == nil {
				err = listener.Stop(ctx)
				room, listener = rest, next
			}
		case strings.HasPrefix(first, "@"):
			err = actors.Send(ctx, sys, whispered{name, rest}, actors.To(first[1:]), actors.Confirm())
		default:
			err = actors.Publish(ctx, sys, said{name, lines.Text()}, actors.OnTopic("room:"+room))
		}
		if err != nil {
			_ = show("* failed: %v", err)
		}
	}
	return errors.Join(lines.Err(), sys.Close())
}

// printable keeps other people's text from giving orders to the terminal.
func printable(r rune) rune {
	if unicode.IsControl(r) {
		return unicode.ReplacementChar
	}
	return r
}

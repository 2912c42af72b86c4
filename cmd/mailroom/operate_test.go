package main

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/internal/api"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/observe/console"
	"github.com/mailroom/mailroom/supervisor"
)

func TestTopPauseAndResume(t *testing.T) {
	sys := newSystem(t, "a")
	slow := check.Must(actors.Subscribe(sys, "slow", accept, actors.WithMailbox(mailbox.Throughput(1, time.Hour))))
	check.Must(actors.Subscribe(sys, "quick", accept))
	sh := open(t, sys)
	sh.ok("pause", "quick").says("Paused quick on a")
	for range 3 {
		check.OK(t, actors.Publish(t.Context(), sys, mail{}))
	}
	check.Await(t, "the first mail", func() bool { return slow.Stats().Handled == 1 })

	sh.ok("top").says("2 actors on a", "STATE quick 3", "paused slow 2", "rate limit Throughput(1, 1h0m0s) for 59m")
	sh.ok("top", "--limit", "1", "--once").says("1 of 2 actors")
	page := decode[api.Actors](sh.ok("top", "SLO", "--json"))
	check.True(t, len(page.Actors) == 1 && page.Actors[0].Waiting == "rate limit", "got %+v", page)

	check.Equal(t, decode[api.Actor](sh.ok("resume", "quick", "--json")).Paused, false)
	check.Await(t, "the paused mail", func() bool { return check.Must(sys.Actor("quick")).Stats.Handled == 3 })
	sh.exits(exitNotFound, "pause", "quik").says(`"quik"`, "--node")
}

func TestOtherNodes(t *testing.T) {
	a, b, c, secret := newSystem(t, "a"), newSystem(t, "b"), newSystem(t, "c"), cluster.NewSecret()
	sh := open(t, a)
	check.OK(t, console.Attach(b))
	check.Must(actors.Respond(b, "echo", echo))
	seed := check.Must(cluster.Join(t.Context(), a, cluster.Config{Secret: secret})).Addr()
	check.Must(cluster.Join(t.Context(), b, cluster.Config{Secret: secret, Seeds: []string{seed}}))

	sh.ok("nodes").says("a "+seed, "ok (this node)", "echo handler mail b")
	check.Equal(t, len(decode[[]api.Node](sh.ok("nodes", "--json"))), 2)
	sh.ok("request", "mail", `{"to": "ann"}`, "--to", "b").says(`"to": "ann"`)
	sh.exits(exitNotFound, "request", "mail", "{}", "--to", "z")
	sh.exits(exitNotFound, "top", "--node", "z")
	sh.exits(exitNotFound, "pause", "echo")
	sh.ok("pause", "echo", "--node", "b").says("Paused echo on b")
	check.Equal(t, check.Must(b.Actor("echo")).Paused, true)
	sh.ok("top", "-A").says("1 actor on a, b", "b echo 0", "paused")

	check.Equal(t, sh.completes("top", "--node", ""), []string{"a", "b"})
	check.Equal(t, sh.completes("resume", "--node", "b", "e"), []string{"echo"})
	check.Equal(t, sh.completes("send", ""), []string{"mail"})
	check.Equal(t, sh.completes("send", "mail", ""), []string{})

	check.Must(cluster.Join(t.Context(), c, cluster.Config{Secret: secret, Seeds: []string{seed}}))
	sh.ok("nodes").says("not attached")
	sh.exits(exitOther, "top", "-A").says("b echo 0", "c is left out")
}

func TestDeadLetters(t *testing.T) {
	sys := newSystem(t, "a")
	var fixed atomic.Bool
	var handled check.Log[string]
	check.Must(actors.Handle(sys, "send-mail", func(_ context.Context, m mail) error {
		switch {
		case fixed.Load():
			handled.Add(m.To)
			return nil
		case m.To == "ann":
			panic("out of ink")
		}
		return errors.New("busy")
	}, actors.WithSupervisor(supervisor.Retry(2, supervisor.Delays(time.Millisecond)))))
	sh := open(t, sys)
	sh.ok("dead", "list").says("no dead letters on a")
	var letters []actors.DeadLetter
	for i, to := range []string{"ann", "bob", "cy", "di", "ed", "flo"} {
		sh.ok("send", "mail", `{"to": "`+to+`"}`, "--id", "to-"+to, "--key", to, "-H", "via=a=b")
		letters = awaitLetters(t, sys, i+1)
	}

	sh.ok("dead", "list", "--limit", "2").says(letters[1].Serial, "send-mail bob 2", "--after "+letters[1].Serial)
	check.Equal(t, len(decode[api.Letters](sh.ok("dead", "list", "--json", "--after", letters[1].Serial)).Letters), 4)
	sh.ok("dead", "list", "--groups").says("6 dead letters on a, in 2 groups", "out of ink")
	sh.ok("dead", "show", letters[0].Serial).says("ID: to-ann", "via=a=b", `"to": "ann"`, "Stack: goroutine", "out of ink")
	sh.ok("dead", "show", letters[1].Serial).says("1. busy 2. busy")
	sh.exits(exitNotFound, "dead", "show", "none")
	check.Equal(t, sh.completes("dead", "show", letters[2].Serial), []string{letters[2].Serial})
	check.Equal(t, sh.completes("dead", "replay", "--actor", ""), []string{"send-mail"})

	for _, change := range []string{"replay", "discard"} {
		for _, unclear := range [][]string{nil, {""}, {"--all=false"}, {"--all", "--key", "ann"}, {"--actor", "send-mail", "--key", ""}, {"--all", "--node", ""}} {
			sh.exits(exitUsage, append([]string{"dead", change}, unclear...)...)
		}
		sh.exits(exitNotFound, "dead", change, "--actor", "other")
	}
	awaitLetters(t, sys, 6)

	fixed.Store(true)
	sh.exits(exitNotFound, "dead", "replay", letters[2].Serial, "gone", letters[1].Serial).says("Replayed 2 dead letters on a", "matches gone")
	sh.ok("dead", "discard", "--id", "to-di").says("Discarded 1 dead letter on a")
	largest := decode[api.Groups](sh.ok("dead", "list", "--groups", "--json")).Groups[0]
	check.Equal(t, decode[api.Count](sh.ok("dead", "replay", "--group", largest.ID, "--json")).Count, 2)
	sh.ok("dead", "discard", "--all").says("Discarded 1 ")
	sh.ok("dead", "discard", "--all").says("Discarded 0 ")
	check.Await(t, "the replays", func() bool { return handled.Len() == 4 })
	check.Equal(t, handled.All(), []string{"bob", "cy", "ed", "flo"})
}

func TestAReplayThatIsRefused(t *testing.T) {
	sys := newSystem(t, "a")
	ref := check.Must(actors.Handle(sys, "send-mail", bounce))
	check.OK(t, ref.Tell(t.Context(), mail{}))
	check.OK(t, ref.Stop(t.Context()))
	open(t, sys).exits(exitOther, "dead", "replay", "--all").says("letters are left", "send-mail")
}

func TestMessages(t *testing.T) {
	sys := newSystem(t, "a")
	check.Must(actors.Respond(sys, "echo", func(ctx context.Context, m mail) (mail, error) {
		switch m.To {
		case "late":
			<-ctx.Done()
			return m, ctx.Err()
		case "bad":
			return m, bounce(ctx, m)
		}
		return m, nil
	}))
	sh := open(t, sys)
	big := mail{To: "ann", Size: 1<<53 + 1}
	const body = `{"to": "ann", "size": 9007199254740993}`
	check.Equal(t, decode[mail](sh.ok("request", "mail", body)), big)
	check.Equal(t, decode[mail](sh.ok("request", "mail", "--file", fileOf(t, body))), big)
	for _, fromStdin := range [][]string{nil, {"-"}, {"-f", "-"}} {
		check.Equal(t, decode[mail](sh.piping(body).ok(append([]string{"request", "mail"}, fromStdin...)...)), big)
	}
	sh.exits(exitHandler, "request", "mail", `{"to": "bad"}`).says("the handler failed: bounced: bad")
	sh.exits(exitHandler, "send", "mail", `{"to": "bad"}`, "--confirm")
	sh.exits(exitNotFound, "send", "male", "{}").says(`"male"`)
	sh.exits(exitUsage, "send", "mail", `{"too": "ann"}`).says(`"too"`)
	sh.exits(exitTimeout, "request", "mail", `{"to": "late"}`, "--timeout", "50ms")

	sh.ok("publish", "mail", "{}").says("may reach nobody")
	var heard check.Log[mail]
	check.Must(actors.Subscribe(sys, "listen", func(_ context.Context, m mail) error { heard.Add(m); return nil }))
	published := sh.ok("publish", "mail", body, "--confirm", "--json")
	check.Equal(t, decode[map[string]string](published), map[string]string{"type": "mail", "outcome": "confirmed"})
	check.Equal(t, published.stderr, "")
	check.Equal(t, heard.All(), []mail{big})

	sh.ok("asyncapi").says(`"asyncapi": "3.`, "listen")
}

func TestWhatOthersWroteStaysText(t *testing.T) {
	const odd = "é\x1b[31m\a\r\n\t\x7f\u009b\u202e\u2066\u2028\U000e0041!"
	sys := newSystem(t, "a\u202e")
	check.Must(actors.Respond(sys, "echo", echo))
	check.Must(actors.Subscribe(sys, "echo\u202e\u009b", bounce))
	sh := open(t, sys) // which checks every output
	check.OK(t, actors.Publish(t.Context(), sys, mail{To: odd + token}, actors.ID(odd), actors.ByKey(odd), actors.Header(odd, odd+"\xff")))
	serial := awaitLetters(t, sys, 1)[0].Serial

	for _, args := range [][]string{{"nodes"}, {"top"}, {"dead", "list"}, {"dead", "list", "--groups"}, {"dead", "show", serial}, {"resume", "echo\u202e\u009b"}, {"asyncapi"}} {
		sh.ok(args...).says(`echo\u202e\u009b`)
		sh.ok(append(args, "--json")...).says(`echo\u202e\u009b`)
	}
	check.Equal(t, strings.Count(sh.ok("dead", "list").stdout, "\n"), 2)
	check.Equal(t, decode[api.Letter](sh.ok("dead", "show", serial, "--json")).ID, odd)
	body := string(check.Must(json.Marshal(mail{To: odd})))
	check.Equal(t, decode[mail](sh.ok("request", "mail", body)).To, odd)
	sh.exits(exitHandler, "publish", "mail", body, "--confirm").says(`é\x1b[31m`)
	sh.exits(exitUsage, "top", "--"+odd)
	check.Equal(t, sh.completes("pause", "ec"), []string{"echo"})
	check.Equal(t, sh.completes("top", "--node", ""), []string{})
}

//go:build unix

package console_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"

	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/api"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport/redis"
)

func TestLettersOnABroker(t *testing.T) {
	port := servertest.Port(t)
	servertest.Start(t, port, nil, servertest.Find(t, "redis-server"), "--bind", "127.0.0.1", "--port", strconv.Itoa(port), "--save", "", "--appendonly", "yes", "--appendfsync", "always")
	connect := func(name string) *actors.System {
		bus := check.Must(redis.Open(t.Context(), &goredis.UniversalOptions{Addrs: []string{servertest.Address(port)}}))
		t.Cleanup(func() { bus.Close() })
		sys := newSystem(t, name)
		check.OK(t, actors.Register[mail](sys, "mail", actors.Via(bus)))
		return sys
	}
	worker, c := connect("worker"), open(t, connect("desk")) // which share only the broker
	var mended atomic.Bool
	var sent, audited check.Log[string]
	check.Must(actors.Subscribe(worker, "audit", func(_ context.Context, m mail) error { audited.Add(m.To); return nil }))
	check.Must(actors.Subscribe(worker, "send", func(_ context.Context, m mail) error {
		if m.To == "<b>" {
			return errors.New("no template")
		} else if !mended.Load() {
			return fmt.Errorf("can't reach %q", m.To)
		}
		sent.Add(m.To)
		return nil
	}, actors.WithSupervisor(supervisor.Retry(2, supervisor.Delays()))))
	for _, to := range []string{"ann", "<b>", "bob", "cy"} {
		post[api.Reply](c, api.PathPublish, fmt.Sprintf(`{"type":"mail","body":{"to":%q},"id":%[1]q,"headers":{"tenant":"t1"}}`, to))
	}
	var groups api.Groups
	check.Await(t, "the letters show", func() bool { groups = get[api.Groups](c, api.PathGroups); return groups.Total == 4 })
	check.Equal(t, []any{groups.More, len(groups.Groups), groups.Groups[0].Count}, []any{false, 2, 3})

	query := api.PathDead + "?limit=2&group=" + groups.Groups[0].ID
	first := get[api.Letters](c, query)
	second := get[api.Letters](c, query+"&after="+first.Next)
	check.Equal(t, []any{len(first.Letters), len(second.Letters), second.Next}, []any{2, 1, ""})
	serial := get[api.Letters](c, api.PathDead+"?id=%3Cb%3E").Letters[0].Serial
	l := get[api.Letter](c, api.PathLetter+"?serial="+serial)
	check.Equal(t, []any{l.Actor, l.Type, l.Payload, l.Attempts, l.Headers["tenant"]}, []any{"send", "mail", "{\n  \"to\": \"<b>\"\n}", 2, "t1"})

	mended.Store(true)
	check.Equal(t, post[api.Count](c, api.PathReplay, api.Selection{Serial: second.Letters[0].Serial}), api.Count{Count: 1})
	check.Equal(t, post[api.Count](c, api.PathReplay, api.Selection{Group: groups.Groups[0].ID}), api.Count{Count: 2})
	check.Await(t, "they are handled", func() bool { return len(sent.All()) == 3 })
	check.Equal(t, post[api.Count](c, api.PathDiscard, api.Selection{Serial: serial}), api.Count{Count: 1})
	check.Equal(t, get[api.Groups](open(t, worker), api.PathGroups).Total, 0)

	post[api.Reply](c, api.PathPublish, `{"type":"mail","body":{"to":"last"}}`)
	check.Await(t, "the audit catches up", func() bool { all := audited.All(); return len(all) > 0 && all[len(all)-1] == "last" })
	check.Equal(t, audited.All(), []string{"ann", "<b>", "bob", "cy", "last"}) // a replay goes only to the actor that failed
}

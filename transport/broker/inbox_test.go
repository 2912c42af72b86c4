//go:build unix

package broker_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

func TestWhatWaitsInAnInboxForASubscriptionThatStopsIsAccountedFor(t *testing.T) {
	t.Parallel()
	const count = 6
	s, gate := startServer(t), make(chan struct{})
	node := till{newSystem(t, actors.NodeName("a")), t, s.open()}
	check.OK(t, actors.Register[order](node.System, "order", actors.Via(node.bus)))
	check.OK(t, actors.Register[refund](node.System, "refund", actors.Via(node.bus)))
	var handled check.Log[int64]
	slow := check.Must(actors.Subscribe(node.System, "slow", func(_ context.Context, o order) error {
		<-gate
		handled.Add(o.N)
		return nil
	}, actors.WithMailbox(mailbox.Capacity(1))))
	refunds := listen[refund](node.System, "refunds")
	for i := range int64(count) {
		check.OK(t, actors.Publish(t.Context(), node.System, order{i}, actors.To("a"), actors.ID("order")))
	}
	check.OK(t, actors.Publish(t.Context(), node.System, refund{}, actors.To("a"), actors.ID("last")))
	gets(t, refunds, "last") // so the orders have all arrived

	defer time.AfterFunc(200*time.Millisecond, func() { close(gate) }).Stop()
	check.OK(t, slow.Stop(t.Context()))
	check.Await(t, "each order to be handled or a dead letter", func() bool { return handled.Len()+node.letters() == count })
}

func TestAnActorThatStartsDoesNotWaitBehindOneThatHasNot(t *testing.T) {
	t.Parallel()
	const count = 70 // of 1 MiB, which is more than a consumer holds
	s := startServer(t)
	build := func(opts ...actors.SystemOption) till {
		n := till{newSystem(t, opts...), t, s.open()}
		check.OK(t, errors.Join(actors.Register[order](n.System, "order", actors.Via(n.bus)),
			actors.Register[refund](n.System, "refund", actors.Via(n.bus)), actors.Register[scan](n.System, "scan", actors.Via(n.bus), actors.WithCodec(scanCodec{}))))
		return n
	}
	first, shop := build(actors.NodeName("n")), build()
	handle[refund](first, "refunds")
	handle[scan](first, "scans")
	check.OK(t, first.Close())
	late, client := build(actors.NodeName("n")), s.client()
	handle[order](late, "orders")
	for i := range count {
		check.OK(t, actors.Send(t.Context(), shop.System, scan{Pages: strings.Repeat("x", 1<<20)}, actors.To("n")))
		if i == count-5 {
			check.OK(t, actors.Send(t.Context(), shop.System, refund{}, actors.To("n")))
		}
	}
	check.Await(t, "the move", func() bool { return check.Must(client.XLen(t.Context(), "mailroom.node.n").Result()) < 4 })

	refunds := handle[refund](late, "refunds")
	check.Await(t, "the refund", func() bool { return refunds.Len() > 0 })
	scans := handle[scan](late, "scans")
	check.Await(t, "the scans", func() bool { return scans.Len() >= count })
}

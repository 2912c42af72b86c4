//go:build unix

package broker_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/broker"
)

// tap is a driver with one queue, which delivers what it is given and notes the size of each Ack.
type tap struct {
	broker.Driver
	unhurried bool
	messages  chan broker.Delivery
	acks      check.Log[int]
}

func (*tap) Declare(context.Context, broker.Queue) error  { return nil }
func (*tap) DeclareLetters(context.Context, string) error { return nil }
func (*tap) Close() error                                 { return nil }

func (d *tap) Consume(context.Context, broker.Queue, broker.Consumption) (broker.Session, error) {
	return tapSession{d}, nil
}

type tapSession struct{ tap *tap }

func (s tapSession) Unhurried() bool                  { return s.tap.unhurried }
func (tapSession) Keep(context.Context, []any) error  { return nil }
func (tapSession) Close(context.Context, []any) error { return nil }

func (s tapSession) Ack(_ context.Context, tokens []any) error {
	s.tap.acks.Add(len(tokens))
	return nil
}

func (s tapSession) Receive(ctx context.Context, _ int) ([]broker.Delivery, error) {
	select {
	case d := <-s.tap.messages:
		return []broker.Delivery{d}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func TestAnAcknowledgementWaitsOnlyIfThatHoldsUpNothing(t *testing.T) {
	for _, c := range []struct {
		unhurried       bool
		prefetch, count int
		atOnce, later   []int
	}{
		{true, 100, 1, nil, []int{3}},
		{true, 4, 1, []int{2}, []int{2, 1}},
		{true, 1, 1, []int{1, 1, 1}, []int{1, 1, 1}},
		{true, 100, 3, []int{1, 1, 1}, []int{1, 1, 1}}, // suspects
		{false, 100, 1, []int{1, 1, 1}, []int{1, 1, 1}},
	} {
		t.Run(fmt.Sprint(c.unhurried, c.prefetch, c.count), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				d, sys := &tap{unhurried: c.unhurried, messages: make(chan broker.Delivery)}, newSystem(t)
				check.OK(t, actors.Register[order](sys, "order", actors.Via(check.Must(broker.New(d, broker.Profile{Name: "tap", MaxSize: 1 << 20})))))
				listen[order](sys, "log", actors.Prefetch(c.prefetch))
				for range 3 {
					d.messages <- broker.Delivery{Record: broker.Record{Headers: map[string]string{"type": "order"}, Body: []byte("{}")}, Count: c.count}
					synctest.Wait()
				}
				check.Equal(t, d.acks.All(), c.atOnce)
				time.Sleep(time.Millisecond)
				synctest.Wait()
				check.Equal(t, d.acks.All(), c.later)
			})
		})
	}
}

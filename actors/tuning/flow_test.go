package tuning_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/actors/actorstest"
	"github.com/mailroom/mailroom/actors/tuning"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

func initial(s string) string { return s[:1] }

func everyone(string) string { return "all" }

type flowCase struct {
	code          []mailbox.Behavior
	setting, want string
}

func code(behaviors ...mailbox.Behavior) []mailbox.Behavior { return behaviors }

func (c flowCase) subscribe(t *testing.T, h func(context.Context, string) error) (*actors.Ref[string], error) {
	file := check.Must(tuning.Parse("f.yaml", []byte("subscriptions:\n  mail: {"+c.setting+"}\n")))
	return actors.Subscribe(actorstest.NewSystem(t, file.Option()), "mail", h, actors.WithMailbox(c.code...))
}

func TestAFileSetsKeyedAndSharedLimits(t *testing.T) {
	hourly, hourlyBy := mailbox.Throughput(1, time.Hour), mailbox.ThroughputBy(initial, 1, time.Hour)
	for _, c := range []flowCase{
		{code(hourlyBy), "throughput_by: {limit: 2, per: 1m}", "0s 1s 2s 1m0s"},
		{code(hourlyBy), "throughput_by: []", "0s 1s 2s 3s"},
		{code(hourlyBy, mailbox.ThroughputBy(everyone, 1, time.Hour)), "throughput_by: [{limit: 1, per: 1m}, {limit: 1, per: 10s}]", "0s 10s 1m0s 2m0s"},
		{code(mailbox.ConcurrentBy(initial, 1)), "concurrent_by: 2", "0s 0s 0s 1s"},
		{code(mailbox.Shared(hourlyBy)), "shared: {throughput_by: {limit: 2, per: 1m}}", "0s 1s 2s 1m0s"},
		{code(mailbox.Shared(mailbox.ConcurrentBy(initial, 1))), "shared: {concurrent_by: 3}", "0s 0s 0s 0s"},
		{code(mailbox.Shared(mailbox.Concurrent(1))), "shared: {concurrent: 3}", "0s 0s 0s 1s"},
		{code(mailbox.Shared(mailbox.Concurrent(1))), "concurrent: 2, shared: {concurrent: 3}", "0s 0s 1s 1s"},
		{code(mailbox.Shared(hourly)), "shared: {throughput: [{limit: 3, per: 1m}, {limit: 1, per: 5s}]}", "0s 5s 10s 1m0s"},
		{code(mailbox.Shared(mailbox.Throughput(3, time.Minute)), hourly), "throughput: {limit: 1, per: 5s}", "0s 5s 10s 1m0s"},
		{code(mailbox.Debounce(everyone, time.Second, time.Minute)), "debounce: {quiet: 30s}", "30s"},
		{code(mailbox.Debounce(everyone, time.Second, time.Minute)), "debounce: {quiet: 5m, at_most: forever}", "5m0s"},
	} {
		synctest.Test(t, func(t *testing.T) {
			var starts check.Log[time.Duration]
			begin := time.Now()
			ref := check.Must(c.subscribe(t, func(context.Context, string) error {
				starts.Add(time.Since(begin))
				time.Sleep(time.Second)
				return nil
			}))
			for _, msg := range []string{"a1", "a2", "a3", "b1"} {
				check.OK(t, ref.Tell(t.Context(), msg))
			}
			time.Sleep(10 * time.Minute)
			got := strings.Trim(fmt.Sprint(starts.All()), "[]")
			check.True(t, got == c.want, "%s: they started at %s, want %s", c.setting, got, c.want)
		})
	}
}

func TestAFileNeitherAddsNorUnsharesALimit(t *testing.T) {
	hourly, hourlyBy := mailbox.Throughput(1, time.Hour), mailbox.ThroughputBy(initial, 1, time.Hour)
	byPlan := mailbox.LimitBy(func(s string) (string, int) { return s, 1 }, time.Hour)
	for _, c := range []flowCase{
		{nil, "concurrent_by: 2", "f.yaml:2:25: concurrent_by: the code gives it no ConcurrentBy; only the code can add one"},
		{nil, "debounce: {quiet: 1s}", "the code gives it no Debounce"},
		{code(byPlan), "throughput_by: {limit: 2, per: 1m}", "the code gives it no ThroughputBy"},
		{code(hourly), "shared: {throughput: {limit: 2, per: 1m}}", "no Shared(Throughput); for its Throughput, write throughput"},
		{code(mailbox.Shared(hourly)), "throughput: {limit: 2, per: 1m}", "write shared: {throughput: ...}, with throughput beside it"},
		{code(mailbox.Shared(hourly)), "throughput: []", "write shared: {throughput: ...}"},
		{code(mailbox.Shared(mailbox.Concurrent(1))), "concurrent: 2", "write shared: {concurrent: ...}"},
		{code(mailbox.Shared(hourlyBy)), "throughput_by: {limit: 2, per: 1m}", "for its Shared(ThroughputBy), write shared: {throughput_by: ...}"},
		{code(hourlyBy, hourlyBy), "throughput_by: {limit: 2, per: 1m}", "the code has [ThroughputBy(1, 1h0m0s) ThroughputBy(1, 1h0m0s)]; give one value for each"},
		{code(mailbox.Debounce(initial, time.Second, time.Minute)), "debounce: {quiet: 1h}", "at_most would be 1m0s, which is shorter than quiet"},
	} {
		err := check.Err(c.subscribe(t, func(context.Context, string) error { return nil }))
		check.Is(t, err, actors.ErrInvalid)
		check.Says(t, err, c.want)
	}
}

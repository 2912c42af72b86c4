//go:build unix

package sqs_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/sqs"
)

// daysLater is a route on which so many days have passed since the first sending of each order of the key "old".
func daysLater(days time.Duration) *route {
	p := agedOrders(days * day)
	ageOf := p.ageOf
	p.ahead, p.ageOf = days*day, func(body, attributes string) time.Duration { return ageOf(body, attributes) - days*day }
	return p
}

// leaveUnconsumed makes a subscription, sends it orders and leaves no node running.
func (s *server) leaveUnconsumed(t *testing.T, topic string, keyed bool, send func(*actors.System)) {
	sys := s.system(t, new(route), topic, keyed)
	check.OK(t, check.Must(actors.Subscribe(sys, "log", ignore)).Stop(t.Context()))
	send(sys)
	check.OK(t, sys.Shutdown(t.Context()))
}

func (s *server) unconsumedMessagesAreCopied(t *testing.T) {
	const count = 12
	s.leaveUnconsumed(t, "unread", false, func(sys *actors.System) {
		for i := range count {
			check.OK(t, actors.Publish(t.Context(), sys, order{"old", i}))
		}
		check.OK(t, actors.Publish(t.Context(), sys, order{"old", -1}, actors.After(30*day)))
	})
	p := daysLater(2)
	bystander := s.system(t, p, "unread", false, broker.AckDeadline(time.Second))
	q := broker.Queue{Topic: "unread", Name: "log"}
	check.Await(t, "the delayed order's copy", func() bool {
		time.Sleep(200 * time.Millisecond)
		return s.attributes(t, "unread--log")["ApproximateNumberOfMessagesDelayed"] == "1"
	})
	check.Await(t, "the end of the rescue", func() bool { // a poll of that queue ends within two seconds
		before := p.calls.Len()
		time.Sleep(2500 * time.Millisecond)
		return !slices.Contains(p.calls.All()[before:], "SendMessageBatch")
	})
	check.OK(t, bystander.Shutdown(t.Context()))

	// A copy has the age of its original, and no delivery is counted.
	all := receive(t, consume(t, s.driver(t), q), count)
	check.Equal(t, len(all), count)
	for _, d := range all {
		check.True(t, d.Age >= 2*day && d.Count == 1, "%s is %v old, at delivery %d", d.Body, d.Age, d.Count)
	}
}

func (s *server) unconsumedKeysAreBuried(t *testing.T) {
	const count = 12
	s.leaveUnconsumed(t, "unreached", true, func(sys *actors.System) {
		check.OK(t, actors.Publish(t.Context(), sys, order{"young", -1}))
		for i := range count {
			check.OK(t, actors.Publish(t.Context(), sys, order{"old", i}))
		}
	})
	bystander := s.system(t, daysLater(8), "unreached", true, broker.AckDeadline(time.Second))
	check.Await(t, "all but the young order to go", func() bool {
		time.Sleep(200 * time.Millisecond)
		counts := s.attributes(t, "unreached--log.fifo")
		return counts["ApproximateNumberOfMessages"] == "1" && counts["ApproximateNumberOfMessagesNotVisible"] == "0"
	})
	check.OK(t, bystander.Shutdown(t.Context()))

	sys, got := s.system(t, new(route), "unreached", true), new(check.Log[int])
	check.Must(actors.Subscribe(sys, "log", func(_ context.Context, o order) error { got.Add(o.N); return nil }))
	check.Await(t, "the young order", func() bool { return got.Len() == 1 })
	check.Says(t, check.Must(sys.DeadLetters().List(t.Context(), actors.Filter{Actor: "log"}))[0].Err, "no node consumes")
	check.Equal(t, check.Must(sys.DeadLetters().Replay(t.Context(), actors.Filter{})), count)
	check.Await(t, "the replays", func() bool { return got.Len() > count })
	check.Equal(t, got.All(), []int{-1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11})
}

// Each look at a young message counts as a delivery, so there must be few.
func (s *server) rescuesAreRare(t *testing.T) {
	q := broker.Queue{Topic: "rare", Name: "log", Ordered: true}
	after := func(days time.Duration) broker.Driver {
		return sqs.WithRoster(sqs.NewDriver(s.through(t, daysLater(days))), "rare.roster")
	}
	first := after(0)
	check.OK(t, first.Declare(t.Context(), q))
	check.OK(t, first.Send(t.Context(), broker.Outgoing{To: q, Key: "k", Record: broker.Record{Body: []byte("young")}}))
	deliveries := func(d broker.Driver) int {
		session := consume(t, d, q)
		got := receive(t, session, 1)
		check.OK(t, session.Close(t.Context(), tokensOf(got)))
		return got[0].Count
	}
	consumer := after(1)
	check.Equal(t, deliveries(consumer), 1)
	check.OK(t, sqs.KeepWatch(t.Context(), consumer))
	check.OK(t, sqs.KeepWatch(t.Context(), after(1)))
	check.Equal(t, deliveries(first), 2) // it had a consumer, so nobody has looked
	for _, days := range []time.Duration{2, 2, 5} {
		check.OK(t, sqs.KeepWatch(t.Context(), after(days)))
	}
	check.Equal(t, deliveries(first), 4)

	check.OK(t, first.Remove(t.Context(), q))
	check.OK(t, sqs.KeepWatch(t.Context(), after(6)))
}

var visibleCount = regexp.MustCompile(`"ApproximateNumberOfMessages": ?"\d+"`)

// inflate has the answer to GetQueueAttributes count a long backlog.
func inflate(response *http.Response) error {
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	body = visibleCount.ReplaceAll(body, []byte(`"ApproximateNumberOfMessages":"130000"`))
	response.Header.Del("X-Amz-Crc32")
	response.Body, response.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	return err
}

func (s *server) keysThatAreHeldUpAreReported(t *testing.T) {
	p := new(route)
	p.hasBacklog.Store(true)
	sys := s.system(t, p, "heldup", true, broker.AckDeadline(2*time.Second))
	check.Must(actors.Subscribe(sys, "log", ignore))
	check.Await(t, "the report", func() bool {
		err := sys.Health(t.Context())
		return errors.Is(err, broker.ErrUnavailable) && strings.Contains(err.Error(), "120,000")
	})
	p.hasBacklog.Store(false)
	check.Await(t, "its end", func() bool { return sys.Health(t.Context()) == nil })
}

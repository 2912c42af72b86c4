//go:build unix

package sqs_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/sqs"
)

const day = 24 * time.Hour

// age moves back the SentTimestamp of the messages that a poll returns.
func (p *route) age(response *http.Response) error {
	if p.ageOf == nil || response.StatusCode != http.StatusOK {
		return nil
	}
	defer response.Body.Close()
	var out struct{ Messages []map[string]any }
	if err := json.NewDecoder(response.Body).Decode(&out); err != nil {
		return err
	}
	for _, m := range out.Messages {
		system := m["Attributes"].(map[string]any)
		sent := check.Must(strconv.ParseInt(system["SentTimestamp"].(string), 10, 64))
		system["SentTimestamp"] = fmt.Sprint(sent - p.ageOf(m["Body"].(string), fmt.Sprint(m["MessageAttributes"])).Milliseconds())
	}
	body := check.Must(json.Marshal(out))
	response.Header.Del("X-Amz-Crc32")
	response.Body, response.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	return nil
}

// agedOrders ages the first sending of each order of the key "old", and none of its copies, letters or replays.
func agedOrders(age time.Duration) *route {
	return &route{ageOf: func(body, attributes string) time.Duration {
		if !strings.Contains(body, `"old"`) || strings.Contains(attributes, "mailroom-past") || strings.Contains(attributes, "replay") || strings.Contains(attributes, broker.SerialHeader) {
			return 0
		}
		return age
	}}
}

func (s *server) oldMessageIsCopied(t *testing.T) {
	q := broker.Queue{Topic: "copied", Name: "log"}
	sent := broker.Record{Body: []byte(`"old"`), ContentType: "application/json", Headers: map[string]string{"tenant": "a"}}
	young := s.driver(t, q)
	check.OK(t, young.Send(t.Context(), broker.Outgoing{To: q, Record: sent}))
	session := consume(t, young, q)
	first := receive(t, session, 1)[0]
	check.OK(t, session.Close(t.Context(), []any{first.Token}))

	p := agedOrders(8 * day)
	later := sqs.NewDriver(s.through(t, p))
	session = consume(t, later, q)
	got := receive(t, session, 1)[0]
	check.Says(t, fmt.Errorf("%v", p.calls.All()), "SendMessageBatch DeleteMessageBatch")
	check.Equal(t, got.Record, sent)
	check.True(t, got.ID == first.ID && got.Count == 2 && (got.Age-8*day).Abs() < time.Minute, "the copy of %s is %+v", first.ID, got)
	check.OK(t, session.Ack(t.Context(), []any{got.Token}))
	counts := s.attributes(t, "copied--log")
	check.Equal(t, []string{counts["ApproximateNumberOfMessages"], counts["ApproximateNumberOfMessagesNotVisible"]}, []string{"0", "0"})
}

// SQS refuses to renew a message that it has deleted, whose only bytes are then the holder's.
func TestMessageThatExpiresInHandIsBuried(t *testing.T) {
	t.Parallel()
	var calls check.Log[string]
	d := sqs.NewDriver(script(t, func(action string, _ []entry) string {
		switch action {
		case "ReceiveMessage":
			return fmt.Sprintf(`{"Messages":[{"ReceiptHandle":"h","Body":"b","Attributes":{"MessageGroupId":"k","SentTimestamp":"%d"}}]}`, time.Now().Add(-time.Hour-14*day).UnixMilli())
		case "ChangeMessageVisibilityBatch":
			calls.Add(action)
			return `{"Failed":[{"Id":"0","Code":"InvalidParameterValue","SenderFault":true}]}`
		case "SendMessageBatch":
			calls.Add(action)
		}
		return "{}"
	}))
	t.Cleanup(func() { _ = d.Close() })
	c := broker.Consumption{Deadline: 5 * time.Second, Lose: func(func(any) bool) { calls.Add("Lose") }}
	session := check.Must(d.Consume(t.Context(), broker.Queue{Topic: "t", Name: "q", Ordered: true}, c))
	held := tokensOf(receive(t, session, 1))
	time.Sleep(c.Deadline / 5) // until a renewal is due
	check.OK(t, session.Keep(t.Context(), held))
	check.Equal(t, calls.All(), []string{"ChangeMessageVisibilityBatch", "SendMessageBatch", "Lose"})
}

func (s *server) stuckKeyIsBuried(t *testing.T) {
	s.checkBurial(t, "buried", 12) // more than one poll gives
}

func (s *server) stuckKeyOfEveryNodeIsBuried(t *testing.T) {
	s.checkBurial(t, "each", 1, actors.EveryNode())
}

func (s *server) checkBurial(t *testing.T, topic string, count int, opts ...actors.Option) {
	sys := s.system(t, agedOrders(14*day-3*time.Hour), topic, true, broker.AckDeadline(9*time.Second))
	var isMended atomic.Bool
	var got check.Log[int]
	check.Must(actors.Subscribe(sys, "log", func(ctx context.Context, o order) error {
		if o.Key == "old" && !isMended.Load() {
			<-ctx.Done()
			return ctx.Err()
		}
		got.Add(o.N)
		return nil
	}, opts...))
	var want []int
	for i := range count {
		want = append(want, i)
		check.OK(t, actors.Publish(t.Context(), sys, order{"old", i}))
	}
	check.Await(t, "an empty queue", func() bool {
		time.Sleep(200 * time.Millisecond)
		counts := s.attributes(t, s.queues(t, topic+"--")[0])
		return counts["ApproximateNumberOfMessages"] == "0" && counts["ApproximateNumberOfMessagesNotVisible"] == "0"
	})
	letters := check.Must(sys.DeadLetters().List(t.Context(), actors.Filter{Actor: "log"}))
	check.Equal(t, len(letters), count)
	check.Says(t, letters[0].Err, "SQS deletes")
	isMended.Store(true)
	check.Equal(t, check.Must(sys.DeadLetters().Replay(t.Context(), actors.Filter{})), count)
	check.Await(t, "the replays", func() bool { return got.Len() >= count })
	check.Equal(t, got.All(), want)
}

func (s *server) oldBacklogIsReported(t *testing.T) {
	sys := s.system(t, agedOrders(14*day-time.Minute), "late-comer", false)
	var got check.Log[string]
	check.Must(actors.Subscribe(sys, "log", func(_ context.Context, o order) error { got.Add(o.Key); return nil }))
	for i := range 2 {
		check.OK(t, actors.Publish(t.Context(), sys, order{"old", i}))
		check.Await(t, "the survivor", func() bool { return got.Len() > i })
	}
	check.Is(t, sys.Health(t.Context()), broker.ErrDropped)
	check.Equal(t, len(check.Must(sys.DeadLetters().List(t.Context(), actors.Filter{}))), 1)
}

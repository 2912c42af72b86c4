//go:build unix

package sqs_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sns"
	snstypes "github.com/aws/aws-sdk-go-v2/service/sns/types"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/sqs"
)

type order struct {
	Key string
	N   int
}

// route is one process's way to the server. It can refuse calls, and move the server's clock on.
type route struct {
	wire    servertest.Wire
	next    http.Client
	ahead   time.Duration
	ageOf   func(body string, attributes string) time.Duration // if set, how much older a message is made
	refuse  atomic.Pointer[func(action, body string) bool]
	refused atomic.Int64
	calls   check.Log[string]

	hasBacklog atomic.Bool // in each queue, by its attributes
}

func (p *route) Do(r *http.Request) (*http.Response, error) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return nil, err
	}
	r.Body = io.NopCloser(strings.NewReader(string(body)))
	action := strings.TrimPrefix(r.Header.Get("X-Amz-Target"), "AmazonSQS.")
	p.calls.Add(action)
	if refuse := p.refuse.Load(); refuse != nil && (*refuse)(action, string(body)) {
		p.refused.Add(1)
		return &http.Response{StatusCode: http.StatusServiceUnavailable, Header: http.Header{}, Body: io.NopCloser(strings.NewReader(`{"__type":"ServiceUnavailable"}`))}, nil
	}
	response, err := p.next.Do(r)
	if err == nil {
		response.Header.Set("Date", time.Now().Add(p.ahead).UTC().Format(http.TimeFormat))
	}
	if err == nil && action == "ReceiveMessage" {
		err = p.age(response)
	}
	if err == nil && action == "GetQueueAttributes" && p.hasBacklog.Load() {
		err = inflate(response)
	}
	return response, err
}

// refuseCalls fails an action on the queues whose names have a part, until the next call.
func (p *route) refuseCalls(action, part string) {
	p.refused.Store(0)
	p.refuse.Store(new(func(a, body string) bool { return a == action && strings.Contains(body, part) }))
}

func (s *server) through(t *testing.T, p *route) aws.Config {
	config := s.config
	p.next.Transport, config.HTTPClient = &http.Transport{DialContext: p.wire.DialContext}, p
	t.Cleanup(p.next.CloseIdleConnections)
	return config
}

// system registers order on the topic of this name, which is also the prefix.
func (s *server) system(t *testing.T, p *route, name string, keyed bool, opts ...broker.Option) *actors.System {
	sys := check.Must(actors.NewSystem(actors.WithLogger(slog.New(slog.DiscardHandler)), actors.DefaultTimeLimit(time.Minute)))
	config := s.through(t, p)
	t.Cleanup(func() { abandon(sys) })
	options := []actors.TypeOption{actors.Via(check.Must(sqs.Open(t.Context(), accepting(config), append(opts, broker.Prefix(name))...)))}
	if keyed {
		options = append(options, actors.Key(func(o order) string { return o.Key }))
	}
	check.OK(t, actors.Register[order](sys, name, options...))
	return sys
}

func abandon(sys *actors.System) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = sys.Shutdown(ctx) // it may name the handlers that it cancelled
}

func ignore(context.Context, order) error { return nil }

// holdFirst notes each order, and keeps that of number 0 until it is cancelled.
func holdFirst(events *check.Log[string]) func(context.Context, order) error {
	return func(ctx context.Context, o order) error {
		events.Add(fmt.Sprint(o.N))
		if o.N == 0 {
			<-ctx.Done()
			events.Add("cancelled")
		}
		return ctx.Err()
	}
}

func (s *server) passingFailures(t *testing.T) {
	p := new(route)
	sys := s.system(t, p, "passing", false, broker.AckDeadline(15*time.Second))
	var events check.Log[string]
	check.Must(actors.Subscribe(sys, "log", holdFirst(&events), concurrently))
	check.OK(t, actors.Publish(t.Context(), sys, order{}))
	check.Await(t, "the first", func() bool { return events.Len() == 1 })
	for i, action := range []string{"ReceiveMessage", "DeleteMessageBatch", "ChangeMessageVisibilityBatch"} {
		p.refuseCalls(action, "passing--log")
		check.OK(t, actors.Publish(t.Context(), sys, order{N: i + 1}))
		check.Await(t, "failures of "+action, func() bool { return p.refused.Load() >= 4 || strings.Contains(fmt.Sprint(events.All()), "cancelled") })
		check.Is(t, sys.Health(t.Context()), broker.ErrUnavailable)
		p.refuse.Store(nil)
		check.Await(t, "recovery", func() bool { return events.Len() >= i+2 && sys.Health(t.Context()) == nil })
	}
	check.Equal(t, events.All(), []string{"0", "1", "2", "3"})
}

func (s *server) lockRunsOut(t *testing.T) {
	p := new(route)
	sys := s.system(t, p, "runsout", false, broker.AckDeadline(3*time.Second))
	var events check.Log[string]
	check.Must(actors.Subscribe(sys, "log", holdFirst(&events)))
	check.OK(t, actors.Publish(t.Context(), sys, order{}))
	check.Await(t, "the first", func() bool { return events.Len() > 0 })
	p.wire.Cut()
	check.Await(t, "its end", func() bool { return events.Len() > 1 })
	check.Equal(t, events.All()[1], "cancelled")
}

func (s *server) urlOf(t *testing.T, name string) *string {
	return check.Must(s.sqs.GetQueueUrl(t.Context(), &awssqs.GetQueueUrlInput{QueueName: &name})).QueueUrl
}

// Each queue is made by the library and then changed, so CreateQueue has no quarrel with it.
func (s *server) changedQueues(t *testing.T) {
	maker := s.system(t, new(route), "changed", false)
	check.Must(s.sqs.CreateQueue(t.Context(), &awssqs.CreateQueueInput{QueueName: aws.String("changed-target")}))
	settings := map[string]string{
		"MaximumMessageSize": "1024", "KmsMasterKeyId": "alias/aws/sqs", "MessageRetentionPeriod": "345600",
		"RedrivePolicy": `{"deadLetterTargetArn":"arn:aws:sqs` + account + `changed-target","maxReceiveCount":3}`,
	}
	var queues sync.WaitGroup
	for name, value := range settings {
		queues.Go(func() {
			s.driver(t, broker.Queue{Topic: "changed", Name: name})
			check.Must(s.sqs.SetQueueAttributes(t.Context(), &awssqs.SetQueueAttributesInput{QueueUrl: s.urlOf(t, "changed--"+name), Attributes: map[string]string{
				name: value, "Policy": s.attributes(t, "changed--"+name)["Policy"], // moto forgets a policy that is left out
			}}))
		})
	}
	queues.Wait()
	check.Must(actors.Subscribe(maker, "fit", ignore))
	manual := s.system(t, new(route), "changed", false, broker.ManualTopology())
	check.Must(actors.Subscribe(manual, "fit", ignore))
	for name := range settings {
		for _, sys := range []*actors.System{maker, manual} {
			_, err := actors.Subscribe(sys, name, ignore)
			check.True(t, errors.Is(err, actors.ErrInvalid) && strings.Contains(err.Error(), " "+name), "%s gave %v", name, err)
		}
	}
	check.Must(s.sqs.CreateQueue(t.Context(), &awssqs.CreateQueueInput{QueueName: aws.String("changed--deaf"), Attributes: map[string]string{
		"MessageRetentionPeriod": "1209600", "Policy": strings.ReplaceAll(s.attributes(t, "changed--fit")["Policy"], "--fit", "--deaf"),
	}}))
	check.Says(t, check.Err(actors.Subscribe(manual, "deaf", ignore)), "not subscribed")
}

func (s *server) subscriptions(t *testing.T, topic string) []snstypes.Subscription {
	return check.Must(s.sns.ListSubscriptionsByTopic(t.Context(), &sns.ListSubscriptionsByTopicInput{TopicArn: aws.String("arn:aws:sns" + account + topic)})).Subscriptions
}

func (s *server) notifications(t *testing.T) {
	s.driver(t, broker.Queue{Topic: "wrapped", Name: "log"})
	check.Must(s.sns.SetSubscriptionAttributes(t.Context(), &sns.SetSubscriptionAttributesInput{
		SubscriptionArn: s.subscriptions(t, "wrapped")[0].SubscriptionArn, AttributeName: aws.String("RawMessageDelivery"), AttributeValue: aws.String("false"),
	}))
	sys := s.system(t, new(route), "wrapped", false)
	var got check.Log[string]
	check.Must(actors.Subscribe(sys, "log", func(ctx context.Context, o order) error {
		got.Add(fmt.Sprint(o.N, actors.MessageOf(ctx).Headers["tenant"]))
		return nil
	}))
	s.publish(t, "wrapped", broker.Record{Body: []byte(`{"N":1}`), Headers: map[string]string{"tenant": "a"}})
	check.Await(t, "another program's", func() bool { return got.Len() == 1 })
	sent := time.Now()
	check.OK(t, actors.Publish(t.Context(), sys, order{N: 2}, actors.Header("tenant", "b"), actors.After(2*time.Second)))
	check.Await(t, "our own", func() bool { return got.Len() == 2 })
	check.True(t, time.Since(sent) > time.Second, "it came early")
	check.Equal(t, got.All(), []string{"1a", "2b"})

	// A message of ours is never taken for a notification.
	q := broker.Queue{Topic: "wrapped", Name: "direct"}
	d := s.driver(t, q)
	body := check.Must(json.Marshal(map[string]string{"Type": "Notification", "TopicArn": "arn:aws:sns" + account + "x", "MessageId": "1", "Message": "inner"}))
	check.OK(t, d.Send(t.Context(), broker.Outgoing{To: q, Record: broker.Record{Body: body, Headers: map[string]string{"ce-id": "1"}}}))
	check.Equal(t, receive(t, consume(t, d, q), 1)[0].Body, body)
}

func (s *server) crashLeftovers(t *testing.T) {
	join := func(p *route) *actors.System {
		sys := s.system(t, p, "left", true)
		check.Must(actors.Subscribe(sys, "cache", ignore, actors.EveryNode()))
		return sys
	}
	p := new(route)
	crashed := join(p)
	check.Must(actors.Handle(crashed, "handler", ignore))
	check.OK(t, actors.Send(t.Context(), crashed, order{Key: "k"}, actors.Confirm()))
	p.wire.Cut()
	abandon(crashed)

	join(&route{ahead: broker.Expiry / 2})
	check.Equal(t, []int{len(s.queues(t, "left--node")), len(s.queues(t, "left-reply"))}, []int{2, 1})
	s.system(t, &route{ahead: broker.Expiry * 14 / 10}, "left", true)
	check.Await(t, "the crashed node's queues to go", func() bool { return len(s.queues(t, "left--node"))+len(s.queues(t, "left-reply")) == 1 })
	check.Equal(t, len(s.subscriptions(t, "left.fifo")), 2) // the handler's, and the living node's
	for _, topic := range check.Must(s.sns.ListTopics(t.Context(), &sns.ListTopicsInput{})).Topics {
		check.True(t, !strings.Contains(*topic.TopicArn, "left-reply"), "%s is left", *topic.TopicArn)
	}
}

func (s *server) fullTopic(t *testing.T) {
	sys := s.system(t, new(route), "full", true)
	for i := range 100 {
		check.Must(s.sns.Subscribe(t.Context(), &sns.SubscribeInput{
			TopicArn: aws.String("arn:aws:sns" + account + "full.fifo"), Protocol: aws.String("sqs"), Endpoint: aws.String(fmt.Sprint("arn:aws:sqs", account, "other", i, ".fifo")),
		}))
	}
	_, err := actors.Subscribe(sys, "cache", ignore, actors.EveryNode())
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, "100", "Key")
	check.Equal(t, s.queues(t, "full--"), nil)
}

func (s *server) lettersAreRenewed(t *testing.T) {
	sys := s.system(t, new(route), "aging", false)
	ref := check.Must(actors.Subscribe(sys, "log", func(context.Context, order) error { return errors.New("boom") }, actors.WithSupervisor(supervisor.Retry(1, supervisor.Delays(0)))))
	check.OK(t, actors.Publish(t.Context(), sys, order{}))
	check.Await(t, "the letter", func() bool { return ref.Stats().Dead == 1 })
	check.OK(t, sys.Close())
	var box *string
	for _, name := range s.queues(t, "aging-dead") {
		if !strings.Contains(name, "turns") && !strings.Contains(name, "deleted") {
			box = s.urlOf(t, name)
		}
	}
	front := func() string {
		for {
			for _, m := range check.Must(s.sqs.ReceiveMessage(t.Context(), &awssqs.ReceiveMessageInput{
				QueueUrl: box, WaitTimeSeconds: 1, VisibilityTimeout: 5, MessageSystemAttributeNames: []types.MessageSystemAttributeName{"SentTimestamp"},
			})).Messages {
				check.Must(s.sqs.ChangeMessageVisibility(t.Context(), &awssqs.ChangeMessageVisibilityInput{QueueUrl: box, ReceiptHandle: m.ReceiptHandle}))
				return m.Attributes["SentTimestamp"]
			}
		}
	}
	first, p := front(), &route{ahead: 48 * time.Hour}
	later := s.system(t, p, "aging", false)
	check.Await(t, "a turn to end", func() bool { return strings.Count(fmt.Sprint(p.calls.All()), "DeleteMessageBatch") >= 2 })
	check.Await(t, "a new copy", func() bool { return front() > first })
	check.Equal(t, len(check.Must(later.DeadLetters().List(t.Context(), actors.Filter{}))), 1)
}

var concurrently = actors.WithMailbox(mailbox.Concurrent(8))

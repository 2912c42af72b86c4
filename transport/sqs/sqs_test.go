//go:build unix

package sqs_test

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sns"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
	"golang.org/x/sync/errgroup"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/sqs"
	"github.com/mailroom/mailroom/transport/transporttest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	transporttest.Run(t, start(t).subject())
}

// moto keeps nothing over a restart, so the outage is of the way to it.
func TestOutages(t *testing.T) {
	s, wire := start(t), new(servertest.Wire)
	subject := s.subject()
	subject.Connect = func(t *testing.T, _ string, opts ...broker.Option) transporttest.Link {
		return s.connect(t, wire, opts)
	}
	transporttest.RunRestarts(t, subject, wire.Cut, wire.Mend)
}

// TestDriver shares one server between its cases, since moto is slow to start.
func TestDriver(t *testing.T) {
	t.Parallel()
	s := start(t)
	all := map[string]func(*testing.T){
		"Twins": s.twins, "ExistingQueues": s.existingQueues, "ChangedQueues": s.changedQueues, "SpareNames": s.spareNames,
		"Notifications": s.notifications, "FullTopic": s.fullTopic, "CrashLeftovers": s.crashLeftovers,
	}
	maps.Copy(all, s.queueCases())
	runCases(t, all)
}

// runCases runs a few at once. They mostly wait, but more would slow their server down.
func runCases(t *testing.T, all map[string]func(*testing.T)) {
	var cases errgroup.Group
	cases.SetLimit(4)
	for name, run := range all {
		cases.Go(func() error {
			t.Run(name, run)
			return nil
		})
	}
	_ = cases.Wait() // none returns an error
}

// queueCases need no more of SNS than its delivery, and none of a queue's settings.
func (s *server) queueCases() map[string]func(*testing.T) {
	return map[string]func(*testing.T){
		"Bodies": s.bodies, "SameMessageTwice": s.sameMessageTwice, "LongDelay": s.longDelay, "CancelledPoll": s.cancelledPoll,
		"PassingFailures": s.passingFailures, "LockRunsOut": s.lockRunsOut,
		"TwoReadersOfLetters": s.twoReaders, "LettersAreRenewed": s.lettersAreRenewed,
		"OldMessageIsCopied": s.oldMessageIsCopied, "StuckKeyIsBuried": s.stuckKeyIsBuried, "OldBacklogIsReported": s.oldBacklogIsReported,
		"StuckKeyOfEveryNodeIsBuried": s.stuckKeyOfEveryNodeIsBuried, "KeysThatAreHeldUpAreReported": s.keysThatAreHeldUpAreReported,
		"UnconsumedMessagesAreCopied": s.unconsumedMessagesAreCopied, "UnconsumedKeysAreBuried": s.unconsumedKeysAreBuried, "RescuesAreRare": s.rescuesAreRare,
	}
}

func (s *server) driver(t *testing.T, queues ...broker.Queue) broker.Driver {
	d := sqs.NewDriver(s.config)
	t.Cleanup(func() { _ = d.Close() })
	for _, q := range queues {
		check.OK(t, d.Declare(t.Context(), q))
	}
	return d
}

func consume(t *testing.T, d broker.Driver, q broker.Queue) broker.Session {
	session, err := d.Consume(t.Context(), q, broker.Consumption{Prefetch: 100, Deadline: 5 * time.Minute})
	check.OK(t, err)
	return session
}

func receive(t *testing.T, session broker.Session, count int) (all []broker.Delivery) {
	t.Helper()
	for limit := time.Now().Add(30 * time.Second); len(all) < count; {
		got, err := session.Receive(t.Context(), 100)
		if check.OK(t, err); time.Now().After(limit) {
			t.Fatalf("%d of %d messages came", len(all), count)
		}
		all = append(all, got...)
	}
	return all
}

func (s *server) queues(t *testing.T, prefix string) (names []string) {
	for _, url := range check.Must(s.sqs.ListQueues(t.Context(), &awssqs.ListQueuesInput{QueueNamePrefix: &prefix})).QueueUrls {
		names = append(names, path.Base(url))
	}
	return names
}

func (s *server) attributes(t *testing.T, name string) map[string]string {
	url := check.Must(s.sqs.GetQueueUrl(t.Context(), &awssqs.GetQueueUrlInput{QueueName: &name})).QueueUrl
	return check.Must(s.sqs.GetQueueAttributes(t.Context(), &awssqs.GetQueueAttributesInput{QueueUrl: url, AttributeNames: []types.QueueAttributeName{"All"}})).Attributes
}

func (s *server) bodies(t *testing.T) {
	q := broker.Queue{Topic: "bodies", Name: "log"}
	d, sent := s.driver(t, q), map[string]broker.Record{}
	for i, body := range [][]byte{nil, []byte("-"), []byte(" \n"), []byte("é\r\n<&>"), []byte("\uffff"), {0}, bytes.Repeat([]byte{0xff}, sqs.MaxSize-200)} {
		r := broker.Record{Body: body, Headers: map[string]string{}, ContentType: []string{"", "a/b; c=d"}[i%2]}
		for j := range 9 {
			r.Headers[fmt.Sprint("h", j)] = fmt.Sprint(i)
		}
		sent[fmt.Sprint(i)] = r
		check.OK(t, d.Send(t.Context(), broker.Outgoing{Record: r, To: broker.Queue{Topic: q.Topic}, Delay: time.Duration(i%3) * time.Millisecond}))
	}
	for _, got := range receive(t, consume(t, d, q), len(sent)) {
		want := sent[got.Headers["h0"]]
		check.True(t, bytes.Equal(got.Body, want.Body) && got.ContentType == want.ContentType && maps.Equal(got.Headers, want.Headers),
			"%.20q came as %.20q, %q, %v", want.Body, got.Body, got.ContentType, got.Headers)
	}
}

func (s *server) sameMessageTwice(t *testing.T) {
	q := broker.Queue{Topic: "twice", Name: "log", Ordered: true}
	d := s.driver(t, q)
	for _, to := range []broker.Queue{q, q, {Topic: q.Topic, Ordered: true}, {Topic: q.Topic, Ordered: true}} {
		check.OK(t, d.Send(t.Context(), broker.Outgoing{To: to, ID: "same", Key: "k"}))
	}
	check.Equal(t, len(receive(t, consume(t, d, q), 4)), 4)
}

func (s *server) twins(t *testing.T) {
	d := s.driver(t, broker.Queue{Topic: "keyed", Ordered: true}, broker.Queue{Topic: "plain"})
	for _, q := range []broker.Queue{{Topic: "keyed"}, {Topic: "plain", Name: "log", Ordered: true}} {
		err := d.Declare(t.Context(), q)
		check.Is(t, err, actors.ErrInvalid)
		check.Says(t, err, q.Topic+".fifo", "Key")
	}
	check.OK(t, d.Declare(t.Context(), broker.Queue{Topic: "keyed", Ordered: true})) // a refusal leaves no twin behind
}

func (s *server) existingQueues(t *testing.T) {
	d := s.driver(t, broker.Queue{Topic: "old", Name: "ours"})
	ours := s.attributes(t, "old--ours")
	check.Equal(t, ours["MessageRetentionPeriod"], "1209600")
	for _, part := range []string{`"arn:aws:sns` + account + `old"`, `"arn:aws:sqs` + account + `old--ours"`} {
		check.True(t, strings.Contains(ours["Policy"], part), "the policy lacks %s: %s", part, ours["Policy"])
	}
	for name, c := range map[string]struct{ topic, size, refusal string }{
		"exact": {`old"`, "262144", ""}, "wild": {`ol*"`, "262144", ""}, "other": {`older"`, "262144", "policy"}, "small": {`old"`, "1024", "MaximumMessageSize"},
	} {
		check.Must(s.sqs.CreateQueue(t.Context(), &awssqs.CreateQueueInput{QueueName: aws.String("old--" + name), Attributes: map[string]string{
			"MessageRetentionPeriod": "1209600", "VisibilityTimeout": "600", "MaximumMessageSize": c.size, "Policy": strings.ReplaceAll(ours["Policy"], `old"`, c.topic),
		}}))
		if err := d.Declare(t.Context(), broker.Queue{Topic: "old", Name: name}); c.refusal == "" {
			check.OK(t, err)
		} else {
			check.Is(t, err, actors.ErrInvalid)
			check.Says(t, err, c.refusal)
		}
		check.Equal(t, s.attributes(t, "old--"+name)["VisibilityTimeout"], "600")
	}
}

func (s *server) spareNames(t *testing.T) {
	q := broker.Queue{Topic: "spare", Name: "node", Temporary: true}
	check.OK(t, s.driver(t, q).Remove(t.Context(), q))
	s.driver(t, q) // and it crashes
	check.Equal(t, s.queues(t, "spare"), []string{"spare--node---1"})

	time.Sleep(8 * time.Second) // the first name is free again
	d := s.driver(t, q)
	check.Equal(t, s.queues(t, "spare"), []string{"spare--node---1"})
	check.OK(t, d.Remove(t.Context(), q))
	check.Equal(t, s.queues(t, "spare"), nil)
	left := check.Must(s.sns.ListSubscriptionsByTopic(t.Context(), &sns.ListSubscriptionsByTopicInput{TopicArn: aws.String("arn:aws:sns" + account + "spare")}))
	check.Equal(t, len(left.Subscriptions), 0)
}

func (s *server) longDelay(t *testing.T) {
	q := broker.Queue{Topic: "late", Name: "log"}
	d := s.driver(t, q)
	for _, to := range []broker.Queue{q, {Topic: q.Topic}} {
		check.OK(t, d.Send(t.Context(), broker.Outgoing{To: to, Delay: 30 * 24 * time.Hour}))
	}
	check.Equal(t, len(check.Must(consume(t, d, q).Receive(t.Context(), 10))), 0)
	counts := s.attributes(t, "late--log")
	check.Equal(t, []string{counts["ApproximateNumberOfMessagesDelayed"], counts["ApproximateNumberOfMessagesNotVisible"]}, []string{"2", "0"})
}

// What a poll takes as its consumer stops must go back at once, and in order.
func (s *server) cancelledPoll(t *testing.T) {
	q := broker.Queue{Topic: "cancelled", Name: "log", Ordered: true}
	d := s.driver(t, q)
	for i := range 3 {
		check.OK(t, d.Send(t.Context(), broker.Outgoing{To: q, Key: "k", Record: broker.Record{Body: fmt.Append(nil, i)}}))
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	first := consume(t, d, q)
	taken, err := first.Receive(ctx, 2)
	check.OK(t, err)
	check.OK(t, first.Close(t.Context(), []any{taken[0].Token, taken[1].Token}))
	var order []string
	for _, m := range receive(t, consume(t, d, q), 3) {
		order = append(order, fmt.Sprint(string(m.Body), "x", m.Count))
	}
	check.Equal(t, order, []string{"0x2", "1x2", "2x1"})
}

func (s *server) twoReaders(t *testing.T) {
	const box = "box"
	var serials []string
	d := s.driver(t)
	check.OK(t, d.DeclareLetters(t.Context(), box))
	for i := range 25 {
		serials = append(serials, fmt.Sprint(100+i))
		size := []int{10, 150 << 10}[1-min(i/8, 1)] // the first page is too large for one batch
		check.OK(t, d.PutLetter(t.Context(), box, broker.Record{Body: make([]byte, size), Headers: map[string]string{broker.SerialHeader: serials[i]}}))
	}
	lists := func(d broker.Driver, want []string) {
		var got []string
		err := d.Letters(t.Context(), box, func(r broker.Record) { got = append(got, r.Headers[broker.SerialHeader]) })
		slices.Sort(got)
		check.Equal(t, []any{err, slices.Compact(got)}, []any{nil, want})
	}
	var readers sync.WaitGroup
	for _, reader := range []broker.Driver{d, s.driver(t)} {
		readers.Go(func() { lists(reader, serials); lists(reader, serials) })
	}
	readers.Wait()

	ctx, cancel := context.WithCancel(t.Context()) // one that gives up holds up no other
	defer cancel()
	check.Is(t, d.Letters(ctx, box, func(broker.Record) { cancel() }), context.Canceled)
	check.OK(t, d.DeleteLetters(t.Context(), box, append([]string{"unknown"}, serials[:12]...)))
	lists(d, serials[12:])
}

func TestDocs(t *testing.T) {
	bus := check.Must(sqs.Open(t.Context(), accepting(script(t, func(string, []entry) string { return "{}" }))))
	defer bus.Close()
	servertest.CheckDocs(t, "SQS and SNS", bus.Features())
}

func TestTheEndOfRetentionMustBeAccepted(t *testing.T) {
	_, err := sqs.Open(t.Context(), sqs.Config{AWS: script(t, func(string, []entry) string { return "{}" })})
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, "14 days", "Config.AcceptLoss")
}

func TestCredentialsReachNoError(t *testing.T) {
	refuser := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusForbidden)
		fmt.Fprintf(w, `{"__type":"com.amazon.coral.service#InvalidSignatureException","message":"The Canonical String should have been x-amz-security-token:%s"}`, r.Header.Get("X-Amz-Security-Token"))
	}))
	defer refuser.Close()
	closed := servertest.Address(servertest.Port(t))
	for endpoint, want := range map[string]string{
		refuser.URL: "signature was refused", "http://" + closed: "refused",
		"http://user:" + secret + "@" + closed: "BaseEndpoint", "http://" + closed + "/%zz" + secret: "BaseEndpoint",
	} {
		_, err := sqs.Open(t.Context(), accepting(configFor(endpoint)))
		check.Says(t, err, want)
		check.True(t, !strings.Contains(fmt.Sprintf("%+v", err), "s3cret"), "a credential is in %v", err)
	}
	check.Is(t, check.Err(sqs.Open(t.Context(), accepting(aws.Config{BaseEndpoint: &refuser.URL}))), actors.ErrInvalid)
}

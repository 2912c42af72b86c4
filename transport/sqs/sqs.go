// Package sqs carries messages on Amazon SQS and SNS. A topic is an SNS topic, and
// a queue is an SQS queue that is subscribed to it.
package sqs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/service/sns"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/smithy-go"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
)

// Config says how to reach the services. Both fields are needed.
type Config struct {
	// AWS is the SDK's own configuration, which Open does not change. All topics and queues are in its account and region.
	AWS aws.Config
	// AcceptLoss accepts that SQS deletes a message after 14 days, unless a node runs in time to save it.
	// No setting prevents that, so Open is refused without this. It skips no check of a queue's settings.
	AcceptLoss bool
}

// Open connects, and checks that the credentials work.
func Open(ctx context.Context, c Config, opts ...broker.Option) (*broker.Broker, error) {
	if !c.AcceptLoss {
		return nil, sentinel.Invalidf("sqs: SQS deletes a message after 14 days and does not say so, and only a running node can save it first; " +
			"keep a node running and set Config.AcceptLoss, or use a store or another broker")
	}
	config := c.AWS
	if config.Region == "" || config.Credentials == nil {
		return nil, sentinel.Invalidf("sqs: give a Config.AWS with a Region and Credentials")
	}
	if config.BaseEndpoint != nil { // the SDK's errors would quote it
		if u, err := url.Parse(*config.BaseEndpoint); err != nil || u.Host == "" || u.RawQuery != "" || strings.Contains(*config.BaseEndpoint, "@") {
			return nil, sentinel.Invalidf("sqs: give a BaseEndpoint such as https://host:port, with no user, password or query")
		}
	}
	d := newDriver(config)
	if err := d.ping(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("%w: sqs: %w", broker.ErrUnavailable, err), d.Close())
	}
	b, err := broker.New(d, broker.Profile{
		Name: "sqs", HeaderPrefix: "ce-", MaxSize: maxSize, MaxHeaders: maxAttributes - 1, RosterLease: rosterLease,
		Features: transport.Features{Order: true, CountsCrashes: true, MaxDelay: transport.AnyDelay},
	}, opts...)
	if err != nil {
		return nil, err
	}
	d.roster, d.letters, d.manual, d.reportDropped = b.RosterBox(), b.LetterBox(), b.ManualTopology(), b.ReportDropped
	b.Upkeep("renewing the dead letters", renewInterval, func(ctx context.Context) error { return d.renewLetters(ctx, d.letters) })
	b.Upkeep("saving the messages of queues that no node consumes", watchInterval, d.keepWatch(b.AckDeadline()))
	if !d.manual {
		b.Upkeep("removing the queues of nodes that have died", sweepInterval, d.sweep)
	}
	return b, nil
}

type driver struct {
	sqs     *awssqs.Client
	sns     *sns.Client
	pool    *http.Transport        // unless the user gave a client
	account atomic.Pointer[string] // how the ARN of each topic begins
	roster  string                 // the name of its box
	letters string                 // likewise
	manual  bool
	listed  atomic.Int64 // how many dead letters the last listing found
	used    usedQueues

	reportDropped func(ctx context.Context, q broker.Queue, what string) error

	mu     sync.Mutex
	urls   map[broker.Queue]string
	leased map[broker.Queue]struct{} // this node's Temporary queues
}

func newDriver(config aws.Config) *driver {
	d := &driver{urls: map[broker.Queue]string{}, leased: map[broker.Queue]struct{}{}}
	if config.HTTPClient == nil { // the SDK's own cannot be closed
		d.pool = awshttp.NewBuildableClient().GetTransport()
		d.pool.MaxIdleConnsPerHost = d.pool.MaxIdleConns
		config.HTTPClient = &http.Client{Transport: d.pool, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	}
	config.Retryer, config.RetryMaxAttempts = func() aws.Retryer { return aws.NopRetryer{} }, 0
	d.sqs = awssqs.NewFromConfig(config, func(o *awssqs.Options) { o.HTTPClient = plainBodies{o.HTTPClient} })
	d.sns = sns.NewFromConfig(config, func(o *sns.Options) { o.HTTPClient = plainBodies{o.HTTPClient} })
	return d
}

// plainBodies hides the WriteTo method of a request's body. The SDK closes the body as
// the response begins, and its WriteTo then fails. If net/http was yet to look for the
// body's end, it takes that for a failed write, and cuts the response short.
type plainBodies struct{ next aws.HTTPClient }

func (c plainBodies) Do(r *http.Request) (*http.Response, error) {
	if r.Body != nil && r.Body != http.NoBody {
		r.Body = struct{ io.ReadCloser }{r.Body}
	}
	return c.next.Do(r)
}

func (d *driver) ping(ctx context.Context) error {
	if _, err := d.sqs.ListQueues(ctx, &awssqs.ListQueuesInput{MaxResults: aws.Int32(1)}); err != nil {
		return classify(err)
	}
	return d.findAccount(ctx)
}

func (d *driver) Close() error {
	if d.pool != nil {
		d.pool.CloseIdleConnections()
	}
	return nil
}

// codeOf returns the code of a service's error. SQS has two for most, and this gives the newer.
func codeOf(err error) string {
	api, ok := errors.AsType[smithy.APIError](err)
	if !ok {
		return ""
	}
	switch code := strings.TrimPrefix(api.ErrorCode(), "AWS.SimpleQueueService."); code {
	case "NonExistentQueue":
		return "QueueDoesNotExist"
	case "QueueAlreadyExists":
		return "QueueNameExists"
	default:
		return strings.TrimSuffix(code, "Exception")
	}
}

// classify tells the errors that a repeat would not cure. Every error of the SDK goes through it.
func classify(err error) error {
	switch code := codeOf(err); code {
	case "QueueDoesNotExist", "NotFound":
		return broker.ErrNotFound
	case "SignatureDoesNotMatch", "InvalidSignature", "IncompleteSignature": // their text quotes the request, session token and all
		return fmt.Errorf("%s: the request's signature was refused; check the credentials and the clock", code)
	case "AccessDenied", "AuthorizationError", "InvalidParameter", "InvalidParameterValue", "ParameterValueInvalid",
		"InvalidMessageContents", "InvalidAttributeName", "InvalidAttributeValue":
		return sentinel.Invalidf("%w", err)
	}
	return err
}

func unlessMissing(err error) error {
	if errors.Is(err, broker.ErrNotFound) {
		return nil
	}
	return err
}

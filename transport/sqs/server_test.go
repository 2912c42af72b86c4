//go:build unix

package sqs_test

import (
	"context"
	_ "embed"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/sns"
	snstypes "github.com/aws/aws-sdk-go-v2/service/sns/types"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/sqs"
	"github.com/mailroom/mailroom/transport/transporttest"
)

const (
	secret       = "s3cret-key"
	sessionToken = "s3cret-token"
	account      = ":us-east-1:123456789012:"
)

//go:embed testdata/sitecustomize.py
var corrections []byte

func configFor(endpoint string) aws.Config {
	return aws.Config{Region: "us-east-1", BaseEndpoint: &endpoint, Credentials: credentials.NewStaticCredentialsProvider("dummy", secret, sessionToken)}
}

type server struct {
	config aws.Config
	sqs    *awssqs.Client
	sns    *sns.Client
}

func start(t *testing.T) *server {
	port, dir := servertest.Port(t), t.TempDir()
	check.OK(t, os.WriteFile(filepath.Join(dir, "sitecustomize.py"), corrections, 0o600))
	servertest.Start(t, port, []string{"AWS_EC2_METADATA_DISABLED=true", "PYTHONPATH=" + dir},
		servertest.Find(t, "moto_server"), "-H", "127.0.0.1", "-p", strconv.Itoa(port))
	s := newServer(t, "http://"+servertest.Address(port))
	check.OK(t, check.Must(sqs.Open(t.Context(), accepting(s.config))).Close()) // moto loads a service at its first call
	return s
}

func accepting(config aws.Config) sqs.Config { return sqs.Config{AWS: config, AcceptLoss: true} }

func newServer(t *testing.T, endpoint string) *server {
	plain, pool := configFor(endpoint), &http.Transport{MaxIdleConnsPerHost: 50}
	t.Cleanup(pool.CloseIdleConnections)
	plain.HTTPClient = sqs.PlainBodies(&http.Client{Transport: pool})
	return &server{configFor(endpoint), awssqs.NewFromConfig(plain), sns.NewFromConfig(plain)}
}

func (s *server) subject() transporttest.Subject {
	return transporttest.Subject{
		AckDeadline: 6 * time.Second, // a renewal must be answered within it, on a busy machine too
		Connect: func(t *testing.T, _ string, opts ...broker.Option) transporttest.Link {
			return s.connect(t, new(servertest.Wire), opts)
		},
		Plain: &transporttest.Plain{HeaderPrefix: "ce-", Publish: s.publish, Subscribe: s.subscribe},
	}
}

func (s *server) connect(t *testing.T, wire *servertest.Wire, opts []broker.Option) transporttest.Link {
	config, pool := s.config, &http.Transport{DialContext: wire.DialContext}
	t.Cleanup(pool.CloseIdleConnections)
	config.HTTPClient = &http.Client{Transport: pool}
	bus, err := sqs.Open(t.Context(), accepting(config), opts...)
	check.OK(t, err)
	return transporttest.Link{Carrier: bus, Crash: wire.Cut}
}

func (s *server) publish(t *testing.T, topic string, r broker.Record) {
	attributes := map[string]snstypes.MessageAttributeValue{}
	for name, value := range r.Headers {
		attributes[name] = snstypes.MessageAttributeValue{DataType: aws.String("String"), StringValue: &value}
	}
	if r.ContentType != "" {
		attributes["content-type"] = snstypes.MessageAttributeValue{DataType: aws.String("String"), StringValue: &r.ContentType}
	}
	check.OK(t, check.Err(s.sns.Publish(t.Context(), &sns.PublishInput{
		TopicArn: aws.String("arn:aws:sns" + account + topic), Message: aws.String(string(r.Body)), MessageAttributes: attributes,
	})))
}

func (s *server) subscribe(t *testing.T, topic string) func() broker.Record {
	name := topic + "-plain"
	url := check.Must(s.sqs.CreateQueue(t.Context(), &awssqs.CreateQueueInput{QueueName: &name})).QueueUrl
	check.Must(s.sns.Subscribe(t.Context(), &sns.SubscribeInput{
		TopicArn: aws.String("arn:aws:sns" + account + topic), Protocol: aws.String("sqs"), Endpoint: aws.String("arn:aws:sqs" + account + name),
		Attributes: map[string]string{"RawMessageDelivery": "true"},
	}))
	return func() broker.Record {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		for {
			out, err := s.sqs.ReceiveMessage(ctx, &awssqs.ReceiveMessageInput{QueueUrl: url, WaitTimeSeconds: 20, VisibilityTimeout: 600, MessageAttributeNames: []string{"All"}})
			if check.OK(t, err); len(out.Messages) > 0 {
				headers := map[string]string{}
				for name, value := range out.Messages[0].MessageAttributes {
					headers[name] = *value.StringValue
				}
				return broker.Record{Headers: headers, ContentType: headers["content-type"], Body: []byte(*out.Messages[0].Body)}
			}
		}
	}
}

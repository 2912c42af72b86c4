// Package eventhubs carries messages on Azure Event Hubs, through its Kafka endpoint.
// A topic is an event hub, and a queue is a Kafka consumer group.
package eventhubs

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/hex"
	"errors"
	"net"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"github.com/mailroom/mailroom/internal/names"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/kafkadriver"
)

// Config says how to connect, and how to make an event hub. One that exists is left as it is.
type Config struct {
	// ConnectionString is the namespace's, with a shared access key and no EntityPath.
	ConnectionString string
	// TLS, if set, replaces the system's defaults.
	TLS *tls.Config
	// Dial, if set, makes the connections that TLS runs over.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)

	// Partitions is the most nodes that can share a queue's work. The default is 4.
	Partitions int32
	// Retention is how long an event hub keeps a message, handled or not. It must be
	// set, since what is unhandled by then is lost. The Standard tier takes up to 7 days,
	// and Premium and Dedicated take 90.
	Retention time.Duration
	// AcceptLoss names event hubs that are used whatever their settings. Any other is
	// refused if it might drop dead letters, or would drop a queue's messages before Retention.
	AcceptLoss []string
}

// maxRequest is the size above which the service closes the connection.
const maxRequest = 1_046_528

// Open connects. Each queue that is consumed takes one more client.
func Open(ctx context.Context, c Config, opts ...broker.Option) (*broker.Broker, error) {
	c.ConnectionString = strings.TrimSpace(c.ConnectionString)
	address, err := addressOf(c.ConnectionString)
	switch {
	case err != nil:
		return nil, sentinel.Invalidf("eventhubs: the ConnectionString %w", err)
	case c.Partitions < 0:
		return nil, sentinel.Invalidf("eventhubs: Partitions cannot be negative")
	case c.Retention < time.Hour:
		return nil, sentinel.Invalidf("eventhubs: set Config.Retention to an hour or more. An event hub deletes a message after that long, handled or not, " +
			"so it must outlast any backlog or outage of a consumer; the Standard tier takes up to 7 days, and Premium and Dedicated take 90")
	}
	return kafkadriver.Open(ctx, kafkadriver.Service{
		Name: "eventhubs", Spell: spell,
		Options: []kgo.Opt{
			kgo.SeedBrokers(address), kgo.Dialer(c.dial), kgo.SASL(plain.Auth{User: "$ConnectionString", Pass: c.ConnectionString}.AsMechanism()),
			kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.BrokerMaxWriteBytes(maxRequest - 1),
			kgo.MetadataMaxAge(3 * time.Minute), kgo.ProduceRequestTimeout(30 * time.Second), kgo.RequestTimeoutOverhead(30 * time.Second),
		},
		Partitions: cmp.Or(c.Partitions, 4), Replicas: 1, Configs: c.configs, // the service replicates by itself
		AcceptLoss: c.AcceptLoss, ToDescribe: "give the key the Manage right", Header: fromAMQP,
		MaxSize: 1_000_000, MaxLetter: maxRequest - kafkadriver.Framing,
		MaxSession: 5 * time.Minute, CommitEvery: time.Second, // it throttles at four a second
	}, opts...)
}

// addressOf returns the Kafka endpoint. Its errors quote nothing, since any part may be the key.
func addressOf(connectionString string) (string, error) {
	fields := map[string]string{}
	for field := range strings.SplitSeq(connectionString, ";") {
		name, value, _ := strings.Cut(field, "=")
		fields[strings.ToLower(strings.TrimSpace(name))] = strings.TrimSpace(value)
	}
	endpoint, err := url.Parse(fields["endpoint"])
	switch {
	case err != nil || endpoint.Scheme != "sb" || endpoint.Hostname() == "" || endpoint.User != nil:
		return "", errors.New("needs Endpoint=sb://NAMESPACE.servicebus.windows.net/")
	case fields["entitypath"] != "":
		return "", errors.New("has an EntityPath; give the namespace's, since dead letters, replies and each topic have their own event hubs")
	case fields["sharedaccesskeyname"] == "" || fields["sharedaccesskey"] == "":
		return "", errors.New("needs a SharedAccessKeyName and a SharedAccessKey; the Kafka endpoint takes no SharedAccessSignature")
	}
	return net.JoinHostPort(endpoint.Hostname(), cmp.Or(endpoint.Port(), "9093")), nil
}

func (c Config) dial(ctx context.Context, network, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	dial, config := c.Dial, cmp.Or(c.TLS, new(tls.Config)).Clone()
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(address)
	}
	raw, err := dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	conn := tls.Client(raw, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		_ = raw.Close()
		return nil, err
	}
	return conn, nil
}

// spell keeps apart names that differ only in case, which Azure does not.
func spell(parts ...string) string {
	name := names.Rule{Extra: "._", Max: 230}.Join(parts...)
	if lower := strings.ToLower(name); lower != name {
		sum := sha256.Sum256([]byte(name))
		return lower + "---" + hex.EncodeToString(sum[:6])
	}
	return name
}

func (c Config) configs(use kafkadriver.Use, _ int16) map[string]string {
	switch use {
	case kafkadriver.Letters, kafkadriver.Roster:
		return map[string]string{"cleanup.policy": "compact"}
	case kafkadriver.Replies:
		c.Retention = 24 * time.Hour
	}
	return map[string]string{"retention.ms": strconv.FormatInt(c.Retention.Milliseconds(), 10)}
}

// Package servicebus carries messages on Azure Service Bus, in its Standard or Premium
// tier. A topic is a topic, a queue is one of its subscriptions, and a key is a session.
package servicebus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/clock"
)

// Config says how to reach a namespace. Give a ConnectionString, or a Namespace and a Credential.
type Config struct {
	ConnectionString string // of the namespace, not of one entity

	Namespace  string // such as "shop.servicebus.windows.net"
	Credential azcore.TokenCredential

	Client azservicebus.ClientOptions // for messages; its RetryOptions are not used
	Admin  admin.ClientOptions        // for topics and queues; by default it makes one try
}

// Open checks that the namespace answers. Sends share one connection, and each queue
// that is consumed takes another.
func Open(ctx context.Context, config Config, opts ...broker.Option) (*broker.Broker, error) {
	config.Client.RetryOptions = azservicebus.RetryOptions{MaxRetries: -1}
	config.Admin.Retry.MaxRetries = cmp.Or(config.Admin.Retry.MaxRetries, -1)
	m, err := config.manager()
	if err != nil {
		return nil, err
	}
	return open(ctx, m, config.client, opts...)
}

var validHost = regexp.MustCompile(`^[A-Za-z0-9.-]+(:[0-9]+)?$`)

// manager quotes nothing of the Config in its errors, since any field may hold a key by mistake.
func (c *Config) manager() (manager, error) {
	switch {
	case c.ConnectionString != "" && c.Namespace == "" && c.Credential == nil:
		m, err := admin.NewClientFromConnectionString(c.ConnectionString, &c.Admin)
		if err != nil {
			return nil, sentinel.Invalidf("servicebus: the ConnectionString is malformed; give Endpoint=sb://HOST/;SharedAccessKeyName=NAME;SharedAccessKey=KEY")
		}
		return sdkManager{m}, nil
	case c.ConnectionString != "" || c.Namespace == "" || c.Credential == nil:
		return nil, sentinel.Invalidf("servicebus: give a ConnectionString, or else a Namespace and a Credential")
	case !validHost.MatchString(c.Namespace):
		return nil, sentinel.Invalidf("servicebus: give a host as the Namespace, such as shop.servicebus.windows.net")
	}
	m, err := admin.NewClient(c.Namespace, c.Credential, &c.Admin)
	return sdkManager{m}, err
}

func (c *Config) client() (client, error) {
	if c.ConnectionString != "" {
		made, err := azservicebus.NewClientFromConnectionString(c.ConnectionString, &c.Client)
		return sdkClient{made}, err
	}
	made, err := azservicebus.NewClient(c.Namespace, c.Credential, &c.Client)
	return sdkClient{made}, err
}

// The service's limits on the duration of a lock.
const (
	minLock = 5 * time.Second
	maxLock = 5 * time.Minute
)

type driver struct {
	manager   manager
	newClient func() (client, error)
	lock      time.Duration // of the queues that it makes
	outlets   outlets
	index     letterIndex
	roster    rosterCopy
	clock     clock.Clock
}

func open(ctx context.Context, m manager, newClient func() (client, error), opts ...broker.Option) (*broker.Broker, error) {
	namespace, refusal := m.GetNamespaceProperties(ctx, nil)
	maxSize := 256 << 10
	switch {
	case refusal != nil && !isDenied(refusal):
		return nil, fmt.Errorf("%w: servicebus: %w", broker.ErrUnavailable, classify(refusal))
	case namespace.SKU == "Basic":
		return nil, sentinel.Invalidf("servicebus: the Basic tier has no topics; use Standard or Premium")
	case namespace.SKU == "Premium":
		maxSize = 1 << 20
	}
	d := &driver{manager: m, newClient: newClient}
	b, err := broker.New(d, broker.Profile{
		Name: "servicebus", HeaderPrefix: "cloudEvents_", MaxSize: maxSize, MinDeadline: minLock, Reserved: isReserved, RosterLease: rosterLease,
		Features: transport.Features{Order: true, CountsCrashes: true, MaxDelay: transport.AnyDelay, DelayKeyed: true},
	}, opts...)
	if err != nil {
		return nil, err
	} else if refusal != nil && !b.ManualTopology() {
		return nil, errors.Join(fmt.Errorf("servicebus: %w; making topics needs the Manage right, which ManualTopology does without", classify(refusal)), b.Close())
	}
	d.lock = min(b.AckDeadline(), maxLock)
	d.followClock(ctx, b)
	return b, nil
}

func (d *driver) Close() error { return d.outlets.close() }

// shut closes something whose user's context may have ended.
func shut(c interface{ Close(context.Context) error }) error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	return c.Close(ctx)
}

package servicebus

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"math"
	"net/http"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"

	"github.com/mailroom/mailroom/internal/names"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// entity is what can be received from: a topic's subscription, or a queue.
type entity struct{ name, subscription string }

func (e entity) isQueue() bool { return e.subscription == "" }

// entityOf makes a Sole queue and its topic one Service Bus queue. A topic would drop
// what came before its subscription was made. A q with no Name is a letter box.
func entityOf(q broker.Queue) entity {
	if q.Sole || q.Name == "" {
		return entity{name: nameOf(q.Topic)}
	}
	return entity{nameOf(q.Topic), spell(q.Name, 50)}
}

// nameOf leaves room for a subscription in a path of 260 characters.
func nameOf(topic string) string { return spell(topic, 160) }

// spell adds a hash to a name that has capitals, since the service ignores case.
func spell(name string, limit int) string {
	rule, lower := names.Rule{Extra: "._", Max: limit}, strings.ToLower(name)
	if lower == name {
		return rule.Join(name)
	}
	sum := sha256.Sum256([]byte(name))
	return rule.Join(lower, hex.EncodeToString(sum[:6]))
}

func valueOf[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}

func iso(d time.Duration) *string { return new(fmt.Sprintf("PT%dS", d/time.Second)) }

// ensure makes something unless it is found. Another node may be making it too, and
// until that is done it can be neither found nor made.
func ensure(ctx context.Context, find func() (bool, error), create func() error) error {
	for tries := 1; ; tries++ {
		if found, err := find(); found || err != nil {
			return classify(err)
		}
		if err := create(); !hasStatus(err, http.StatusConflict) || tries == maxTries {
			return classify(err)
		}
		if err := pause(ctx, tries); err != nil {
			return err
		}
	}
}

// maxTries limits the looks for a change that the service is making, to about ten seconds.
const maxTries = 15

func pause(ctx context.Context, tries int) error {
	return wait.For(ctx, time.Duration(tries)*100*time.Millisecond)
}

func (d *driver) Declare(ctx context.Context, q broker.Queue) error {
	if q.Sole {
		return d.declareQueue(ctx, q)
	}
	name := nameOf(q.Topic)
	err := ensure(ctx, func() (bool, error) {
		return d.findTopic(ctx, name)
	}, func() error {
		_, err := d.manager.CreateTopic(ctx, name, &admin.CreateTopicOptions{Properties: &admin.TopicProperties{SupportOrdering: new(true)}})
		return err
	})
	if err != nil || q.Name == "" {
		return err
	}
	return d.declareSubscription(ctx, q)
}

// A message that has had its deliveries goes to the service's own dead-letter queue,
// and its key goes on without it.
const (
	anyDeliveries   int32 = math.MaxInt32
	leastDeliveries int32 = 100
)

func expiryOf(q broker.Queue) *string {
	if q.Temporary {
		return iso(broker.Expiry)
	}
	return nil
}

func (d *driver) declareSubscription(ctx context.Context, q broker.Queue) error {
	e := entityOf(q)
	return ensure(ctx, func() (bool, error) {
		found, err := d.inspect(ctx, q)
		return found != nil, err
	}, func() error {
		_, err := d.manager.CreateSubscription(ctx, e.name, e.subscription, &admin.CreateSubscriptionOptions{Properties: &admin.SubscriptionProperties{
			RequiresSession: &q.Ordered, MaxDeliveryCount: new(anyDeliveries), LockDuration: iso(d.lock), AutoDeleteOnIdle: expiryOf(q),
		}})
		return err
	})
}

// declareQueue takes a q with no Name for one that is never consumed.
func (d *driver) declareQueue(ctx context.Context, q broker.Queue) error {
	name := nameOf(q.Topic)
	return ensure(ctx, func() (bool, error) {
		found, err := d.inspect(ctx, q)
		return found != nil, err
	}, func() error {
		_, err := d.manager.CreateQueue(ctx, name, &admin.CreateQueueOptions{Properties: &admin.QueueProperties{
			RequiresSession: &q.Ordered, MaxDeliveryCount: new(anyDeliveries), LockDuration: iso(d.lock), AutoDeleteOnIdle: expiryOf(q),
		}})
		return err
	})
}

func (d *driver) Remove(ctx context.Context, q broker.Queue) (err error) {
	if e := entityOf(q); e.isQueue() {
		_, err = d.manager.DeleteQueue(ctx, e.name, nil)
	} else {
		_, err = d.manager.DeleteSubscription(ctx, e.name, e.subscription, nil)
	}
	if isNotFound(err) {
		return nil
	}
	return classify(err)
}

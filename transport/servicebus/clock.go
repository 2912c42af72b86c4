package servicebus

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"

	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/clock"
)

// readingLimit ends a reading of the service's clock.
const readingLimit = 5 * time.Second

// followClock reads the service's clock, and keeps d.clock in step with it.
func (d *driver) followClock(ctx context.Context, b *broker.Broker) {
	_ = d.clock.Read(ctx, d.manager.serviceTime) // the upkeep tries again, and logs a failure
	b.Upkeep("reading the service's clock", clock.Interval, func(ctx context.Context) error { return d.clock.Set(ctx, d.manager.serviceTime) })
}

// sendingTime is what a delay counts from. A server may reuse a Date for a second, so this
// machine's clock is believed if it is ahead by less: a delay may be late, and should not be early.
func (d *driver) sendingTime() time.Time {
	now, _ := d.clock.Now()
	if behind := time.Since(now); behind > 0 && behind <= time.Second {
		return now.Add(behind)
	}
	return now
}

type sdkManager struct{ *admin.Client }

// serviceTime returns the Date of an answer. A refusal has one too, so it needs no right.
func (m sdkManager) serviceTime(ctx context.Context) (time.Time, error) {
	ctx, cancel := context.WithTimeout(ctx, readingLimit)
	defer cancel()
	var response *http.Response
	_, err := m.GetNamespaceProperties(policy.WithCaptureResponse(ctx, &response), nil)
	if response != nil {
		if date, err := http.ParseTime(response.Header.Get("Date")); err == nil {
			return date, nil
		}
	}
	return time.Time{}, cmp.Or(classify(err), errors.New("the service's answer has no Date"))
}

package rabbitmq

import (
	"context"
	"time"

	"github.com/mailroom/mailroom/transport/broker"
)

// Profile lets a test see the features with no server.
var Profile = Config.profile

// OpenSkewed is Open on a machine whose clock is ahead by so much.
func OpenSkewed(ctx context.Context, config Config, skew time.Duration, opts ...broker.Option) (*broker.Broker, error) {
	d := newDriver(config)
	d.clock.Skew = skew
	return d.open(ctx, opts)
}

// NewDriver lets a test be the Broker.
func NewDriver(config Config) broker.Driver { return newDriver(config) }

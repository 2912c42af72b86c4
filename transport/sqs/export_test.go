package sqs

import (
	"context"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/mailroom/mailroom/transport/broker"
)

const MaxSize = maxSize

func NewDriver(config aws.Config) broker.Driver {
	d := newDriver(config)
	d.roster = "mailroom.roster"
	d.letters, d.reportDropped = "mailroom.dead", func(context.Context, broker.Queue, string) error { return nil }
	return d
}

// KeepWatch does one round of what Open has a driver do every few minutes.
func KeepWatch(ctx context.Context, d broker.Driver) error { return d.(*driver).keepWatch(0)(ctx) }

// WithRoster gives a driver a roster of its own.
func WithRoster(d broker.Driver, box string) broker.Driver {
	d.(*driver).roster = box
	return d
}

func PlainBodies(next aws.HTTPClient) aws.HTTPClient { return plainBodies{next} }

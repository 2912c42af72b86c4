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

func PlainBodies(next aws.HTTPClient) aws.HTTPClient { return plainBodies{next} }

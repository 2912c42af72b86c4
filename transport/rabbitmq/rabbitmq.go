// Package rabbitmq carries messages on RabbitMQ 4, over AMQP 0-9-1. A topic is a
// fanout exchange, a queue is a quorum queue, and every send is confirmed.
package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/internal/clock"
)

// Config says how to reach the server.
type Config struct {
	// URL is such as "amqps://user:password@host/vhost".
	URL string
	// Client is the client's own options, which Open does not change. Its Recovery is
	// not used. A Dial takes no context, so it needs a time limit of its own.
	Client amqp.Config
	// MaxSize is the server's max_message_size. The default is the server's, 16 MiB.
	MaxSize int
}

// Open connects to the server. It uses up to three connections, and one more while
// it lists or deletes dead letters.
func Open(ctx context.Context, config Config, opts ...broker.Option) (*broker.Broker, error) {
	if err := config.check(); err != nil {
		return nil, sentinel.Invalidf("rabbitmq: %w", err)
	}
	return newDriver(config).open(ctx, opts)
}

func (d *driver) open(ctx context.Context, opts []broker.Option) (*broker.Broker, error) {
	if _, err := d.declaring.connect(ctx, 0); err != nil {
		return nil, fmt.Errorf("%w: rabbitmq: %w", broker.ErrUnavailable, err)
	}
	b, err := broker.New(d, d.config.profile(), opts...)
	if err == nil {
		d.followClock(ctx, b)
	}
	return b, err
}

// check quotes nothing of the URL, as the client's errors would.
func (c Config) check() error {
	_, rest, _ := strings.Cut(c.URL, "://")
	end := strings.IndexAny(rest+"/", "/?#")
	host := rest[strings.LastIndex(rest[:end], "@")+1 : end]
	// After a password with a bare '/', the client would take part of it for the address.
	if _, err := amqp.ParseURI(c.URL); err != nil || host == "" || strings.Contains(rest[end:], "@") {
		return errors.New("give a URL such as amqp://user:password@host:5672/vhost, with each part percent-encoded")
	} else if c.MaxSize < 0 {
		return fmt.Errorf("MaxSize is %d; give the server's max_message_size", c.MaxSize)
	}
	return nil
}

func (c Config) profile() broker.Profile {
	return broker.Profile{
		Name: "rabbitmq", HeaderPrefix: prefix, MaxSize: cmp.Or(c.MaxSize, 16<<20), Reserved: isReserved,
		Features: transport.Features{Order: true, Entities: true, CountsCrashes: true, MaxDelay: maxDelay, DelayKeyed: true},
	}
}

// driver keeps its connections apart. The server stops reading one that publishes
// while it is short of memory or disk, which only acknowledgements can cure, and it
// closes one for some failures of a declaration.
type driver struct {
	config                        Config
	declaring, sending, consuming *link
	deleting                      deleting
	roster                        mirror
	clock                         clock.Clock
}

func newDriver(config Config) *driver {
	return &driver{
		config: config, declaring: newLink(config), sending: newLink(config), consuming: newLink(config),
		deleting: deleting{turn: wait.NewTurn()}, roster: mirror{turn: wait.NewTurn()},
	}
}

func (d *driver) Close() error {
	d.deleting.close()
	for _, l := range []*link{d.consuming, d.sending, d.declaring} {
		l.close()
	}
	return nil
}

// codeOf returns the code with which the server refused something, or 0.
func codeOf(err error) int {
	if refusal, ok := errors.AsType[*amqp.Error](err); ok && refusal.Server {
		return refusal.Code
	}
	return 0
}

// classify tells the errors of a channel that a repeat would not cure.
func classify(err error) error {
	switch code := codeOf(err); {
	case code == amqp.NotFound && strings.Contains(err.Error(), "NOT_FOUND - no "): // and not a queue that is down
		return fmt.Errorf("%w: %w", broker.ErrNotFound, err)
	case code == amqp.PreconditionFailed && strings.Contains(err.Error(), "- message size"):
		return fmt.Errorf("%w: %w; set Config.MaxSize", sentinel.ErrTooLarge, err)
	case code == amqp.PreconditionFailed && strings.Contains(err.Error(), "- inequivalent arg"):
		return sentinel.Invalidf("it exists with other settings, which RabbitMQ cannot change; let it empty and delete it once, or use another name: %w", err)
	case code == amqp.PreconditionFailed || code == amqp.AccessRefused:
		return sentinel.Invalidf("%w", err)
	}
	return err
}

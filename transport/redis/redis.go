// Package redis carries messages on Redis Streams, 7.0 or later. A topic is a
// stream, and a queue is one of its consumer groups.
package redis

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/google/uuid"
	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/internal/names"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/broker"
)

// The fields of an entry that are not headers.
const (
	bodyField        = "data"
	contentTypeField = "content-type"
)

// Open connects with the client's own options, which it does not change. Sends have
// a second pool, and each queue that is consumed takes one more connection.
//
// A send is confirmed once it is on the server's disk and its replicas have it. Open
// refuses a server that would lose messages all the same: one that does not sync each
// write to an append-only file, evicts keys when it is full, or goes on without one of
// its replicas. It also refuses one whose settings it may not read.
func Open(ctx context.Context, options *goredis.UniversalOptions, opts ...broker.Option) (*broker.Broker, error) {
	return open(ctx, options, false, opts)
}

// OpenAcceptingLoss is [Open] for any settings of persistence, eviction and replication, and
// its sends wait for no disk or replica. Use it for messages that may be lost, or for a
// managed server that keeps its data safe in another way.
func OpenAcceptingLoss(ctx context.Context, options *goredis.UniversalOptions, opts ...broker.Option) (*broker.Broker, error) {
	return open(ctx, options, true, opts)
}

func open(ctx context.Context, options *goredis.UniversalOptions, acceptLoss bool, opts []broker.Option) (*broker.Broker, error) {
	if options == nil || len(options.Addrs) == 0 {
		return nil, sentinel.Invalidf("redis: give options with Addrs")
	}
	d := &driver{options: *options}
	// The Broker repeats what fails, and must know that a send's outcome is in doubt.
	d.options.MaxRetries, d.options.ContextTimeoutEnabled, d.options.DialerRetries = -1, true, 1
	// A replica may be behind.
	d.options.ReadOnly, d.options.RouteByLatency, d.options.RouteRandomly = false, false, false
	d.client = goredis.NewUniversalClient(&d.options)
	d.writer = writer{options: &d.options, client: goredis.NewUniversalClient(&d.options), acceptLoss: acceptLoss}
	d.mover = newMover(d.client)
	if err := d.client.Ping(ctx).Err(); err != nil {
		return nil, errors.Join(fmt.Errorf("%w: redis: %w", broker.ErrUnavailable, err), d.Close())
	}
	if err := d.checkServers(ctx); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return broker.New(d, broker.Profile{
		Name: "redis", HeaderPrefix: "ce_", MaxSize: 512 << 20, Reserved: func(name string) bool { return name == bodyField },
		Features: transport.Features{Order: true, Entities: true, CountsCrashes: true, MaxDelay: transport.AnyDelay, DelayKeyed: true},
	}, opts...)
}

type driver struct {
	options goredis.UniversalOptions
	client  goredis.UniversalClient
	writer  writer
	mover   *mover
	sends   atomic.Uint64
}

func (d *driver) Close() error {
	d.mover.stop()
	defer d.mover.task.Wait()
	return errors.Join(d.client.Close(), d.writer.client.Close())
}

// perScript limits the IDs or serials of one call, since the server does nothing else during a script.
const perScript = 500

// keyOf leaves out braces, so that a stream's other keys can name it as their hash tag.
func keyOf(topic string) string { return names.Rule{Extra: "._:/", Max: 500}.Join(topic) }

// tagOf returns how the keys begin that must be in a stream's slot.
func tagOf(stream string) string { return "{" + stream + "}:" }

// keysOf returns the keys that the scripts take; see scripts.go.
func keysOf(q broker.Queue) []string {
	stream := keyOf(q.Topic)
	tag := tagOf(stream)
	return []string{stream, tag + "due", tag + "temporary", tag + "owner:" + q.Name}
}

// classify tells the errors that a repeat would not cure.
func classify(err error) error {
	has := func(prefixes ...string) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return goredis.HasErrorPrefix(err, prefix) })
	}
	switch {
	case errors.Is(err, goredis.Nil) || has("NOGROUP"):
		return broker.ErrNotFound
	case has("WRONGTYPE", "NOPERM"):
		return sentinel.Invalidf("%w", err)
	}
	return err
}

func (d *driver) Declare(ctx context.Context, q broker.Queue) error {
	reply, err := d.writer.write(ctx, keyOf(q.Topic), script(ctx, declareScript, keysOf(q), q.Name, expiryOf(q), q.Sole))
	if hasDelayed, ok := reply.(*goredis.Cmd); ok && hasDelayed.Val() == int64(1) {
		d.mover.watch(q.Topic, 0)
	}
	return err
}

func expiryOf(q broker.Queue) int64 {
	if q.Temporary {
		return broker.Expiry.Milliseconds()
	}
	return 0
}

func (d *driver) Remove(ctx context.Context, q broker.Queue) error {
	return classify(removeScript.Run(ctx, d.client, keysOf(q), q.Name, q.Sole).Err())
}

func fieldsOf(r broker.Record) []any {
	fields := make([]any, 0, 2*len(r.Headers)+4)
	for name, value := range r.Headers {
		fields = append(fields, name, value)
	}
	if r.ContentType != "" {
		fields = append(fields, contentTypeField, r.ContentType)
	}
	return append(fields, bodyField, r.Body)
}

// recordOf reads an entry's fields, which are names and values in turn.
func recordOf(fields any) broker.Record {
	list, _ := fields.([]any)
	r := broker.Record{Headers: make(map[string]string, len(list)/2)}
	for pair := range slices.Chunk(list, 2) {
		name, _ := pair[0].(string)
		value, _ := pair[1].(string)
		switch name {
		case bodyField:
			r.Body = []byte(value)
		case contentTypeField:
			r.ContentType = value
		default:
			r.Headers[name] = value
		}
	}
	return r
}

// trimEvery is how often a sender trims, for a stream that nobody consumes.
const trimEvery = 1009

func (d *driver) Send(ctx context.Context, m broker.Outgoing) error {
	if d.sends.Add(1)%trimEvery == 0 {
		_ = trimScript.Run(ctx, d.client, keysOf(m.To), "").Err() // the send will show what is wrong
	}
	stream, fields := keyOf(m.To.Topic), fieldsOf(m.Record)
	add := command(func(c goredis.Cmdable) goredis.Cmder {
		return c.XAdd(ctx, &goredis.XAddArgs{Stream: stream, NoMkStream: true, Values: fields})
	})
	if m.Delay > 0 {
		defer d.mover.watch(m.To.Topic, m.Delay)
		wait := m.Delay.Milliseconds() + 1
		add = script(ctx, delayScript, keysOf(m.To), append([]any{wait, uuid.Must(uuid.NewV7()).String()}, fields...)...)
	}
	_, err := d.writer.write(ctx, stream, add)
	return err
}

package redis

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// look is how often an idle consumer looks for entries that are due, or left by another.
const look = 250 * time.Millisecond

type session struct {
	broker.Consumption
	client goredis.UniversalClient
	writer *writer
	waiter goredis.UniversalClient // so that its waits take none of the client's pool
	queue  broker.Queue
	keys   []string
	name   string

	owns      atomic.Bool // its ordered group
	reclaimAt time.Time
	batch     int64 // the number of the last one that arrived; see fetchScript
}

// token is an entry's ID, as one delivery of it.
type token struct {
	id             string
	millis, serial uint64 // the ID's two parts
}

func byID(a, b *token) int {
	return cmp.Or(cmp.Compare(a.millis, b.millis), cmp.Compare(a.serial, b.serial))
}

// batchExpiry is how long the record of a dead consumer's last batch stays.
func (s *session) batchExpiry() int64 { return max(broker.Expiry, 2*s.Deadline).Milliseconds() }

func (d *driver) Consume(ctx context.Context, q broker.Queue, c broker.Consumption) (broker.Session, error) {
	s := &session{Consumption: c, client: d.client, writer: &d.writer, queue: q, keys: keysOf(q), name: c.Node + "-" + uuid.NewString()}
	s.keys = append(s.keys, tagOf(s.keys[0])+"batch:"+s.name)
	if err := s.Keep(ctx, nil); err != nil {
		return nil, err
	}
	options := d.options
	options.PoolSize, options.MinIdleConns = 1, 0
	s.waiter = goredis.NewUniversalClient(&options)
	return s, nil
}

func (s *session) Receive(ctx context.Context, limit int) ([]broker.Delivery, error) {
	reclaim := time.Now().After(s.reclaimAt)
	reply, err := fetchScript.Run(ctx, s.client, s.keys,
		s.queue.Name, s.name, limit, reclaim, s.queue.Ordered, s.Deadline.Milliseconds(), s.owns.Load(), s.batch, s.batchExpiry()).Slice()
	if err != nil {
		return nil, classify(err)
	}
	now, _ := reply[0].(int64)
	last, _ := reply[1].(string)
	s.batch, _ = reply[3].(int64)
	entries, _ := reply[4].([]any)
	if reclaim && reply[2] == int64(0) {
		s.reclaimAt = time.Now().Add(look)
	}
	s.owns.Store(s.queue.Ordered && last != "")
	deliveries := make([]broker.Delivery, len(entries))
	for i, entry := range entries {
		parts, _ := entry.([]any)
		deliveries[i] = s.deliveryOf(parts, now)
	}
	if len(entries) > 0 {
		return deliveries, nil
	}
	return nil, s.wait(ctx, last)
}

func (s *session) deliveryOf(entry []any, now int64) broker.Delivery {
	id, _ := entry[0].(string)
	count, _ := entry[2].(int64)
	t := &token{id: id}
	millis, serial, _ := strings.Cut(id, "-")
	t.millis, _ = strconv.ParseUint(millis, 10, 64)
	t.serial, _ = strconv.ParseUint(serial, 10, 64)
	age := max(time.Duration(now-int64(t.millis))*time.Millisecond, 1) // 0 would say that it is not known
	return broker.Delivery{Record: recordOf(entry[1]), Token: t, ID: s.keys[0] + "-" + id, Count: int(count), Age: age}
}

// wait returns when there is an entry after last, or it is time to look again.
func (s *session) wait(ctx context.Context, last string) error {
	if last == "" {
		_ = wait.For(ctx, look) // the caller sees if ctx has ended
		return nil
	}
	defer context.AfterFunc(ctx, func() { _ = s.waiter.Close() })() // nothing else ends a wait for a silent server
	err := s.waiter.XRead(ctx, &goredis.XReadArgs{Streams: []string{s.keys[0], last}, Count: 1, Block: look}).Err()
	if errors.Is(err, goredis.Nil) {
		return nil
	}
	return err
}

func tokenOf(t any) *token { return t.(*token) } //nolint:forcetypeassert // see deliveryOf

func (s *session) Ack(ctx context.Context, tokens []any) error {
	ids := make([]string, len(tokens))
	for i, t := range tokens {
		ids[i] = tokenOf(t).id
	}
	return s.client.XAck(ctx, s.keys[0], s.queue.Name, ids...).Err()
}

func (s *session) Keep(ctx context.Context, tokens []any) error {
	held := make([]*token, len(tokens))
	for i, t := range tokens {
		held[i] = tokenOf(t)
	}
	slices.SortFunc(held, byID)
	for first := true; first || len(held) > 0; first = false { // with none held, it still renews the lease
		count := min(len(held), perScript)
		if err := s.renew(ctx, held[:count]); err != nil {
			return err
		}
		held = held[count:]
	}
	return classify(trimScript.Run(ctx, s.client, s.keys, s.queue.Name).Err())
}

// Assure renews the group's owner key, on the replicas too, since one that is promoted goes by the expiry that it has.
func (s *session) Assure(ctx context.Context) (broker.Assurance, error) {
	_, err := s.writer.write(ctx, s.keys[0], script(ctx, keepScript, s.keys, s.renewal(nil)...))
	return broker.Assurance{Lasts: s.Deadline}, err
}

// renewal returns the arguments of keepScript.
func (s *session) renewal(held []*token) []any {
	args := []any{s.queue.Name, s.name, s.owns.Load(), s.Deadline.Milliseconds(), expiryOf(s.queue), s.queue.Sole, s.batchExpiry()}
	for _, t := range held {
		args = append(args, t.id)
	}
	return args
}

// renew keeps entries from other consumers, and tells the Broker of those that have gone to one.
func (s *session) renew(ctx context.Context, held []*token) error {
	places, err := keepScript.Run(ctx, s.client, s.keys, s.renewal(held)...).Int64Slice()
	if err != nil || len(places) == 0 {
		return classify(err)
	}
	lost := map[any]bool{}
	for _, i := range places {
		lost[held[i]] = true
	}
	s.Lose(func(t any) bool { return lost[t] })
	return nil
}

func (s *session) Close(ctx context.Context, _ []any) error {
	_ = s.waiter.Close() // it may be closed already
	return leaveScript.Run(ctx, s.client, s.keys, s.queue.Name, s.name).Err()
}

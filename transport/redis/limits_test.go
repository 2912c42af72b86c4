//go:build unix

package redis_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/redis"
)

var oneKey = actors.Key(func(int) string { return "k" })

// join starts a node whose ints have this topic.
func join(t *testing.T, options *goredis.UniversalOptions, topic string, opts ...actors.TypeOption) *actors.System {
	t.Helper()
	sys := check.Must(actors.NewSystem())
	t.Cleanup(func() { _ = sys.Close() })
	bus := check.Must(redis.Open(t.Context(), options, broker.AckDeadline(5*time.Second)))
	check.OK(t, actors.Register[int](sys, topic, append(opts, actors.Via(bus))...))
	return sys
}

func publish(t *testing.T, sys *actors.System, from, to int, opts ...actors.SendOption) {
	t.Helper()
	for i := from; i < to; i++ {
		check.OK(t, actors.Publish(t.Context(), sys, i, opts...))
	}
}

func record(log *check.Log[int]) func(context.Context, int) error {
	return func(_ context.Context, n int) error { log.Add(n); return nil }
}

func letters(t *testing.T, sys *actors.System) []actors.DeadLetter {
	return check.Must(sys.DeadLetters().List(t.Context(), actors.Filter{}))
}

func upTo(count int) (list []int) {
	for i := range count {
		list = append(list, i)
	}
	return list
}

// The node starts, takes a lease, moves delayed entries and writes a letter, all on a full server.
func TestAFullServerDrains(t *testing.T) {
	t.Parallel()
	s := start(t)
	client, sender := s.client(t), join(t, &s.options, "numbers", oneKey)
	var got, everyNode check.Log[int]
	check.OK(t, check.Must(actors.Subscribe(sender, "log", record(&got))).Stop(t.Context()))
	publish(t, sender, 0, 20)
	publish(t, sender, 20, 30, actors.After(time.Second))
	check.OK(t, client.ConfigSet(t.Context(), "maxmemory", "1").Err())
	for _, delay := range []time.Duration{0, time.Hour} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		check.Says(t, actors.Publish(ctx, sender, -1, actors.After(delay)), "OOM")
		cancel()
	}
	check.OK(t, sender.Close())

	sys := join(t, &s.options, "numbers", oneKey)
	check.Must(actors.Subscribe(sys, "cache", record(&everyNode), actors.EveryNode()))
	check.Must(actors.Subscribe(sys, "log", func(_ context.Context, n int) error {
		if got.Add(n); n == 5 {
			return errors.New("broken")
		}
		return nil
	}, actors.WithSupervisor(supervisor.Retry(1, supervisor.Delays(time.Millisecond)))))
	check.Await(t, "the backlog", func() bool { return got.Len() >= 30 })
	check.Equal(t, got.All(), upTo(30))
	check.Await(t, "an empty stream", func() bool { return check.Must(client.XLen(t.Context(), "numbers").Result()) == 0 })
	check.OK(t, sys.Health(t.Context()))
	check.Equal(t, check.Must(sys.DeadLetters().Discard(t.Context(), actors.Filter{})), 1)
	check.Equal(t, len(letters(t, sys)), 0)
}

func TestRefusesAServerThatWouldLoseMessages(t *testing.T) {
	t.Parallel()
	for cure, settings := range map[string]string{
		"appendonly yes":               "--appendonly no",
		"appendfsync always":           "--appendfsync everysec",
		"no-appendfsync-on-rewrite no": "--no-appendfsync-on-rewrite yes",
		"maxmemory-policy noeviction":  "--maxmemory 1gb --maxmemory-policy allkeys-lfu",
		"volatile-lru":                 "--maxmemory 1gb --maxmemory-policy volatile-lru",
	} {
		s := start(t, strings.Fields(settings)...)
		s.isRefused(t, cure)
		if !strings.Contains(cure, "fsync") { // INFO tells the others
			s.forbid(t, "config")
			s.isRefused(t, cure)
		}
	}
	s := start(t, "--maxmemory-policy", "allkeys-lru") // which does nothing with no maxmemory
	check.OK(t, check.Must(redis.Open(t.Context(), &s.options)).Close())
	s.forbid(t, "config")
	s.isRefused(t, "+config|get")
	s.forbid(t, "info")
	s.isRefused(t, "+info")
}

func (s *server) forbid(t *testing.T, command string) {
	check.OK(t, s.client(t).Do(t.Context(), "ACL", "SETUSER", "default", "-"+command).Err())
}

func (s *server) isRefused(t *testing.T, cure string) {
	t.Helper()
	_, err := redis.Open(t.Context(), &s.options)
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, cure, "OpenAcceptingLoss")
	check.OK(t, check.Must(redis.OpenAcceptingLoss(t.Context(), &s.options)).Close())
}

func TestADelayedMessageReachesAnotherProgram(t *testing.T) {
	t.Parallel()
	s := start(t)
	client, sender := s.client(t), join(t, &s.options, "numbers")
	check.OK(t, client.XGroupCreate(t.Context(), "numbers", "other", "$").Err())
	arrived := func(count int64) func() bool {
		return func() bool { return client.XLen(t.Context(), "numbers").Val() == count }
	}
	publish(t, sender, 0, 1, actors.After(time.Hour))
	publish(t, sender, 1, 2, actors.After(100*time.Millisecond))
	check.Await(t, "the sender to move it", arrived(1))
	publish(t, sender, 2, 3, actors.After(time.Second))
	check.OK(t, sender.Close())
	join(t, &s.options, "numbers")
	check.Await(t, "the next node to move it", arrived(2))
}

func TestAFetchIsLimitedInBytes(t *testing.T) {
	t.Parallel()
	const count = 20
	s := start(t)
	var mu sync.Mutex
	replies, options := map[*byte]int{}, s.options // the size of each, by its request
	options.Dialer = tap(func(request, reply []byte) bool {
		mu.Lock()
		defer mu.Unlock()
		if isScript(request) {
			replies[&request[0]] += len(reply)
		}
		return false
	}).dial
	sys := join(t, &options, "numbers", oneKey)
	var got check.Log[int]
	check.OK(t, check.Must(actors.Subscribe(sys, "log", record(&got))).Stop(t.Context()))
	client := s.client(t)
	for i := range count {
		body := fmt.Sprint(i, strings.Repeat(" ", 1<<20))
		check.OK(t, client.XAdd(t.Context(), &goredis.XAddArgs{Stream: "numbers", Values: []string{"data", body}}).Err())
	}
	// Half are left by a consumer that has died, and half are new.
	check.OK(t, client.XReadGroup(t.Context(), &goredis.XReadGroupArgs{Group: "log", Consumer: "dead", Streams: []string{"numbers", ">"}, Count: count / 2}).Err())
	check.Must(actors.Subscribe(sys, "log", record(&got)))
	check.Await(t, "all", func() bool { return got.Len() >= count })
	check.Equal(t, got.All(), upTo(count))
	mu.Lock()
	defer mu.Unlock()
	for _, size := range replies {
		check.True(t, size < 9<<20, "a reply had %d bytes", size)
	}
}

// The letters are written and deleted with plain commands, as a build with no index does.
func TestDeletingLettersReadsTheBoxOnce(t *testing.T) {
	t.Parallel()
	const count, box = 3000, "mailroom.dead"
	s := start(t)
	var received atomic.Int64
	client, options := s.client(t), s.options
	options.Dialer = tap(func(_, reply []byte) bool { received.Add(int64(len(reply))); return false }).dial
	bus := check.Must(redis.Open(t.Context(), &options))
	defer bus.Close()
	var serials []string
	writes := client.Pipeline()
	add := func(serial string) *goredis.StringCmd {
		return writes.XAdd(t.Context(), &goredis.XAddArgs{Stream: box, Values: []string{broker.SerialHeader, serial, "data", "1"}})
	}
	for range count {
		serials = append(serials, uuid.NewString())
		add(serials[len(serials)-1])
	}
	check.Must(writes.Exec(t.Context()))
	check.OK(t, client.ConfigResetStat(t.Context()).Err())
	for chunk := range slices.Chunk(serials[:count-100], 100) {
		check.OK(t, bus.DeleteLetters(t.Context(), chunk))
	}
	var reads int
	check.Must(fmt.Sscanf(client.InfoMap(t.Context(), "commandstats").Item("Commandstats", "cmdstat_xrange"), "calls=%d", &reads))
	check.True(t, reads < 2*count && received.Load() < 50*count, "it made %d reads, and received %d bytes", reads, received.Load())
	check.Equal(t, client.XLen(t.Context(), box).Val(), 100)

	add(serials[count-1]) // a second copy, after the index was made
	add("late")
	check.Must(writes.Exec(t.Context()))
	check.OK(t, bus.DeleteLetters(t.Context(), []string{serials[count-1], "unknown", ""}))
	check.Equal(t, client.XLen(t.Context(), box).Val(), 100)
	check.OK(t, client.XTrimMaxLen(t.Context(), box, 2).Err())
	check.OK(t, bus.DeleteLetters(t.Context(), []string{"late"}))
	check.Equal(t, client.HLen(t.Context(), "{"+box+"}:serials").Val(), 2) // the last letter, and the index's place
	check.OK(t, bus.DeleteLetters(t.Context(), serials))
	check.Equal(t, client.Keys(t.Context(), "*").Val(), []string{box})
}

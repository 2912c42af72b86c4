//go:build unix

package redis_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/redis"
)

func onBoth(t *testing.T, test func(t *testing.T, program string)) {
	t.Parallel()
	for _, program := range []string{"redis-server", "valkey-server"} {
		t.Run(program, func(t *testing.T) { t.Parallel(); test(t, program) })
	}
}

func startMaster(t *testing.T, program string) *server {
	return startProgram(t, program, "--repl-diskless-sync-delay", "0", "--min-replicas-to-write", "1")
}

// addReplica returns once the master has this many.
func (s *server) addReplica(t *testing.T, program string, count int) *server {
	host, port, _ := strings.Cut(s.options.Addrs[0], ":")
	replica := startProgram(t, program, "--replicaof", host, port, "--masterauth", password)
	s.awaitReplicas(t, count)
	return replica
}

func (s *server) awaitReplicas(t *testing.T, count int) {
	client := s.client(t)
	check.Await(t, "the replicas", func() bool {
		return client.InfoMap(t.Context(), "replication").Item("Replication", "min_slaves_good_slaves") == strconv.Itoa(count)
	})
}

func isInDoubt(t *testing.T, sys *actors.System, cause string, opts ...actors.SendOption) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 1500*time.Millisecond)
	defer cancel()
	err := actors.Publish(ctx, sys, -1, opts...)
	check.Is(t, err, broker.ErrUnavailable, actors.ErrOutcomeUnknown)
	check.Says(t, err, cause)
}

func TestAPromotedReplicaHasEveryConfirmedMessage(t *testing.T) {
	onBoth(t, func(t *testing.T, program string) {
		master := startMaster(t, program)
		replica := master.addReplica(t, program, 1)
		client, sender := master.client(t), join(t, &master.options, "numbers", oneKey)
		var got check.Log[int]
		check.OK(t, check.Must(actors.Subscribe(sender, "log", record(&got))).Stop(t.Context()))
		publish(t, sender, 0, 50)

		promoted := replica.client(t)
		check.Await(t, "the replica's first append-only file", func() bool { // since it is restarted below
			info := promoted.Info(t.Context(), "persistence").Val()
			return strings.Contains(info, "aof_rewrite_in_progress:0") && strings.Contains(info, "aof_rewrite_scheduled:0")
		})
		replica.Freeze()
		isInDoubt(t, sender, "0 of 1 replicas")
		check.Equal(t, client.XLen(t.Context(), "numbers").Val(), 51) // the wait makes no copies
		replica.Kill()
		master.Kill()
		replica.Resume()
		check.Await(t, "the promotion", func() bool { return promoted.Do(t.Context(), "REPLICAOF", "NO", "ONE").Err() == nil })
		check.Must(actors.Subscribe(join(t, &replica.options, "numbers", oneKey), "log", record(&got)))
		check.Await(t, "all", func() bool { return got.Len() >= 50 })
		check.Equal(t, got.All(), upTo(50))
	})
}

// The old master takes writes for a while after its replica is promoted, and then forgets them.
func TestASentinelsFailoverLosesNothing(t *testing.T) {
	t.Parallel()
	master := startMaster(t, "redis-server")
	replica := master.addReplica(t, "redis-server", 1)
	port, file := servertest.Port(t), filepath.Join(t.TempDir(), "sentinel.conf")
	settings := fmt.Sprintf("bind 127.0.0.1\nport %d\nsentinel monitor main %s 1\nsentinel auth-pass main %s\n",
		port, strings.Replace(master.options.Addrs[0], ":", " ", 1), password)
	check.OK(t, os.WriteFile(file, []byte(settings), 0o600))
	servertest.Start(t, port, nil, servertest.Find(t, "redis-server"), file, "--sentinel")
	sentinel := goredis.NewSentinelClient(&goredis.Options{Addr: servertest.Address(port)})
	defer sentinel.Close()
	options := goredis.UniversalOptions{Addrs: []string{servertest.Address(port)}, MasterName: "main", Password: password}
	sender := join(t, &options, "numbers", oneKey)
	var got check.Log[int]
	check.OK(t, check.Must(actors.Subscribe(sender, "log", record(&got))).Stop(t.Context()))

	check.Await(t, "a failover", func() bool { return sentinel.Failover(t.Context(), "main").Err() == nil })
	count := 0
	check.Await(t, "the new master", func() bool {
		publish(t, sender, count, count+5)
		count += 5
		return strings.Join(sentinel.GetMasterAddrByName(t.Context(), "main").Val(), ":") == replica.options.Addrs[0]
	})
	publish(t, sender, count, count+1)
	check.Must(actors.Subscribe(sender, "log", record(&got)))
	check.Await(t, "the last", func() bool { return slices.Contains(got.All(), count) })
	check.Equal(t, slices.Compact(got.All()), upTo(count+1))
}

func TestASendWaitsForEachReplicaThatIsConnected(t *testing.T) {
	onBoth(t, func(t *testing.T, program string) {
		master := startMaster(t, program)
		first := master.addReplica(t, program, 1)
		client, sender := master.client(t), join(t, &master.options, "numbers")
		publish(t, sender, 0, 1)
		second := master.addReplica(t, program, 2)
		second.Freeze()
		isInDoubt(t, sender, "1 of 2 replicas", actors.After(time.Hour))

		sent := make(chan error, 1)
		go func() { sent <- actors.Publish(t.Context(), sender, 1) }()
		check.Await(t, "the write", func() bool { return client.XLen(t.Context(), "numbers").Val() == 2 })
		second.Kill()
		check.OK(t, <-sent)
		check.Equal(t, first.client(t).XLen(t.Context(), "numbers").Val(), 2)

		// The loss of the last one confirms nothing.
		first.Freeze()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go func() { sent <- actors.Publish(ctx, sender, 2) }()
		check.Await(t, "the write", func() bool { return client.XLen(t.Context(), "numbers").Val() == 3 })
		first.Kill()
		time.AfterFunc(time.Second, cancel)
		check.Is(t, <-sent, actors.ErrOutcomeUnknown)
	})
}

func TestAMessageStaysUntilTheReplicaHasItsLetter(t *testing.T) {
	onBoth(t, func(t *testing.T, program string) {
		master := startMaster(t, program)
		replica := master.addReplica(t, program, 1)
		client, sys, fail := master.client(t), join(t, &master.options, "numbers"), make(chan struct{})
		check.Must(actors.Subscribe(sys, "log", func(context.Context, int) error { <-fail; return errors.New("broken") },
			actors.WithSupervisor(supervisor.Retry(1, supervisor.Delays(time.Millisecond)))))
		publish(t, sys, 0, 1)
		pending := func() int64 { return check.Must(client.XPending(t.Context(), "numbers", "log").Result()).Count }
		thaw := replica.Freeze()
		close(fail)
		check.Await(t, "the letter", func() bool { return client.XLen(t.Context(), "mailroom.dead").Val() == 1 })
		time.Sleep(500 * time.Millisecond)
		check.Equal(t, pending(), 1)
		thaw()
		check.Await(t, "the acknowledgement", func() bool { return pending() == 0 })
		check.Equal(t, replica.client(t).XLen(t.Context(), "mailroom.dead").Val(), 1)
	})
}

func TestRefusesAMasterThatCannotWaitForItsReplicas(t *testing.T) {
	onBoth(t, func(t *testing.T, program string) {
		master := startMaster(t, program)
		replica := master.addReplica(t, program, 1)
		check.OK(t, check.Must(redis.Open(t.Context(), &replica.options)).Close()) // a cluster's replicas are checked too
		master.forbid(t, "wait")
		master.isRefused(t, "+wait")
		check.OK(t, master.client(t).ConfigSet(t.Context(), "min-replicas-to-write", "0").Err())
		master.isRefused(t, "min-replicas-to-write 1")
	})
}

// One partition can leave the master with one replica, and have the other promoted.
func TestNoReplicaIsLeftOutOfAConfirmation(t *testing.T) {
	onBoth(t, func(t *testing.T, program string) {
		master := startMaster(t, program)
		master.addReplica(t, program, 1)
		second, client := master.addReplica(t, program, 2), master.client(t)
		master.isRefused(t, "min-replicas-to-write 2")
		check.OK(t, client.ConfigSet(t.Context(), "min-replicas-to-write", "2").Err())
		sender := join(t, &master.options, "numbers")
		publish(t, sender, 0, 1)

		second.Freeze()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		sent := make(chan error, 1)
		go func() { sent <- actors.Publish(ctx, sender, 1) }()
		check.Await(t, "the write", func() bool { return client.XLen(t.Context(), "numbers").Val() == 2 })
		second.Kill()
		time.AfterFunc(2*time.Second, cancel)
		check.Is(t, <-sent, actors.ErrOutcomeUnknown)
	})
}

func TestASendWaitsForTheDiskWhereConfigIsHidden(t *testing.T) {
	t.Parallel()
	s := startProgram(t, "valkey-server", "--rename-command", "CONFIG", "SETTINGS")
	sender := join(t, &s.options, "numbers")
	syncs := func(when string) {
		check.OK(t, s.client(t).Do(t.Context(), "SETTINGS", "SET", "appendfsync", when).Err())
	}
	publish(t, sender, 0, 1)
	syncs("everysec")
	publish(t, sender, 1, 2)
	syncs("no")
	isInDoubt(t, sender, "appendfsync always")
	syncs("always")
	s.forbid(t, "waitaof")
	s.isRefused(t, "+waitaof")
}

func TestAcceptingLossWaitsForNoReplica(t *testing.T) {
	t.Parallel()
	master := startMaster(t, "redis-server")
	master.addReplica(t, "redis-server", 1).Freeze()
	sys := check.Must(actors.NewSystem())
	defer sys.Close()
	check.OK(t, actors.Register[int](sys, "numbers", actors.Via(check.Must(redis.OpenAcceptingLoss(t.Context(), &master.options)))))
	publish(t, sys, 0, 3)
}

func TestASendFollowsItsSlotAndWaitsForThatShard(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	cluster, nodes := startCluster(t)
	sender := join(t, &cluster.options, "numbers")
	publish(t, sender, 0, 1)
	slot := nodes[0].client(t).ClusterKeySlot(ctx, "numbers").Val()
	owner := int(slot) * len(nodes) / 16384
	heir := nodes[(owner+1)%len(nodes)]
	from, to := nodes[owner].client(t), heir.client(t)
	fromID, toID := from.ClusterMyID(ctx).Val(), to.ClusterMyID(ctx).Val()
	host, port, _ := strings.Cut(heir.options.Addrs[0], ":")

	check.OK(t, to.Do(ctx, "CLUSTER", "SETSLOT", slot, "IMPORTING", fromID).Err())
	check.OK(t, from.Do(ctx, "CLUSTER", "SETSLOT", slot, "MIGRATING", toID).Err())
	check.OK(t, from.Do(ctx, "MIGRATE", host, port, "numbers", 0, 10_000, "AUTH", password).Err())
	publish(t, sender, 1, 2)
	check.OK(t, to.Do(ctx, "CLUSTER", "SETSLOT", slot, "NODE", toID).Err())
	check.OK(t, from.Do(ctx, "CLUSTER", "SETSLOT", slot, "NODE", toID).Err())
	publish(t, sender, 2, 3)
	check.Equal(t, to.XLen(ctx, "numbers").Val(), 3)

	bus := servertest.Port(t)
	replica := start(t, "--cluster-enabled", "yes", "--cluster-port", strconv.Itoa(bus), "--cluster-announce-ip", "127.0.0.1", "--masterauth", password)
	_, port, _ = strings.Cut(replica.options.Addrs[0], ":")
	check.OK(t, to.Do(ctx, "CONFIG", "SET", "repl-diskless-sync-delay", 0, "min-replicas-to-write", 1).Err())
	check.OK(t, to.Do(ctx, "CLUSTER", "MEET", host, port, bus).Err())
	client := replica.client(t)
	check.Await(t, "a replica", func() bool { return client.ClusterReplicate(ctx, toID).Err() == nil })
	heir.awaitReplicas(t, 1)
	publish(t, sender, 3, 4)
	thaw := replica.Freeze()
	defer thaw()
	isInDoubt(t, sender, "0 of 1 replicas")
}

// counter is an entity that says when it has stopped.
type counter struct{ stops *check.Log[bool] }

func (counter) Receive(context.Context, int) error { return nil }
func (c counter) OnStop(context.Context) error     { c.stops.Add(true); return nil }

func TestEntitiesStopWhenTheReplicaHearsOfNoRenewal(t *testing.T) {
	t.Parallel()
	master := startMaster(t, "redis-server")
	replica := master.addReplica(t, "redis-server", 1)
	key, stops := func(int) string { return "k" }, new(check.Log[bool])
	sys := join(t, &master.options, "numbers", actors.Key(key))
	check.Must(actors.Entities(sys, "counters", key, func(context.Context, string) (counter, error) { return counter{stops}, nil }))
	check.OK(t, actors.Send(t.Context(), sys, 1, actors.Confirm()))
	check.OK(t, master.client(t).ConfigSet(t.Context(), "min-replicas-max-lag", "3600").Err()) // so that it goes on taking writes
	replica.Freeze()
	defer replica.Kill()
	check.Await(t, "the entity to stop", func() bool { return stops.Len() > 0 })
}

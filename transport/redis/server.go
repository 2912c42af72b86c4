package redis

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
)

// checkServers refuses a server, or any node of a cluster, that is too old or would lose messages.
func (d *driver) checkServers(ctx context.Context) error {
	var lacksWaitAOF atomic.Bool
	check := func(ctx context.Context, server *goredis.Client) error {
		text, err := server.Info(ctx).Result()
		info := parseInfo(text)
		switch {
		case isBefore(info, 7, 0):
			return sentinel.Unsupportedf("the server is version %s; upgrade it to 7.0 or later", info["redis_version"])
		case d.writer.acceptLoss:
			return nil
		case err != nil:
			return refusal(err, "the server's settings cannot be checked", `allow the user "+info"`)
		}
		hasWaitAOF, err := checkSafety(ctx, server, info)
		if !hasWaitAOF {
			lacksWaitAOF.Store(true)
		}
		return err
	}
	var err error
	switch client := d.client.(type) {
	case *goredis.ClusterClient:
		err = client.ForEachShard(ctx, check)
	case *goredis.Client:
		err = cmp.Or(check(ctx, client), checkAlone(ctx, client))
	}
	if err != nil {
		return fmt.Errorf("redis: %w", err)
	}
	d.writer.waitForDisk = !lacksWaitAOF.Load()
	return ctx.Err()
}

// checkAlone refuses one of a cluster's several shards, which has only some of the keys.
func checkAlone(ctx context.Context, server *goredis.Client) error {
	info, _ := server.ClusterInfo(ctx).Result() // a server that is in no cluster refuses this
	if size, _ := strconv.Atoi(parseInfo(info)["cluster_size"]); size > 1 {
		return sentinel.Invalidf("the server is one node of a cluster; set IsClusterMode, or give several Addrs")
	}
	return nil
}

func parseInfo(text string) map[string]string {
	info := map[string]string{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		info[name] = value
	}
	return info
}

// isBefore reports whether the server says that it is older than a version. Valkey says 7.2.
func isBefore(info map[string]string, major, minor int) bool {
	var version [2]int
	_, err := fmt.Sscanf(info["redis_version"], "%d.%d", &version[0], &version[1])
	return err == nil && slices.Compare(version[:], []int{major, minor}) < 0
}

func lossy(fault, cure string) error {
	return sentinel.Invalidf("%s; %s, or use redis.OpenAcceptingLoss", fault, cure)
}

// refusal explains the failure of a command that a check needs.
func refusal(err error, fault, cure string) error {
	if goredis.HasErrorPrefix(err, "NOPERM") || goredis.HasErrorPrefix(err, "unknown") {
		return lossy(fmt.Sprintf("%s (%v)", fault, err), cure)
	}
	return fmt.Errorf("%w: %w", broker.ErrUnavailable, err)
}

// needsReplicas is in INFO only if min-replicas-to-write is in force.
const needsReplicas = "min_slaves_good_slaves"

// onlineMark is in INFO once for each replica that can answer.
const onlineMark = ",state=online,"

func checkSafety(ctx context.Context, server *goredis.Client, info map[string]string) (hasWaitAOF bool, err error) {
	policy, hasReplicas := info["maxmemory_policy"], info["role"] == "master" && cmp.Or(info["connected_slaves"], "0") != "0"
	switch {
	case info["aof_enabled"] != "1":
		return false, lossy("the server would lose confirmed messages in a crash", `set "appendonly yes" and "appendfsync always"`)
	case policy != "" && policy != "noeviction" && info["maxmemory"] != "0":
		// The volatile policies spare most streams, but take replies, and the leases that keep order.
		return false, lossy("the server would evict messages or leases when it is full, by its policy "+policy, `set "maxmemory-policy noeviction"`)
	case hasReplicas && info[needsReplicas] == "":
		return false, lossy("the server would confirm messages while it is cut off from its replicas, and a failover would lose them",
			fmt.Sprintf(`set "min-replicas-to-write %d", with a min-replicas-max-lag above 0`, max(onlineIn(info), 1)))
	case hasReplicas:
		if err := checkReplicas(ctx, server, info); err != nil {
			return false, err
		}
		if err := server.Wait(ctx, 0, time.Millisecond).Err(); err != nil {
			return false, refusal(err, "a send cannot wait for the server's replicas", `allow the user "+wait"`)
		}
	}
	if !isBefore(info, 7, 2) {
		// A replica refuses the command for its role, but only after it has checked the permission.
		err := server.WaitAOF(ctx, 0, 0, time.Millisecond).Err()
		if hasWaitAOF = err == nil || info["role"] == "slave" && strings.Contains(err.Error(), "replica instances"); !hasWaitAOF {
			return false, refusal(err, "a send cannot wait for the server's disk", `allow the user "+waitaof"`)
		}
	}
	return hasWaitAOF, checkSyncing(ctx, server, hasWaitAOF)
}

// checkReplicas refuses a master that would go on with only some of its replicas. Sentinel and
// Cluster promote the best that they can reach, so one partition can leave the master
// confirming messages with one replica while another takes its place.
func checkReplicas(ctx context.Context, server *goredis.Client, info map[string]string) error {
	const setting = "min-replicas-to-write"
	online := onlineIn(info)
	if online < 2 {
		return nil
	}
	settings, err := server.ConfigGet(ctx, setting).Result()
	if err != nil {
		return refusal(err, "the server has several replicas, and its "+setting+" cannot be checked", `allow the user "+config|get"`)
	}
	if least, _ := strconv.Atoi(settings[setting]); least < online {
		return lossy("the server would confirm messages while it is cut off from one of its replicas, and a failover to that one would lose them",
			fmt.Sprintf(`set "%s %d"`, setting, online))
	}
	return nil
}

// onlineIn counts the replicas that have loaded their first copy.
func onlineIn(info map[string]string) (count int) {
	for _, value := range info {
		if strings.Contains(value, onlineMark) {
			count++
		}
	}
	return count
}

// checkSyncing asks for a sync of each write even with WAITAOF, which hastens none: under
// "appendfsync everysec" a sender would get one message through a second.
func checkSyncing(ctx context.Context, server *goredis.Client, hasWaitAOF bool) error {
	const fault = "the server would lose confirmed messages in a power cut"
	settings, err := server.ConfigGet(ctx, "*appendfsync*").Result()
	switch {
	case err != nil && hasWaitAOF: // managed servers hide CONFIG
		return nil
	case err != nil:
		return refusal(err, "the server's appendfsync cannot be checked", `allow the user "+config|get", or upgrade the server to 7.2`)
	case settings["appendfsync"] != "always":
		return lossy(fault, `set "appendfsync always"`)
	case settings["no-appendfsync-on-rewrite"] == "yes":
		return lossy(fault, `set "no-appendfsync-on-rewrite no"`)
	}
	return nil
}

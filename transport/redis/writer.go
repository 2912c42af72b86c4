package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/internal/wait"
)

// writer makes the writes that are confirmed to the Broker. Redis answers a write before
// its replicas have it, and perhaps its disk, so the writer waits for both. WAIT and
// WAITAOF cover only their own connection's writes, so each write keeps one to itself.
type writer struct {
	options     *goredis.UniversalOptions
	client      goredis.UniversalClient // its own, so that its waits hold up no consumer
	acceptLoss  bool
	waitForDisk bool // every server has WAITAOF
}

// command issues one write.
type command func(goredis.Cmdable) goredis.Cmder

// script sends a script's text, since a pipeline cannot fall back on that when its hash is unknown.
func script(ctx context.Context, s *goredis.Script, keys []string, args ...any) command {
	return func(c goredis.Cmdable) goredis.Cmder { return s.Eval(ctx, c, keys, args...) }
}

// write returns the reply to a command on a key, once a power cut or a failover cannot undo it.
func (w *writer) write(ctx context.Context, key string, do command) (reply goredis.Cmder, err error) {
	if w.acceptLoss {
		reply = do(w.client)
		return reply, classify(reply.Err())
	}
	if cluster, ok := w.client.(*goredis.ClusterClient); ok {
		reply, err = w.writeToShard(ctx, cluster, key, do)
	} else {
		reply, err = w.writeTo(ctx, w.client, false, do)
	}
	// A socket's deadline can pass a moment before the context's. A repeat in that moment would hide the cause.
	if deadline, ok := ctx.Deadline(); err != nil && ok && time.Now().After(deadline) {
		<-ctx.Done()
	}
	return reply, err
}

// shardTries is how often a cluster's client tries a command by default.
const shardTries = 4

// writeToShard follows redirections and repeats after a lost connection. A cluster's
// client does that too, but would send the wait to any node.
func (w *writer) writeToShard(ctx context.Context, cluster *goredis.ClusterClient, key string, do command) (reply goredis.Cmder, err error) {
	for range shardTries {
		moved, isMoved := goredis.IsMovedError(err)
		asked, isAsked := goredis.IsAskError(err)
		if isMoved || isAsked {
			options := w.options.Simple()
			options.Addr, options.MinIdleConns = moved+asked, 0
			heir := goredis.NewClient(options) // the cluster's client may not know it yet
			reply, err = w.writeTo(ctx, heir, isAsked, do)
			_ = heir.Close() // the write's outcome is known
		} else {
			var master *goredis.Client
			if master, err = cluster.MasterForKey(ctx, key); err != nil {
				return nil, err
			}
			reply, err = w.writeTo(ctx, master, false, do)
		}
		if err == nil {
			break
		}
		cluster.ReloadState(ctx)
		if ctx.Err() != nil || !isAstray(err) {
			break
		}
	}
	return reply, err
}

// isAstray reports a redirection, or a lost connection.
func isAstray(err error) bool {
	_, isMoved := goredis.IsMovedError(err)
	_, isAsked := goredis.IsAskError(err)
	network, isNetwork := errors.AsType[net.Error](err)
	return isMoved || isAsked || isNetwork && !network.Timeout() || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

// writeTo takes one round trip, and a second if the master has replicas.
func (w *writer) writeTo(ctx context.Context, master goredis.UniversalClient, asking bool, do command) (reply goredis.Cmder, err error) {
	err = master.Watch(ctx, func(conn *goredis.Tx) error { // with no keys, it only lends a connection
		pipe := conn.Pipeline()
		if asking {
			pipe.Do(ctx, "asking")
		}
		reply = do(pipe)
		replication := pipe.Info(ctx, "replication")
		var synced *goredis.IntSliceCmd
		if w.waitForDisk {
			synced = goredis.NewIntSliceCmd(ctx, "waitaof", 1, 0, look.Milliseconds())
			_ = pipe.Process(ctx, synced) // it is only queued
		}
		_, err := pipe.Exec(ctx)
		if reply.Err() != nil {
			return classify(reply.Err())
		}
		// From here no error is classified: the write was made, so the Broker must be left in doubt.
		if err == nil && w.waitForDisk {
			err = awaitDisk(ctx, conn, synced)
		}
		if err != nil {
			return err
		}
		return awaitReplicas(ctx, conn, replicasIn(replication.Val()))
	})
	return reply, err
}

// The waits go on until the context ends, since a repeat of the write would make a copy.
// They are made in short steps, since the client does not notice a cancellation.

func awaitDisk(ctx context.Context, conn *goredis.Tx, synced *goredis.IntSliceCmd) error {
	for len(synced.Val()) == 0 || synced.Val()[0] == 0 {
		if err := cmp.Or(synced.Err(), ctx.Err()); err != nil {
			return fmt.Errorf(`the write is not on the server's disk; see that it has "appendfsync always": %w`, err)
		}
		synced = conn.WaitAOF(ctx, 1, 0, look)
	}
	return nil
}

// writableInfo is INFO for a master that would take a write. With its first line, and no flag
// to say that it writes nothing, the script is refused under min-replicas-to-write.
const writableInfo = "#!lua flags=allow-oom\nreturn redis.call('INFO', 'replication')"

// awaitReplicas waits for all that are connected, since any may be promoted. It gives
// up on one that has gone only if the master would take a write without it.
func awaitReplicas(ctx context.Context, conn *goredis.Tx, want int64) error {
	for have := int64(0); want > 0; {
		pipe := conn.Pipeline()
		count, replication := pipe.Do(ctx, "wait", want, look.Milliseconds()), pipe.Eval(ctx, writableInfo, nil)
		_, _ = pipe.Exec(ctx) // each command has its own error
		if n, err := count.Int64(); err == nil {
			have = n
		}
		info, err := replication.Text()
		if err == nil {
			if want = max(replicasIn(info), 1); have >= want {
				break
			}
		} else if goredis.HasErrorPrefix(err, "NOREPLICAS") {
			err = wait.For(ctx, look/10) // WAIT may have returned at once
		}
		if err = cmp.Or(count.Err(), err, ctx.Err()); err != nil {
			return fmt.Errorf("%d of %d replicas have the write: %w", have, want, err)
		}
	}
	return nil
}

// replicasIn returns how many replicas a write needs, by INFO. One that is still loading its first copy cannot answer.
func replicasIn(info string) int64 {
	online := int64(strings.Count(info, onlineMark))
	if strings.Contains(info, needsReplicas+":") {
		return max(online, 1)
	}
	return online
}

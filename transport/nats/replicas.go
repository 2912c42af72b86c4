package nats

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/mailroom/mailroom/internal/sentinel"
)

// By default a server confirms a message up to two minutes before it syncs it to disk. Only
// the system account and the monitoring port show that setting, and no stream or message can
// ask for a sync. So a message needs a second server, or the user's word.

const defaultReplicas = 3

// createStream gives a stream the replicas of the Config, or else as many of the default as it can have.
func (d *driver) createStream(ctx context.Context, l *link, config jetstream.StreamConfig) (jetstream.Stream, error) {
	if config.Replicas = d.replicas; d.replicas == 0 {
		for config.Replicas = defaultReplicas; config.Replicas > 1; config.Replicas-- {
			stream, err := l.js.CreateStream(ctx, config)
			if !needsFewerReplicas(err) {
				return stream, err
			}
		}
	}
	if err := d.checkReplicas(&config); err != nil {
		return nil, err
	}
	return l.js.CreateStream(ctx, config)
}

// needsFewerReplicas is false if servers are only down, since a stream keeps its replicas for good.
func needsFewerReplicas(err error) bool {
	api, ok := errors.AsType[*jetstream.APIError](err)
	if !ok {
		return false
	}
	isTooSmall := api.ErrorCode == codeNoPeers && !strings.Contains(api.Description, "offline")
	return isTooSmall || api.ErrorCode == codeReplicasNeedCluster || api.ErrorCode == codeNoTier
}

// checkReplicas refuses a stream that a power cut of one server could take messages from.
// A stream of replies may be such a one, since a requester learns that it has had none.
func (d *driver) checkReplicas(c *jetstream.StreamConfig) error {
	if c.Replicas > 1 || d.acceptsLoss(c.Name) || slices.Contains(c.Subjects, temporaryPrefix+c.Name) {
		return nil
	}
	return d.checkOneCopy("stream " + c.Name + " has one replica")
}

// checkOneCopy refuses what has the fault of a single copy, unless the user says that it is synced.
func (d *driver) checkOneCopy(fault string) error {
	if d.syncsAlways {
		return nil
	}
	return sentinel.Invalidf("%s, so by default a power cut loses two minutes of confirmed messages; give the streams 3 replicas on a cluster, "+
		`or give the server "jetstream { sync_interval: always }" and set Config.SyncsAlways, or put the streams' names or "*" in Config.AcceptLoss`, fault)
}

func (d *driver) acceptsLoss(stream string) bool {
	return slices.Contains(d.acceptLoss, stream) || slices.Contains(d.acceptLoss, "*")
}

//go:build unix

package nats_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	natsd "github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
	"github.com/mailroom/mailroom/transport/nats"
)

// startCluster returns once a stream can have a replica on each server.
func startCluster(t *testing.T, size int) []server {
	ports, routes := make([]int, size), ""
	for i := range ports {
		ports[i] = servertest.Port(t)
		routes += ",nats://" + servertest.Address(ports[i])
	}
	var servers []server
	for i, port := range ports {
		options := serverOptions(natsd.RANDOM_PORT, t.TempDir())
		options.ServerName, options.Routes = fmt.Sprint("n", i), natsd.RoutesFromStr(routes[1:])
		options.Cluster = natsd.ClusterOpts{Name: "test", Host: "127.0.0.1", Port: port}
		servers = append(servers, embed(t, options))
	}
	js := servers[0].client(t)
	check.Await(t, "a cluster", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		return check.Err(js.CreateStream(ctx, jetstream.StreamConfig{Name: "ready", Replicas: size})) == nil
	})
	return servers
}

// plainConfig says nothing of the server's disk.
func (s server) plainConfig() nats.Config {
	config := s.config()
	config.SyncsAlways = false
	return config
}

// roundTrip makes a request on a topic, and returns the first error on the way.
func roundTrip(t *testing.T, config nats.Config, topic string, opts ...broker.Option) error {
	bus, err := nats.Open(t.Context(), config, opts...)
	if err != nil {
		return err
	}
	defer bus.Close()
	sys := check.Must(actors.NewSystem(actors.DefaultTimeLimit(time.Minute)))
	defer sys.Close()
	if err := actors.Register[int](sys, topic, actors.Via(bus)); err != nil {
		return err
	}
	if _, err := actors.Respond(sys, "echo", func(_ context.Context, n int) (int, error) { return n, nil }); err != nil {
		return err
	}
	return check.Err(actors.Request[int](t.Context(), sys, 1))
}

func refusesOneCopy(t *testing.T, err error) {
	t.Helper()
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, "power cut", "3 replicas", "sync_interval: always", "Config.SyncsAlways", "Config.AcceptLoss")
}

func TestRefusesOneCopy(t *testing.T) {
	t.Parallel()
	s := start(t)
	config := s.plainConfig()
	refusesOneCopy(t, check.Err(nats.Open(t.Context(), config)))
	config.AcceptLoss = []string{"other"}
	refusesOneCopy(t, roundTrip(t, config, "numbers"))
	check.Is(t, check.Err(s.client(t).Stream(t.Context(), "numbers")), jetstream.ErrStreamNotFound)

	config.AcceptLoss = []string{"*"}
	check.OK(t, roundTrip(t, config, "numbers"))
	config.AcceptLoss = []string{"numbers", nats.NameOf("mailroom.dead"), nats.NameOf("mailroom.roster")}
	check.OK(t, roundTrip(t, config, "numbers"))
	config.AcceptLoss, config.SyncsAlways = nil, true
	check.OK(t, roundTrip(t, config, "numbers"))
}

func TestAClusterKeepsSeveralCopies(t *testing.T) {
	t.Parallel()
	for _, size := range []int{2, 3} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			s := startCluster(t, size)[0]
			config, js := s.plainConfig(), s.client(t)
			check.OK(t, roundTrip(t, config, "numbers"))
			for _, name := range []string{"numbers", "mailroom.dead", "mailroom.roster"} {
				check.Equal(t, check.Must(js.Stream(t.Context(), nats.NameOf(name))).CachedInfo().Config.Replicas, size)
			}

			single := check.Must(js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "single"})).CachedInfo().Config
			refusesOneCopy(t, roundTrip(t, config, "single"))
			refusesOneCopy(t, roundTrip(t, config, "single", broker.ManualTopology()))
			single.Replicas = size
			check.Must(js.UpdateStream(t.Context(), single))
			check.Await(t, "the new replicas", func() bool { return roundTrip(t, config, "single") == nil })

			config.Replicas = 1
			refusesOneCopy(t, roundTrip(t, config, "new"))
		})
	}
}

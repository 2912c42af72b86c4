package sqlite_test

import (
	"context"
	"path/filepath"
	"testing"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/cluster/clustertest"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/singletontest"
)

func withStore(t *testing.T, path string) actors.SystemOption {
	store := check.Must(sqlite.Open(t.Context(), path))
	t.Cleanup(func() { _ = store.Close() })
	return durable.WithStore(store)
}

func TestTheStoreAndNotTheClusterPlacesASingleton(t *testing.T) {
	path := filepath.Join(t.TempDir(), "mail.db")
	first, second := withStore(t, path), withStore(t, path)
	network, job := clustertest.New(t), &singletontest.Job{T: t}
	a := network.System("a", first)
	job.Host(a)
	check.Await(t, "the singleton", func() bool { return job.Owner() == a })
	check.OK(t, check.Err(network.Join(a, cluster.Config{})))
	b := network.Start("b", second)
	job.Host(b) // it would be the cluster's only candidate
	check.Equal(t, check.Must(b.Actor(singletontest.Name)).Epoch, 0)
	check.OK(t, a.Close())
	check.Await(t, "the singleton to move", func() bool { return job.Owner() == b })
}

func TestAStoreRefusesASingletonThatStartedBeforeIt(t *testing.T) {
	early := actors.WithExtension(actors.Extension{Name: "early", Start: func(_ context.Context, sys *actors.System) error {
		return actors.Singleton(sys, "job", func(context.Context) error { return nil })
	}})
	err := check.Err(actors.NewSystem(early, withStore(t, filepath.Join(t.TempDir(), "mail.db"))))
	check.Is(t, err, actors.ErrInvalid)
	check.Says(t, err, "call Singleton after NewSystem")
}

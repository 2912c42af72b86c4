package cluster_test

import (
	"testing"
	"testing/synctest"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

// twin declares a type that has the default wire name of the one in the test.
func twin(sys *actors.System, wireName string) (subscribe, publish func() error) {
	type created struct{ N int }
	if wireName != "" {
		_ = actors.Register[created](sys, wireName) // subscribe shows whether it worked
	}
	return func() error { return check.Err(actors.Subscribe(sys, "twins", nothing[created])) },
		func() error { return actors.Publish(bg, sys, created{2}) }
}

func TestTwoTypesCannotShareADefaultWireName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type created struct{ N int }
		a, b := newCluster(t).pair()
		var got check.Log[created]
		check.Must(actors.Subscribe(b.System, "created", record(&got)))
		check.OK(t, actors.Publish(bg, a.System, created{1}))
		for _, n := range []*node{a, b} {
			subscribe, publish := twin(n.System, "")
			check.Is(t, subscribe(), actors.ErrNameTaken)
			check.Is(t, publish(), actors.ErrNameTaken)
			check.Says(t, publish(), "Register")
			check.Is(t, actors.Register[stock](n.System, n.WireName(created{})), actors.ErrNameTaken)
		}
		subscribe, publish := twin(b.System, "twin")
		check.OK(t, subscribe())
		check.OK(t, publish())
		check.OK(t, actors.Publish(bg, a.System, created{3}, actors.Confirm()))
		check.Equal(t, got.All(), []created{{1}, {3}})
	})
}

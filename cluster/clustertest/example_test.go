package clustertest_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster/clustertest"
)

func TestOrdersSurviveANode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := clustertest.New(t)
		shop := network.Start("shop")
		for _, name := range []string{"east", "west"} {
			_, err := actors.Respond(network.Start(name), "cook", func(_ context.Context, order string) (string, error) {
				return order + " from " + name, nil
			})
			if err != nil {
				t.Fatal(err)
			}
		}

		network.Partition("east")
		time.Sleep(time.Minute) // takes no real time
		if got, err := actors.Request[string](t.Context(), shop, "soup"); got != "soup from west" {
			t.Errorf("in the partition: %q, %v", got, err)
		}

		network.Heal()
		network.Kill("west")
		time.Sleep(time.Minute)
		if got, err := actors.Request[string](t.Context(), shop, "soup"); got != "soup from east" {
			t.Errorf("after the kill: %q, %v", got, err)
		}
	})
}

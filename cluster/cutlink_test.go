package cluster_test

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

type idleEntity struct{}

func (idleEntity) Receive(context.Context, numbered) error { return nil }

func TestOneCutLinkLeavesNoKeyWithoutAnOwner(t *testing.T) {
	for name, change := range map[string]func(c *testCluster, last *node){
		"nothing changes": func(*testCluster, *node) {},
		"a node leaves":   func(_ *testCluster, last *node) { _ = last.Close() },
		"a node crashes":  func(c *testCluster, last *node) { c.Kill(last.Name()) },
	} {
		virtual(t, name, func(t *testing.T) {
			c := newCluster(t)
			var nodes []*node
			for _, name := range []string{"a", "b", "c", "d", "e"} {
				n := c.system(name)
				check.Must(actors.Entities(n.System, "idle", keyOf, func(context.Context, string) (idleEntity, error) { return idleEntity{}, nil }))
				nodes = append(nodes, c.join(n))
			}
			time.Sleep(5 * time.Second)
			c.Cut("a", "b")
			time.Sleep(time.Second)
			change(c, nodes[4])
			time.Sleep(5 * time.Minute)
			var errs []error
			for key := range 100 { // from a node that reaches all the others
				if err := actors.Send(within(t, time.Second), nodes[2].System, numbered{Key: strconv.Itoa(key)}, actors.Confirm()); err != nil {
					errs = append(errs, err)
				}
			}
			if len(errs) > 0 {
				t.Errorf("after 5 minutes, %d of 100 keys are not served: %v", len(errs), errs[0])
			}
		})
	}
}

package actors

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Gather makes a [Request] of the handler of type Q on every node that runs it, this one included, all at once.
// It returns the replies that came, by the names of their nodes. The error names each node that gave none, and matches its
// cause; that includes any member which is out of reach, until the cluster removes it. If no node runs the handler, the error is [ErrNoHandler].
//
// Entities have one owner for each key, and a store or broker knows no nodes, so Gather refuses those.
func Gather[R, Q any](ctx context.Context, s *System, req Q, opts ...SendOption) (byNode map[string]R, err error) {
	if slices.ContainsFunc(opts, func(o SendOption) bool { return o.Kind == router.To }) {
		return nil, sentinel.Invalidf("Gather asks every node, so it takes no To; use Request for one")
	}
	nodes, outOfReach, err := router.FindHandlers(s.core(), req)
	if err != nil {
		return nil, err
	}
	replies, errs := make([]R, len(nodes)), make([]error, len(nodes))
	var asking sync.WaitGroup
	for i, node := range nodes {
		asking.Go(func() {
			errs[i] = guard.Call(func() (err error) {
				replies[i], err = Request[R](ctx, s, req, append(slices.Clip(opts), To(node))...)
				return err
			})
		})
	}
	asking.Wait()
	byNode = make(map[string]R, len(nodes))
	for i, node := range nodes {
		if errs[i] == nil {
			byNode[node] = replies[i]
		} else {
			errs[i] = fmt.Errorf("node %q: %w", node, errs[i])
		}
	}
	for _, node := range outOfReach {
		errs = append(errs, fmt.Errorf("node %q: %w: it is out of reach, and was not asked", node, ErrUnknownNode))
	}
	return byNode, errors.Join(errs...)
}

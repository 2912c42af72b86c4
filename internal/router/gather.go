package router

import (
	"slices"

	"github.com/mailroom/mailroom/internal/sentinel"
)

// handlerFinder is a cluster.
type handlerFinder interface {
	// FindHandlers returns the other nodes that have a handler of a type, and the members of which it cannot tell.
	FindHandlers(wireName string) (nodes, outOfReach []string, areEntities bool)
}

// FindHandlers returns the nodes on which a message has a handler, and the members of which nothing is known now. Both are sorted.
func FindHandlers[T any](s *System, msg T) (nodes, outOfReach []string, _ error) {
	rt, err := routeToSend(s, msg)
	if err != nil {
		return nil, nil, err
	}
	areEntities, via := false, rt.Transport()
	if cluster, ok := via.(handlerFinder); ok {
		nodes, outOfReach, areEntities = cluster.FindHandlers(rt.Wire().Name)
	} else if via != nil {
		return nil, nil, sentinel.Unsupportedf("Gather: %v goes through a store or broker, which cannot ask each node; send it through the cluster", rt.Go)
	}
	for _, a := range rt.Targets().Handlers {
		nodes, areEntities = append(nodes, s.Name()), areEntities || a.kind == Entities
	}
	if areEntities {
		return nil, nil, sentinel.Invalidf("Gather: %v is for Entities, and only one node owns its key; use Request", rt.Go)
	} else if len(nodes)+len(outOfReach) == 0 {
		return nil, nil, rt.errHandlers(nil)
	}
	slices.Sort(nodes)
	slices.Sort(outOfReach)
	return slices.Compact(nodes), outOfReach, nil
}

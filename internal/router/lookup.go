package router

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// remote is what makes an Actor stand for one of another node. Such an Actor is in no tree and never holds
// a message; it only ends, for Done and Watch. remote is the transport of the messages that are sent to it.
type remote struct {
	queue transport.Queue
	types []string
}

func (r *remote) Route(transport.Address) ([]transport.Destination, error) {
	return []transport.Destination{{Queue: r.queue}}, nil
}

func (*remote) Listen(context.Context, transport.Endpoint, transport.Consumer) (transport.Listener, error) {
	return nil, errors.ErrUnsupported
}

func (r *remote) carry(s *sending, to *Actor) error {
	s.via = r
	if s.sys.refuses(s.From) {
		return s.sys.tree.ErrClosing()
	} else if name := s.route.Wire().Name; to.Type().Kind() == reflect.Interface && !slices.Contains(r.types, name) {
		return sentinel.Invalidf("%q takes %s, not %s; Register the type on both nodes", to.Name(), r.types, name)
	}
	return nil
}

type lookupKey struct {
	node, name string
	typ        reflect.Type
}

// Lookup returns the actor that was spawned as exposed under this name on this node.
func Lookup[T any](s *System, node, name string) (*Actor, error) {
	if node == s.Name() {
		if a, err := s.Find(name); err == nil && a.spec.IsExposed {
			return a, nil
		}
		return nil, fmt.Errorf("%w: this node has no exposed actor named %q", sentinel.ErrNoHandler, name)
	}
	directory, ok := s.clusterTransport().(transport.Directory)
	if !ok {
		return nil, s.errUnknownNode(node)
	}
	key := lookupKey{node, name, reflect.TypeFor[T]()}
	if known, ok := s.lookups.Load(key); ok {
		return known.(*Actor), nil //nolint:forcetypeassert // see lookups
	}
	a, err := newActor(s, name, Spawned, s.defaults, Code[T]{})
	if err != nil {
		return nil, err
	}
	find := func(gone func(error)) (*remote, error) {
		endpoint, queue, err := directory.Find(node, name, gone)
		if w := a.route.Wire(); err == nil && w.Go.Kind() != reflect.Interface && !slices.Contains(endpoint.Types, w.Name) {
			err = sentinel.Invalidf("%q on node %q takes %s, not %s", name, node, endpoint.Types, w.Name)
		}
		return &remote{queue, endpoint.Types}, err
	}
	if _, err := find(nil); err != nil { // so that a refusal leaves nothing to be told
		return nil, err
	}
	a.process.StandIn()
	a.remote, err = find(func(cause error) {
		a.process.AnnounceEnd(s.localError(cause), func() { s.lookups.CompareAndDelete(key, a) })
	})
	if err != nil {
		return nil, err
	}
	a.process.UnlessEnded(func() { s.lookups.Store(key, a) })
	return a, nil
}

//go:build unix

package main

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

type carrier int

const (
	inMemory carrier = iota
	byCluster
	byStore
	byBroker
)

// style is how a path's messages are addressed.
type style int

const (
	sent style = iota
	published
	targeted
	broadcast
	requested
)

// path is one way for a message to travel, with a type of its own.
type path struct {
	name          string
	carrier       carrier
	style         style
	keyed         bool
	counted       bool // its actor is a counter for each key
	outbox        bool // it is sent in a transaction
	transactional bool // it is handled in one
	wire          func(*worker, path) (sendFunc, error)
}

type sendFunc func(ctx context.Context, tx *sql.Tx, n note, opts ...actors.SendOption) error

// message is a distinct type for each Tag.
type message[Tag any] note

func paths() []path {
	return []path{
		{name: "local", carrier: inMemory, keyed: true, wire: wire[[0]int]},
		{name: "cluster-publish", carrier: byCluster, style: published, wire: wire[[1]int]},
		{name: "cluster-keyed", carrier: byCluster, keyed: true, wire: wire[[2]int]},
		{name: "cluster-targeted", carrier: byCluster, style: targeted, wire: wire[[3]int]},
		{name: "cluster-broadcast", carrier: byCluster, style: broadcast, wire: wire[[4]int]},
		{name: "cluster-request", carrier: byCluster, style: requested, wire: wire[[5]int]},
		{name: "store-keyed", carrier: byStore, keyed: true, wire: wire[[6]int]},
		{name: "store-transactional", carrier: byStore, keyed: true, transactional: true, wire: wire[[7]int]},
		{name: "outbox-cluster", carrier: byCluster, keyed: true, outbox: true, wire: wire[[8]int]},
		{name: "outbox-broker-inbox", carrier: byBroker, keyed: true, outbox: true, transactional: true, wire: wire[[9]int]},
		{name: "broker-keyed", carrier: byBroker, keyed: true, wire: wire[[10]int]},
		{name: "broker-unkeyed", carrier: byBroker, style: published, wire: wire[[11]int]},
		{name: "cluster-counter", carrier: byCluster, keyed: true, counted: true, wire: wire[[12]int]},
	}
}

// pinned reports whether the sender picks the nodes.
func (p path) pinned() bool { return p.style == targeted || p.style == broadcast }

// ordered reports whether each sender's order holds: for a key, or to a node.
func (p path) ordered() bool { return p.keyed || p.pinned() }

func (p path) usesStore() bool { return p.carrier == byStore || p.outbox || p.transactional }

// volatile reports whether a message dies with its sender.
func (p path) volatile() bool { return p.carrier <= byCluster && !p.outbox }

func (m message[Tag]) content() note { return note(m) }

// wire registers a path's type and its actor, and returns the way to send to it.
func wire[Tag any](w *worker, p path) (sendFunc, error) {
	key := func(m message[Tag]) string { return m.Key }
	route := map[carrier][]actors.TypeOption{inMemory: {actors.InMemory()}, byStore: {actors.Via(w.store)}, byBroker: {actors.Via(w.bus)}}[p.carrier]
	opts := []actors.Option{actors.WithSupervisor(supervisor.Retry(10, supervisor.Exponential(50*time.Millisecond, 2*time.Second)))}
	switch {
	case p.counted:
	case p.keyed:
		route, opts = append(route, actors.Key(key)), append(opts, actors.WithMailbox(mailbox.OrderedBy(key), mailbox.Concurrent(4)))
	case p.style == broadcast:
		opts = append(opts, actors.EveryNode())
	case p.style != targeted:
		opts = append(opts, actors.WithMailbox(mailbox.Concurrent(4)))
	}
	if err := actors.Register[message[Tag]](w.sys, p.name, route...); err != nil {
		return nil, err
	}
	handle := func(ctx context.Context, m message[Tag]) error { return w.handle(ctx, note(m)) }
	if p.transactional {
		handle = durable.Transactional(w.store, func(ctx context.Context, tx *sql.Tx, m message[Tag]) error { return w.handleIn(ctx, tx, note(m)) })
	}
	var err error
	switch {
	case p.counted:
		_, err = actors.Entities(w.sys, p.name, key, func(ctx context.Context, key string) (*counter[message[Tag]], error) {
			return loadCounterOf[message[Tag]](ctx, w, key)
		}, opts...)
	case p.style == published, p.style == broadcast:
		_, err = actors.Subscribe(w.sys, p.name, handle, opts...)
	case p.style == requested:
		_, err = actors.Respond(w.sys, p.name, func(ctx context.Context, m message[Tag]) (note, error) { return note(m), handle(ctx, m) }, opts...)
	default:
		_, err = actors.Handle(w.sys, p.name, handle, opts...)
	}
	return func(ctx context.Context, tx *sql.Tx, n note, opts ...actors.SendOption) error {
		switch m := message[Tag](n); {
		case p.outbox:
			return durable.Send(ctx, w.store, tx, m, opts...)
		case p.style == published || p.style == broadcast:
			return actors.Publish(ctx, w.sys, m, opts...)
		case p.style == requested:
			reply, err := actors.Request[note](ctx, w.sys, m, opts...)
			if err == nil && reply != n {
				w.history.add(event{What: broken, Text: fmt.Sprintf("%v got the reply to %v", n, reply)})
			}
			return err
		default:
			return actors.Send(ctx, w.sys, m, opts...)
		}
	}, err
}

package durable

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// A lane is the outbox's queue for one recipient. It has its own lines and its own source, so it waits for
// no other. As in a subscription, a node claims only the types that it can forward there.

// The name of a lane is one of these, and that of its recipient.
const (
	lanePrefix     = outboxQueue + ":"
	subscriberLane = lanePrefix + "subscriber:"
	handlerLane    = lanePrefix + "handler:"
	carrierLane    = lanePrefix + "carrier:"
)

func laneOf(r *wire.Recipient) string {
	switch name := string(r.GetName()); r.GetKind() {
	case wire.Recipient_SUBSCRIBER:
		return laneNamed(subscriberLane, name)
	case wire.Recipient_HANDLER:
		return laneNamed(handlerLane, name)
	default:
		return laneNamed(carrierLane, name)
	}
}

// laneNamed takes any name, as an actor in memory can have.
func laneNamed(prefix, name string) string {
	if !storable(name) {
		name = fmt.Sprintf("#%x", digest("lane", []byte(name)))
	}
	return prefix + name
}

// lanes is those that have had rows, and to whose recipients this node can forward.
type lanes struct {
	relay *relay
	done  chan struct{} // closed once watch has returned

	mu   sync.Mutex // taken before the keeper's
	open map[string]*source
}

// expect makes ready for a row that is about to enter a lane.
func (l *lanes) expect(queue, typ string) {
	if !slices.Contains(l.typesOf(queue), typ) {
		l.review(queue)
	}
}

// typesOf returns those that this node takes in a lane.
func (l *lanes) typesOf(queue string) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if s := l.open[queue]; s != nil {
		return s.intake.types
	}
	return nil
}

// review opens those of these lanes that this node can serve, and brings the open ones up to date with its actors.
// It returns the lanes that still hold rows for a recipient which has gone.
func (l *lanes) review(queues ...string) (stranded []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	queues = slices.DeleteFunc(slices.Clone(queues), func(queue string) bool { return l.open[queue] != nil || !strings.HasPrefix(queue, lanePrefix) })
	if len(queues)+len(l.open) == 0 {
		return nil
	}
	k := &l.relay.store.keeper
	reaches := slices.Collect(l.relay.store.attach.Load().conn.Reaches)
	for _, queue := range slices.AppendSeq(queues, maps.Keys(l.open)) {
		s, in := l.open[queue], &intake{general: true, types: l.relay.store.typesFor(queue, reaches)}
		if s == nil {
			if in.types != nil {
				s = l.relay.sourceOf(queue)
				s.intake, l.open[queue] = in, s
				k.consume(s)
			}
			continue
		}
		k.mu.Lock()
		if !slices.Equal(s.intake.types, in.types) {
			s.setIntake(in)
		}
		if in.types == nil && len(s.holds) == 0 {
			s.close()
			delete(l.open, queue)
		} else if in.types == nil {
			stranded = append(stranded, queue)
		}
		k.mu.Unlock()
	}
	return stranded
}

// typesFor returns the wire names that can be forwarded from a lane.
func (s *Store) typesFor(queue string, reaches []router.Reach) (types []string) {
	for _, r := range reaches {
		if s.serves(r, queue) {
			types = append(types, r.WireNames...)
		}
	}
	slices.Sort(types)
	return types
}

// serves lets a handler be renamed, and a type go to another broker, while rows wait.
func (s *Store) serves(r router.Reach, queue string) bool {
	switch {
	case strings.HasPrefix(queue, handlerLane):
		return r.HasHandler
	case strings.HasPrefix(queue, carrierLane):
		return r.Via != nil && s.carrierName(r.Via) != "" ||
			slices.ContainsFunc(r.AlsoTo, func(c transport.Carrier) bool { return laneNamed(carrierLane, s.carrierName(c)) == queue })
	}
	return slices.ContainsFunc(r.Subscribers, func(name string) bool { return laneNamed(subscriberLane, name) == queue })
}

// watch finds the lanes that other nodes have filled, and keeps the open ones up to date.
func (l *lanes) watch(ctx context.Context) {
	defer close(l.done)
	ticker := time.NewTicker(pollEvery)
	defer ticker.Stop()
	for ctx.Err() == nil {
		consumed := l.relay.store.keeper.consumedQueues()
		others, _ := l.relay.store.otherQueues(ctx, lanePrefix, consumed) // the keeper reports an outage
		l.review(slices.Concat(consumed, others)...)
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
	}
}

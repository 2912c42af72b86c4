package durable

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// Every message of the outbox enters by one queue, which has one line for each key. From the head of
// that it is sorted: it becomes a row in the lane of each recipient. That waits for nobody, and keeps
// a key's order for each recipient, whether the writer knew of that recipient or not.

// carrierName is empty for the store itself.
func (s *Store) carrierName(c transport.Carrier) string {
	if service, ok := c.(transport.Service); ok {
		return service.Name()
	} else if c == transport.Carrier(s) {
		return ""
	}
	return "transport"
}

// isStore reports whether a recipient is the store itself. That is as quick as a lane would be, so it has none.
func isStore(r *wire.Recipient) bool {
	return r.GetKind() == wire.Recipient_CARRIER && len(r.GetName()) == 0
}

func isActor(r *wire.Recipient) bool {
	return r.GetKind() == wire.Recipient_SUBSCRIBER || r.GetKind() == wire.Recipient_HANDLER
}

// named returns recipients as they are stored.
func (s *Store) named(found []router.Recipient, kind transport.Kind) (list []*wire.Recipient) {
	for _, f := range found {
		r := &wire.Recipient{Kind: wire.Recipient_SUBSCRIBER, Name: []byte(f.Name), OnEveryNode: f.IsEveryNode}
		switch {
		case f.IsCopy:
			r.Kind, r.Name = wire.Recipient_COPY, []byte(s.carrierName(f.Carrier))
		case f.Carrier != nil:
			r.Kind, r.Name = wire.Recipient_CARRIER, []byte(s.carrierName(f.Carrier))
		case f.Name == "": // a handler that the cluster expects back, and that this node has never met
			continue
		case kind == transport.Handler:
			r.Kind = wire.Recipient_HANDLER
		}
		if !slices.ContainsFunc(list, func(other *wire.Recipient) bool { return proto.Equal(r, other) }) {
			list = append(list, r)
		}
	}
	return list
}

// address records whom a new message is for, and returns its parcels.
//
// A relay of the first release reads no recipients, but it does keep to a row's Target. So where that
// can name each recipient, each gets a row of its own. Any other row has an audience for such a relay.
func (s *Store) address(a *attachment, p *parcel, value any, isCarried bool) []*parcel {
	to := p.stored.GetTarget().Address()
	found, _ := a.conn.Recipients(value, *to) // the relay will meet the same error, or know better
	list := s.named(found, to.Kind)
	if len(list) == 0 || len(list) == 1 && isStore(list[0]) {
		return []*parcel{p}
	}
	p.stored.Recipients = list
	if to.Kind == transport.Handler || to.Name != "" {
		return []*parcel{p}
	} else if isCarried || slices.ContainsFunc(found, func(r router.Recipient) bool { return r.IsCopy || r.IsEveryNode }) {
		p.stored.Audience, p.stored.Writer = uint32(a.conn.Audience(value)), a.sys.ID()
		return []*parcel{p}
	}
	parcels := make([]*parcel, len(list))
	for i, r := range list {
		own := *p
		own.stored = onlyFor(p.stored, r)
		parcels[i] = &own
	}
	return parcels
}

// onlyFor returns a copy of a row's envelope for one of its recipients.
func onlyFor(stored *wire.Stored, r *wire.Recipient) *wire.Stored {
	own := proto.CloneOf(stored)
	own.Recipients, own.Audience, own.Writer = []*wire.Recipient{r}, 0, ""
	if r.GetKind() == wire.Recipient_SUBSCRIBER && own.GetTarget() != nil {
		own.Target.Name = r.GetName()
	}
	return own
}

// errFewSubscribers is about a row of the first release, which has a count in place of names.
var errFewSubscribers = errors.New("this node knows fewer subscribers than it had")

// recipientsOf decides whom a row is for, if its writer could not.
func (r *relay) recipientsOf(c *consignment) ([]*wire.Recipient, error) {
	if list := c.stored.GetRecipients(); list != nil {
		return list, nil
	} else if err := c.open(); err != nil {
		return nil, err
	} else if had := int(c.stored.GetAudience()); had > 0 && c.conn.Audience(c.m.Value) < had {
		return nil, fmt.Errorf("%w, which is %d", errFewSubscribers, had)
	}
	found, err := c.conn.Recipients(c.m.Value, c.to)
	switch list := r.store.named(found, c.to.Kind); {
	case err != nil || list != nil:
		return list, err
	case c.to.Name != "" && !c.stored.GetOptional():
		return []*wire.Recipient{{Kind: wire.Recipient_SUBSCRIBER, Name: []byte(c.to.Name)}}, nil
	}
	return nil, fmt.Errorf("%w: nothing takes %s", actors.ErrNoHandler, c.m.Type)
}

// sort takes a row out of the first queue, for all of its recipients at once.
func (r *relay) sort(ctx context.Context, c *consignment) error {
	list, err := r.recipientsOf(c)
	if err != nil {
		return err
	}
	// A carrier that has no subscriber is waited for only if the message would otherwise reach nobody.
	isKept := c.stored.GetOptional() || slices.ContainsFunc(list, isActor)
	if slices.ContainsFunc(list, isStore) {
		if err := c.open(); err != nil {
			return err
		}
		err := c.conn.Forward(ctx, c.to, c.m) // by its ID, the store drops a repeat
		if len(list) == 1 || err != nil && !errors.Is(err, actors.ErrNoHandler) {
			return err
		}
		isKept = isKept || err == nil
	}
	var rows []row
	for _, to := range list {
		if isStore(to) {
			continue
		}
		own := onlyFor(c.stored, to)
		own.Optional, own.MayHaveRun, isKept = isKept && !isActor(to), c.m.Redelivered, true
		rows = append(rows, row{queue: laneOf(to), state: ready, priority: c.priority, envelope: encode(own), body: c.body, parcel: &parcel{stored: own}}.placed())
		r.lanes.expect(laneOf(to), c.m.Type)
	}
	return r.moves.commit(ctx, r.store, &move{from: ending{fence: c.fence, queue: outboxQueue, line: c.line}, to: rows})
}

// move is a held row, and those that take its place.
type move struct {
	from ending
	to   []row
	in   *txn // the latest that has made it
}

// moves is those that wait for a commit. The first to get into a transaction makes them all, so that they cost it one round trip.
type moves struct {
	mu      sync.Mutex
	pending []*move
}

func (ms *moves) commit(ctx context.Context, s *Store, own *move) error {
	ms.mu.Lock()
	ms.pending = append(ms.pending, own)
	ms.mu.Unlock()
	defer func() {
		ms.mu.Lock()
		defer ms.mu.Unlock()
		ms.pending = slices.DeleteFunc(ms.pending, func(m *move) bool { return m == own })
	}()
	return s.do(ctx, func(t *txn) {
		if own.in == t { // only the keeper uses that field
			return
		}
		ms.mu.Lock()
		all := slices.Clone(ms.pending)
		ms.mu.Unlock()
		t.move(all)
	})
}

// move passes over the rows that have lost their leases, or have moved already.
func (t *txn) move(all []*move) {
	slices.SortFunc(all, func(a, b *move) int { return cmp.Compare(a.from.seq, b.from.seq) })
	endings := make([]ending, len(all))
	for i, m := range all {
		endings[i], m.in = m.from, t
	}
	deleted := t.finish(endings)
	t.flush()
	var rows []row
	for _, m := range all {
		if deleted[m.from.fence] {
			rows = append(rows, m.to...)
		}
	}
	t.addRows(rows)
}

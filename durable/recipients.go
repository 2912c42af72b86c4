package durable

import (
	"context"
	"errors"
	"fmt"
	"slices"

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

// recipientsFor returns whom a new message is for, or nil if a relay is to decide.
func (s *Store) recipientsFor(a *attachment, value any, to transport.Address) []*wire.Recipient {
	found, _ := a.conn.Recipients(value, to) // the relay will meet the same error, or know better
	if list := s.named(found, to.Kind); len(list) != 1 || !isStore(list[0]) {
		return list
	}
	return nil
}

// onlyFor returns a copy of a row's envelope for one of its recipients.
func onlyFor(stored *wire.Stored, r *wire.Recipient) *wire.Stored {
	own := proto.CloneOf(stored)
	own.Recipients, own.Audience = []*wire.Recipient{r}, 0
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

// sort makes the rows that take the place of one in the first queue.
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
		rows = append(rows, row{queue: laneOf(to), priority: c.priority, key: c.key, flow: c.flow, envelope: encode(own), body: c.body, follows: c.fence})
		r.lanes.expect(laneOf(to), c.m.Type)
	}
	c.next = rows
	return nil
}

package router

import (
	"fmt"
	"reflect"

	"github.com/cespare/xxhash/v2"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
)

// The deadlock detector sees one process. So a request that leaves carries the handlers that
// wait for it, each for the next. If it comes to a mailbox that one of those holds up, it is refused.

// maxAskers limits such a chain. A longer ring ends with its requests' time limits.
const maxAskers = 64

// askersBehind returns c's handler and those that wait for it, where they keep other messages from starting.
func (s *System) askersBehind(c *message.Context) (askers []message.Asker) {
	for c.Waiter() != nil && c.Attempt > 0 && len(askers) < maxAskers {
		key := ""
		if c.Key != nil {
			key = c.Key.Name
		}
		if place := Of(process.Of(c).Process()).place(key); place != 0 {
			askers = append(askers, message.Asker{Place: place, Handler: identityOf(c)})
		}
		switch t := mailbox.TicketOf(c); {
		case !c.IsRequest() || c.Err() != nil: // only a request is sure to end with its waiter
			return askers
		case t != nil && t.Carried != nil:
			return append(askers, t.Carried.Askers[:min(len(t.Carried.Askers), maxAskers)]...)
		}
		c = s.handlerOf(c.WaiterValues())
	}
	return askers
}

// place names what one of the actor's handlers holds up, or is 0 if others can run beside it.
func (a *Actor) place(key string) uint64 {
	if box := &a.spec.Mailbox; a.kind != Entities && box.Workers > 1 {
		return 0
	}
	return xxhash.Sum64String(a.System().id + a.Name() + "/" + key)
}

func identityOf(c *message.Context) uint64 { return uint64(reflect.ValueOf(c).Pointer()) }

// checkRing returns ErrDeadlock if one of askers holds up the actor's messages with this key.
func (a *Actor) checkRing(askers []message.Asker, key string) error {
	if len(askers) == 0 {
		return nil
	}
	if a.kind != Entities {
		key = ""
	}
	place := a.place(key)
	for _, asker := range askers {
		if asker.Place != place {
			continue
		}
		for _, c := range a.Mailbox().Handlers() {
			if identityOf(c) == asker.Handler {
				return fmt.Errorf("%w: %q is waiting for the request that has come back to it, through other nodes", sentinel.ErrDeadlock, process.Of(c).Name())
			}
		}
	}
	return nil
}

// checkRing is for a request that stays in this process, but may close a ring that has left it.
func (s *sending) checkRing(to *Actor) error {
	if s.From == nil || !s.sys.IsClustered() {
		return nil
	}
	return to.checkRing(s.sys.askersBehind(s.From), s.key)
}

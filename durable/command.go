package durable

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/entitystore"
	"github.com/mailroom/mailroom/internal/scope"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

const (
	maxReminders = 1000 // of one entity
	maxSends     = 10_000
	maxSendBytes = 64 << 20
	stateRetry   = 5 * time.Second // between tries of a command whose entity's state cannot be read

	// The headers of a reminder's message.
	reminderHeader = "mailroom-reminder"
	tokenHeader    = "mailroom-reminder-token"
)

var errCommandEnded = invalidf("the entity's command has returned, so nothing more can be part of its commit")

// command gathers the effect of one run of a durable entity's handler. It implements entitystore.Command.
type command struct {
	store    *Store
	hold     *hold
	key      string
	before   *wire.Entity
	openGate func()

	mu        sync.Mutex
	effect    effect
	tokens    map[string]string // those of before, until it changes them
	isDeleted bool
	bytes     int
	hasEnded  bool
}

func commandOf(ctx context.Context, s *Store) *command {
	if c, ok := ctx.Value(scope.Private[command]{}).(*command); ok && c.store == s {
		return c
	}
	return nil
}

func (s entityStore) Begin(ctx context.Context, key string) (context.Context, entitystore.Command, error) {
	conn := s.attach.Load().conn
	h, _ := conn.ReceiptOf(ctx).(*hold)
	if h == nil || h.cell == nil {
		return nil, nil, supervisor.Permanent(invalidf("a durable entity runs only the commands that come from its store; send this one with actors.Send"))
	} else if err := entitystore.CheckKey(key); err != nil {
		return nil, nil, supervisor.Permanent(err)
	}
	k := &s.keeper
	k.mu.Lock()
	before, damaged, isTakenBack := h.cell.record, h.cell.damaged, h.reported || h.gone
	hasRun, lacksID := h.effect != nil, h.lacksItsID()
	k.mu.Unlock()
	if isTakenBack {
		return ctx, nil, nil
	} else if hasRun {
		return nil, nil, supervisor.Permanent(invalidf("a message can run one command of a durable entity, and a stage has run a second"))
	}
	if lacksID {
		if isOwn, err := h.takeIDBack(ctx); !isOwn {
			return ctx, nil, err
		}
	}
	c := &command{store: s.Store, hold: h, key: key, before: before, tokens: before.GetReminders(), openGate: func() {}}
	switch headers := actors.MessageOf(ctx).Headers; {
	case damaged != nil && c.Wait(damaged):
		return ctx, nil, nil
	case damaged != nil:
		return nil, nil, supervisor.Permanent(damaged)
	case before != nil && string(before.GetKey()) != key:
		return nil, nil, supervisor.Permanent(invalidf("the keys %q and %q have the same hash, so only the first can be an entity; use another", before.GetKey(), key))
	case headers[tokenHeader] == "":
	case headers[tokenHeader] != c.tokens[headers[reminderHeader]]:
		return ctx, nil, nil
	default:
		c.setToken(headers[reminderHeader], "")
	}
	c.openGate = conn.CloseGate(ctx, c.keepSend)
	return context.WithValue(ctx, scope.Private[command]{}, c), c, nil
}

func (c *command) State() *entitystore.State { return stateOf(c.before) }

// change runs an edit, unless the command has ended.
func (c *command) change(edit func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.hasEnded {
		return errCommandEnded
	}
	return edit()
}

// keepSend stores a message straight in its queues if the store is its only recipient, and otherwise in the outbox.
func (c *command) keepSend(_ context.Context, m transport.Message, to transport.Address, via transport.Transport) error {
	p, err := c.store.parcelForOutbox(&m, to)
	if err != nil {
		return err
	}
	if via != transport.Transport(c.store) || p.stored.GetRecipients() != nil {
		// As outside a command, a publish that has no subscriber is for nobody.
		p.outbox, p.dedup, p.stored.Optional = true, false, to.Kind == transport.Subscription && to.Name == "" && (via != nil || p.stored.GetRecipients() == nil)
	} else if _, err := c.store.Route(to); err != nil {
		return err
	}
	return c.add(p)
}

func (c *command) add(p *parcel) error {
	if p.want() != transport.Nothing && !p.isFuture() {
		return errAwaitedInTx
	}
	return c.change(func() error {
		if len(c.effect.sends) >= maxSends || c.bytes+len(p.body) > maxSendBytes {
			return fmt.Errorf("%w: one command can send %d messages and %d MiB; spread them over several", actors.ErrTooLarge, maxSends, maxSendBytes>>20)
		}
		c.effect.sends, c.bytes = append(c.effect.sends, p), c.bytes+len(p.body)
		return nil
	})
}

func (c *command) Remind(ctx context.Context, name string, after time.Duration, msg any) error {
	if !storable(name) {
		return invalidf("a reminder's name must be 1 to 500 bytes of text")
	}
	token, isKept := rand.Text(), false
	opts := []actors.SendOption{actors.After(max(after, 1)), actors.Header(reminderHeader, name), actors.Header(tokenHeader, token)}
	err := c.store.attach.Load().conn.Prepare(ctx, msg, opts, func(_ context.Context, m transport.Message, _ transport.Address, via transport.Transport) error {
		if m.Key != c.key {
			return invalidf("the reminder %q of the entity %q has a command for %q; use actors.Send with actors.After for another entity", name, c.key, m.Key)
		} else if err := c.store.encode(&m, via); err != nil {
			return err
		}
		p := newParcel(&m, transport.Address{Kind: transport.Handler})
		p.wait, isKept = max(p.wait, time.Microsecond), true // so that it can be replaced until it is due
		return c.change(func() error {
			if _, isSet := c.tokens[name]; !isSet && len(c.tokens) >= maxReminders {
				return fmt.Errorf("%w: an entity can have %d reminders", actors.ErrTooLarge, maxReminders)
			}
			c.replace(name, token, p)
			return nil
		})
	})
	if err == nil && !isKept {
		err = invalidf("an interceptor stopped the reminder")
	}
	return err
}

func (c *command) CancelReminder(name string) error {
	return c.change(func() error {
		if _, isSet := c.tokens[name]; isSet {
			c.replace(name, "", nil)
		}
		return nil
	})
}

// replace needs the lock.
func (c *command) replace(name, token string, p *parcel) {
	if c.effect.reminders == nil {
		c.effect.reminders = map[string]*parcel{}
	}
	ticket := reminderTicket(c.hold.source.set.name, c.key, name)
	if c.effect.reminders[string(ticket)] = p; p != nil {
		p.reminder = ticket
	}
	c.setToken(name, token)
}

func (c *command) setToken(name, token string) {
	if !c.effect.isChanged {
		c.effect.isChanged, c.tokens = true, maps.Collect(maps.All(c.tokens))
	}
	if c.tokens[name] = token; token == "" {
		delete(c.tokens, name)
	}
}

func (c *command) Delete() error {
	return c.change(func() error {
		for name := range maps.Clone(c.tokens) {
			c.replace(name, "", nil)
		}
		c.isDeleted = true
		return nil
	})
}

// end reports false if it had ended.
func (c *command) end() bool {
	return c.change(func() error { c.hasEnded = true; c.openGate(); return nil }) == nil
}

func (c *command) Discard() { c.end() }

func (c *command) Keep(state *entitystore.State) {
	if !c.end() {
		return
	}
	e := &c.effect
	next := &wire.Entity{Key: []byte(c.key), Revision: c.before.GetRevision(), State: c.before.GetState(), Reminders: c.tokens}
	switch {
	case c.isDeleted && len(c.tokens) == 0:
		e.isChanged = c.before != nil
	case c.isDeleted:
		next.State, e.record = nil, next
	case state != nil:
		next.Revision, next.State, e.record, e.isChanged = int64(state.Revision), state.Body, next, true
	case len(next.GetState()) > 0 || len(c.tokens) > 0:
		e.record = next
	}
	if e.isChanged && e.record != nil {
		e.encoded = encode(e.record)
	}
	k := &c.store.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	c.hold.effect = e
}

func (c *command) Wait(cause error) bool {
	h := c.hold
	c.end()
	if transport.Want(h.stored.GetEnvelope().GetWant()) == transport.Reply {
		return false
	}
	c.store.stalls.note(h.queue, h.seq, fmt.Errorf("%w: the commands of the entity %q of %q wait: %w", actors.ErrWaiting, c.key, h.source.set.name, cause))
	h.report(outcome{deferred: true, wait: stateRetry, attempts: h.attempts})
	k := &c.store.keeper
	k.mu.Lock()
	held := h.held
	h.revoked = true
	k.mu.Unlock()
	if held != nil {
		held.Revoke()
	}
	return true
}

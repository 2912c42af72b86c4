package servicebus

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
)

func (d *driver) Send(ctx context.Context, m broker.Outgoing) error {
	return d.withLink(ctx, nameOf(m.To.Topic), func(l *link) error {
		if err := d.checkSubscription(ctx, l, m.To); err != nil {
			return err
		}
		return l.SendMessage(ctx, outgoing(m, d.sendingTime()), nil)
	})
}

// recheckAfter is how long a queue that has been found is taken to be there.
const recheckAfter = time.Minute

// checkSubscription looks for the one queue that wants a message, since a topic confirms
// a message that reaches none.
func (d *driver) checkSubscription(ctx context.Context, l *link, to broker.Queue) error {
	if to.Name == "" || to.Sole {
		return nil
	}
	last, _ := l.checked.Load(to.Name)
	if at, ok := last.(time.Time); ok && time.Since(at) < recheckAfter {
		return nil
	}
	e := entityOf(to)
	found, err := d.manager.GetSubscription(ctx, e.name, e.subscription, nil)
	if isDenied(err) {
		err = peekAtSubscription(ctx, l.client, e)
	} else if err == nil && found == nil {
		err = broker.ErrNotFound
	}
	if err == nil {
		l.checked.Store(to.Name, time.Now())
	}
	return err
}

// peekAtSubscription finds out whether it exists, with only the Listen right.
func peekAtSubscription(ctx context.Context, c client, e entity) error {
	r, err := c.receiver(e)
	if err != nil {
		return err
	}
	defer func() { _ = shut(r) }() // it holds no lock
	err = touch(ctx, r)
	switch {
	case conditionOf(err) == amqp.ErrCondNotAllowed: // it has sessions
		return nil
	case isDenied(err):
		return sentinel.Invalidf("the credential cannot tell whether the subscription %s exists; give it the Listen right too", e.subscription)
	}
	return err
}

// maxLinks limits the senders of one connection. Topics can come from each send.
const maxLinks = 1000

// outlets has the connection for sends. One that is replaced is closed by its last user.
type outlets struct {
	mu      sync.Mutex
	current *outlet
	closed  bool
}

type outlet struct {
	client client
	links  map[string]*link
	users  int
}

type link struct {
	sender
	client  client
	peeker  reader   // of a letter box; it connects only if it is used
	checked sync.Map // when each queue was last found, by name
}

func (d *driver) withLink(ctx context.Context, name string, use func(*link) error) error {
	o, l, err := d.outlets.take(name, d.newClient)
	if err != nil {
		return err
	}
	broken := false
	switch err = use(l); {
	case err == nil || ctx.Err() != nil || errors.Is(err, broker.ErrNotFound) || errors.Is(err, sentinel.ErrInvalid) || isBusy(err):
	case isNotFound(err) || isDenied(err) || conditionOf(err) != "" || errors.Is(err, azservicebus.ErrMessageTooLarge) || hasCode(err, azservicebus.CodeClosed):
		d.outlets.drop(o, name, l) // the SDK would go on using a link that these have detached
	default:
		broken = true
	}
	d.outlets.leave(o, broken)
	return classify(err)
}

func (s *outlets) take(name string, newClient func() (client, error)) (*outlet, *link, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, nil, errors.New("the connection is closed")
	} else if s.current == nil {
		c, err := newClient()
		if err != nil {
			return nil, nil, err
		}
		s.current = &outlet{client: c, links: map[string]*link{}}
	}
	o := s.current
	if o.links[name] == nil {
		made, err := o.client.sender(name)
		if err != nil {
			return nil, nil, err
		}
		peeker, err := o.client.receiver(entity{name: name})
		if err != nil {
			return nil, nil, err
		}
		o.links[name] = &link{sender: made, client: o.client, peeker: peeker}
		if len(o.links) >= maxLinks {
			s.current = nil
		}
	}
	o.users++
	return o, o.links[name], nil
}

func (s *outlets) drop(o *outlet, name string, l *link) {
	s.mu.Lock()
	first := o.links[name] == l
	if first {
		delete(o.links, name)
	}
	s.mu.Unlock()
	if first {
		_ = errors.Join(shut(l), shut(l.peeker)) // they have failed already
	}
}

func (s *outlets) leave(o *outlet, broken bool) {
	s.mu.Lock()
	if o.users--; broken && s.current == o {
		s.current = nil
	}
	last := o.users == 0 && s.current != o
	s.mu.Unlock()
	if last {
		_ = shut(o.client) // no send depends on it
	}
}

func (s *outlets) close() error {
	s.mu.Lock()
	o := s.current
	unused := o != nil && o.users == 0
	s.current, s.closed = nil, true
	s.mu.Unlock()
	if unused {
		return shut(o.client)
	}
	return nil
}

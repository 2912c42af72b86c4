package mqtt

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/eclipse/paho.golang/paho"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// left is the entry of a member that has gone. A live one's is its deadline, which it
// repeats as a heartbeat, since a server that crashes publishes no wills.
const left = "left"

// idleProperty is on the heartbeat of a member that is waiting for messages.
const idleProperty = "mailroom-idle"

var errExpelled = errors.New("the queue's other consumers took this one for dead")

// roster is one member's view of a queue's consumers. Each hears of all the earlier
// ones before it hears of itself, so they agree on which is the oldest. That one leads.
// A member that has left never comes back.
type roster struct {
	driver   *driver
	queue    queue
	self     string
	deadline time.Duration
	conn     *conn
	changed  chan struct{} // only lead waits for it
	idlers   chan struct{} // poked when another member says that it is idle

	mu      sync.Mutex
	members []*member
	made    bool
	heard   time.Time // its own heartbeat
}

type member struct {
	name string
	due  time.Time // of its next heartbeat
	left bool
}

func (d *driver) join(ctx context.Context, q queue, self string, deadline time.Duration) (*roster, error) {
	c, err := d.connect(ctx, login{will: &paho.WillMessage{Topic: q.entry(self), Payload: []byte(left), Retain: true, QoS: 1}})
	if err != nil {
		d.addGhosts(q, self) // so that its share's session is deleted
		return nil, err
	}
	r := &roster{driver: d, queue: q, self: self, deadline: deadline, conn: c, changed: make(chan struct{}, 1), idlers: make(chan struct{}, 1), heard: time.Now()}
	ghosts := d.takeGhosts(q)
	var entries []*paho.Publish
	for _, ghost := range ghosts {
		entries = append(entries, retained(q.entry(ghost), left))
	}
	if err = c.watch(ctx, q.entry("+")); err == nil {
		err = c.publish(ctx, append(entries, retained(q.entry(self), deadline.String()))...)
	}
	if err != nil {
		c.abort()
		d.addGhosts(q, append(ghosts, self)...)
		return nil, err
	}
	return r, nil
}

func (d *driver) takeGhosts(q queue) []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	defer delete(d.ghosts, q)
	return d.ghosts[q]
}

// addGhosts may forget some, which are then waited out.
func (d *driver) addGhosts(q queue, members ...string) {
	const maxGhosts = 16
	d.mu.Lock()
	defer d.mu.Unlock()
	all := append(d.ghosts[q], members...) //nolint:gocritic // it is stored below
	d.ghosts[q] = all[:min(len(all), maxGhosts)]
}

// follow returns why this is no longer a member.
func (r *roster) follow(ctx context.Context) error {
	for {
		batch, err := r.conn.take(ctx, 1)
		if err != nil {
			return err
		}
		entry := batch[0]
		if lastLevel(entry.Topic) != r.self && entry.Properties.User.Get(idleProperty) != "" {
			wait.Poke(r.idlers)
		}
		silent, err := r.note(lastLevel(entry.Topic), string(entry.Payload))
		if err != nil {
			return err
		}
		for _, name := range silent {
			if err := r.conn.write(ctx, retained(r.queue.entry(name), left).Packet()); err != nil {
				return err
			}
		}
		wait.Poke(r.changed)
	}
}

// note returns the members that are overdue. It judges only as it hears itself, when
// it has also heard all that reached the server before.
func (r *roster) note(name, entry string) (silent []string, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	deadline, notAlive := time.ParseDuration(entry)
	switch {
	case name == made:
		r.made = entry != ""
		return nil, nil
	case name == r.self && !r.made:
		return nil, broker.ErrNotFound
	case name == r.self && notAlive != nil:
		return nil, errExpelled
	case entry == "":
		r.members = slices.DeleteFunc(r.members, func(m *member) bool { return m.name == name })
		return nil, nil
	}
	i := slices.IndexFunc(r.members, func(m *member) bool { return m.name == name })
	if i < 0 {
		i = len(r.members)
		r.members = append(r.members, &member{name: name})
	}
	r.members[i].due, r.members[i].left = now.Add(deadline), r.members[i].left || notAlive != nil
	if name == r.self {
		r.heard = now
		for _, m := range r.members {
			if !m.left && now.After(m.due) {
				silent = append(silent, m.name)
			}
		}
	}
	return silent, nil
}

func (r *roster) awaitLead(ctx context.Context) bool {
	return wait.Until(ctx, &r.mu, r.changed, func() bool {
		i := slices.IndexFunc(r.members, func(m *member) bool { return !m.left })
		return i >= 0 && r.members[i].name == r.self
	})
}

// awaitLeaver takes a member that has left off the list.
func (r *roster) awaitLeaver(ctx context.Context) (name string, ok bool) {
	ok = wait.Until(ctx, &r.mu, r.changed, func() bool {
		i := slices.IndexFunc(r.members, func(m *member) bool { return m.left })
		if i >= 0 {
			name = r.members[i].name
			r.members = slices.Delete(r.members, i, i+1)
		}
		return i >= 0
	})
	return name, ok
}

// beat fails by the time that the others could give this member up.
func (r *roster) beat(ctx context.Context, idle bool) error {
	r.mu.Lock()
	ctx, cancel := context.WithDeadline(ctx, r.heard.Add(r.deadline))
	r.mu.Unlock()
	defer cancel()
	beat := &paho.Publish{Topic: r.queue.entry(r.self), Payload: []byte(r.deadline.String()), Properties: new(paho.PublishProperties)}
	if idle {
		beat.Properties.User.Add(idleProperty, "1")
	}
	return r.conn.publish(ctx, beat)
}

func (r *roster) leave(ctx context.Context) error {
	err := r.conn.publish(ctx, retained(r.queue.entry(r.self), left))
	if err != nil {
		r.conn.abort()
		r.driver.addGhosts(r.queue, r.self)
		return err
	}
	r.conn.close()
	return nil
}

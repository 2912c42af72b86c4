package broker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// During a deploy, builds that take different types share a queue. This file keeps the
// roster, in which each says what it takes. See waiting.go for what a node does with the rest.

func (b *Broker) newRoster() *roster.Roster {
	return roster.New(roster.Config{
		Box: rosterBox{b}, Node: b.nodeName, Roles: b.roles, Refreshed: b.rosterRefreshed,
		Deadline: max(b.deadline, 3*b.profile.RosterLease), Lease: max(b.deadline/10, b.profile.RosterLease),
	})
}

// nodeName is empty until the broker has a system.
func (b *Broker) nodeName() string {
	if host := b.host.Load(); host != nil {
		return validText(host.Node)
	}
	return ""
}

// leaveRoster lets the other nodes know at once. If it fails, they find out by a roll call.
func (b *Broker) leaveRoster() {
	ctx, cancel := context.WithTimeout(b.last, closeLimit)
	defer cancel()
	_ = b.roster.Leave(ctx)
}

// needsNoRoster reports whether the node has yet to consume or publish anything.
func (b *Broker) needsNoRoster() bool {
	for _, t := range b.catalogue.Load().byName {
		if t.isPublished.Load() {
			return false
		}
	}
	return !b.usesRoster.Load()
}

func (b *Broker) rosterRefreshed(err error) {
	if failed := err != nil && !b.lacksRoster(err); b.rosterFails.Swap(failed) != failed && failed {
		b.log(slog.LevelWarn, "the roster could not be brought up to date; trying again", "error", err)
	}
	if b.roster.HasRetirements() { // which may delete a queue
		b.topology.forget()
	}
	b.tellFeeds()
	wait.Poke(b.sideNews)
}

// lacksRoster reports whether an error says only that the user has not made the roster.
func (b *Broker) lacksRoster(err error) bool { return b.manual && errors.Is(err, ErrNotFound) }

// tellFeeds has them look again at the messages that wait.
func (b *Broker) tellFeeds() {
	for _, f := range b.running() {
		wait.Poke(f.news)
	}
}

// rosterBox keeps the roster's entries as the letters of a second box. Nobody waits
// for most of its calls, so a driver's panic is an error.
type rosterBox struct{ b *Broker }

func (r rosterBox) call(use func(d Driver, box string) error) error {
	return guard.Call(func() error { return use(r.b.driver, r.b.rosterBox().Topic) })
}

func (r rosterBox) Put(ctx context.Context, serial string, body []byte) error {
	return r.call(func(d Driver, box string) error {
		put := func() error {
			if err := r.b.ensure(ctx, r.b.rosterBox()); err != nil {
				return err
			}
			return d.PutLetter(ctx, box, Record{Headers: map[string]string{SerialHeader: serial}, Body: body})
		}
		err := put()
		if errors.Is(err, ErrNotFound) && !r.b.manual {
			r.b.topology.forget()
			err = put()
		}
		return err
	})
}

func (r rosterBox) Read(ctx context.Context, use func(serial string, body []byte)) error {
	return r.call(func(d Driver, box string) error {
		return unlessAbsent(d.Letters(ctx, box, func(r Record) { use(r.Headers[SerialHeader], r.Body) }))
	})
}

func (r rosterBox) Delete(ctx context.Context, serials []string) error {
	return r.call(func(d Driver, box string) error { return unlessAbsent(d.DeleteLetters(ctx, box, serials)) })
}

func unlessAbsent(err error) error {
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}

// validText is for names that go in the roster, which is JSON.
func validText(name string) string { return strings.ToValidUTF8(name, "\uFFFD") }

func claimOf(actor, typ string) roster.Claim { return roster.Claim{Actor: actor, Type: validText(typ)} }

func (f *feed) rosterQueue() roster.Queue { return rosterQueueOf(f.source) }

func rosterQueueOf(q Queue) roster.Queue {
	return roster.Queue{Topic: validText(q.Topic), Name: q.Name}
}

func (b *Broker) isInbox(q roster.Queue) bool { return strings.HasPrefix(q.Topic, b.inboxOf("").Topic) }

// rosterQueue gives all the nodes' queues of an EveryNode subscription one record.
func (l *listener) rosterQueue(q Queue) roster.Queue {
	if l.endpoint.Kind == transport.Broadcast {
		q.Name = broadcastPrefix + l.endpoint.Name
	}
	return rosterQueueOf(q)
}

// inboxActor is the name by which the node's inbox knows the endpoint.
func (l *listener) inboxActor() string {
	if l.endpoint.Kind == transport.Handler {
		return ""
	}
	return l.endpoint.Name
}

// roles returns what this node does with each queue, for the roster.
func (b *Broker) roles() map[roster.Queue]roster.Role {
	roles, c, listeners := map[roster.Queue]roster.Role{}, b.catalogue.Load(), b.listening()
	inbox := roster.Role{Evictable: true}
	for _, l := range listeners {
		inbox.Takes = append(inbox.Takes, b.claims(l.inboxActor(), *l.types.Load())...)
		queues := l.queuesAmong(listeners)
		for q, handles := range queues {
			role := roster.Role{Knows: b.claims("", c.onTopic(q.Topic)), Evictable: q.Temporary}
			switch {
			case l.endpoint.Kind == transport.Subscription:
				role.Takes = b.claims("", l.typesOn(q.Topic))
				if l.hasFound(q) {
					role.Takes = append(role.Takes, l.formerClaims(q.Topic)...)
				}
			case handles != "":
				role.Takes = []roster.Claim{handlersClaim(q, handles)}
			case !l.isShared(c, q.Topic):
				continue
			}
			roles[l.rosterQueue(q)] = role
		}
		for q, s := range l.sidesOf(queues) {
			takes := l.claimsIn(s)
			if q.Ordered {
				takes = roles[rosterQueueOf(s.main)].Takes
			}
			roles[rosterQueueOf(q)] = roster.Role{Takes: takes}
		}
	}
	if host := b.host.Load(); len(inbox.Takes) > 0 && host.Named {
		slices.SortFunc(inbox.Takes, roster.CompareClaims)
		roles[rosterQueueOf(b.inboxOf(host.Node))] = inbox
	}
	return roles
}

// handlersClaim is what the handler of a type takes from one of its queues, which may be named for an alias.
func handlersClaim(q Queue, typ string) roster.Claim {
	claim := claimOf("", q.handles())
	if q.handles() != typ {
		claim.AliasOf = typ
	}
	return claim
}

// typesOn returns those of the endpoint's types that it takes from a topic.
func (l *listener) typesOn(topic string) []string {
	types := slices.Clone(*l.types.Load())
	c := l.broker.catalogue.Load() // after the types, so that it has them all
	isExtra := slices.Contains(l.endpoint.Topics, topic)
	return slices.DeleteFunc(types, func(name string) bool { return !isExtra && c.byName[name].Topic != topic })
}

// isShared reports whether a topic may have other types than the one whose name it has.
func (l *listener) isShared(c *catalogue, topic string) bool {
	return !slices.Equal(c.onTopic(topic), []string{topic}) || slices.Contains(l.endpoint.Topics, topic)
}

// record writes down what the endpoint takes. It waits only where that matters, and fails
// only for a subscription to a shared topic, whose messages another build could pass over.
func (l *listener) record(ctx context.Context) error {
	b := l.broker
	var queues []roster.Queue
	for q := range l.queues() {
		if l.isShared(b.catalogue.Load(), q.Topic) && !l.hasFound(q) {
			queues = append(queues, l.rosterQueue(q))
		}
	}
	isNeeded := queues != nil && l.endpoint.Kind == transport.Subscription
	if b.inbox != nil {
		queues = append(queues, b.inbox.rosterQueue())
	}
	if queues == nil {
		b.roster.Changed()
		return nil
	}
	if err := b.roster.Record(ctx, queues); isNeeded {
		return b.explain("recording the subscription's types in", b.rosterBox(), err)
	}
	return nil
}

// unserved returns an error for each queue of which this node knows that its messages wait: a handler's that it has
// sent to, or that of a subscription to a type that it has published, or of one that it runs with fewer types.
func (b *Broker) unserved() (waits []error) {
	view, roles, c := b.roster.Latest(), b.roles(), b.catalogue.Load()
	runs := map[string]bool{}
	for q := range roles {
		runs[q.Name] = true
	}
	isRun := func(name string) bool {
		return runs[name] || slices.ContainsFunc(view.Queues(), func(q roster.Queue) bool {
			return q.Name == name && slices.ContainsFunc(view.Taken(q), func(c roster.Claim) bool { return view.IsServed(q, c) })
		})
	}
	for _, q := range view.Queues() {
		if _, isOwn := roles[q]; isOwn || b.isInbox(q) {
			continue // its feed knows what waits there
		}
		if to := (Queue{Topic: q.Topic, Name: q.Name}); to.ForHandler() {
			if claim := claimOf("", to.handles()); b.sentTo.has(to) && view.Takes(q, claim) && !view.IsServed(q, claim) {
				waits = append(waits, fmt.Errorf(`%w: no running node handles type %q, so what is sent waits in %s; start one, or call RetireType with the subscription ""`,
					sentinel.ErrWaiting, claim.Type, to))
			}
			continue
		}
		for _, claim := range view.Taken(q) {
			t := c.byName[claim.Type]
			if matters := runs[q.Name] || t != nil && t.isPublished.Load(); matters && claim.AliasOf == "" && !view.IsServed(q, claim) {
				cure := "RetireType"
				if !isRun(q.Name) {
					cure += ", or DeleteSubscription if the whole subscription is gone for good"
				}
				where := ""
				if b.isSide(q.Topic) {
					where = fmt.Sprintf(", which has a side queue on topic %q", q.Topic)
				}
				waits = append(waits, fmt.Errorf("%w: no running node takes type %q for subscription %q%s; start one, or call %s",
					sentinel.ErrWaiting, claim.Type, q.Name, where, cure))
				break
			}
		}
	}
	return waits
}

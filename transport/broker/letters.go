package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// SerialHeader holds a dead letter's serial, which is a UUID.
const SerialHeader = "mailroom-serial"

// A letter has the body of its message. The last two headers are for people.
const (
	letterHeader = "mailroom-letter"
	actorHeader  = "mailroom-actor"
	errorHeader  = "mailroom-error"
)

// Bury implements transport.Burier. The letter has the bytes that arrived.
func (r *receipt) Bury(ctx context.Context, l transport.Letter) error {
	h, f := r.hold, r.hold.session.feed
	return f.broker.putLetter(ctx, letterRecord(f.queue, &h.Delivery, r.typ, l))
}

// bury makes a dead letter of a message that no mailbox has.
func (h *hold) bury(ctx context.Context, e *envelope, actor string, cause *transport.RemoteError) error {
	l := transport.Letter{Serial: uuid.Must(uuid.NewV7()).String(), Actor: actor, Err: cause, Time: time.Now()}
	if err := (&receipt{hold: h, typ: e.Type}).Bury(ctx, l); err != nil {
		return err
	}
	h.session.feed.broker.log(slog.LevelError, "dead letter", "actor", actor, "id", e.ID(), "error", cause)
	return nil
}

// LetterFor returns the dead letter, for PutLetter, of a message that a driver must take out of a node's queue by itself.
func LetterFor(q Queue, node string, d Delivery, serial, why string) Record {
	actor := q.Name
	if q.Temporary { // a replay goes by the name of the subscription
		actor = strings.TrimPrefix(actor, broadcastPrefix+node+".")
	}
	return letterRecord(q, &d, "", transport.Letter{Serial: serial, Actor: actor, Err: &transport.RemoteError{Node: node, Text: why}, Time: time.Now()})
}

func letterRecord(q Queue, d *Delivery, typ string, l transport.Letter) Record {
	kept := &wire.BrokerLetter{
		Actor: []byte(l.Actor), Ending: endingOf(l.Err, l.Attempts), UnixNanos: l.Time.UnixNano(), Parked: l.Parked,
		Topic: []byte(q.Topic), Queue: []byte(q.Name), Ordered: q.Ordered, Temporary: q.Temporary, Sole: q.Sole,
		ContentType: []byte(d.ContentType), Id: []byte(d.ID), Key: []byte(d.Key), Type: []byte(typ),
	}
	for name, value := range d.Headers {
		kept.Headers = append(kept.Headers, []byte(name), []byte(value))
	}
	return Record{Body: d.Body, Headers: map[string]string{
		SerialHeader: l.Serial, letterHeader: encode(kept), actorHeader: summary(l.Actor), errorHeader: summary(l.Err.Text),
	}}
}

// Letters gives use each dead letter as the broker has it: in any order, and perhaps twice.
func (b *Broker) Letters(ctx context.Context, use func(transport.Letter)) error {
	return b.readLetters(ctx, func(r Record) { use(b.letterOf(r)) })
}

func (b *Broker) readLetters(ctx context.Context, use func(Record)) error {
	if b.ctx.Err() != nil {
		return b.errClosed()
	}
	err := b.wholeLetters(ctx, func(r Record) {
		if r.Headers[SerialHeader] != "" {
			use(r)
		}
	})
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return b.explain("reading", b.letterBox(), err)
}

func (b *Broker) letterOf(r Record) transport.Letter {
	kept := new(wire.BrokerLetter)
	if !decode(r.Headers[letterHeader], kept) || kept.GetEnding().GetError() == nil {
		damaged := b.invalidf("the letter is damaged")
		return transport.Letter{
			Serial: r.Headers[SerialHeader], Err: &transport.RemoteError{Text: damaged.Error()},
			Message: &transport.Message{Payload: transport.Payload{Body: r.Body}}, Replay: func(context.Context) error { return damaged },
		}
	}
	d := Delivery{Record: Record{Headers: map[string]string{}, ContentType: string(kept.GetContentType()), Body: r.Body}, ID: string(kept.GetId()), Key: string(kept.GetKey())}
	for pair := range slices.Chunk(kept.GetHeaders(), 2) {
		d.Headers[string(pair[0])] = string(pair[len(pair)-1])
	}
	q := Queue{Topic: string(kept.GetTopic()), Name: string(kept.GetQueue()), Ordered: kept.GetOrdered(), Temporary: kept.GetTemporary(), Sole: kept.GetSole()}
	e, ending := b.readKept(&d, string(kept.GetType())), kept.GetEnding()
	e.Topic, e.GivenID = q.Topic, cmp.Or(e.GivenID, r.Headers[SerialHeader])
	l := transport.Letter{
		Serial: r.Headers[SerialHeader], Actor: string(kept.GetActor()), Err: ending.GetError().Remote(ending.GetNode()),
		Attempts: int(ending.GetAttempts()), Time: time.Unix(0, kept.GetUnixNanos()), Parked: kept.GetParked(), Message: &e.Message,
	}
	if b.isSide(q.Topic) { // a driver made it of the copy, which is also what a replay sends
		copied := hold{Delivery: d}
		copied.restore()
		shown := b.readKept(&copied.Delivery, "")
		shown.GivenID, l.Message = cmp.Or(shown.GivenID, e.GivenID), &shown.Message
	}
	l.Replay = func(ctx context.Context) error { return b.replay(ctx, q, l.Actor, e) }
	return l
}

// readKept reads a letter's message, given the type that it was taken for. That may have been
// a guess, which gives way to what a structured event says, or to a body that does not fit.
func (b *Broker) readKept(d *Delivery, takenFor string) envelope {
	e, isStructured := b.read(d)
	switch {
	case e.Type == "":
		e.assumeType(b.catalogue.Load(), takenFor)
	case isStructured && e.kind == "":
		e.Type = b.wireName(e.Type)
	default:
		e.Type = cmp.Or(takenFor, e.Type)
	}
	return e
}

// replay sends a letter's message to its queue alone. Nobody waits for it any more.
func (b *Broker) replay(ctx context.Context, q Queue, actor string, e envelope) error {
	if q.Topic == "" {
		return b.invalidf("the letter only tells of a loss, and has no message; discard it")
	}
	if q.Temporary { // that node may have gone, so this one's instance takes it
		q = b.queueOf(transport.Broadcast, actor, &transport.Type{Keyed: q.Ordered}, q.Topic)
		if !slices.ContainsFunc(b.running(), func(f *feed) bool { return f.queue == q }) {
			return fmt.Errorf("%w: %q does not run on this node", sentinel.ErrNoHandler, actor)
		}
	} else if q.Sole && actor != inboxQueue {
		e.actor = actor
	}
	e.only, e.Repeat, e.Want, e.replyTo, e.correlation, e.left = q.Name, true, transport.Nothing, "", "", 0
	err := b.send(ctx, q, &e, !q.Temporary && !q.Sole)
	if errors.Is(err, ErrNotFound) {
		return fmt.Errorf("%w: %s has no %s", sentinel.ErrNoHandler, b.Name(), q)
	}
	return err
}

// DeleteLetters implements transport.Service.
func (b *Broker) DeleteLetters(ctx context.Context, serials []string) error {
	err := b.driver.DeleteLetters(ctx, b.letterBox().Topic, b.split.records(serials))
	if err != nil && !errors.Is(err, ErrNotFound) {
		return b.explain("deleting from", b.letterBox(), err)
	}
	b.split.forget(serials)
	return nil
}

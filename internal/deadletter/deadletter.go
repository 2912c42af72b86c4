// Package deadletter keeps the messages that have failed with nobody waiting: in
// memory, in a store, or on the broker that brought them. It lists, replays and discards them.
package deadletter

import (
	"cmp"
	"context"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/transport"
)

// DeadLetter is one such message.
type DeadLetter struct {
	Serial   string // identifies the letter; a later one sorts after an earlier one
	Actor    string
	Message  any
	ID       string // the message's own, or made for it
	Source   string // the other program that gave the ID
	Key      string
	Headers  map[string]string
	Sender   string
	Priority int
	Err      error
	Attempts int
	Time     time.Time
	To       *transport.Address // set if a replay goes through a cluster, store or broker
	Parked   bool               // its key waits until it is replayed or discarded
	// Payload is the bytes in which the message came, or nil if it was never encoded. Message
	// is decoded from it, and so is a replay. It is shared, and must not change.
	Payload *transport.Payload

	wire    *registry.Wire    // of the Payload, if this process made the letter and could decode it
	size    int               // that counts against MaxDeadLetterBytes, while memory keeps it
	receipt transport.Receipt // of the carrier that has its message, until it is kept
	keeper  transport.Service // that has it, once it is listed
	resend  func(context.Context) error
}

// New returns the letter of an actor's message.
func New(actor string, u message.Undelivered) DeadLetter {
	l := DeadLetter{
		Serial: u.Serial, Actor: actor, Message: u.Message, Priority: u.Priority,
		Err: u.Err, Attempts: u.Attempts, Time: time.Now(), Parked: u.Parked,
	}
	if l.Serial == "" {
		l.Serial = uuid.Must(uuid.NewV7()).String()
	}
	e := u.Meta.Envelope()
	l.ID, l.Source, l.Key, l.Headers, l.Sender = cmp.Or(e.ID, l.Serial), e.Source, cmp.Or(e.Key, u.Key), u.Meta.Headers().Map(), e.Sender
	if r := registry.ReceivedOf(u.Meta); r != nil {
		l.Payload, l.wire = new(r.Payload), r.Wire
		if k := r.Kept; k != nil {
			l.To, l.Priority, l.receipt = new(k.Address), k.Priority, k.Receipt
		}
	}
	return l
}

// ReceiptOf returns that of the carrier which still has a new letter's message, or nil.
func ReceiptOf(l *DeadLetter) transport.Receipt { return l.receipt }

// decodeAfresh gives a letter of this process a Message that nobody has had before.
func (l *DeadLetter) decodeAfresh() {
	if l.wire == nil {
		return
	}
	msg, err := (&registry.Received{Payload: *l.Payload, Wire: l.wire}).Decode()
	if err != nil {
		msg = *l.Payload
	}
	l.Message = msg
}

// Reopen returns a letter's message for a replay, and its bytes if it has any. find gives the type of one that was never decoded.
func (b *Box) Reopen(l *DeadLetter, find func(wireName string) (*registry.Wire, error)) (msg any, r *registry.Received, err error) {
	switch raw, isUndecoded := l.Message.(transport.Payload); {
	case isUndecoded:
		r = &registry.Received{Payload: raw}
		if r.Wire, err = find(raw.Type); err != nil {
			return nil, nil, err
		}
	case l.Payload != nil && l.Message != nil:
		r = &registry.Received{Payload: *l.Payload, Wire: cmp.Or(l.wire, b.config.Types.WireOf(l.Message))}
	default:
		return l.Message, nil, nil
	}
	msg, err = r.Decode()
	return msg, r, err
}

// Filter picks dead letters. A field that is left out matches all.
type Filter struct {
	Actor  string
	ID     string
	Key    string
	Serial string
	After  string                // only those with a later Serial: for paging
	Match  func(DeadLetter) bool // any other condition
	Limit  int                   // at most so many, the oldest first
}

// Matches reports whether l meets every condition but Limit.
func (f Filter) Matches(l DeadLetter) bool {
	is := func(want, got string) bool { return want == "" || want == got }
	return is(f.Actor, l.Actor) && is(f.ID, l.ID) && is(f.Key, l.Key) && is(f.Serial, l.Serial) &&
		l.Serial > f.After && (f.Match == nil || f.Match(l))
}

// Store keeps a system's dead letters in place of its memory. It must
// be safe for concurrent use, and honour its contexts. It keeps a letter's Payload, if that is
// set, since the Message may lack fields that another build knows.
type Store interface {
	// Put keeps letters. If it fails, a carried message goes back to its carrier, or
	// is retried if others must wait for it, and any other letter is kept in memory.
	Put(ctx context.Context, letters []DeadLetter) error
	// List returns the letters that match, in order of Serial.
	List(ctx context.Context, filter Filter) ([]DeadLetter, error)
	// Delete forgets letters. An unknown serial is no error.
	Delete(ctx context.Context, serials []string) error
}

// keyHolder is a Store that also carries messages, and can keep a parked
// key waiting in place of a mailbox. Each method reports whether it had the message.
type keyHolder interface {
	Park(ctx context.Context, l DeadLetter) (bool, error)
	Resume(ctx context.Context, serial string) (bool, error)
}

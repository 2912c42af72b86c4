package broker

import (
	"context"
	"errors"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// Driver is one kind of broker, reduced to topics and queues. A topic copies each
// message to all its queues, and a queue keeps it until a consumer acknowledges it.
//
// Its methods are called concurrently, must honour their contexts, and connect
// again by themselves if they need to. They make one try: the [Broker] backs off
// and repeats them, unless the error matches actors.ErrInvalid or
// actors.ErrTooLarge. No error may hold a credential.
//
// Names are any text. A driver maps them to legal ones, the same way on every node.
type Driver interface {
	// Declare makes q's topic and, if it has a Name, the queue, which collects all
	// that is sent after Declare returns. What exists already is left as it is; if it
	// cannot serve as q, the error matches actors.ErrInvalid. It is also called while
	// the queue is being consumed, and must not disturb that.
	Declare(ctx context.Context, q Queue) error
	// Remove deletes a queue and its messages, and the topic too if it is Sole.
	// One that does not exist is no error.
	Remove(ctx context.Context, q Queue) error
	// Send returns once the broker has confirmed the message. It makes no topology:
	// see [ErrNotFound]. It may return transport.ErrNoSubscriber for a message that
	// has no To.Name and reached no queue.
	Send(ctx context.Context, m Outgoing) error
	// Consume starts a consumer of a queue. ctx covers only the start.
	Consume(ctx context.Context, q Queue, c Consumption) (Session, error)

	// DeclareLetters makes the letter box: a queue, topic or stream of that name, which
	// keeps dead letters. All nodes use it at once. The roster, in which nodes record what
	// they take, is a second box, with few and small letters that every node reads often.
	DeclareLetters(ctx context.Context, box string) error
	// PutLetter returns once the broker has confirmed the letter. It has its serial in
	// [SerialHeader], and up to three more headers.
	PutLetter(ctx context.Context, box string, r Record) error
	// Letters gives use every letter, in any order and perhaps twice, and leaves
	// them where they are. It calls use on the caller's goroutine.
	Letters(ctx context.Context, box string, use func(Record)) error
	// DeleteLetters forgets letters. An unknown serial is no error.
	DeleteLetters(ctx context.Context, box string, serials []string) error

	Close() error
}

// ErrNotFound is a driver's error for a topic, queue or letter box that does not exist.
var ErrNotFound = errors.New("mailroom: the topic or queue does not exist")

// Profile describes a driver.
type Profile struct {
	Name string // such as "nats"
	// Features needs only Order and what follows it; the Broker fills in the rest.
	Features transport.Features
	// SharesKeys says that the consumers of an Ordered queue each get some of its keys: see Delivery.Share.
	// Otherwise a driver with Entities gives one consumer the whole queue.
	SharesKeys bool
	// Uncounted says that a Delivery's Count is 2 for each message that may have come before, and never more.
	// The Broker then counts crashes in the roster, so the Features may have CountsCrashes.
	Uncounted bool
	// MaxSize limits a message's body and headers together, in bytes.
	MaxSize int
	// MaxHeaders, unless it is 0, limits their number. It must be at least 9.
	MaxHeaders int
	// HeaderPrefix goes before the name of a CloudEvents attribute, as the protocol's binding says.
	HeaderPrefix string
	// PercentEncoded says that the binding has the values of attributes percent-encoded, so they are ASCII.
	PercentEncoded bool
	// ContentTypeAttribute says that the binding has a header for datacontenttype, as for any attribute.
	ContentTypeAttribute bool
	// Reserved, if set, reports a header name that means something to the broker or driver.
	Reserved func(name string) bool
	// MinDeadline is the least [AckDeadline].
	MinDeadline time.Duration
	// RosterLease is how long a node may rely on one reading of the roster. A build that
	// adds a type to a subscription waits that long once. The default is 1 s.
	RosterLease time.Duration
}

// Queue is a named queue of a topic or, with no Name, only the topic.
type Queue struct {
	Topic, Name string
	// Ordered says that the messages of a key must go to one consumer at a time, in
	// order. After a consumer ends, the next gets each key's unacknowledged messages first.
	Ordered bool
	// Temporary says that it is one node's, which removes it as it stops. The broker
	// should remove it once it has had no consumer for [Expiry], and not before.
	Temporary bool
	// Sole says that the topic exists for this queue alone.
	Sole bool
}

// Expiry is how long a Temporary queue outlives a node that has died.
const Expiry = 10 * time.Minute

// Record is a message as a broker holds it. In one that is sent, a header's name is
// a letter and then letters, digits, '-' and '_', and its value is printable ASCII,
// not empty, with no space at either end. That of an attribute may also be UTF-8 with no
// control characters, unless the Profile has PercentEncoded. The Body may be empty, or any bytes.
type Record struct {
	Headers     map[string]string
	ContentType string // empty if another program gave none
	Body        []byte
}

// Outgoing is a message to send. A driver must not change it.
type Outgoing struct {
	Record
	// To has a Name if only that queue wants the message. A driver that cannot reach
	// one queue sends it to the topic, and the other queues' consumers pass it over.
	To Queue
	// ID is the same for each try and for a replay, and a sender may use it again,
	// so the broker must not drop repeats by it.
	ID    string
	Key   string        // any bytes; empty for none, even if To is Ordered
	Delay time.Duration // before it can be received; it must hold up no other message
	TTL   time.Duration // if not 0, the broker may drop it after so long
}

// Consumption is how a queue is consumed.
type Consumption struct {
	Node     string // the consumer's, unique among the living
	Prefetch int    // the most unacknowledged messages that it has while none of them is stuck
	// MaxHeld is the most that it ever has. Messages that wait for a stuck key or for
	// another build stay unacknowledged, and Receive must go on to those behind them.
	MaxHeld int
	// Deadline is about how long after this consumer dies its messages go to another.
	Deadline time.Duration
	// Lose tells the Broker that some messages have gone, or are about to go, to
	// another consumer. It cancels their handlers, does not acknowledge them, and
	// stops the entities of their Share. which is also applied to the result of a Receive that
	// is under way, so it must never match a later delivery of the same message.
	Lose func(which func(token any) bool)
	// Cede is Lose for shares that no other consumer can get until it returns. It waits for their entities to stop.
	Cede func(which func(token any) bool)
}

// Session is one consumer. Receive, Ack and Keep each have a goroutine. An error
// from any of them ends the session: its handlers are cancelled, and after Close
// and a back-off the queue is declared and consumed again. [ErrPassing] is the exception.
type Session interface {
	// Receive waits for 1 to limit messages, or may return none. What it returns is
	// the caller's to give back, even with an error. With those that are unacknowledged,
	// limit never comes to more than MaxHeld.
	Receive(ctx context.Context, limit int) ([]Delivery, error)
	// Ack says that messages are done with, in any order.
	Ack(ctx context.Context, tokens []any) error
	// Keep is called three times a Deadline or more, with the messages that are not
	// acknowledged, if any. It keeps them from other consumers, and fails if the broker
	// cannot be reached or the queue has gone. An Ack may overtake it.
	Keep(ctx context.Context, tokens []any) error
	// Close gives back the unacknowledged messages, which are in the order of their
	// arrival, and any that it has fetched ahead. It frees everything even if it fails.
	// No other call is under way.
	Close(ctx context.Context, tokens []any) error
}

// Exclusive is the Session of an Ordered queue, in a driver that has Entities.
type Exclusive interface {
	// Assure asks the broker whether the consumer still has what it has been given, and renews that.
	// It is called only after a delivery, and may overlap any call but Close.
	Assure(ctx context.Context) (Assurance, error)
}

// Assurance is a broker's word that no other consumer gets this one's keys.
type Assurance struct {
	Lasts time.Duration // from the start of the call, even if the process is frozen
	// EndsWithConnection says that the broker does not wait that long once it sees the connection end. The next owner then does.
	EndsWithConnection bool
	// Epoch is higher than any that was given to a share's earlier consumers. Only a Profile with SharesKeys needs it.
	Epoch uint64
}

// Unhurried is a Session whose acknowledgements may wait for up to 1 ms, to share a call of Ack.
type Unhurried interface {
	// Unhurried reports whether the broker holds back nothing, below the Prefetch, for want of one.
	Unhurried() bool
}

// Limited is a Session that may be unable to hold the MaxHeld.
type Limited interface {
	// IsAtLimit reports whether some messages cannot come until others are acknowledged. It is called on the goroutine of Keep.
	IsAtLimit() bool
}

// Lazy is a Session whose Ack returns before the broker has been told.
type Lazy interface {
	// Commit tries to tell it now. It is rare, and is called on the goroutine of Ack.
	Commit(ctx context.Context)
}

// Delivery is a message that has arrived. The driver leaves out the broker's own headers.
type Delivery struct {
	Record
	Token any // the driver's
	// Share is, with Profile.SharesKeys, a comparable value for the part of the queue that has the
	// message's key. A part that comes back to a consumer has a new one.
	Share any

	// ID and Key are the broker's own, for a message from a program that gives none.
	// ID must be the same at each delivery, or empty.
	ID, Key string
	// Count is how often it has been delivered, this time included. It is 0 or 1
	// for the first time, and 2 for a repeat that the broker does not count.
	Count int
	// Age is how long ago the broker accepted it. It must be 0 if that is not known, and above 0
	// if it is: a message that seems new may be passed over as the copy of one in another queue.
	Age time.Duration
}

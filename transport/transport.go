package transport

import (
	"context"
	"errors"
	"reflect"
	"time"
)

// Transport carries messages between processes. It must be safe for concurrent use.
//
// Sending has two steps, so that a transport which knows its consumers, as a
// cluster does, can give each its own queue and leave a local one to the caller.
// One that does not, such as a broker, has one destination: the topic.
type Transport interface {
	// Route returns the destinations of a message, in a slice that the caller must
	// not change. It does not block. Having none is an error only for an address
	// that must have one.
	Route(to Address) ([]Destination, error)
	// Listen starts deliveries to an endpoint, and returns once messages that are
	// sent to it from anywhere will arrive.
	Listen(ctx context.Context, endpoint Endpoint, consumer Consumer) (Listener, error)
}

// Directory is a Transport that knows the endpoints of other nodes.
type Directory interface {
	// Find returns the exposed actor with this name on this node, and has gone,
	// unless it is nil, called once, with no lock held, when it has stopped or been lost.
	Find(node, name string, gone func(error)) (Endpoint, Queue, error)
}

// Kind says how an endpoint is reached.
type Kind uint8

// The kinds of endpoint. Their numbers travel.
const (
	Subscription Kind = iota + 1 // the instances with one name share the work
	Broadcast                    // every instance gets each message
	Handler                      // one instance for the type gets each message
	Actor                        // reached by its name and node
)

// Endpoint is an actor as other processes see it.
type Endpoint struct {
	Name  string
	Kind  Kind
	Types []string // wire names
	Keyed bool     // each message must reach the instance that owns its key
	// General says that it takes an interface. Its Types grow as more are registered,
	// and as a Handler it gives way to one of the type itself.
	General bool
	// Narrowed says that a General one takes only the types of a list.
	Narrowed bool
	// Accepts reports whether a General one takes a type once that is registered.
	Accepts func(reflect.Type) bool
	// Topics are listened on beside those of its types.
	Topics []string
	// Prefetch, unless it is 0, limits how many unsettled messages are taken from each queue.
	Prefetch int

	// What the mailbox is like, for a transport that fetches ahead:
	AtOnce  int // messages that can run together
	Delayed bool
	// NoDuplicates says that it drops a message only while another of its key is in it.
	NoDuplicates bool
	Flow         Flow
}

// Address says where a message is going.
type Address struct {
	Kind    Kind // Subscription for all of a type's subscribers, Handler or Actor
	Type    string
	Key     string
	FlowKey string
	Node    string // only this one
	Name    string // only the endpoint with this name
	Topic   string // in place of the type's
	Delayed bool

	// Entities is the name of the Keyed endpoint that takes the type in this process, if one does.
	Entities string
	// Elsewhere asks again for a message that the Here of a Subscription or Handler
	// refused, or cannot run. Only a Queue will do.
	Elsewhere bool
}

// Destination is one place that a message goes: Here or Queue is set. One from Route serves one message.
type Destination struct {
	// Here is a consumer of this process, to which the caller gives the message itself.
	Here Consumer
	// Stay is set beside Here if the transport must know when the message leaves that mailbox.
	Stay  Stay
	Queue Queue
	// CopiesBody says that the Queue's Put does not keep the message's Body.
	CopiesBody bool
}

// Stay is the time that a message of this process spends in one of its own mailboxes.
type Stay interface {
	// Lease returns that of the message's key, if the endpoint is Keyed.
	Lease() *Lease
	// Move is Put for a message whose lease has ended. It keeps its place among its sender's messages, and needs no room.
	Move(m Message) (Sending, error)
	// End is called once the message is settled, refused or moved. It does not block, and may be called with the caller's locks held.
	End()
}

// Queue is the sender's side of a destination.
type Queue interface {
	// Put begins to send m, and does not block. The Sending may be nil if the
	// message is accepted already, and wants no outcome.
	Put(m Message) (Sending, error)
}

// Sending is one message on its way to one destination.
type Sending interface {
	// Accepted waits until the transport has taken charge of the message. If it
	// fails, the message is not sent. A stall other than zero limits how long the
	// destination may go without progress. Call it once.
	Accepted(ctx context.Context, stall time.Duration) error
	// Outcome waits for the result of an accepted message that wants one. If ctx
	// ends first, a request is cancelled and any other message goes on.
	Outcome(ctx context.Context) (Result, error)
}

// TimedSending is a Sending that keeps a time limit more cheaply than a context does.
type TimedSending interface {
	Sending
	// OutcomeBy is Outcome with a context whose deadline is until.
	OutcomeBy(ctx context.Context, until time.Time) (Result, error)
}

// Listener is an endpoint that is being listened on.
type Listener interface {
	// SetTypes changes the endpoint's types.
	SetTypes(ctx context.Context, types []string) error
	// Withdraw ends the intake. It returns once what was on its way has been
	// delivered, or ctx has ended. Unless it is for good, senders expect the
	// endpoint back, here or elsewhere.
	Withdraw(ctx context.Context, forGood bool)
	// Close is called once the consumer takes no more messages, even from this
	// process. The cause is why its supervisor stopped it, or nil.
	Close(cause *RemoteError)
}

// ErrNoSubscriber is the error of a published message that its destination had nobody to keep for.
var ErrNoSubscriber = errors.New("mailroom: no subscriber")

// ErrSetUp marks a send that a carrier refused for the way it is set up, such as a missing
// permission or topic. The same message may be accepted once an operator has mended that.
var ErrSetUp = errors.New("mailroom: the carrier's set-up refuses it")

// ErrWouldWait is the error of a Deliver that was told not to wait, and found no room.
var ErrWouldWait = errors.New("mailroom: the mailbox has no room now")

// MovedError is the error of Deliver to a Keyed endpoint when this process does not own the
// message's key, or the sender did not know it. Route the message again by this key, with KeyIsFinal.
type MovedError struct{ Key string }

func (*MovedError) Error() string { return "mailroom: the message's key has another owner" }

// Wait says what Deliver does if the mailbox is full.
type Wait uint8

// The ways to wait.
const (
	NoWait Wait = iota // it returns ErrWouldWait
	Block
	// InLine returns, and leaves the message to wait for room in its order. The transport
	// must limit how many do. The Held is nil unless the sender waits for the outcome.
	InLine
)

// Consumer is an actor's mailbox. Package actors implements it.
type Consumer interface {
	// Deliver decodes m and puts it in the mailbox. It keeps m's
	// slices, but not m. If it returns nil, exactly one of the receipt's
	// methods ends the mailbox's part, unless the message is revoked; one that
	// cannot be decoded is settled as a dead letter. The Held may be nil.
	Deliver(ctx context.Context, m *Message, receipt Receipt, wait Wait) (Held, error)
	// Load returns about how many messages are pending. It does not block.
	Load() int
	// Rebalance says that a [Lease] has been given up, or has lapsed. It begins to stop the entities of those.
	Rebalance()
}

// Held is a message in a mailbox. Its methods do nothing once it is settled.
type Held interface {
	// Abandon says that the sender no longer waits. A request is cancelled, and
	// the failure of any other message becomes a dead letter.
	Abandon()
	// Revoke takes the message back, and cancels its handler if it is Durable. Its receipt is not called.
	Revoke()
}

// WatchedHeld is a Held that can tell whether it is worth waiting for.
type WatchedHeld interface {
	Held
	// IsMoving reports whether the message is running, or needs only its turn. It is false
	// while it waits for a retry, a delay or a pause, or behind a message that is not running.
	IsMoving() bool
}

// Receipt is the transport's side of a delivered message.
//
// One of these ends the mailbox's part: Settle, Release, a Defer that reports true,
// or [Held.Revoke]. They are called with no lock held, and the message's key stays held
// until they return. Their context has 10 s of its own, and they must honour it. If Settle
// or Release fails, that is logged, and the transport is expected to deliver again.
type Receipt interface {
	// Settle says that the message is done with, and must not come again.
	Settle(ctx context.Context, result Result) error
	// Defer says that the message has failed attempts times and is due again at
	// until. A transport that will deliver it then, ahead of the rest of its key,
	// reports true. Otherwise the mailbox holds it.
	Defer(ctx context.Context, until time.Time, attempts int) (taken bool, err error)
	// Release gives the message back, with no attempt used.
	Release(ctx context.Context) error
}

// InstantReceipt is a Receipt whose Settle neither blocks nor panics, so it needs
// no time limit or goroutine of its own.
type InstantReceipt interface {
	Receipt
	Instant()
}

// LendingReceipt is the Receipt of a message whose Body is valid only until Deliver returns.
// Most messages succeed at their first attempt, and never need it again. Likewise, its Settle does not keep a reply.
type LendingReceipt interface {
	Receipt
	// Payload returns a copy, unless the mailbox's part has ended.
	Payload() (Payload, bool)
}

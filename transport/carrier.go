package transport

import (
	"context"
	"iter"
	"log/slog"
	"math"
	"reflect"
	"time"
)

// Carrier is a store or broker: a Transport that keeps messages, and carries only
// the types that are registered with it.
type Carrier interface {
	Transport
	// Features says what it can do. Asking for anything else is an error that
	// matches errors.ErrUnsupported.
	Features() Features
	// Carry is called as a type is registered, before anything sends or listens for
	// it. It makes what the type needs, or says why it cannot.
	Carry(ctx context.Context, t Type) error
}

// AnyDelay is the MaxDelay of a carrier that can delay for any time.
const AnyDelay time.Duration = math.MaxInt64

// Features is what differs between carriers. All have named subscriptions, Send,
// Request, headers and redelivery.
type Features struct {
	Topics         bool // actors.Topic, OnTopic and FromTopics
	Broadcast      bool // actors.EveryNode
	Targeted       bool // actors.To
	ConfirmPublish bool // actors.Confirm on a Publish

	Order    bool // a type with an actors.Key keeps each key's order across nodes
	AnyKey   bool // so does actors.ByKey for a type with none
	Entities bool // a key stays on one node, or the node learns that it has been away
	Flows    bool // it keeps the promises of a [Flow]

	// CountsCrashes says that a message which keeps killing its process becomes a dead letter.
	CountsCrashes bool

	MaxDelay   time.Duration // of actors.After and At
	DelayKeyed bool          // they also work for a type with a Key

	MaxSize int // of a message with its headers, in bytes; 0 if it has no limit of its own
}

// Type is a registered message type.
type Type struct {
	Name        string   // its wire name
	Aliases     []string // that mean it too, in what arrives
	Topic       string   // empty for the default
	Go          reflect.Type
	Keyed       bool
	IsCopy      bool // it is only published here, for other programs, so no endpoint will take it
	ContentType string
	// Resembles, if set, reports whether a body that names no type can be taken for this one.
	// It cannot if it would be decoded as an empty value, with all that it has skipped.
	Resembles func(body []byte) bool
}

// Service is a Carrier that joins the life of the first system to register a type with it.
type Service interface {
	Carrier
	Name() string
	// Codec returns the codec of the types that have none of their own, or nil.
	Codec() Codec
	Start(Host) error
	// Drain stops the intake, as Shutdown begins.
	Drain(context.Context) error
	// Stop is called once every actor has stopped, and may be called again. It must
	// return soon after its context ends.
	Stop(context.Context) error
	// Health is nil while it is consuming for every endpoint.
	Health() error

	// OldestLetters yields the dead letters that match, once each and in order of serial, up
	// to limit if that is above 0. The caller may send, and delete letters, between them.
	OldestLetters(ctx context.Context, limit int, match func(Letter) bool) iter.Seq2[Letter, error]
	// DeleteLetters forgets letters. An unknown serial is no error.
	DeleteLetters(ctx context.Context, serials []string) error
}

// EventReader is a Service that can unwrap a CloudEvent which a store has kept whole, as a dead letter.
type EventReader interface {
	// ReadEvent reports whether m's body is a structured event, and if so makes m the message inside it.
	ReadEvent(m *Message) bool
}

// Host is the system that a Service works for.
type Host struct {
	ID     string // of this start
	Node   string
	Named  bool // Node was given, and not made up
	Logger *slog.Logger
}

// Letter is a dead letter that a Service keeps.
type Letter struct {
	Serial   string
	Actor    string
	Err      *RemoteError
	Attempts int
	Time     time.Time
	Parked   bool

	// These are set when it is listed:
	Message *Message
	Replay  func(context.Context) error // sends it again, as it first came, to the queue that it failed in
}

// Burier is a Receipt that can keep its message as a dead letter. It is used if the system has no store.
type Burier interface {
	Bury(ctx context.Context, l Letter) error
}

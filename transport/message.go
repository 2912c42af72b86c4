// Package transport is what package actors needs of anything that carries
// messages between processes: the wire message, codecs, and the interface that a
// cluster, store or broker implements. Users meet it only to choose a [Codec] or
// to look into a [RemoteError].
package transport

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/mailroom/mailroom/internal/message"
)

// Want is what a sender waits for.
type Want uint8

// The things that a sender can wait for.
const (
	Nothing    Want = iota
	Outcome         // and gets the error, which is then no dead letter
	Reply           // the same, and the message dies if it gives up
	Settlement      // only the end; a failure is a dead letter as usual
	AnyReply        // Outcome, with the reply if there is one
)

// Payload is an encoded value.
type Payload struct {
	Type        string // its wire name
	ContentType string // of its codec
	Body        []byte
}

type (
	// Header is text that travels with a message.
	Header = message.Header
	// Headers is a list of names and values. Of two with one name, the later counts.
	Headers = message.Headers
	// Trace is the span that sent a message.
	Trace = message.Trace
	// Asker is a handler that waits for a request.
	Asker = message.Asker
)

// HeadersOf returns a map's headers as a list.
func HeadersOf(headers map[string]string) Headers { return message.HeadersOf(headers) }

// Message is a payload and its envelope. Its Body and Headers are shared, and must not change.
type Message struct {
	Payload
	// GivenID is the sender's ID. Without one, Origin and Serial make it; see [Message.ID].
	GivenID   string
	Origin    string
	Serial    uint64
	Key       string
	FlowKey   string
	Sender    string
	Headers   Headers
	Priority  int
	Want      Want
	Due       time.Time     // zero for now
	At        time.Time     // the calendar time that the sender gave, for a transport with a clock of its own
	Repeat    bool          // it is a replay, and so no duplicate
	Deadline  time.Time     // of a request, on this process's clock; zero for none
	TimeLimit time.Duration // of a request that has no Deadline, from its acceptance

	// These are set only for a cluster. A Carrier gets the trace in the Headers.
	Trace     *Trace
	ReplyType string  // the wire name that a request asks for, unless that is an interface
	Askers    []Asker // the handlers that wait for this request, so that a ring of them is found

	// IsAccepted says that it was in a mailbox of this process, and so needs no room.
	IsAccepted bool

	// Value is what was encoded. It does not travel.
	Value any

	// These are set by the transport that delivers it:
	Source      string // the program that gave it its ID, if that is not Mailroom; an ID is unique only within its source
	Unreadable  error  // if set, it becomes a dead letter with this cause
	Redelivered bool
	KeyIsFinal  bool      // it was routed by the key that a [MovedError] gave
	KeepsReply  bool      // its Result has the reply, if there is one, though no sender waits for that
	Durable     bool      // a store or broker has it
	Attempts    int       // that have failed, where the transport keeps count
	Accepted    time.Time // by its carrier, on this process's clock; a mailbox's Delay counts from then
	Place       int64     // rises with each message that its carrier accepts; 0 if that does not say
	HasMore     bool      // its carrier had later messages of its FlowKey, which it has yet to deliver
	Retry       Retry
	Crashes     int // of consumers that had it
	Topic       string
	Node        string // if it was for this one alone
}

// Retry is what a message gets if its handler has no Retry policy. The zero value
// leaves that to the runtime.
type Retry struct {
	Attempts int
	Wait     time.Duration
}

// ID returns the message's ID, which stays the same when it is delivered again.
func (m *Message) ID() string {
	if m.GivenID != "" || m.Origin == "" {
		return m.GivenID
	}
	return m.Origin + "-" + strconv.FormatUint(m.Serial, 10)
}

// Result is how a message ended at its consumer.
type Result struct {
	Err          *RemoteError // nil if it was handled, or dropped by a rule
	Reply        *Payload
	DeadLettered bool // the consumer has a dead letter of it
	IsHandled    bool // its handler succeeded, so it was not dropped; set only for a Receipt
}

// RemoteError is the failure of a handler in another process. A timeout, or a
// failure to send, is never one.
//
// errors.Is matches the sentinels that both sides have given to
// actors.RegisterError, and supervisor.IsPermanent works as it did there.
type RemoteError struct {
	Node string
	Text string
	Type string // the Go type of the error, or of the innermost one that it wrapped

	Permanent bool
	Sentinels []string // the registered names of the errors that it matched
	Code      string   // set by the runtime for failures of its own

	matches []error
}

// The codes of the runtime's own failures. They travel.
const (
	CodeExpired   = "expired"
	CodeNoReply   = "no-reply"
	CodeTooLarge  = "too-large"
	CodeInvalid   = "invalid"
	CodeNoHandler = "no-handler"
	CodeDeadlock  = "deadlock"
)

func (e *RemoteError) Error() string { return fmt.Sprintf("on node %q: %s", e.Node, e.Text) }

// Matching returns a copy of e in which errors.Is finds these errors.
func (e *RemoteError) Matching(errs ...error) *RemoteError {
	c := *e
	c.matches = slices.Clone(errs)
	return &c
}

// Unwrap returns the errors given to Matching.
func (e *RemoteError) Unwrap() []error { return e.matches }

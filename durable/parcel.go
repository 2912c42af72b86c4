package durable

import (
	"cmp"
	"crypto/sha256"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// The names of queues.
const (
	outboxQueue        = "outbox"
	handlerPrefix      = "handler:"      // and the type's wire name
	subscriptionPrefix = "subscription:" // and its name
)

const lastPriority = 1 << 20

// parcel is a message on its way into the store.
type parcel struct {
	stored   *wire.Stored
	body     []byte
	outbox   bool
	hasOwnID bool          // its sender gave it one
	dedup    bool          // by that
	wait     time.Duration // until it is due, or else
	at       time.Time     // when

	reminder []byte // its ticket, if it is one

	tickets [][]byte // set by insert: under which its results will be kept
	reached int      // set by insert: the queues that it is for
	repeats bool     // set by insert: an earlier message had its ID
}

func newParcel(m *transport.Message, to transport.Address) *parcel {
	p := &parcel{
		stored: &wire.Stored{Envelope: wire.EnvelopeOf(m), Target: wire.TargetOf(&to), Attempts: uint32(m.Retry.Attempts), WaitNanos: int64(m.Retry.Wait)},
		body:   m.Body, hasOwnID: m.GivenID != "", dedup: m.GivenID != "" && !m.Repeat, at: m.At,
	}
	p.stored.HasOwnId = p.hasOwnID
	e := p.stored.Envelope
	e.Id, e.Origin, e.Redelivered, e.NanosLeft = []byte(m.ID()), "", m.Repeat, int64(m.TimeLimit)
	if !m.Deadline.IsZero() {
		e.NanosLeft = int64(max(time.Until(m.Deadline), 1))
	}
	if !m.Due.IsZero() {
		p.wait = time.Until(m.Due)
	}
	return p
}

// waitAt returns how long after now it joins its queue. It needs the store's time only if needsClock.
func (p *parcel) waitAt(now micros) micros {
	if p.needsClock() {
		return max(p.at.UnixMicro()-now, 0)
	}
	return max(p.wait.Microseconds(), 0)
}

func (p *parcel) needsClock() bool { return !p.at.IsZero() }

func (p *parcel) isForLater() bool { return p.wait > 0 || p.needsClock() }

// mayReuseID reports whether an earlier message could have had its ID.
func (p *parcel) mayReuseID() bool { return p.hasOwnID || p.stored.GetEnvelope().GetRedelivered() }

func (p *parcel) want() transport.Want { return transport.Want(p.stored.GetEnvelope().GetWant()) }

func (p *parcel) priority() int {
	return cmp.Or(int(p.stored.GetEnvelope().GetPriority()), lastPriority)
}

func (p *parcel) isFuture() bool { return p.want() == transport.AnyReply }

func (p *parcel) keyed() bool { return !p.isFuture() && len(p.stored.GetEnvelope().GetKey()) > 0 }

// keyHash returns 0 for one with no key.
func (p *parcel) keyHash() int64 {
	if !p.keyed() {
		return 0
	}
	return hashKey(p.stored.GetEnvelope().GetKey())
}

func (p *parcel) flowHash() int64 { return hashFlow(p.stored.GetEnvelope().GetFlowKey()) }

func encode(m proto.Message) []byte {
	data, _ := proto.Marshal(m) // it fails only for a string that is not UTF-8, and those are refused at the door
	return append([]byte{}, data...)
}

// digest stands for user's text in an index, whatever its length and bytes.
func digest(space string, text []byte) []byte {
	sum := sha256.Sum256(slices.Concat([]byte(space), []byte{0}, text))
	return sum[:20]
}

// identity is what a repeat has in common with its first, and its id in seen.
func identity(queue string, e *wire.Envelope) []byte {
	return digest(withSource(queue, string(e.GetSource())), slices.Concat([]byte(e.GetType()), []byte{0}, e.GetId()))
}

func futureTicket(id []byte) []byte { return digest("future", id) }

// ticketIn returns that of its row in a queue, or nil if it has none.
func (p *parcel) ticketIn(queue string) []byte {
	switch e := p.stored.GetEnvelope(); {
	case p.isFuture():
		return futureTicket(e.GetId())
	case p.want() == transport.Nothing:
		return p.reminder
	default:
		return identity(queue, e)
	}
}

// queues returns those that the parcel goes to.
func (p *parcel) queues(subscribed func(typ string) []string) []string {
	e, to := p.stored.GetEnvelope(), p.stored.GetTarget().Address()
	switch only := subscriptionPrefix + to.Name; {
	case p.outbox:
		return []string{outboxQueue}
	case to.Kind == transport.Handler:
		return []string{handlerPrefix + e.GetType()}
	case to.Name == "":
		return subscribed(e.GetType())
	case e.GetRedelivered() && !slices.Contains(subscribed(e.GetType()), only): // a replay must not bring a deleted one back
		return nil
	default:
		return []string{only}
	}
}

// decodeStored gives a damaged envelope no type, so that its message becomes a dead letter.
func decodeStored(data []byte) *wire.Stored {
	stored := new(wire.Stored)
	if proto.Unmarshal(data, stored) != nil {
		return new(wire.Stored)
	}
	return stored
}

// storable reports whether a name fits a TEXT column of an index. One that did not
// would fail its transaction, and with it the sends that share that.
func storable(name string) bool {
	return name != "" && len(name) <= 500 && utf8.ValidString(name) && !strings.Contains(name, "\x00")
}

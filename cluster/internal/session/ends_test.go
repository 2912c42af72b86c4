package session

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"

	"go.opentelemetry.io/otel/trace"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// absent is the endpoint that a receiver does not have.
const absent = 404

// arrival is a message that has reached an endpoint.
type arrival struct {
	transport.Message
	endpoint uint64
	receipt  transport.Receipt
}

// receiver is a node whose endpoints all give their messages to take.
type receiver struct{ take func(arrival) error }

func (receiver) Counted() {}

func (r receiver) Endpoint(id uint64) Endpoint {
	if id == absent {
		return nil
	}
	return endpoint{r, id}
}

func (receiver) Told(c *wire.Control) (*wire.Control, error) {
	if c.GetPing() == nil {
		return nil, nil
	}
	return &wire.Control{Pong: &wire.Pong{Round: c.GetPing().GetRound()}}, nil
}

type endpoint struct {
	receiver
	id uint64
}

func (e endpoint) Consumer() transport.Consumer        { return e }
func (endpoint) Lease(string, uint64) *transport.Lease { return nil }
func (endpoint) Load() int                             { return 3 }
func (endpoint) Rebalance()                            {}
func (endpoint) Abandon()                              {}
func (endpoint) Revoke()                               {}

func (e endpoint) Deliver(_ context.Context, m *transport.Message, r transport.Receipt, _ transport.Wait) (transport.Held, error) {
	lent := *m
	lent.Payload, _ = r.(transport.LendingReceipt).Payload()
	return e, e.take(arrival{lent, e.id, r})
}

// sender is a node that knows its messages by their numbers.
type sender struct {
	sync.Mutex
	*Outbound[int]
	results map[int][]Result
	records map[int]Record // as they were lent with the results
	sizes   map[int]int    // of the records of those that were simply handled
}

func newSender(spare *Buffers) *sender {
	s := &sender{results: map[int][]Result{}, records: map[int]Record{}, sizes: map[int]int{}}
	s.Outbound = NewOutbound[int](s, s, spare)
	return s
}

func (*sender) Ping() *wire.Ping    { return &wire.Ping{Round: &wire.Round{Term: 1}} }
func (*sender) Answered(*wire.Pong) {}

func (*sender) Notice() (*wire.Control, bool) { return nil, false }
func (*sender) Loaded(uint64, int)            {}
func (*sender) Caught()                       {}

func (s *sender) Ended(n *int, record Record, r *Result) {
	s.results[*n] = append(s.results[*n], *r)
	s.records[*n] = record.Clone()
}

func (s *sender) Handled(n *int, count, bytes int) {
	s.results[*n] = append(s.results[*n], make([]Result, count)...)
	s.sizes[*n] += bytes
}

// giveUp ends each message that has no result, and returns how many there were.
func (s *sender) giveUp() (count int) {
	s.TakeAll(func(n *int, record Record, _ bool) {
		s.Ended(n, record, new(Result))
		count++
	})
	return count
}

// send returns the message as it should arrive.
func (s *sender) send(n int, l Label, m transport.Message) transport.Message {
	s.Lock()
	defer s.Unlock()
	s.Send(&n, &l, RecordOf(&m, new([]byte)))
	m.Type, m.ContentType, m.ReplyType, m.Origin = l.Kind.Type, l.Kind.ContentType, l.Kind.ReplyType, l.Kind.Origin
	m.Key, m.Want, m.Redelivered, m.KeyIsFinal, m.Deadline = l.Key, l.Want, l.Redelivered, l.KeyIsFinal, l.Deadline
	return m
}

// written returns the frames that an end has yet to write, as if it had.
func written(ch *channel) (stream []byte) {
	for number := ch.dropped + uint64(len(ch.kept)); ; number++ {
		frame := ch.next(&number)
		if frame == nil {
			return stream
		}
		stream = append(stream, frame.bytes...)
		ch.spare.release(frame)
	}
}

// feed has an end take in frames with no connection, so that it writes nothing.
func feed(t testing.TB, ch *channel, stream []byte) {
	t.Helper()
	if err := readFrames(bytes.NewReader(stream), ch.spare, ch.receive); !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
}

// dice makes random values, of which about half are zero.
type dice struct{ *rand.Rand }

func newDice(seed uint64) dice { return dice{rand.New(rand.NewPCG(seed, 0))} }

func (d dice) flip() bool     { return d.IntN(2) == 0 }
func (d dice) number() uint64 { return bit(d.flip(), d.Uint64()>>d.IntN(64)) }
func (d dice) text() string   { return string(d.bytes(int(bit(d.flip(), d.Uint64N(1<<d.IntN(9)))))) }

func (d dice) bytes(size int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(d.Uint32())
	}
	return data
}

func (d dice) kind() *Kind { return &Kind{d.text(), d.text(), d.text(), d.text()} }

func (d dice) label(kind *Kind) Label {
	return Label{
		Endpoint: d.Uint64N(3), Kind: kind, Key: d.text(), Claim: d.number(),
		Want: transport.Want(d.IntN(int(transport.AnyReply) + 1)), Redelivered: d.flip(), KeyIsFinal: d.flip(),
	}
}

// record returns a message with only the fields that a record has.
func (d dice) record() transport.Message {
	m := transport.Message{Serial: d.number(), GivenID: d.text(), Sender: d.text(), Priority: int(d.number() % 300), Repeat: d.flip()}
	if m.Body = []byte(d.text()); m.GivenID != "" {
		m.Source = d.text()
	}
	for d.flip() {
		m.Headers = append(m.Headers, transport.Header{Name: d.text(), Value: d.text()})
	}
	for d.flip() {
		m.Askers = append(m.Askers, transport.Asker{Place: d.number(), Handler: d.number()})
	}
	if d.flip() {
		c := trace.SpanContextConfig{TraceID: trace.TraceID(d.bytes(16)), SpanID: trace.SpanID(d.bytes(8)), TraceFlags: trace.TraceFlags(d.IntN(2)), Remote: true}
		if d.flip() {
			c.TraceState = check.Must(trace.ParseTraceState("a=1,b=" + strconv.Itoa(d.Int())))
		}
		m.Trace = &transport.Trace{Span: trace.NewSpanContext(c)}
	}
	return m
}

func (d dice) result() (r Result) {
	switch d.IntN(8) {
	case 0:
		return Result{Ending: Released}
	case 1:
		return Result{Ending: Moved, Key: d.text()}
	case 2:
		r.DeadLettered, r.Err = d.flip(), &transport.RemoteError{Text: d.text(), Type: "T", Permanent: d.flip(), Code: strconv.Itoa(d.IntN(3))}
		for d.flip() {
			r.Err.Sentinels = append(r.Err.Sentinels, d.text())
		}
	case 3, 4:
		r.Reply = &transport.Payload{Type: strconv.Itoa(d.IntN(2)), ContentType: strconv.Itoa(d.IntN(2)), Body: []byte(d.text())}
	}
	return r
}

// end gives a message its result. It returns what Deliver must, for one that is not taken.
func (a arrival) end(r Result) error {
	switch r.Ending {
	case Moved:
		return &transport.MovedError{Key: r.Key}
	case Released:
		return a.receipt.Release(context.Background())
	default:
		return a.receipt.Settle(context.Background(), r.Result)
	}
}

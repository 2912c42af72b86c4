package session

import (
	"bytes"
	"encoding/binary"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// Kind is what many messages have in common. It crosses the wire once for each endpoint.
type Kind struct{ Type, ContentType, ReplyType, Origin string }

// KindOf returns that of a message.
func KindOf(m *transport.Message) Kind { return Kind{m.Type, m.ContentType, m.ReplyType, m.Origin} }

// Label is what can differ between two sendings of one message.
type Label struct {
	Endpoint    uint64
	Kind        *Kind
	Key         string
	Claim       uint64    // the version of the receiver's claim by which it was routed; 0 to ask for its key
	Deadline    time.Time // which travels as time left, so that clocks need not agree
	Want        transport.Want
	Redelivered bool
	KeyIsFinal  bool
}

// The bits of a message's flags, above its Want.
const (
	wantMask      = 7
	isRedelivered = 1 << (iota + 2)
	keyIsFinal
	hasRoute // a key and a claim follow
	hasDeadline
)

func bit(isSet bool, value uint64) uint64 {
	if isSet {
		return value
	}
	return 0
}

func appendMessage(frame []byte, stream uint64, l *Label, record Record) []byte {
	flags := uint64(l.Want) | bit(l.Redelivered, isRedelivered) | bit(l.KeyIsFinal, keyIsFinal) |
		bit(l.Key != "" || l.Claim != 0, hasRoute) | bit(!l.Deadline.IsZero(), hasDeadline)
	frame = binary.AppendUvarint(append(frame, itemMessage, byte(flags)), stream)
	if flags&hasRoute != 0 {
		frame = binary.AppendUvarint(appendText(frame, l.Key), l.Claim)
	}
	if flags&hasDeadline != 0 {
		frame = binary.AppendUvarint(frame, uint64(max(time.Until(l.Deadline), 1)))
	}
	return record.appendTo(binary.AppendUvarint(frame, uint64(record.Size())))
}

// readMessage is the inverse of appendMessage, but for the Kind.
func (r *reader) readMessage(m *transport.Message) (stream, claim uint64) {
	flags := r.number()
	stream = r.number()
	m.Want, m.Redelivered, m.KeyIsFinal = transport.Want(flags&wantMask), flags&isRedelivered != 0, flags&keyIsFinal != 0
	m.Key, m.Deadline = "", time.Time{}
	if flags&hasRoute != 0 {
		m.Key = string(r.bytes())
		claim = r.number()
	}
	if flags&hasDeadline != 0 {
		m.Deadline = time.Now().Add(time.Duration(r.number() & (1<<62 - 1)))
	}
	if !readRecord(r.bytes(), m) || m.Want > transport.AnyReply {
		r.fail()
	}
	return stream, claim
}

// The bits that say which parts a record has, in their order.
const (
	hasID = 1 << iota
	hasSender
	hasHeaders
	hasTrace
	hasPriority
	isRepeat
	hasAskers
	hasTopic // only to a node that has named it
)

// Record is all of a message that is the same wherever it goes, encoded. Its two parts follow one another.
type Record struct {
	head, rest []byte
	Order      uint64 // its place among its sender's messages, which does not travel
}

// RecordOf returns one that shares the message's body, and the memory of scratch.
func RecordOf(m *transport.Message, scratch *[]byte) Record {
	if cap(*scratch) > frameTarget {
		*scratch = nil
	}
	*scratch = appendEnvelope((*scratch)[:0], m)
	return Record{head: *scratch, rest: m.Body}
}

// Size returns its length in bytes.
func (r Record) Size() int { return len(r.head) + len(r.rest) }

// Clone returns one that has its own memory.
func (r Record) Clone() Record {
	return Record{head: r.appendTo(make([]byte, 0, r.Size())), Order: r.Order}
}

func (r Record) appendTo(data []byte) []byte { return append(append(data, r.head...), r.rest...) }

// Read is the inverse of RecordOf, for a clone.
func (r Record) Read(into *transport.Message) { readRecord(r.head, into) }

func appendEnvelope(record []byte, m *transport.Message) []byte {
	parts := bit(m.GivenID != "", hasID) | bit(m.Sender != "", hasSender) | bit(len(m.Headers) > 0, hasHeaders) |
		bit(m.Trace != nil && m.Trace.Span.IsValid(), hasTrace) | bit(m.Priority > 0, hasPriority) | bit(m.Repeat, isRepeat) | bit(len(m.Askers) > 0, hasAskers) |
		bit(m.Topic != "", hasTopic)
	record = binary.AppendUvarint(binary.AppendUvarint(record, parts), m.Serial)
	if parts&hasID != 0 {
		record = appendText(appendText(record, m.GivenID), m.Source)
	}
	if parts&hasSender != 0 {
		record = appendText(record, m.Sender)
	}
	if parts&hasHeaders != 0 {
		record = binary.AppendUvarint(record, uint64(len(m.Headers)))
		for _, h := range m.Headers {
			record = appendText(appendText(record, h.Name), h.Value)
		}
	}
	if parts&hasTrace != 0 {
		span := &m.Trace.Span
		traceID, spanID := span.TraceID(), span.SpanID()
		record = appendText(append(append(append(record, traceID[:]...), spanID[:]...), byte(span.TraceFlags())), span.TraceState().String())
	}
	if parts&hasPriority != 0 {
		record = binary.AppendUvarint(record, uint64(m.Priority))
	}
	if parts&hasAskers != 0 {
		record = binary.AppendUvarint(record, uint64(len(m.Askers)))
		for _, a := range m.Askers {
			record = binary.AppendUvarint(binary.AppendUvarint(record, a.Place), a.Handler)
		}
	}
	if parts&hasTopic != 0 {
		record = appendText(record, m.Topic)
	}
	return record
}

// readRecord leaves the body where it is, and reports false if the record is malformed.
func readRecord(record []byte, m *transport.Message) bool {
	r := reader{data: record}
	parts := r.number()
	m.Serial, m.Repeat = r.number(), parts&isRepeat != 0
	m.GivenID, m.Source, m.Sender, m.Headers, m.Trace, m.Priority, m.Askers, m.Topic = "", "", "", nil, nil, 0, nil, ""
	if parts&hasID != 0 {
		m.GivenID = string(r.bytes())
		m.Source = string(r.bytes())
	}
	if parts&hasSender != 0 {
		m.Sender = string(r.bytes())
	}
	if parts&hasHeaders != 0 {
		m.Headers = r.headers()
	}
	if parts&hasTrace != 0 {
		m.Trace = r.trace()
	}
	if parts&hasPriority != 0 {
		m.Priority = int(min(r.number(), 1<<16))
	}
	if parts&hasAskers != 0 {
		m.Askers = make([]transport.Asker, r.count())
		for i := range m.Askers {
			m.Askers[i] = transport.Asker{Place: r.number(), Handler: r.number()}
		}
	}
	if parts&hasTopic != 0 {
		m.Topic = string(r.bytes())
	}
	m.Body = record[r.at:]
	return !r.isBroken
}

// headers gives all the names and values one string.
func (r *reader) headers() transport.Headers {
	count, again := r.count(), *r
	for range 2 * count {
		r.bytes()
	}
	if r.isBroken {
		return nil
	}
	from := again.at
	all, headers := string(r.data[from:r.at]), make(transport.Headers, count)
	next := func() string {
		size := len(again.bytes())
		return all[again.at-from-size : again.at-from]
	}
	for i := range headers {
		headers[i] = transport.Header{Name: next(), Value: next()}
	}
	return headers
}

func (r *reader) trace() *transport.Trace {
	ids, state := r.take(16+8+1), r.bytes()
	if r.isBroken {
		return nil
	}
	c := trace.SpanContextConfig{TraceID: trace.TraceID(ids), SpanID: trace.SpanID(ids[16:]), TraceFlags: trace.TraceFlags(ids[24]), Remote: true}
	c.TraceState, _ = trace.ParseTraceState(string(state)) // the span is of use without it
	return &transport.Trace{Span: trace.NewSpanContext(c)}
}

// Ending says how a receiver is done with a message.
type Ending uint8

// The endings. Their numbers travel.
const (
	Settled  Ending = iota
	Released        // it was not settled; send it elsewhere
	Moved           // it was not taken; route it by the result's key
)

// Result is a receiver's answer for one message.
type Result struct {
	transport.Result
	Ending Ending
	Key    string
}

// The bits of a result's flags, above its Ending.
const (
	endingMask   = 3
	isDeadLetter = 1 << (iota + 1)
	hasError
	hasReply
)

func (r *Result) size() int {
	if r.Reply == nil {
		return 32 + len(r.Key)
	}
	return 32 + len(r.Reply.Type) + len(r.Reply.ContentType) + len(r.Reply.Body)
}

func appendResult(frame []byte, tag uint64, r *Result) []byte {
	frame = appendItem(frame, itemResult, tag, uint64(r.Ending)|bit(r.DeadLettered, isDeadLetter)|bit(r.Err != nil, hasError)|bit(r.Reply != nil, hasReply))
	if r.Ending == Moved {
		frame = appendText(frame, r.Key)
	}
	if r.Err != nil {
		frame = appendProto(frame, wire.ErrorOf(r.Err))
	}
	if p := r.Reply; p != nil {
		frame = appendText(appendText(appendText(frame, p.Type), p.ContentType), p.Body)
	}
	return frame
}

// readResult is the inverse of appendResult. last is the reply before, whose names it shares if it can.
func (r *reader) readResult(last *Kind) (tag uint64, result Result) {
	tag = r.number()
	flags := r.number()
	result.Ending, result.DeadLettered = Ending(flags&endingMask), flags&isDeadLetter != 0
	if result.Ending == Moved {
		result.Key = string(r.bytes())
	}
	if flags&hasError != 0 {
		e := new(wire.Error)
		r.proto(e)
		result.Err = e.Remote("")
	}
	if flags&hasReply != 0 {
		if typ, contentType := r.bytes(), r.bytes(); string(typ) != last.Type || string(contentType) != last.ContentType {
			last.Type, last.ContentType = string(typ), string(contentType)
		}
		result.Reply = &transport.Payload{Type: last.Type, ContentType: last.ContentType, Body: bytes.Clone(r.bytes())}
	}
	return tag, result
}

package broker

import (
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/mailroom/mailroom/internal/headertext"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

const (
	maxHeaderBytes  = 16 << 10
	maxLetterHeader = 31 << 10 // which all brokers take
	// letterRoom is what a message leaves unused, beside its headers' size again, so that it fits as a dead letter.
	letterRoom = 6 << 10
)

// The kinds of message. One from another program has none.
const (
	kindPublish = "publish"
	kindSend    = "send"
	kindReply   = "reply" // it never runs a handler, whichever topic it was told to go to
)

// plainPublish is the usual value of attrOwn, which needs no joining and no parsing.
const plainPublish = "kind=" + kindPublish

// envelope is a message with what only brokers need.
type envelope struct {
	transport.Message
	kind        string
	only        string // the name of the one queue that wants it
	actor       string // the one that wants it, in a node's inbox
	replyTo     string
	correlation string
	left        time.Duration // of a request
	failure     string        // of a reply: its text
	detail      string        // and all of it, encoded
}

// packer makes a record's headers.
type packer struct {
	broker  *Broker
	headers map[string]string
	size    int            // of the headers
	own     []byte         // the value of attrOwn, without the kind
	members map[string]any // of the body, in structured mode
}

// pack makes a CloudEvent of a message.
func (b *Broker) pack(e *envelope, id string) (Record, error) {
	p := packer{broker: b, headers: make(map[string]string, 8+len(e.Headers))}
	if b.structured && !isEventFormat(plainContentType(e.ContentType)) {
		p.members = map[string]any{}
	}
	p.attribute(attrVersion, "1.0")
	p.attribute(attrID, id)
	p.source(e)
	p.attribute(attrType, e.Type)
	if b.profile.ContentTypeAttribute || p.members != nil {
		p.show(attrContentType, e.ContentType)
	}
	p.attribute(attrKey, e.Key)
	p.attribute(attrReplyTo, e.replyTo)
	p.attribute(attrCorrelation, e.correlation)
	p.attribute(attrError, e.failure)
	p.note("only", e.only)
	p.note("actor", e.actor)
	p.note("sender", e.Sender)
	p.note("detail", e.detail)
	p.noteNumber("priority", int64(e.Priority))
	p.noteNumber("want", int64(e.Want))
	p.noteNumber("left", int64(e.left))
	if e.Repeat {
		p.note("replay", "1")
	}
	if len(e.Headers) > 0 {
		p.userHeaders(e.Headers.Map())
	}
	p.setHeader(b.headerNames[attrOwn], p.ownValue(e.kind))
	r := Record{Headers: p.headers, ContentType: e.ContentType, Body: e.Body}
	if p.members != nil {
		r.ContentType, r.Body = structuredJSON, wrap(p.members, &e.Payload)
	}
	return r, b.checkSize(p.size, len(r.Body), e.Repeat)
}

func (p *packer) setHeader(name, value string) {
	p.headers[name] = value
	p.size += len(name) + len(value) + 8
}

func (p *packer) note(name, value string) {
	if value != "" {
		p.add(name, value)
	}
}

func (p *packer) noteNumber(name string, n int64) {
	if n != 0 {
		p.add(name, strconv.FormatInt(n, 10))
	}
}

func (p *packer) add(name, value string) {
	p.own = append(append(append(append(p.own, '&'), name...), '='), url.QueryEscape(value)...)
}

func (p *packer) ownValue(kind string) string {
	if kind == kindPublish && len(p.own) == 0 {
		return plainPublish
	}
	return "kind=" + kind + string(p.own)
}

// attribute shows a value to other programs, and notes the exact one if that differs.
func (p *packer) attribute(a attribute, value string) {
	if p.show(a, value) != value {
		p.add(attributeNames[a], value)
	}
}

// show writes an attribute as the binding says, and returns what it wrote.
func (p *packer) show(a attribute, value string) string {
	if value == "" {
		return ""
	}
	value = headertext.AsText(value)
	if p.members != nil {
		p.members[attributeNames[a]] = value
		return value
	}
	if p.broker.profile.PercentEncoded {
		value = headertext.PercentEncode(value)
	}
	p.setHeader(p.broker.headerNames[a], value)
	return value
}

// source names this node as a URI reference, unless the message is a replay of another program's event.
func (p *packer) source(e *envelope) {
	if e.Source != "" || e.kind == "" {
		p.add("origin", e.Source)
	}
	source := e.Source
	if source == "" {
		source = strings.ReplaceAll(url.PathEscape(p.broker.host.Load().Node), ":", "%3A")
	}
	p.show(attrSource, source)
}

func (p *packer) userHeaders(headers map[string]string) {
	profile := &p.broker.profile
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		value, extension := headers[name], profile.cutPrefix(name)
		_, isOurs := attributeNamed(extension)
		isExact := false
		switch {
		case isOurs || !p.mayHave(name):
		case p.members != nil && name == profile.HeaderPrefix+extension && isMemberName(extension) && headertext.IsText(value):
			p.members[extension], isExact = value, true
		case extension != "" && profile.PercentEncoded && headertext.IsText(value):
			p.setHeader(name, headertext.PercentEncode(value))
			isExact = p.headers[name] == value
		case headertext.IsPlain(value) || extension != "" && headertext.IsText(value):
			p.setHeader(name, value)
			isExact = true
		}
		if !isExact {
			p.add(url.QueryEscape("h."+name), value)
		}
	}
}

// mayHave reports whether the record can have a header of this name for a user.
func (p *packer) mayHave(name string) bool {
	profile := &p.broker.profile
	return isPlainName(name) && !strings.EqualFold(name, typeHeader) && !strings.EqualFold(name, "content-type") &&
		(profile.Reserved == nil || !profile.Reserved(name)) && (profile.MaxHeaders == 0 || len(p.headers)+1 < profile.MaxHeaders)
}

// checkSize lets a replay use all that the broker takes, since another program may have done so.
func (b *Broker) checkSize(headers, body int, isReplay bool) error {
	over, limit := body+2*headers+letterRoom-b.profile.MaxSize, maxHeaderBytes
	if isReplay {
		over, limit = body+headers-b.profile.MaxSize, maxLetterHeader
	}
	switch {
	case headers > limit:
		return fmt.Errorf("%w: its headers, ID and key take %d bytes on %s, and the limit is %d", sentinel.ErrTooLarge, headers, b.Name(), limit)
	case over > 0:
		return fmt.Errorf("%w: it is %d bytes over what %s takes", sentinel.ErrTooLarge, over, b.Name())
	}
	return nil
}

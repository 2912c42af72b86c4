package broker

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/mailroom/mailroom/internal/headertext"
	"github.com/mailroom/mailroom/transport"
)

// unpack reads a message that has arrived. One that asks for a reply where none may go gets none.
func (b *Broker) unpack(d *Delivery) envelope {
	e, _ := b.read(d)
	if e.replyTo != "" && !b.takesReplies(e.replyTo) {
		b.log(slog.LevelWarn, "a message gets no reply, since its replyto is a topic of the system's own", "id", e.ID(), "replyto", e.replyTo)
		e.replyTo = ""
	}
	return e
}

// read reads what any program has sent, and reports whether that was in structured mode.
// It cannot fail: what makes no sense is left out, or makes the message Unreadable.
func (b *Broker) read(d *Delivery) (e envelope, isStructured bool) {
	e.Body, e.ContentType = d.Body, d.ContentType
	a := b.readHeaders(d, &e)
	if a[attrOwn] == plainPublish && a[attrVersion] != "" {
		e.kind = kindPublish
	} else {
		isStructured = b.readRest(&e, &a)
	}
	e.GivenID, e.Type, e.Key = cmp.Or(a[attrID], d.ID), cmp.Or(a[attrType], e.Type), a[attrKey]
	e.replyTo, e.correlation, e.failure = a[attrReplyTo], a[attrCorrelation], a[attrError]
	if e.kind == "" {
		e.Key, e.ContentType = cmp.Or(e.Key, d.Key), plainContentType(e.ContentType)
	}
	return e, isStructured
}

// readHeaders returns the attributes, and gives e the other headers.
func (b *Broker) readHeaders(d *Delivery, e *envelope) (a attributes) {
	var contentTypeHeader string
	for header, value := range d.Headers {
		switch attr, ok := attributeNamed(b.profile.cutPrefix(header)); {
		case ok && attr == attrContentType:
			a[attr], contentTypeHeader = value, header
		case ok:
			a[attr] = value
		case strings.EqualFold(header, typeHeader):
			e.Type = value
		default:
			e.setHeader(header, value)
		}
	}
	switch given := a[attrContentType]; {
	case a[attrOwn] == "":
		b.readForeignHeaders(e, &a)
	case given != "" && (!b.profile.ContentTypeAttribute || given != headertext.PercentEncode(d.ContentType)):
		e.setHeader(contentTypeHeader, given) // it is a user's header
	}
	return a
}

// readForeignHeaders applies the binding. Our own messages do not need that, since attrOwn has their exact values.
func (b *Broker) readForeignHeaders(e *envelope, a *attributes) {
	if b.profile.PercentEncoded {
		for i, value := range a {
			a[i] = headertext.PercentDecode(value)
		}
		for i, h := range e.Headers {
			if b.profile.cutPrefix(h.Name) != "" {
				e.Headers[i].Value = headertext.PercentDecode(h.Value)
			}
		}
	}
	if !isEventFormat(plainContentType(e.ContentType)) {
		e.ContentType = cmp.Or(a[attrContentType], e.ContentType)
	}
}

// readRest reads attrOwn, and the attributes in the body of a structured event.
func (b *Broker) readRest(e *envelope, a *attributes) (isStructured bool) {
	own, _ := url.ParseQuery(a[attrOwn])
	if own.Get("kind") == "" || a[attrVersion] == "" {
		// A replay with no origin is of version 1, which put attributes on a body that it had not looked into.
		isBare := a[attrVersion] == "" && a[attrType] == "" && e.Type == "" || own.Has("replay") && !own.Has("origin")
		isStructured = e.unwrap(a, b.profile.HeaderPrefix, isBare)
	}
	if len(own) == 0 { // it may have been in the body
		own, _ = url.ParseQuery(a[attrOwn])
	}
	e.readOwn(own)
	if a[attrOwn] == "" || isStructured && e.kind == "" && !own.Has("origin") {
		e.Source = a[attrSource]
		return isStructured
	}
	for i, name := range attributeNames {
		a[i] = cmp.Or(own.Get(name), a[i])
	}
	return isStructured
}

// setHeader overrides an earlier one of that name.
func (e *envelope) setHeader(name, value string) {
	e.Headers = append(e.Headers, transport.Header{Name: name, Value: value})
}

func (e *envelope) readOwn(query url.Values) {
	number := func(name string) int64 {
		n, _ := strconv.ParseInt(query.Get(name), 10, 64)
		return max(n, 0)
	}
	e.kind, e.only, e.actor = query.Get("kind"), query.Get("only"), query.Get("actor")
	e.Source, e.Sender, e.detail = query.Get("origin"), query.Get("sender"), query.Get("detail")
	e.Priority, e.left, e.Repeat = int(min(number("priority"), 1<<16)), time.Duration(number("left")), query.Has("replay")
	if want := number("want"); want <= int64(transport.AnyReply) {
		e.Want = transport.Want(want)
	}
	for name := range query {
		if header, ok := strings.CutPrefix(name, "h."); ok {
			e.setHeader(header, query.Get(name))
		}
	}
}

// assumeType takes a message that names no type for this one, unless its body has nothing to
// do with it. Such a body would be decoded as an empty value, since codecs skip unknown fields.
func (e *envelope) assumeType(c *catalogue, name string) {
	switch t := c.byName[name]; {
	case e.Unreadable != nil:
	case t != nil && t.Resembles != nil && !t.Resembles(e.Body):
		e.Unreadable = fmt.Errorf("mailroom: the message names no type, and its body has none of the fields of a %s; have its sender name its type", name)
	default:
		e.Type = name
	}
}

package broker

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/mailroom/mailroom/transport"
)

// StructuredEvents sends each message as a CloudEvent in structured mode, with its attributes
// and data together in a JSON body, for programs that read nothing else. Both modes are always read.
func StructuredEvents() Option { return func(s *settings) { s.structured = true } }

// The content types of structured mode.
const (
	eventFormats   = "application/cloudevents" // how they all begin
	structuredJSON = eventFormats + "+json"
	batchJSON      = eventFormats + "-batch+json"
)

// The members of a structured event that are no attributes.
const (
	dataMember   = "data"
	base64Member = "data_base64"
)

func isEventFormat(plainContentType string) bool {
	return strings.HasPrefix(plainContentType, eventFormats)
}

// isMemberName reports whether CloudEvents allows an extension this name.
func isMemberName(name string) bool {
	isBarred := func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') }
	return name != "" && name != dataMember && !strings.ContainsFunc(name, isBarred)
}

// wrap returns the body of a structured event.
func wrap(members map[string]any, p *transport.Payload) []byte {
	isInline := isJSON(p.ContentType) && json.Valid(p.Body) && utf8.Valid(p.Body)
	if !isInline && len(p.Body) > 0 {
		members[base64Member] = p.Body
	}
	body, _ := json.Marshal(members) // strings and bytes cannot fail
	if !isInline {
		return body
	}
	return fmt.Appendf(body[:len(body)-1], ",%q:%s}", dataMember, p.Body) // Marshal would rewrite the data
}

// event is a CloudEvent in the JSON format.
type event map[string]json.RawMessage

// text returns a member in its canonical form, or "" if it is absent or null.
func (v event) text(name string) string {
	var s string
	if json.Unmarshal(v[name], &s) != nil {
		return string(v[name]) // a number or boolean
	}
	return s
}

func (v event) has(name string) bool { return v[name] != nil && string(v[name]) != "null" }

func (v event) looksLikeOne() bool {
	return v.has(attributeNames[attrVersion]) && (v.has(attributeNames[attrType]) || v.has(dataMember) || v.has(base64Member))
}

// formatOf returns the content type of a body that is a structured event or a batch of them, or "".
func formatOf(body []byte) string {
	if !bytes.Contains(body, []byte(`"specversion"`)) {
		return ""
	}
	var one event
	if json.Unmarshal(body, &one) == nil && one.looksLikeOne() {
		return structuredJSON
	}
	var batch []event
	if json.Unmarshal(body, &batch) == nil && len(batch) > 0 && batch[0].looksLikeOne() {
		return batchJSON
	}
	return ""
}

// unwrap takes the attributes and data out of a structured event, and reports whether e was
// one. A bare message, with no attributes of its own, may be one without saying so. Extensions
// become the headers that they would be in binary mode. An event that cannot be read keeps
// its body, under a content type that no codec takes.
func (e *envelope) unwrap(a *attributes, prefix string, isBare bool) bool {
	format := plainContentType(e.ContentType)
	if isBare && (format == "" || isJSON(format)) {
		format = formatOf(e.Body)
	}
	if !isEventFormat(format) {
		return false
	}
	v, err := parseEvent(format, e.Body)
	for name := range v {
		switch attr, isOurs := attributeNamed(name); {
		case name == dataMember || name == base64Member || !v.has(name):
		case !isOurs:
			e.setHeader(prefix+name, v.text(name))
		case attr != attrOwn || a[attrOwn] == "":
			a[attr] = v.text(name)
		}
	}
	var data transport.Payload
	if err == nil {
		data, err = v.data()
	}
	if err != nil {
		e.ContentType, e.Unreadable = format, fmt.Errorf("mailroom: the CloudEvent cannot be read: %w", err)
		return true
	}
	if a[attrOwn] == "" && string(data.Body) == "null" { // which would be decoded as an empty value
		data.Body = nil
	}
	e.ContentType, e.Body = data.ContentType, data.Body
	return true
}

// ReadEvent implements transport.EventReader.
func (b *Broker) ReadEvent(m *transport.Message) bool {
	record := Record{Headers: map[string]string{typeHeader: m.Type}, ContentType: m.ContentType, Body: m.Body}
	e, isStructured := b.read(&Delivery{Record: record, ID: m.GivenID, Key: m.Key})
	if !isStructured || e.Unreadable != nil {
		return false
	}
	for _, h := range m.Headers {
		e.setHeader(h.Name, cmp.Or(e.Headers.Get(h.Name), h.Value))
	}
	*m = e.Message
	return true
}

func parseEvent(format string, body []byte) (v event, _ error) {
	switch {
	case strings.HasPrefix(format, eventFormats+"-batch"):
		return nil, errors.New("it is a batch; have its sender send each event as a message of its own")
	case format != structuredJSON:
		return nil, fmt.Errorf("its format is %s; have its sender use %s, or binary mode", format, structuredJSON)
	}
	if err := json.Unmarshal(body, &v); err != nil {
		return nil, fmt.Errorf("it is no JSON object: %w", err)
	}
	if version := v.text(attributeNames[attrVersion]); !strings.HasPrefix(version, "1.") {
		return nil, fmt.Errorf("its specversion is %q; have its sender use 1.0", version)
	}
	return v, nil
}

func (v event) data() (p transport.Payload, err error) {
	p.ContentType = v.text(attributeNames[attrContentType])
	switch {
	case isEventFormat(plainContentType(p.ContentType)):
		return p, errors.New("its data is another CloudEvent; have its sender send that one")
	case v.has(base64Member) && v.has(dataMember):
		return p, errors.New("it has both data and data_base64")
	case v.has(base64Member):
		p.Body, err = base64.StdEncoding.DecodeString(v.text(base64Member))
		if err != nil {
			return p, fmt.Errorf("its data_base64 is damaged: %w", err)
		}
	case v[dataMember] == nil:
	case p.ContentType == "":
		p.ContentType, p.Body = transport.JSON{}.ContentType(), v[dataMember]
	case isJSON(p.ContentType):
		p.Body = v[dataMember]
	default:
		p.Body = []byte(v.text(dataMember))
	}
	return p, nil
}

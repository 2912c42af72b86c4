package cqrs

import (
	"context"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// model is what the declarations add up to. It does not change once it is checked.
type model struct {
	members  []*member
	defaults *member
	types    []*MessageType
	upcasts  map[reflect.Type]*upcast
	stored   map[string]storedKind // by a journal.Event's Kind
	problems []error
}

// storedKind is a type of event in one context's streams.
type storedKind struct {
	*MessageType
	context string
}

func kindOf(context string, t *MessageType) string { return context + "/" + t.name }

type role uint8

const (
	roleContext role = 1 << iota
	roleSaga
	roleDefault
)

// member is a context, a saga or the default routing.
type member struct {
	model    *model
	name     string
	role     role
	wait     time.Duration
	attempts int
	routes   map[string]RouteConfig
	names    map[string]bool

	accepts, sends, publishes, listens []*line
	loopbacks                          [][2]string

	handlers    map[reflect.Type]func(context.Context, *Scope, Message) error
	aggregates  map[reflect.Type]*aggregate
	projections []*projection
	processes   []process
	saga        saga
}

// line is one type on one route.
type line struct {
	*MessageType
	context string // which accepts the command, or publishes the event
	route   string
	// endpoints has one for each priority, from none.
	endpoints []Endpoint
}

func find(lines []*line, context string, typ reflect.Type) *line {
	if i := slices.IndexFunc(lines, func(l *line) bool { return l.typ == typ && l.context == context }); i >= 0 {
		return lines[i]
	}
	return nil
}

func findOnRoute(lines []*line, route string, typ reflect.Type) *line {
	if i := slices.IndexFunc(lines, func(l *line) bool { return l.typ == typ && l.route == route }); i >= 0 {
		return lines[i]
	}
	return nil
}

func newModel(declarations []Declaration) *model {
	m := &model{upcasts: map[reflect.Type]*upcast{}, stored: map[string]storedKind{}}
	m.defaults = m.newMember("", roleDefault)
	for _, declare := range declarations {
		if m.require(declare != nil, "a declaration is nil"); declare != nil {
			declare(m)
		}
	}
	return m
}

func (m *model) require(ok bool, format string, args ...any) {
	if !ok {
		m.problems = append(m.problems, fmt.Errorf(format, args...))
	}
}

var validName = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

const nameRule = "give 1 to 64 letters, digits, '-' and '_'"

func (m *model) newMember(name string, r role) *member {
	return &member{
		model: m, name: name, role: r, wait: time.Minute, attempts: 10, routes: map[string]RouteConfig{}, names: map[string]bool{},
		handlers: map[reflect.Type]func(context.Context, *Scope, Message) error{}, aggregates: map[reflect.Type]*aggregate{},
		saga: saga{reactions: map[reflect.Type]reaction{}, steps: map[reflect.Type]step{}, onFailure: map[reflect.Type]compensation{}},
	}
}

func (m *model) addMember(name string, r role, parts []Part) {
	c := m.newMember(name, r)
	c.require(validName.MatchString(name), "its name is not valid; %s", nameRule)
	c.require(m.member(name) == nil, "its name is taken")
	m.members = append(m.members, c)
	c.add(parts)
}

func (m *model) member(name string) *member {
	if i := slices.IndexFunc(m.members, func(c *member) bool { return c.name == name }); i >= 0 {
		return m.members[i]
	}
	return nil
}

// everyone is the members and the default routing.
func (m *model) everyone() []*member { return append(slices.Clip(m.members), m.defaults) }

func (m *model) addTypes(types ...*MessageType) {
	for _, t := range types {
		i := slices.IndexFunc(m.types, func(other *MessageType) bool { return other.typ == t.typ || other.name == t.name })
		if i < 0 {
			m.require(t.typ.Kind() != reflect.Interface, "%v is an interface, and no type of message", t.typ)
			m.require(t.name != "", "%v has an empty wire name", t.typ)
			m.types = append(m.types, t)
		} else if other := m.types[i]; other.typ != t.typ || other.name != t.name {
			m.require(false, "%v is %q, and %v is %q; a type has one name, and a name one type", other.typ, other.name, t.typ, t.name)
		}
	}
}

func (c *member) String() string {
	switch c.role {
	case roleContext:
		return fmt.Sprintf("context %q", c.name)
	case roleSaga:
		return fmt.Sprintf("saga %q", c.name)
	default:
		return "the default routing"
	}
}

func (c *member) require(ok bool, format string, args ...any) {
	c.model.require(ok, "%v: %w", c, fmt.Errorf(format, args...))
}

// requireWhole refuses a type that would lose data as it is stored.
func (c *member) requireWhole(typ reflect.Type) {
	err := transport.CodecFor(typ).Check(typ)
	c.require(err == nil, "%v cannot be stored whole: %w", typ, err)
}

func (c *member) add(parts []Part) {
	for _, part := range parts {
		if c.require(part != nil, "a part is nil"); part != nil {
			part(c)
		}
	}
}

func (c *member) allow(part string, roles role) {
	c.require(c.role&roles != 0, "it cannot have %s", part)
}

// claim takes the name of an aggregate, projection or process.
func (c *member) claim(kind, name string) {
	c.require(validName.MatchString(name), "the name of %s %q is not valid; %s", kind, name, nameRule)
	c.require(!c.names[kind+name], "%s %q is declared twice", kind, name)
	c.names[kind+name] = true
}

func (c *member) declare(lines *[]*line, part string, roles role, context, route string, types []*MessageType) {
	c.allow(part, roles)
	c.require(validName.MatchString(route) && (context == c.name || validName.MatchString(context)), "%s: %q or %q is not a valid name; %s", part, context, route, nameRule)
	if len(types) == 0 || slices.Contains(types, nil) {
		c.require(false, "%s on route %q: give one or more types", part, route)
		return
	}
	c.model.addTypes(types...)
	for _, t := range types {
		twice := find(*lines, context, t.typ) != nil
		if lines == &c.accepts { // its senders choose the route
			twice = findOnRoute(*lines, route, t.typ) != nil
		}
		c.require(!twice, "%s has %v twice", part, t.typ)
		*lines = append(*lines, &line{MessageType: t, context: context, route: route})
	}
}

// onRoute returns lines by their routes, and those in the order of their first line.
func onRoute(lines []*line) (routes []string, byRoute map[string][]*line) {
	byRoute = map[string][]*line{}
	for _, l := range lines {
		if byRoute[l.route] == nil {
			routes = append(routes, l.route)
		}
		byRoute[l.route] = append(byRoute[l.route], l)
	}
	return routes, byRoute
}

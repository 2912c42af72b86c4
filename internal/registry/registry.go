// Package registry knows a system's types of message and errors: their settings,
// the names that they have outside the process, and how they are encoded.
package registry

import (
	"fmt"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// Registry has an entry for each type that was used, so the program's own types bound it.
type Registry struct {
	Node    string // names the system in the errors that it sends
	MaxSize int    // of a message that leaves the process

	types     sync.Map // reflect.Type to *Type
	families  sync.Map // reflect.Type, without its stars, to *family
	sentinels sync.Map // name to error

	mu           sync.Mutex
	wireNames    map[string]*Type // aliases too
	defaultNames map[string]*Type // that types use without being registered
}

// Type is one type of message.
type Type struct {
	Go reflect.Type

	registry *Registry
	family   *family
	settings atomic.Pointer[Settings]
	wire     atomic.Pointer[Wire]
	claimed  string // the wire name that it has, or is being given; guarded by the registry's lock
}

// Settings is what a type was registered with. It never changes.
type Settings struct {
	Go        reflect.Type
	Name      string
	Key       func(any) string
	FlowKey   func(any) string
	TimeLimit time.Duration
	Codec     transport.Codec
	Aliases   []string
	Topic     string
	InMemory  bool
	Via       transport.Carrier
	AlsoTo    []transport.Carrier
}

func (s *Settings) names() []string { return append([]string{s.Name}, s.Aliases...) }

// Type returns the entry for a Go type.
func (r *Registry) Type(typ reflect.Type) *Type {
	found, ok := r.types.Load(typ)
	if !ok {
		found, _ = r.types.LoadOrStore(typ, &Type{Go: typ, registry: r, family: r.familyOf(typ)})
	}
	return found.(*Type) //nolint:forcetypeassert // see types
}

// Settings returns nil unless the type is registered.
func (t *Type) Settings() *Settings { return t.settings.Load() }

// Claim reserves a type and its names. It is not registered until Commit.
func (r *Registry) Claim(s *Settings) error {
	t := r.Type(s.Go)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, name := range s.names() {
		if other := r.wireNames[name]; other != nil {
			return fmt.Errorf("%w: %q is the wire name of %v", sentinel.ErrNameTaken, name, other.Go)
		}
	}
	if other := r.defaultOwner(s.Name); other != nil && other != t {
		return fmt.Errorf("%w: %q is the default wire name of %v, which is in use", sentinel.ErrNameTaken, s.Name, other.Go)
	} else if t.claimed != "" {
		return fmt.Errorf("%w: %v is registered as %q", sentinel.ErrNameTaken, s.Go, t.claimed)
	}
	if r.wireNames == nil {
		r.wireNames = map[string]*Type{}
	}
	t.claimed = s.Name
	for _, name := range s.names() {
		r.wireNames[name] = t
	}
	return nil
}

// Commit gives a claimed type its settings.
func (r *Registry) Commit(s *Settings) {
	t := r.Type(s.Go)
	r.mu.Lock()
	defer r.mu.Unlock()
	t.settings.Store(s)
	r.review(t.family)
}

// Undo takes back Claim, and Commit.
func (r *Registry) Undo(s *Settings) {
	t := r.Type(s.Go)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, name := range s.names() {
		delete(r.wireNames, name)
	}
	t.claimed = ""
	t.settings.Store(nil)
	r.review(t.family)
}

// ClaimName reserves the default wire name of a type that is about to meet other processes.
// Two types can have the same one, as when two functions each declare a type Created.
func (w *Wire) ClaimName() error {
	if w.Settings != nil || w.isClaimed.Load() {
		return nil
	}
	r := w.of.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	other := r.defaultOwner(w.Name)
	if registered := r.wireNames[w.Name]; registered != nil && registered.claimed == w.Name { // an alias may be another type's name
		other = registered
	}
	if other != nil && other != w.of {
		return fmt.Errorf("%w: another type, %v, has the wire name %q; Register this %v under a name of its own", sentinel.ErrNameTaken, other.Go, w.Name, w.Go)
	}
	if r.defaultNames == nil {
		r.defaultNames = map[string]*Type{}
	}
	r.defaultNames[w.Name] = w.of
	w.isClaimed.Store(true)
	return nil
}

// defaultOwner returns the type that uses a name without being registered, or nil. It needs the lock.
func (r *Registry) defaultOwner(name string) *Type {
	if t := r.defaultNames[name]; t != nil && t.Settings() == nil {
		return t
	}
	return nil
}

// Named returns the type that is registered under a wire name or alias, or nil.
func (r *Registry) Named(wireName string) *Type {
	r.mu.Lock()
	defer r.mu.Unlock()
	if t := r.wireNames[wireName]; t != nil && t.Settings() != nil {
		return t
	}
	return nil
}

// Find returns what a wire name means in this system, whether its type is registered or has only been used.
func (r *Registry) Find(name string) (*Wire, error) {
	if t := r.Named(name); t != nil {
		return t.Wire(), nil
	}
	for _, value := range r.types.Range {
		if t, _ := value.(*Type); t.Go.Kind() != reflect.Interface && t.Wire().Name == name && t.Wire().ClaimName() == nil {
			return t.Wire(), nil
		}
	}
	return nil, fmt.Errorf("%w: no type is registered as %q", sentinel.ErrNoHandler, name)
}

// Implementing returns the registered types that implement an interface.
func (r *Registry) Implementing(iface reflect.Type) (types []*Type) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for name, t := range r.wireNames {
		if s := t.Settings(); s != nil && s.Name == name && t.Go.Implements(iface) {
			types = append(types, t)
		}
	}
	return types
}

// KeyOf returns the registered key of a dead letter's message, if it can be had.
func (r *Registry) KeyOf(msg any) (key string) {
	if msg == nil {
		return ""
	}
	if s := r.Type(reflect.TypeOf(msg)).Settings(); s != nil && s.Key != nil {
		_ = guard.Isolate(func() error { key = s.Key(msg); return nil }) // the letter matters more than its key
	}
	return key
}

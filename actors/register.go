package actors

import (
	"errors"
	"reflect"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// TypeOption is a setting of [Register].
type TypeOption func(*registry.Settings) error

// Register gives a message type its settings, and the name under which it is
// known outside the process, so that renaming a package strands nothing.
func Register[T any](s *System, wireName string, opts ...TypeOption) error {
	t := &registry.Settings{Go: reflect.TypeFor[T](), Name: wireName}
	if err := errors.Join(
		sentinel.Require(wireName != "" && utf8.ValidString(wireName), "the wire name is empty, or not UTF-8"),
		sentinel.Require(t.Go.Kind() != reflect.Interface, "it is an interface; register the types that implement it"),
		applyOptions(t, opts),
		checkRoute(t),
	); err != nil {
		return sentinel.Invalidf("registering %v: %w", t.Go, err)
	}
	return s.core().Register(t)
}

// checkRoute finds the options that contradict each other.
func checkRoute(t *registry.Settings) error {
	all := append([]transport.Carrier{t.Via}, t.AlsoTo...)
	for i, c := range all {
		switch {
		case c != nil && checkCarrier("", c) != nil:
			return nil // which its option has said
		case c != nil && slices.Contains(all[:i], c):
			return errors.New("AlsoTo: the type goes there already")
		}
	}
	return errors.Join(
		sentinel.Require(t.Via == nil || !t.InMemory, "it cannot be both InMemory and Via; use AlsoTo to publish it from memory"),
		sentinel.Require(t.Topic == "" || slices.ContainsFunc(all, router.HasTopics), "Topic: %w: it goes to no broker", errors.ErrUnsupported))
}

func checkCarrier(setting string, c transport.Carrier) error {
	v := reflect.ValueOf(c)
	return sentinel.Require(v.Kind() == reflect.Pointer && !v.IsNil(), "%s: give a store or broker that is open", setting)
}

// Key gives the messages of a type their key, which order and dedup follow
// across processes, and by which their dead letters can be found.
func Key[T any](key func(T) string) TypeOption {
	return func(t *registry.Settings) (err error) {
		t.Key, err = untypedKey("Key", key, t.Go)
		return err
	}
}

// FlowKey tells a store or cluster what the messages of a type have in common for mailbox.FairBy, ThroughputBy,
// ConcurrentBy and Debounce, such as their tenant. It is stored with each message. Unlike [Key], it promises no order.
func FlowKey[T any](key func(T) string) TypeOption {
	return func(t *registry.Settings) (err error) {
		t.FlowKey, err = untypedKey("FlowKey", key, t.Go)
		return err
	}
}

func untypedKey[T any](setting string, key func(T) string, of reflect.Type) (func(any) string, error) {
	return func(msg any) string { return key(msg.(T)) }, errors.Join( //nolint:forcetypeassert // checked below
		sentinel.Require(key != nil, "%s: the key function is nil", setting),
		sentinel.Require(reflect.TypeFor[T]() == of, "%s: the key function is a %T, but the messages are %v", setting, key, of))
}

// TimeLimit is [DefaultTimeLimit] for one type.
func TimeLimit(d time.Duration) TypeOption {
	return func(t *registry.Settings) error {
		t.TimeLimit = d
		return sentinel.Require(d > 0, "TimeLimit(%v): give a positive duration", d)
	}
}

// Alias gives a type more wire names under which it may arrive: its old ones, or
// those of other programs. It is always sent under its own.
func Alias(names ...string) TypeOption {
	return func(t *registry.Settings) error {
		t.Aliases = append(t.Aliases, names...)
		return sentinel.Require(!slices.Contains(names, ""), "Alias: a name is empty")
	}
}

// WithCodec sets how a type is encoded for other processes. The default is
// protobuf for a proto.Message, and otherwise JSON.
func WithCodec(codec transport.Codec) TypeOption {
	return func(t *registry.Settings) error {
		t.Codec = codec
		return sentinel.Require(codec != nil, "WithCodec: the codec is nil")
	}
}

// Via sends a type through a store or broker, in place of memory or the cluster.
// Its subscriptions and handlers do not change. A broker is closed with the system.
func Via(c transport.Carrier) TypeOption {
	return func(t *registry.Settings) error {
		isFirst := t.Via == nil
		t.Via = c
		return errors.Join(checkCarrier("Via", c), sentinel.Require(isFirst, "Via is given twice; a type is consumed from one place, and AlsoTo adds more to publish to"))
	}
}

// AlsoTo makes each Publish of a type go to these stores or brokers too, for the
// programs that listen there. This system's actors get it once, by its own route.
// Confirm does not wait for those programs.
func AlsoTo(carriers ...transport.Carrier) TypeOption {
	return func(t *registry.Settings) (err error) {
		for _, c := range carriers {
			t.AlsoTo, err = append(t.AlsoTo, c), errors.Join(err, checkCarrier("AlsoTo", c))
		}
		return err
	}
}

// InMemory keeps a type out of the cluster.
func InMemory() TypeOption {
	return func(t *registry.Settings) error {
		t.InMemory = true
		return nil
	}
}

// Topic sets where a type goes on its brokers. The default is its wire name. Types can share one.
func Topic(name string) TypeOption {
	return func(t *registry.Settings) error {
		t.Topic = name
		return router.CheckTopic("Topic", name)
	}
}

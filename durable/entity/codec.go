package entity

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"reflect"

	"google.golang.org/protobuf/proto"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/entitystore"
	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/jsonstate"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport"
)

// ErrUnreadable says that this build cannot use an entity's state: it is damaged, its Upgrade
// has failed, or a newer build has saved it. The state is left as it is.
var ErrUnreadable = errors.New("mailroom: the entity's state cannot be read")

func isUnreadable(err error) bool { return errors.Is(err, ErrUnreadable) }

// codec writes a state as protobuf if *S is a message of that, and otherwise as JSON.
type codec[S any] struct {
	revision int
	upgrade  func(int, []byte) ([]byte, error)
	maxSize  int
	isProto  bool
	zero     []byte // the zero S
}

func newCodec[S any](cfg Config) (c codec[S], err error) {
	c = codec[S]{revision: cfg.Revision, upgrade: cfg.Upgrade, maxSize: cmp.Or(cfg.MaxStateSize, 256<<10)}
	if _, c.isProto = any(new(S)).(proto.Message); c.isProto {
		err = transport.Protobuf{}.Check(reflect.TypeFor[*S]())
	} else {
		err = transport.JSON{}.Check(reflect.TypeFor[S]())
	}
	if err == nil {
		c.zero, err = c.marshal(new(S))
	}
	if err != nil {
		err = fmt.Errorf("its state would not come back whole: %w", err)
	}
	return c, errors.Join(err,
		sentinel.Require(c.revision >= 0 && c.revision <= maxRevision, "give a Revision of 0 to %d", maxRevision),
		sentinel.Require(c.revision <= 0 || c.upgrade != nil, "Revision %d needs an Upgrade", c.revision),
		sentinel.Require(c.maxSize > 0 && c.maxSize <= 16<<20, "give a MaxStateSize of up to 16 MiB"))
}

func (c *codec[S]) marshal(state *S) ([]byte, error) {
	if m, ok := any(state).(proto.Message); ok {
		return proto.MarshalOptions{Deterministic: true}.Marshal(m)
	}
	return transport.JSON{}.Marshal(state)
}

// reading is what a state was decoded from.
type reading struct {
	body      []byte // in this build's revision
	hasMore   bool   // fields than this build knows
	isCurrent bool   // it needed no upgrade
}

// decode leaves state as it is, the zero S, if none is stored.
func (c *codec[S]) decode(stored *entitystore.State, state *S) (r reading, err error) {
	if stored == nil || len(stored.Body) == 0 {
		return reading{body: c.zero, isCurrent: true}, nil
	} else if stored.Revision > c.revision {
		return r, fmt.Errorf("%w: it has revision %d, and this build reads up to %d; start a newer one", ErrUnreadable, stored.Revision, c.revision)
	}
	r = reading{body: stored.Body, isCurrent: stored.Revision == c.revision}
	err = guard.Call(func() (err error) {
		for revision := stored.Revision; revision < c.revision; revision++ {
			if r.body, err = c.upgrade(revision, bytes.Clone(r.body)); err != nil {
				return fmt.Errorf("its Upgrade from revision %d failed: %w", revision, err)
			}
		}
		if m, ok := any(state).(proto.Message); ok { // which keeps the fields that it lacks
			return proto.Unmarshal(r.body, m)
		}
		r.hasMore, err = jsonstate.Decode(r.body, state)
		return err
	})
	if err != nil {
		err = fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	return r, err
}

// encode returns nil if the state is as it was stored.
func (c *codec[S]) encode(state *S, before reading) (*entitystore.State, error) {
	body, err := c.marshal(state)
	if err == nil && before.hasMore {
		if body, err = jsonstate.KeepUnknown[S](before.body, body); err != nil {
			err = fmt.Errorf("%w: %w", ErrUnreadable, err)
		}
	}
	switch {
	case err != nil:
		return nil, err
	case before.isCurrent && bytes.Equal(body, before.body):
		return nil, nil
	case len(body) > max(c.maxSize, len(before.body)): // one that is over a lowered limit may still shrink
		return nil, fmt.Errorf("%w: its state would have %d bytes, and MaxStateSize is %d", actors.ErrTooLarge, len(body), c.maxSize)
	}
	return &entitystore.State{Revision: c.revision, Body: body}, nil
}

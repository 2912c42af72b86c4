package cqrs

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/journal"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Saveable is any [*Root].
type Saveable interface{ base() *root }

// Save stores the events that were raised on an aggregate, and publishes them if and
// only if that commits. If the aggregate has changed since it was loaded, the commit
// fails with a [*ConflictError]. In a handler, the commit comes when that has returned.
//
// actors.Header gives the events a header. actors.ID gives the commit ID: if the
// aggregate has had a save with the same, this one does nothing, and the Root is
// of no more use. A repeat of a command is harmless without one.
func (s *Scope) Save(ctx context.Context, aggregate Saveable, opts ...actors.SendOption) error {
	if v := reflect.ValueOf(aggregate); !v.IsValid() || v.IsNil() || aggregate.base().member != s.member {
		return sentinel.Invalidf("%v can save only what Load gave it", s.member)
	}
	r := aggregate.base()
	if len(r.raised) == 0 {
		return nil
	}
	a, err := s.appendOf(r, opts)
	if err != nil {
		return fmt.Errorf("saving %q: %w", r.stream(), err)
	}
	if s.commit == nil {
		err = s.engine.commit(ctx, &journal.Commit{Appends: []*journal.Append{a}})
	} else {
		err = s.stage(func(c *journal.Commit) error { return merge(c, a) })
	}
	if err == nil {
		r.version, r.raised = r.Version(), nil
	}
	return err
}

func appendTo(c *journal.Commit, stream string) *journal.Append {
	if i := slices.IndexFunc(c.Appends, func(a *journal.Append) bool { return a.Stream == stream }); i >= 0 {
		return c.Appends[i]
	}
	return nil
}

// merge adds a save to a handler's commit. Those of one aggregate become one.
func merge(c *journal.Commit, a *journal.Append) error {
	events := len(a.Events)
	for _, other := range c.Appends {
		events += len(other.Events)
	}
	switch first := appendTo(c, a.Stream); {
	case events > maxEffects:
		return errTooManyEffects
	case first == nil:
		c.Appends = append(c.Appends, a)
	case (first.Named || a.Named) && first.CommitID != a.CommitID:
		return sentinel.Invalidf("a handler's saves of %q are one commit, so they need the same actors.ID, or none", a.Stream)
	case first.Expected+int64(len(first.Events)) != a.Expected:
		return sentinel.Invalidf("%q was loaded before this handler last saved it; use one Root, or load it again", a.Stream)
	default:
		first.Events, first.Messages = append(first.Events, a.Events...), append(first.Messages, a.Messages...)
		first.Snapshot = cmp.Or(a.Snapshot, first.Snapshot)
	}
	return nil
}

func (s *Scope) appendOf(r *root, opts []actors.SendOption) (*journal.Append, error) {
	given, err := s.engine.conn.Describe(opts)
	if err != nil {
		return nil, err
	} else if len(r.raised) > maxEffects {
		return nil, errTooManyEffects
	}
	id, now := uuid.Must(uuid.NewV7()).String(), time.Now().Truncate(time.Microsecond)
	a := &journal.Append{Stream: r.stream(), Expected: r.version, CommitID: cmp.Or(given.GivenID, id), Named: given.GivenID != ""}
	shared := []actors.SendOption{actors.Header(timeHeader, now.UTC().Format(time.RFC3339Nano)), actors.Header(commitHeader, a.CommitID)}
	for key, value := range given.Headers.Map() {
		shared = append(shared, actors.Header(key, value))
	}
	for i, raised := range r.raised {
		if raised.err != nil {
			return nil, raised.err
		}
		l, version := raised.line, r.version+int64(i)+1
		e := Event[Message]{ID: id + "-" + strconv.FormatInt(version, 10), Headers: given.Headers.Map(), Version: version, Time: now, CommitID: a.CommitID}
		if e.Data, err = l.decode(raised.body); err != nil { // so that it shares nothing with the state
			return nil, sentinel.Invalidf("a %v cannot be read back: %w", l.typ, err)
		}
		a.Events = append(a.Events, journal.Event{Kind: kindOf(l.context, l.MessageType), Envelope: envelopeOf(&e), Body: raised.body})
		a.Messages = append(a.Messages, l.announce(e.Data, append(slices.Clip(shared), actors.ID(e.ID), actors.Header(versionHeader, strconv.FormatInt(version, 10)))))
	}
	if every := r.kind.every; every > 0 && r.Version()/every > r.version/every {
		a.Snapshot = &journal.Snapshot{Version: r.Version(), Revision: r.kind.mark}
		if a.Snapshot.Body, err = encodeState(r.state); err != nil {
			return nil, sentinel.Invalidf("encoding its snapshot: %w", err)
		}
	}
	return a, nil
}

package message

import (
	"sync"

	"github.com/mailroom/mailroom/internal/sentinel"
)

// Reply holds a handler's answer, whatever its type.
type Reply interface{ Boxed() any }

type reply[R any] struct{ value R }

func (r *reply[R]) Boxed() any { return r.value }

// NewReply holds a value.
func NewReply[R any](value R) Reply { return &reply[R]{value} }

// ValueOf returns an answer as an R, if it is one.
func ValueOf[R any](r Reply) (value R, ok bool) {
	if typed, ok := r.(*reply[R]); ok {
		return typed.value, true
	}
	value, ok = r.Boxed().(R)
	return value, ok
}

// answer is the place for the reply of one attempt.
type answer struct {
	mu    sync.Mutex
	reply Reply // which may be there before it is given, as room
}

// ReplyRoom makes contexts that have room for a reply of one type.
type ReplyRoom interface{ NewDetailed() *Detailed }

// RoomFor is the ReplyRoom for an R.
type RoomFor[R any] struct{}

// NewDetailed allocates once.
func (RoomFor[R]) NewDetailed() *Detailed {
	both := new(struct {
		Detailed
		room reply[R]
	})
	both.details.answer.reply = &both.room
	return &both.Detailed
}

// SetReply answers the message whose handler was given c. If nobody follows that, it does nothing.
func SetReply[R any](c *Context, value R, replace bool) error {
	if c == nil || c.Details == nil || !c.Details.TakesReply {
		return nil
	}
	d := c.Details
	d.answer.mu.Lock()
	defer d.answer.mu.Unlock()
	switch {
	case !c.IsRunning():
		return sentinel.Invalidf("actor %q: too late for a reply, which must come before the handler returns", c.Actor.Name())
	case d.hasReplied && !replace:
		return sentinel.Invalidf("actor %q replied twice to one message", c.Actor.Name())
	}
	if room, ok := d.answer.reply.(*reply[R]); ok {
		room.value = value
	} else {
		d.answer.reply = &reply[R]{value}
	}
	d.hasReplied = true
	return nil
}

// HasReplied reports whether SetReply has given one.
func (c *Context) HasReplied() bool {
	d := c.Details
	if d == nil || !d.TakesReply {
		return false
	}
	d.answer.mu.Lock()
	defer d.answer.mu.Unlock()
	return d.hasReplied
}

// TakeReply returns what SetReply has given, or nil, and undoes that.
func (c *Context) TakeReply() (given Reply) {
	d := c.Details
	if d == nil || !d.TakesReply {
		return nil
	}
	d.answer.mu.Lock()
	defer d.answer.mu.Unlock()
	if d.hasReplied {
		given, d.answer.reply, d.hasReplied = d.answer.reply, nil, false
	}
	return given
}

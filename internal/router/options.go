package router

import (
	"context"
	"fmt"
	"reflect"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/message"
	"github.com/mailroom/mailroom/internal/process"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// SendOption is a setting of one send. It is a value that stays on the sender's stack, so it costs no allocation.
type SendOption struct {
	Kind        OptionKind
	Name, Value string
	Level       int
	Wait        time.Duration
	At          time.Time
}

// OptionKind says which setting a SendOption is.
type OptionKind uint8

// The settings. Package actors describes them.
const (
	Confirm OptionKind = iota + 1
	To
	OnlyFor
	OnTopic
	ByKey
	ID
	After
	At
	Priority
	Header
)

// sending is one call that sends: what its context and options say, and where it goes.
type sending struct {
	mailbox.Arrival
	sys     *System
	want    transport.Want
	address address

	route   *Route
	via     transport.Transport // nil if it stays in memory
	reply   reflect.Type        // that a request asks for
	room    message.ReplyRoom   // for that
	reached int                 // how many places have accepted it

	// These are set if it needs a plan:
	isPlanned bool
	key       string
	flowKey   string
	encoded
	acceptedAt clock.Time         // by a transport, if the sender waits for the outcome
	replied    *transport.Payload // by another process
}

// address is where a send is told to go, beyond what its type says.
type address struct {
	isGiven           bool // a node, a topic or a subscription is
	node, topic, only string
	at                time.Time      // if At gave it
	endpoint          transport.Kind // of the one actor that a replay is for

	isCopied bool // it also goes where AlsoTo says
	insists  bool // to have no subscriber is an error
	isResent bool // it was kept, or is a dead letter, and each actor gets it decoded afresh
	isRepeat bool // it is a replay
	isStray  bool // it reached Entities of this process without asking who owns its key
}

// begin reads a send's context and options.
func (s *sending) begin(ctx context.Context, sys *System, opts []SendOption) error {
	s.sys = sys
	if err := ctx.Err(); err != nil {
		return fmt.Errorf("mailroom: the message was not sent: %w", err)
	}
	if c := message.From(ctx); sys.tree.Own(c) != nil {
		s.From, s.Meta = c, process.Of(c).AsSender()
	}
	s.Meta = sys.propagator.Capture(ctx, s.Meta)
	if len(opts) > 0 {
		return s.apply(opts)
	}
	return nil
}

func (s *sending) apply(opts []SendOption) error {
	to, id, key := &s.address, "", ""
	for i := range opts {
		o := &opts[i]
		if err := o.check(s.sys); err != nil {
			return err
		}
		switch o.Kind {
		case Confirm:
			s.want = transport.Outcome
		case To:
			to.isGiven, to.node = true, o.Name
		case OnlyFor:
			to.isGiven, to.only = true, o.Name
		case OnTopic:
			to.isGiven, to.topic = true, o.Name
		case ByKey:
			key = o.Name
		case ID:
			id = o.Name
		case Header:
			s.Meta = s.Meta.WithHeader(o.Name, o.Value)
		case Priority:
			s.Priority = o.Level
		case After, At:
			s.setDue(o)
		}
	}
	if id != "" || key != "" {
		s.Meta = s.Meta.WithID(id, "").WithKey(key)
	}
	return nil
}

func (o *SendOption) check(sys *System) error {
	switch {
	case o.Kind == 0:
		return sentinel.Invalidf("a send option is empty; make it with a function such as actors.ID")
	case o.Kind == Header && o.Name == "":
		return sentinel.Invalidf("Header: the key is empty")
	case o.Kind == To && o.Name == "":
		return sys.errUnknownNode("")
	case o.Kind == OnlyFor && o.Name == "":
		return sentinel.Invalidf("OnlyFor: the name is empty")
	case o.Kind == OnTopic && CheckTopic("", o.Name) != nil:
		return sentinel.Invalidf("%w", CheckTopic("OnTopic", o.Name))
	case o.Kind == Priority && o.Level < 1:
		return sentinel.Invalidf("Priority(%d): levels start at 1, which goes first", o.Level)
	}
	return nil
}

func (s *sending) setDue(o *SendOption) {
	clk := s.sys.env.Clock
	now := clk.Now()
	due := now.Add(o.Wait)
	if !o.At.IsZero() {
		due = clk.From(o.At)
	}
	s.Due, s.address.at = 0, o.At
	if due > now {
		s.Due = min(due, clock.Never-1)
	}
}

func (s *System) errUnknownNode(node string) error {
	return fmt.Errorf("%w %q: this node is %q, and it knows none of that name", sentinel.ErrUnknownNode, node, s.Name())
}

func (s *sending) timeLimit() time.Duration {
	if settings := s.route.Settings(); settings != nil && settings.TimeLimit > 0 {
		return settings.TimeLimit
	}
	return s.sys.config.TimeLimit
}

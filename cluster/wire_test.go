package cluster_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
	"github.com/mailroom/mailroom/transport"
)

func TestTheEnvelopeTravels(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		span := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{2}, Remote: true})
		var got check.Log[actors.Message]
		check.Must(actors.Respond(b.System, "r", func(ctx context.Context, v *wrapperspb.StringValue) (*wrapperspb.StringValue, error) {
			check.Equal(t, trace.SpanContextFromContext(ctx).IsValid(), got.Add(actors.MessageOf(ctx)) == 3)
			return wrapperspb.String(v.GetValue() + "!"), nil
		}))
		request := func(ctx context.Context, opts ...actors.SendOption) {
			check.Equal(t, check.Must(actors.Request[*wrapperspb.StringValue](ctx, a.System, wrapperspb.String("hi"), opts...)).GetValue(), "hi!")
		}
		request(bg, actors.ID("\xff"), actors.ByKey("\xfe"), actors.Header("\xfd", ""))
		request(bg)
		request(trace.ContextWithSpanContext(bg, span))
		all := got.All()
		check.Equal(t, all[0], actors.Message{ID: "\xff", Key: "\xfe", Headers: map[string]string{"\xfd": ""}, Attempt: 1})
		check.True(t, all[1].ID != "" && all[1].ID != all[2].ID, "the IDs are %q and %q", all[1].ID, all[2].ID)
	})
}

// label is a protobuf message whose descriptor makes values of another Go type.
type label wrapperspb.StringValue

func (l *label) ProtoReflect() protoreflect.Message {
	return (*wrapperspb.StringValue)(l).ProtoReflect()
}

func TestATypeDefinedOnAProtobufMessageArrivesAsItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		check.Must(actors.Respond(b.System, "r", func(_ context.Context, l *label) (*label, error) { return &label{Value: l.Value + "!"}, nil }))
		check.Equal(t, check.Must(actors.Request[*label](bg, a.System, &label{Value: "hi"})).Value, "hi!")
	})
}

func TestAnUnsetRequiredFieldIsRefusedAtTheSender(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type option = descriptorpb.UninterpretedOption // its Name has required fields
		a, b := newCluster(t).pair()
		ref := check.Must(actors.Subscribe(b.System, "options", nothing[*option]))
		part := &descriptorpb.UninterpretedOption_NamePart{NamePart: new("n"), IsExtension: new(false)}
		for range 20 { // so that the sender has a buffer to use again
			check.OK(t, actors.Publish(bg, a.System, &option{Name: []*descriptorpb.UninterpretedOption_NamePart{part}}))
			check.Is(t, actors.Publish(bg, a.System, &option{Name: []*descriptorpb.UninterpretedOption_NamePart{{}}}), actors.ErrInvalid)
		}
		eventually(t, ref.Stats, actors.Stats{Accepted: 20, Handled: 20})
	})
}

func TestARemoteErrorKeepsItsTextTypeNodeAndMarks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		for _, n := range []*node{a, b} {
			check.OK(t, actors.RegisterError(n.System, "boom", errBoom))
		}
		check.Must(actors.Respond(b.System, "r", func(_ context.Context, n int) (int, error) {
			if n == 0 {
				return 0, supervisor.Permanent(fmt.Errorf("opening: %w", &fs.PathError{Op: "open", Path: "x", Err: errBoom}))
			}
			return 0, errors.Join(context.DeadlineExceeded, actors.ErrNoHandler)
		}))
		_, err := actors.Request[int](bg, a.System, 0)
		remote, _ := errors.AsType[*transport.RemoteError](err)
		check.Equal(t, [3]string{remote.Node, remote.Type, remote.Text}, [3]string{"b", "*fs.PathError", "opening: open x: boom"})
		check.True(t, errors.Is(err, errBoom) && supervisor.IsPermanent(err), "got %v", err)

		err = actors.Send(bg, a.System, 1, actors.Confirm())
		check.True(t, supervisor.As[*transport.RemoteError]()(err) && !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, actors.ErrNoHandler),
			"a handler's error passes for the sender's own: %v", err)
		check.OK(t, actors.Send(bg, a.System, 1))
		eventually(t, a.Node.Stats, actors.Stats{Accepted: 3, Failed: 2, Dead: 1})
		check.Equal(t, [2]int{len(a.letters()), len(b.letters())}, [2]int{0, 1})
	})
}

func TestGivingUpCancelsARemoteRequestButNotAConfirm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		started, ended := make(chan time.Duration, 1), make(chan error, 1)
		ref := check.Must(actors.Respond(b.System, "r", func(ctx context.Context, d time.Duration) (int, error) {
			deadline, _ := ctx.Deadline()
			started <- time.Until(deadline)
			select {
			case <-time.After(d):
			case <-ctx.Done():
			}
			ended <- ctx.Err()
			return 0, errBoom
		}))
		check.Is(t, check.Err(actors.Request[int](within(t, time.Second), a.System, 30*time.Second)), context.DeadlineExceeded, actors.ErrOutcomeUnknown)
		check.True(t, <-started <= time.Second && <-ended != nil, "the handler had no deadline")

		for _, confirm := range []bool{false, true} {
			ctx, cancel := context.WithCancel(bg)
			go func() { <-started; cancel() }()
			if confirm {
				check.Is(t, actors.Send(ctx, a.System, time.Second, actors.Confirm()), context.Canceled, actors.ErrOutcomeUnknown)
				check.OK(t, <-ended)
			} else {
				check.Is(t, check.Err(actors.Request[int](ctx, a.System, time.Hour)), context.Canceled, actors.ErrOutcomeUnknown)
				check.Is(t, <-ended, context.Canceled)
			}
		}
		eventually(t, func() int { return len(a.letters()) + len(b.letters()) }, 1)

		ref.Pause()
		check.Is(t, check.Err(actors.Request[int](within(t, 200*time.Millisecond), a.System, time.Hour)), context.DeadlineExceeded)
		eventually(t, a.settled, true)
		check.Equal(t, ref.Stats().Pending, 0)
	})
}

func TestAWrongOrMissingRemoteReplyIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		handler := check.Must(actors.Handle(b.System, "h", nothing[int]))
		check.Must(actors.Respond(b.System, "r", func(_ context.Context, key string) (any, error) { return numbered{Key: key}, nil }))
		check.Is(t, check.Err(actors.Request[int](bg, a.System, 1)), actors.ErrNoReply)
		check.Equal(t, handler.Stats().Accepted, 0)
		check.Is(t, check.Err(actors.Request[struct{ Other int }](bg, a.System, "k")), actors.ErrNoReply)
		check.Is(t, check.Err(actors.Request[any](bg, a.System, "k")), actors.ErrNoReply)
		check.OK(t, errors.Join(actors.Register[numbered](a.System, "numbered"), actors.Register[numbered](b.System, "numbered")))
		check.Equal[any](t, check.Must(actors.Request[any](bg, a.System, "k")), numbered{Key: "k"})
	})
}

func TestTheSizeLimitHoldsBothWays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		const limit = 4 << 20
		check.Must(actors.Respond(b.System, "r", func(_ context.Context, v *wrapperspb.BytesValue) (*wrapperspb.BytesValue, error) {
			return wrapperspb.Bytes(bytes.Repeat(v.GetValue(), 2)), nil
		}))
		request := func(size int) error {
			return check.Err(actors.Request[*wrapperspb.BytesValue](within(t, time.Minute), a.System, wrapperspb.Bytes(make([]byte, size))))
		}
		check.Is(t, request(limit), actors.ErrTooLarge)
		check.Is(t, request(limit-16), actors.ErrTooLarge)
		check.OK(t, request(limit/2-16))
		check.Equal(t, a.Node.Stats().Accepted, 2)
	})
}

func TestBuildsWithDifferentTypesCoexist(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type older struct{ N int }
		type newer struct {
			N     json.RawMessage
			Extra string
		}
		a, b := newCluster(t).pair()
		check.OK(t, errors.Join(actors.Register[newer](a.System, "thing"), actors.Register[older](b.System, "thing")))
		var got check.Log[older]
		check.Must(actors.Subscribe(b.System, "s", record(&got)))
		check.OK(t, actors.Publish(bg, a.System, newer{N: json.RawMessage(`"text"`)}))
		check.OK(t, actors.Publish(bg, a.System, newer{N: json.RawMessage(`7`), Extra: "unknown"}, actors.Confirm()))
		check.Equal(t, got.All(), []older{{7}})
		letter := b.letters()[0]
		check.Equal(t, string(letter.Message.(actors.Undecoded).Body), `{"N":"text","Extra":""}`)
		check.Says(t, check.Err(b.DeadLetters().Replay(bg, actors.Filter{})), "decoding a thing")
	})
}

func TestAnInterfaceSubscriptionGetsRegisteredTypesFromOutside(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		var got check.Log[fmt.Stringer]
		check.Must(actors.Subscribe(b.System, "all", record(&got)))
		check.OK(t, actors.Publish(bg, a.System, time.Second, actors.Confirm()))
		check.OK(t, actors.Publish(bg, b.System, time.Minute, actors.Confirm()))
		check.OK(t, errors.Join(actors.Register[time.Duration](a.System, "span"), actors.Register[time.Duration](b.System, "span")))
		check.OK(t, actors.Publish(bg, a.System, time.Hour, actors.Confirm()))
		check.OK(t, actors.Publish(bg, b.System, 2*time.Hour, actors.Confirm()))
		check.Equal(t, got.All(), []fmt.Stringer{time.Minute, time.Hour, 2 * time.Hour})
	})
}

func TestWhatWouldNotSurviveTheWireIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type lossy struct{ Callback func() }
		c := newCluster(t)
		a := c.system("a")
		ref := check.Must(actors.Subscribe(a.System, "lossy", nothing[lossy]))
		check.Says(t, c.tryJoin(a), `"lossy"`, "Callback", "Local()")
		check.OK(t, actors.Publish(bg, a.System, lossy{}, actors.Confirm())) // it goes on alone
		check.OK(t, ref.Stop(bg))
		c.join(a)

		ordered := actors.WithMailbox(mailbox.OrderedBy(keyOf))
		check.Says(t, check.Err(actors.Subscribe(a.System, "s", nothing[lossy])), "Callback")
		check.Says(t, check.Err(actors.Respond(a.System, "s", func(context.Context, int) (lossy, error) { return lossy{}, nil })), "Callback")
		check.Says(t, check.Err(actors.Subscribe(a.System, "s", nothing[numbered], ordered)), "Register", "Key")
		check.Must(actors.Subscribe(a.System, "s", nothing[numbered], ordered, actors.Local()))
		check.Must(actors.Subscribe(a.System, "lossy", nothing[lossy], actors.Local()))
		check.OK(t, actors.Publish(bg, a.System, lossy{}, actors.Confirm()))
	})
}

type actorFunc[T any] func(context.Context, T) error

func (f actorFunc[T]) Receive(ctx context.Context, msg T) error { return f(ctx, msg) }

type cancellable struct {
	Caller  int // whose context the handler cancels, if not 0
	Padding []byte
}

func TestCancellingARequestNeverCancelsAnother(t *testing.T) {
	a, b := newCluster(t).pair()
	var cancels sync.Map
	check.Must(actors.Respond(b.System, "h", func(ctx context.Context, q cancellable) (string, error) {
		if cancel, ok := cancels.Load(q.Caller); ok {
			cancel.(context.CancelFunc)()
			return "", nil
		}
		time.Sleep(time.Millisecond)
		return "ok", ctx.Err()
	}, actors.WithMailbox(mailbox.Concurrent(32))))
	var callers sync.WaitGroup
	var wrong check.Log[error]
	end := time.Now().Add(3 * time.Second)
	for caller := 1; caller <= 32; caller++ {
		callers.Go(func() {
			for i := 0; i < 2000 && wrong.Len() == 0 && time.Now().Before(end); i++ {
				ctx, cancel := context.WithTimeout(bg, time.Minute)
				if caller%2 == 0 {
					cancels.Store(caller, cancel)
					_, _ = actors.Request[string](ctx, a.System, cancellable{Caller: caller})
				} else if _, err := actors.Request[string](ctx, a.System, cancellable{Padding: make([]byte, i%2*100<<10)}); err != nil {
					wrong.Add(err)
				}
				cancel()
			}
		})
	}
	callers.Wait()
	check.True(t, wrong.Len() == 0, "requests that nobody cancelled failed: %v", wrong.All())
}

func TestPublishingAPointerWhereAnotherNodeSubscribesToTheValueIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newCluster(t).pair()
		check.Must(actors.Subscribe(b.System, "values", nothing[numbered]))
		check.Is(t, actors.Publish(bg, b.System, &numbered{}), actors.ErrInvalid)
		check.Is(t, actors.Publish(bg, a.System, &numbered{}), actors.ErrInvalid)
	})
}

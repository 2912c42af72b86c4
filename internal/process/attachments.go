package process

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"sync"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
)

// maxAttachments limits the timers and watches of one actor.
const maxAttachments = 1_000_000

// attach counts a timer or watch, which will send the actor messages of type typ.
func (in *Incarnation) attach(call string, typ reflect.Type) error {
	switch takes := in.process.def.Type; {
	case in.process.isRun():
		return sentinel.Invalidf("%s: %q is a singleton, which takes no messages; wait in its function, on a time.Ticker or a Ref's Done", call, in.Name())
	case typ != takes && (takes.Kind() != reflect.Interface || !typ.Implements(takes)):
		return sentinel.Invalidf("%s: %q takes %v, not %v", call, in.Name(), takes, typ)
	case in.IsEnding():
		return fmt.Errorf("%w: %s: %q has stopped or restarted", sentinel.ErrStopped, call, in.Name())
	case in.attached.Add(1) > maxAttachments:
		in.attached.Add(-1)
		return sentinel.Invalidf("%s: %q has %d timers and watches; stop some", call, in.Name(), maxAttachments)
	}
	return nil
}

// until calls cleanup once: when the incarnation ends, or the result is called.
func (in *Incarnation) until(cleanup func()) (stop func()) {
	once := sync.OnceFunc(func() {
		in.attached.Add(-1)
		cleanup()
	})
	unhook := context.AfterFunc(in.context(), once)
	return func() {
		unhook()
		once()
	}
}

func (in *Incarnation) context() context.Context {
	return in.lifetime.Context(context.Background(), time.Time{})
}

// notify gives the actor a message of its own, which needs no room and is dropped
// if the incarnation ends first. isInside lets it in during a drain.
func (in *Incarnation) notify(msg any, isInside bool) *mailbox.Ticket {
	p := in.process
	a := mailbox.Arrival{Ticket: &mailbox.Ticket{Owner: in, IsKept: true}, Meta: in.AsSender(), IsInside: isInside, IsForced: true, IsRepeat: true}
	if p.entity != nil {
		a.Ticket.Key = p.entity.key.Name
	}
	err := guard.Isolate(func() error { // key functions are user code
		_, err := p.def.Mailbox.PostAny(msg, a)
		return err
	})
	if err != nil && !errors.Is(err, sentinel.ErrStopped) {
		p.def.Mailbox.TurnAway(msg, a, err)
	}
	return a.Ticket
}

// Every sends the actor msg each interval, unless the last is still pending.
func (in *Incarnation) Every(interval time.Duration, msg any) (stop func(), err error) {
	if err := in.attach("Every", reflect.TypeOf(msg)); err != nil {
		return nil, err
	}
	t := &ticker{actor: in, msg: msg, interval: interval, next: time.Now().Add(interval), last: new(mailbox.Ticket)}
	t.mu.Lock()
	t.timer = time.AfterFunc(interval, t.tick)
	t.mu.Unlock()
	return in.until(t.stop), nil
}

type ticker struct {
	actor    *Incarnation
	msg      any
	interval time.Duration

	mu    sync.Mutex
	timer *time.Timer // nil once it has stopped
	next  time.Time
	last  *mailbox.Ticket
}

func (t *ticker) tick() {
	t.mu.Lock()
	last, isStopped := t.last, t.timer == nil
	t.mu.Unlock()
	if !isStopped && last.IsDone() {
		last = t.actor.notify(t.msg, false)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.timer != nil {
		missed := time.Since(t.next) / t.interval
		t.last, t.next = last, t.next.Add((missed+1)*t.interval)
		t.timer.Reset(time.Until(t.next))
	}
}

func (t *ticker) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer.Stop()
	t.timer = nil
}

// Terminated is the news that a watched actor has stopped.
type Terminated struct {
	Name string
	Err  error
}

type watch struct {
	watcher   *Incarnation
	target    *Process
	notice    func(Terminated) any
	stop      func()
	isStopped bool // guarded by the target's lock
}

// Watch sends the actor one message of type typ, made by notice, when target stops, or at once if it has.
func (in *Incarnation) Watch(target *Process, typ reflect.Type, notice func(Terminated) any) (stop func(), err error) {
	if err := in.attach("Watch", typ); err != nil {
		return nil, err
	}
	w := &watch{watcher: in, target: target, notice: notice}
	w.stop = in.until(func() {
		target.mu.Lock()
		defer target.mu.Unlock()
		w.isStopped = true
		delete(target.extras().watchers, w)
	})
	target.mu.Lock()
	x := target.extras()
	hasEnded, news := x.hasEnded, Terminated{Name: target.Name(), Err: x.cause}
	if !hasEnded && !w.isStopped {
		if x.watchers == nil {
			x.watchers = map[*watch]struct{}{}
		}
		x.watchers[w] = struct{}{}
	}
	target.mu.Unlock()
	if hasEnded {
		w.fire(news)
	}
	return w.stop, nil
}

func (w *watch) fire(news Terminated) {
	w.stop()
	p := w.watcher.process
	p.mu.Lock()
	isOwnDoing := p.extras().noNewChildren && w.target.isWithin(p) // which is no news, and would only have it spawn the child again
	p.mu.Unlock()
	if w.watcher.IsEnding() || isOwnDoing {
		return
	}
	var msg any
	if err := guard.Isolate(func() error { msg = w.notice(news); return nil }); err != nil {
		p.log(slog.LevelError, "the notice function of a watch failed", "error", err)
		return
	}
	w.watcher.notify(msg, true)
}

// Package broker is what all brokers have in common. Open one with its own package:
//
//	bus, err := nats.Open(ctx, nats.Config{URL: "nats://a:4222,nats://b:4222"})
//	err = actors.Register[Mail](sys, "mail", actors.Via(bus))
//
// A send of a Mail now returns once the broker has confirmed it, and its
// subscriptions and handlers do not change. Delivery is at least once.
//
// Envelopes, request and reply, reconnection and dead letters are written here.
// To add a broker, write a [Driver] and check it with package transporttest.
package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
	"github.com/mailroom/mailroom/transport/internal/roster"
)

// Option is a setting of any broker.
type Option func(*settings)

type settings struct {
	prefix      string
	codec       transport.Codec
	deadline    time.Duration
	sendLimit   time.Duration
	manual      bool
	skipUnknown bool
	structured  bool
}

// Prefix sets how the names of the dead-letter box and of each node's own topics
// begin. Systems with the same one see each other's dead letters, and can send to
// each other by name. The default is "mailroom".
func Prefix(prefix string) Option { return func(s *settings) { s.prefix = prefix } }

// WithCodec sets the codec of the types that have none from actors.WithCodec.
func WithCodec(codec transport.Codec) Option { return func(s *settings) { s.codec = codec } }

// AckDeadline sets about how long after a consumer dies its messages go to another.
// A live one keeps them for as long as it needs. The default is 30 s.
func AckDeadline(d time.Duration) Option { return func(s *settings) { s.deadline = d } }

// SendLimit sets how long a send goes on trying through an outage, if its context
// allows. The default is 30 s.
func SendLimit(d time.Duration) Option { return func(s *settings) { s.sendLimit = d } }

// ManualTopology keeps the broker's topics and queues from being made, and from being
// removed other than by [Broker.DeleteSubscription].
func ManualTopology() Option { return func(s *settings) { s.manual = true } }

// SkipUnknownTypes passes over a message whose type is not registered here, for a
// topic that other programs' types share. By default it becomes a dead letter.
func SkipUnknownTypes() Option { return func(s *settings) { s.skipUnknown = true } }

// ErrUnavailable says that the broker could not be reached, or failed.
var ErrUnavailable = errors.New("mailroom: the broker is unavailable")

// callLimit bounds a call to the driver that nothing else does.
const callLimit = 30 * time.Second

// Broker is a connection to a broker, for one system. Give it to actors.Via or actors.AlsoTo.
type Broker struct {
	settings
	driver      Driver
	profile     Profile
	spare       sync.Pool // of *sending
	headerNames attributes
	host        atomic.Pointer[transport.Host]
	dropped     atomic.Pointer[drop]

	catalogue atomic.Pointer[catalogue]
	topology  topology
	sentTo    queueSet // the handlers' queues, with no order
	requests  requests
	split     splitLetters

	roster      *roster.Roster
	rosterFails atomic.Bool
	sideNews    chan struct{}         // the roster has been refreshed
	usesRoster  atomic.Bool           // it has listened, or sent to a handler, or a key To a node
	sideTrouble atomic.Pointer[error] // why it does not consume a side queue

	turn       sync.Mutex // one change of types or listeners at a time
	inbox      *feed
	inboxSides []Queue // that have feeds

	mu        sync.Mutex
	listeners map[*listener]struct{}
	feeds     map[*feed]struct{}

	drain      context.Context // ends at Drain
	beginDrain context.CancelFunc
	ctx        context.Context // ends at Close
	stop       context.CancelFunc
	last       context.Context // ends when there is no more time to give messages back
	cut        context.CancelFunc
	tasks      sync.WaitGroup
	close      sync.Once
}

var validPrefix = regexp.MustCompile(`^[a-z][a-z0-9-]{0,39}$`)

// New returns the Broker of a connected driver, which it closes if it fails. Each
// broker's package calls it.
func New(driver Driver, profile Profile, opts ...Option) (*Broker, error) {
	b := &Broker{
		driver: driver, profile: profile, listeners: map[*listener]struct{}{}, feeds: map[*feed]struct{}{},
		settings: settings{prefix: "mailroom", deadline: 30 * time.Second, sendLimit: 30 * time.Second},
	}
	if err := b.configure(opts); err != nil {
		return nil, errors.Join(sentinel.Invalidf("%s: %w", profile.Name, err), driver.Close())
	}
	f := &b.profile.Features
	f.Topics, f.Broadcast, f.Targeted, f.ConfirmPublish = true, true, true, false
	b.headerNames = headerNames(profile.HeaderPrefix)
	b.catalogue.Store(new(catalogue))
	b.topology.turn, b.requests.turn = wait.NewTurn(), wait.NewTurn()
	b.last, b.cut = context.WithCancel(context.Background())
	b.ctx, b.stop = context.WithCancel(b.last)
	b.drain, b.beginDrain = context.WithCancel(b.ctx)
	b.profile.RosterLease = cmp.Or(profile.RosterLease, time.Second)
	b.roster, b.sideNews = b.newRoster(), make(chan struct{}, 1)
	return b, nil
}

func (b *Broker) configure(opts []Option) error {
	for _, opt := range opts {
		if opt == nil {
			return errors.New("an option is nil")
		}
		opt(&b.settings)
	}
	switch least := cmp.Or(b.profile.MinDeadline, time.Second); {
	case !validPrefix.MatchString(b.prefix):
		return fmt.Errorf("Prefix(%q): give up to 40 lower-case letters, digits and hyphens, a letter first", b.prefix)
	case b.deadline < least:
		return fmt.Errorf("AckDeadline(%v): give at least %v", b.deadline, least)
	case b.sendLimit <= 0:
		return fmt.Errorf("SendLimit(%v): give a positive duration", b.sendLimit)
	}
	return nil
}

// Name returns the kind of broker.
func (b *Broker) Name() string { return b.profile.Name }

// Features says what the broker can do.
func (b *Broker) Features() transport.Features {
	features := b.profile.Features
	features.MaxSize = b.profile.MaxSize
	return features
}

// AckDeadline returns that setting, for a driver that must fix it as it makes a queue.
func (b *Broker) AckDeadline() time.Duration { return b.deadline }

// ManualTopology reports whether that is set, for a driver that then needs fewer rights.
func (b *Broker) ManualTopology() bool { return b.manual }

// Codec implements transport.Service.
func (b *Broker) Codec() transport.Codec { return b.codec }

// Start implements transport.Service.
func (b *Broker) Start(host transport.Host) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() != nil {
		return b.errClosed()
	} else if !b.host.CompareAndSwap(nil, &host) {
		return b.invalidf("it has a system already; open the broker again for another")
	}
	b.tasks.Go(func() { b.roster.Run(b.drain, b.needsNoRoster) })
	b.tasks.Go(b.watchSides)
	return nil
}

// Health returns nil if every queue is being consumed, and otherwise why one is not.
// If messages wait for another build or behind stuck ones, and nothing else is wrong, it matches actors.ErrWaiting.
func (b *Broker) Health() error {
	if b.ctx.Err() != nil {
		return b.errClosed()
	}
	var waits []error
	for _, f := range b.running() {
		if err := f.trouble.Load(); err != nil {
			return fmt.Errorf("%w: not consuming %s: %w", ErrUnavailable, f.source, *err)
		}
		if err := f.waits.Load(); err != nil && !errors.Is(*err, sentinel.ErrWaiting) {
			return *err
		} else if err != nil {
			waits = append(waits, *err)
		} else if f.isStopped.Load() {
			waits = append(waits, stoppedError{f.source})
		}
	}
	if err := b.sideTrouble.Load(); err != nil {
		return *err
	}
	for _, l := range b.listening() {
		if l.seat == nil {
			continue
		} else if err := l.seat.trouble.Load(); err != nil {
			return fmt.Errorf("%w: not consuming %s: %w", ErrUnavailable, l.seat.queue, *err)
		}
		waits = append(waits, l.seat.waiting())
	}
	if err := b.recentDrop(); err != nil {
		return err
	}
	return errors.Join(append(waits, b.unserved()...)...)
}

// Drain implements transport.Service. Replies still arrive.
func (b *Broker) Drain(ctx context.Context) error {
	b.beginDrain()
	withdraw(ctx, slices.DeleteFunc(b.running(), func(f *feed) bool { return f.queue.Sole && f.queue.Name == repliesQueue }))
	return nil
}

// afterTime is how long a Shutdown that is out of time takes to give its messages back.
const afterTime = time.Second

// Stop implements transport.Service. It sends the last acknowledgements, and closes the broker.
func (b *Broker) Stop(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { _ = wait.For(b.last, afterTime); b.cut() })()
	feeds := b.running()
	withdraw(b.last, feeds)
	finish(b.last, feeds)
	return b.Close()
}

// Close ends the connection. A system does that for the brokers that it uses, as it
// shuts down. Calling it again does nothing.
func (b *Broker) Close() (err error) {
	b.close.Do(func() {
		b.mu.Lock()
		b.stop()
		b.mu.Unlock()
		b.tasks.Wait()
		b.leaveRoster()
		b.cut()
		err = b.driver.Close()
	})
	return err
}

func (b *Broker) running() []*feed {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Keys(b.feeds))
}

func (b *Broker) errClosed() error {
	return fmt.Errorf("%w: the connection to %s is closed", sentinel.ErrStopped, b.Name())
}

func (b *Broker) invalidf(format string, args ...any) error {
	return sentinel.Invalidf("%s: %w", b.Name(), fmt.Errorf(format, args...))
}

func (b *Broker) unsupportedf(format string, args ...any) error {
	return sentinel.Unsupportedf("%s %w", b.Name(), fmt.Errorf(format, args...))
}

// isFinal reports whether a driver's error would only come again.
func isFinal(err error) bool {
	return errors.Is(err, sentinel.ErrInvalid) || errors.Is(err, sentinel.ErrTooLarge)
}

func (b *Broker) log(level slog.Level, msg string, args ...any) {
	host := b.host.Load()
	if host == nil {
		return
	}
	_ = guard.Isolate(func() error { // there is nowhere to report a failing logger
		host.Logger.Log(context.Background(), level, "mailroom: "+msg, append(args, "broker", b.Name())...)
		return nil
	})
}

// backOff waits after so many failures, from 50 ms to 5 s, and reports whether ctx is still live.
func backOff(ctx context.Context, failures int) bool {
	most := min(50*time.Millisecond<<min(failures, 8), 5*time.Second)
	return wait.For(ctx, most/2+rand.N(most/2)) == nil
}

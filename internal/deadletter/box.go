package deadletter

import (
	"context"
	"log/slog"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/registry"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// Host is the system whose letters a Box keeps.
type Host interface {
	// Services returns the brokers that are in use.
	Services() []transport.Service
	// Replay sends a letter again. resend, unless it is nil, gives it back to its broker.
	Replay(ctx context.Context, l *DeadLetter, resend func(context.Context) error) error
	Unpark(actor, serial string)
	// Announce tells the subscribers to DeadLetter, without waiting for them.
	Announce(l DeadLetter)
}

// Config is what a Box needs.
type Config struct {
	Env                *mailbox.Env
	Types              *registry.Registry
	Host               Host
	Store              Store // nil for memory, or a message's broker
	MaxCount, MaxBytes int   // in memory
}

// Box is a system's dead letters.
type Box struct {
	config Config
	memory memory
	claims claims
	before atomic.Pointer[func(context.Context, *DeadLetter) error]
}

// NewBox returns an empty one.
func NewBox(c Config) *Box {
	return &Box{config: c, memory: memory{limit: c.MaxCount, byteLimit: c.MaxBytes}}
}

// Evicted returns how many letters memory has had no room for.
func (b *Box) Evicted() int64 { return b.memory.evictions() }

// Precede has fn called before each letter of a message that a store or broker still has, in place of any earlier fn. If that fails, the message stays there.
func (b *Box) Precede(fn func(context.Context, *DeadLetter) error) { b.before.Store(&fn) }

// Prepare is for whoever stores such a letter without Put.
func (b *Box) Prepare(ctx context.Context, l *DeadLetter) error {
	if fn := b.before.Load(); fn != nil && *fn != nil {
		return (*fn)(ctx, l)
	}
	return nil
}

// Put keeps letters, and reports whether it did. It fails only if the store or broker does, and they may not go in memory.
func (b *Box) Put(letters []DeadLetter, mayUseMemory bool) bool {
	burier, _ := letters[0].receipt.(transport.Burier)
	for i := range letters {
		l := &letters[i]
		l.decodeAfresh()
		if l.Key == "" {
			l.Key = b.config.Types.KeyOf(l.Message)
		}
	}
	dropReceipts := func() {
		for i := range letters {
			letters[i].receipt = nil
		}
	}
	defer dropReceipts()
	if _, isOwn := b.config.Store.(keyHolder); !isOwn { // a user's store would keep them
		dropReceipts()
	}
	if b.config.Store != nil || burier != nil && !mayUseMemory {
		err := guard.Bookkeep(func(ctx context.Context) error {
			if !mayUseMemory {
				if err := b.Prepare(ctx, &letters[0]); err != nil {
					return err
				}
			}
			if b.config.Store == nil {
				return burier.Bury(ctx, b.toLetter(&letters[0]))
			}
			return b.store(ctx, letters)
		})
		if err == nil {
			return true
		}
		b.config.Env.Log(slog.LevelError, "the dead-letter store failed", "count", len(letters), "error", err)
		if !mayUseMemory {
			return false
		}
	}
	dropReceipts()
	b.remember(letters)
	return true
}

func (b *Box) store(ctx context.Context, letters []DeadLetter) error {
	holder, ok := b.config.Store.(keyHolder)
	if !ok || len(letters) != 1 || !letters[0].Parked || letters[0].To == nil {
		return b.config.Store.Put(ctx, letters)
	}
	held, err := holder.Park(ctx, letters[0])
	if held {
		b.unpark(&letters[0]) // the mailbox gets no more of the key, and must not block a replay from another node
	}
	return err
}

func (b *Box) remember(letters []DeadLetter) {
	evicted, total := b.memory.put(letters)
	for i := range evicted {
		if evicted[i].Parked {
			b.config.Env.Log(slog.LevelWarn, "a parked key goes on, since its dead letter was evicted", "actor", evicted[i].Actor, "id", evicted[i].ID)
			b.unpark(&evicted[i])
		}
	}
	const logEvery = 1000
	if before := total - int64(len(evicted)); before < total && (before == 0 || before/logEvery < total/logEvery) {
		b.config.Env.Log(slog.LevelWarn, "evicting the oldest dead letters; see MaxDeadLetters and MaxDeadLetterBytes", "limit", b.config.MaxCount, "bytes", b.config.MaxBytes, "evicted", total)
	}
}

// Announce tells the subscribers of letters that have been Put.
func (b *Box) Announce(letters []DeadLetter) {
	for i := range letters {
		if _, again := letters[i].Message.(DeadLetter); !again { // or a failing subscriber would feed itself
			b.config.Host.Announce(letters[i].clone())
		}
	}
}

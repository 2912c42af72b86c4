package deadletter

import (
	"context"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// searchLimit bounds the deletion of letters from a broker, which may have to read them all.
const searchLimit = 5 * time.Minute

func (b *Box) toLetter(l *DeadLetter) transport.Letter {
	return transport.Letter{Serial: l.Serial, Actor: l.Actor, Err: b.config.Types.EncodeError(l.Err), Attempts: l.Attempts, Time: l.Time, Parked: l.Parked}
}

// lettersAt yields the letters of a broker that match, oldest first.
func (b *Box) lettersAt(ctx context.Context, service transport.Service, filter Filter) sequence {
	plain := filter
	plain.Match = nil
	matches := func(kept transport.Letter) bool {
		l := b.fromLetter(service, kept)
		return plain.Matches(l) && (filter.Match == nil || filter.Match(b.decoded(l)))
	}
	return func(yield func(DeadLetter, error) bool) {
		for kept, err := range service.OldestLetters(ctx, filter.Limit, matches) {
			if err != nil {
				yield(DeadLetter{}, fmt.Errorf("mailroom: listing the dead letters on %s: %w", service.Name(), err))
				return
			}
			if !yield(b.decoded(b.fromLetter(service, kept)), nil) {
				return
			}
		}
	}
}

// fromLetter leaves the message undecoded.
func (b *Box) fromLetter(service transport.Service, kept transport.Letter) DeadLetter {
	m := kept.Message
	return DeadLetter{
		Serial: kept.Serial, Actor: kept.Actor, Message: m.Payload, Payload: &m.Payload, ID: m.ID(), Source: m.Source, Key: m.Key, Headers: m.Headers.Map(), Sender: m.Sender,
		Priority: m.Priority, Err: b.config.Types.DecodeError(kept.Err), Attempts: kept.Attempts, Time: kept.Time, Parked: kept.Parked,
		To: &transport.Address{Name: kept.Actor, Type: m.Type, Topic: m.Topic, Node: m.Node}, keeper: service, resend: kept.Replay,
	}
}

func (b *Box) decoded(l DeadLetter) DeadLetter {
	if raw, ok := l.Message.(transport.Payload); ok {
		if value, err := b.config.Types.Decode(&raw); err == nil {
			l.Message = value
		}
	}
	return l
}

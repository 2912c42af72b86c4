package broker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// ErrDropped says that the broker dropped messages before their queue had handled them,
// as it does at the end of a topic's retention. The node that finds out writes a dead
// letter that says so, and its Health matches this for ten minutes.
var ErrDropped = errors.New("mailroom: the broker dropped messages that were not handled")

const (
	droppedActor = "dropped"        // of the dead letter; it is not the queue's, whose replays it would hold up
	droppedShown = 10 * time.Minute // long enough for an alarm, and the letter stays after that
)

// drop is the last loss that a driver has reported.
type drop struct {
	err error
	at  time.Time
}

// ReportDropped is for a driver that finds messages of q gone. what says which. The
// driver must not move past them until this returns nil, so that a crash cannot hide the loss.
func (b *Broker) ReportDropped(ctx context.Context, q Queue, what string) error {
	loss := fmt.Errorf("%w: %s: %s", ErrDropped, q, what)
	b.dropped.Store(&drop{loss, time.Now()})
	b.log(slog.LevelError, "messages were lost", "error", loss)
	cause := &transport.RemoteError{Node: b.nodeName(), Text: loss.Error()}
	notice := &wire.BrokerLetter{Actor: []byte(droppedActor), Ending: endingOf(cause, 0), UnixNanos: time.Now().UnixNano()}
	record := Record{Headers: map[string]string{
		SerialHeader: uuid.Must(uuid.NewV7()).String(), letterHeader: encode(notice), actorHeader: droppedActor, errorHeader: summary(cause.Text),
	}}
	box := b.letterBox()
	return b.persist(ctx, box, true, func(ctx context.Context) error { return b.driver.PutLetter(ctx, box.Topic, record) })
}

// recentDrop returns the last loss, for as long as Health shows it.
func (b *Broker) recentDrop() error {
	last := b.dropped.Load()
	if last == nil || time.Since(last.at) > droppedShown {
		return nil
	}
	return last.err
}

package nats

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mailroom/mailroom/transport/broker"
)

// What is sent to a message's reply subject.
var (
	ack        = []byte("+ACK")
	nak        = []byte("-NAK")
	inProgress = []byte("+WPI")
)

// session is one node's use of a consumer. It ends at a disconnection.
type session struct {
	broker.Consumption
	*link
	during   *epoch
	stream   jetstream.Stream
	config   jetstream.ConsumerConfig
	next     string // the subject of pull requests
	sub      *natsgo.Subscription
	arrivals chan *natsgo.Msg

	skew     atomic.Int64 // of the server's clock
	skewTime time.Time    // when Keep last measured it

	turn sync.Mutex // to read arrivals
	intake

	mu   sync.Mutex
	held map[uint64]*message // all that is not acknowledged, by its place in the stream
	pin  string              // set once the server has made this the consumer of an ordered queue
}

// message is a delivery's token.
type message struct {
	*natsgo.Msg
	place, count uint64
	stored       time.Time
	size         int
	unloaded     bool // only its reply subject was kept; see load
}

func (d *driver) Consume(ctx context.Context, q broker.Queue, c broker.Consumption) (broker.Session, error) {
	// A request gets at most one status beside its messages.
	s := &session{Consumption: c, held: map[uint64]*message{}, arrivals: make(chan *natsgo.Msg, 2*c.MaxHeld+16)}
	err := d.call(ctx, func(ctx context.Context, l *link) (err error) {
		s.link, s.during = l, l.epoch.Load()
		if s.stream, err = l.streamOf(ctx, q.Topic); err != nil {
			return err
		}
		if err := d.checkStream(l, &s.stream.CachedInfo().Config, false); err != nil {
			return err
		}
		s.config.Name = consumerOf(q)
		info, err := s.info(ctx)
		if err != nil {
			return err
		} else if err := checkConsumer(q, &info.Config); err != nil {
			return err
		}
		s.config, s.next = info.Config, jetstream.DefaultAPIPrefix+"CONSUMER.MSG.NEXT."+info.Stream+"."+info.Name
		if err := s.setDeadline(ctx); err != nil {
			return err
		}
		s.sub, err = l.conn.ChanSubscribe(l.conn.NewInbox(), s.arrivals)
		return err
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (s *session) isOrdered() bool { return s.config.PriorityPolicy == jetstream.PriorityPolicyPinned }

func (s *session) Unhurried() bool { return s.config.MaxAckPending < 0 }

func (s *session) setDeadline(ctx context.Context) (err error) {
	if c := &s.config; c.AckWait != s.Deadline || s.isOrdered() && c.PinnedTTL != s.Deadline {
		if c.AckWait = s.Deadline; s.isOrdered() {
			c.PinnedTTL = s.Deadline
		}
		_, err = s.stream.UpdateConsumer(ctx, *c)
	}
	return err
}

// info also measures the skew, since a request whose age is overrated is dropped.
func (s *session) info(ctx context.Context) (info *jetstream.ConsumerInfo, err error) {
	err = s.call(ctx, s.during, func(ctx context.Context) error {
		consumer, err := s.stream.Consumer(ctx, s.config.Name)
		if err == nil {
			info = consumer.CachedInfo()
			s.skew.Store(int64(time.Until(info.TimeStamp)))
		}
		return err
	})
	return info, err
}

func (s *session) Receive(ctx context.Context, limit int) ([]broker.Delivery, error) {
	s.turn.Lock()
	defer s.turn.Unlock()
	if err := s.fill(ctx, limit); err != nil {
		if ctx.Err() != nil {
			s.withdraw() // a drain may be long, and other nodes should get what comes meanwhile
		}
		return nil, err
	}
	deliveries, now := make([]broker.Delivery, 0, min(limit, len(s.ahead))), time.Now().Add(time.Duration(s.skew.Load()))
	taken, bytes := 0, 0
	defer func() {
		s.ahead = slices.Delete(s.ahead, 0, taken)
		s.aheadBytes -= bytes
	}()
	for _, m := range s.ahead[:cap(deliveries)] {
		if bytes >= pullBytes {
			break
		}
		exists, err := s.load(ctx, m)
		if err != nil {
			return deliveries, err
		}
		taken, bytes = taken+1, bytes+m.size
		if exists {
			deliveries = append(deliveries, s.deliveryOf(m, now))
		}
	}
	return deliveries, nil
}

func (s *session) deliveryOf(m *message, now time.Time) broker.Delivery {
	d := broker.Delivery{Record: recordOf(m.Header, m.Data), Token: m, Count: int(m.count), Age: now.Sub(m.stored)}
	if d.Headers["ce-id"] == "" { // a stream that is made again counts from 1 again
		d.ID = s.stream.CachedInfo().Config.Name + "-" + strconv.FormatUint(m.place, 10) + "-" + strconv.FormatInt(m.stored.UnixNano(), 36)
	}
	return d
}

// Ack waits for the server only after a repeat, which may be suspected of a crash.
// Otherwise Keep and Close confirm it, and one that is lost only causes a repeat.
func (s *session) Ack(ctx context.Context, tokens []any) error {
	list, repeat := make([]*message, len(tokens)), false
	s.mu.Lock()
	for i, t := range tokens {
		list[i] = t.(*message) //nolint:forcetypeassert // see Receive
		repeat = repeat || list[i].count > 1
		delete(s.held, list[i].place)
	}
	s.mu.Unlock()
	return s.answer(ctx, list, ack, repeat)
}

// answer says the same of each message. The server takes them in order, so it need confirm only the last.
func (s *session) answer(ctx context.Context, list []*message, word []byte, confirm bool) error {
	for i, m := range list {
		if confirm && i == len(list)-1 {
			return s.call(ctx, s.epoch.Load(), func(ctx context.Context) error {
				_, err := s.conn.RequestWithContext(ctx, m.Reply, word)
				return err
			})
		} else if err := s.conn.Publish(m.Reply, word); err != nil {
			return s.explain(s.during, err)
		}
	}
	return nil
}

func byPlace(a, b *message) int { return cmp.Compare(a.place, b.place) }

func (s *session) holding() (list []*message, pin string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.held), byPlace), s.pin
}

// Keep goes by its own list, which also has what was fetched ahead.
func (s *session) Keep(ctx context.Context, _ []any) error {
	if s.turn.TryLock() { // or Receive is collecting
		err := s.collect()
		if s.turn.Unlock(); err != nil {
			return err
		}
	}
	list, pin := s.holding()
	if err := s.answer(ctx, list, inProgress, false); err != nil {
		return err
	}
	if err := s.probe(ctx, s.during, pin); err != nil || time.Since(s.skewTime) < time.Minute {
		return err
	}
	s.skewTime = time.Now()
	_, err := s.info(ctx)
	return err
}

// Assure renews the pin. The server also takes a request with one that has run out, so it then asks whose the pin is.
func (s *session) Assure(ctx context.Context) (broker.Assurance, error) {
	_, pin := s.holding()
	if err := s.probe(ctx, s.during, pin); err != nil {
		return broker.Assurance{}, err
	}
	info, err := s.info(ctx)
	if err != nil {
		return broker.Assurance{}, err
	} else if !slices.ContainsFunc(info.PriorityGroups, func(g jetstream.PriorityGroupState) bool { return g.PinnedClientID == pin }) {
		return broker.Assurance{}, errUnpinned
	}
	return broker.Assurance{Lasts: min(s.Deadline, info.Config.PinnedTTL)}, nil
}

func (s *session) Close(ctx context.Context, _ []any) error {
	s.withdraw()
	defer s.sub.Unsubscribe() //nolint:errcheck // it fails only if that is done already
	if list, pin := s.holding(); len(list) > 0 || pin != "" {
		// After a brief outage, this saves the next consumer from waiting for the deadline.
		for tries := 0; tries < 20 && s.conn.IsReconnecting() && ctx.Err() == nil; tries++ {
			time.Sleep(reconnectWait / 10)
		}
	}
	if !s.conn.IsConnected() {
		return errDisconnected
	}
	// After this, all that was on its way has arrived. The server requeues what it could not send.
	if err := s.call(ctx, s.epoch.Load(), s.conn.FlushWithContext); err != nil {
		return err
	}
	_ = s.collect() // a fault stops nothing from being collected
	list, pin := s.holding()
	if err := s.answer(ctx, list, nak, true); err != nil || pin == "" {
		return err
	}
	if err := s.probe(ctx, s.epoch.Load(), pin); errors.Is(err, errUnpinned) { // Unpin would depose another node
		return nil
	} else if err != nil {
		return err
	}
	return s.stream.UnpinConsumer(ctx, s.config.Name, s.config.PriorityGroups[0])
}

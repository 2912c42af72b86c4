package kafkadriver

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// session is one member of a group, with a client of its own. An acknowledgement
// goes in a ledger, which is committed soon after: a commit has to wait out a
// rebalance, and may be throttled, and neither should stop the work.
type session struct {
	broker.Consumption
	driver  *driver
	queue   broker.Queue
	topic   string
	topicID [16]byte
	client  *kgo.Client

	ctx       context.Context // the client's
	kill      context.CancelFunc
	closing   chan struct{}
	committer sync.WaitGroup
	toCommit  chan struct{}
	acked     chan struct{}
	turn      sync.Mutex // to commit, so that no commit overtakes a later one

	mu       sync.Mutex
	ledgers  map[int32]*ledger // of the partitions that it has
	stableAt time.Time         // no rebalance that it has yet to join began before then
	failure  error
}

func (d *driver) Consume(ctx context.Context, q broker.Queue, c broker.Consumption) (broker.Session, error) {
	topic := d.Spell(q.Topic)
	described, _, err := d.describe(ctx, topic)
	if err != nil {
		return nil, err
	}
	if exists, err := d.hasOffsets(ctx, q); !exists {
		return nil, cmp.Or(err, broker.ErrNotFound)
	}
	if err := d.checkQueue(ctx, q); err != nil { // with ManualTopology, nothing else has
		return nil, err
	}
	setting, cancel := context.WithTimeout(ctx, 5*time.Second)
	d.setClock(setting) // before any request is sent or received
	cancel()
	d.startMaintenance()
	c.Deadline = min(c.Deadline, d.MaxSession)
	s := &session{
		Consumption: c, driver: d, queue: q, topic: topic, topicID: described.TopicID, ledgers: map[int32]*ledger{}, stableAt: time.Now(),
		closing: make(chan struct{}), toCommit: make(chan struct{}, 1), acked: make(chan struct{}, 1),
	}
	s.ctx, s.kill = context.WithCancel(context.Background())
	s.client, err = kgo.NewClient(slices.Concat(d.options, []kgo.Opt{
		kgo.ProducerBatchCompression(kgo.NoCompression()), // NewClient writes to this option's list, so clients cannot share one
		kgo.WithContext(s.ctx), kgo.ConsumerGroup(d.groupOf(q)), kgo.ConsumeTopics(topic), kgo.DisableAutoCommit(),
		kgo.Balancers(kgo.CooperativeStickyBalancer()), kgo.BlockRebalanceOnPoll(),
		kgo.KeepControlRecords(), // or the end of a transaction would look like a message that is still to come
		kgo.SessionTimeout(c.Deadline), kgo.HeartbeatInterval(min(c.Deadline/10, 3*time.Second)), kgo.RebalanceTimeout(s.rebalanceTimeout()),
		kgo.OnOffsetsFetched(s.gained), kgo.OnPartitionsRevoked(s.revoked), kgo.OnPartitionsLost(s.lost),
	})...)
	if err != nil {
		s.kill()
		return nil, err
	}
	s.committer.Go(s.commitChanges)
	return s, nil
}

func (s *session) Receive(ctx context.Context, limit int) (deliveries []broker.Delivery, err error) {
	fetches := s.client.PollRecords(ctx, limit)
	defer s.client.AllowRebalance() // not before, or these records might go in a later ledger
	if err := s.passGaps(ctx, fetches); err != nil {
		return nil, err
	}
	var void []*ledger
	s.mu.Lock()
	fetches.EachPartition(func(p kgo.FetchTopicPartition) {
		// After a loss of data, the client reads on from where it can.
		if _, rewinds := errors.AsType[*kgo.ErrDataLoss](p.Err); !rewinds {
			err = cmp.Or(err, p.Err)
		}
		l := s.ledgers[p.Partition]
		if l == nil {
			return
		}
		for _, r := range p.Records {
			if r.Offset < l.next { // the log was cut short, so these offsets are now other records'
				void, l = append(void, l), &ledger{seen: unknown}
				s.ledgers[p.Partition] = l
			}
			if l.seen == unknown {
				l.seen = p.HighWatermark
			}
			if r.Attrs.IsControl() {
				l.skip(r.Offset)
				wait.Poke(s.toCommit)
			} else if l.take(r.Offset) {
				deliveries = append(deliveries, s.driver.deliveryOf(r, l))
			}
		}
	})
	s.mu.Unlock()
	if void != nil {
		s.lose(void)
	}
	return deliveries, classify(err)
}

// passGaps finds what was dropped since the last fetch. Compaction and aborted transactions
// leave gaps too, so only what is before the start of the log counts.
func (s *session) passGaps(ctx context.Context, fetches kgo.Fetches) (err error) {
	fetches.EachPartition(func(p kgo.FetchTopicPartition) {
		s.mu.Lock()
		l := s.ledgers[p.Partition]
		s.mu.Unlock()
		if err == nil && l != nil && len(p.Records) > 0 {
			err = s.passDropped(ctx, p.Partition, l, min(p.Records[0].Offset, p.LogStartOffset))
		}
	})
	return err
}

func (s *session) lose(ledgers []*ledger) { s.Lose(isOf(ledgers)) }

func isOf(ledgers []*ledger) func(any) bool {
	return func(t any) bool {
		mine, _ := t.(token)
		return slices.Contains(ledgers, mine.ledger)
	}
}

func (s *session) Ack(_ context.Context, tokens []any) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range tokens {
		if t, ok := t.(token); ok {
			t.ledger.settle(t.offset)
		}
	}
	wait.Poke(s.toCommit)
	wait.Poke(s.acked)
	return nil
}

// Commit leaves a failure to the next commit, or to Keep.
func (s *session) Commit(ctx context.Context) { s.commitDirty(ctx, s.client) }

func (s *session) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failure = cmp.Or(s.failure, err)
}

// Keep leaves the keeping to the client's heartbeats. It fails soon enough that a
// member which is cut off stops its handlers about when the group gives it up.
func (s *session) Keep(ctx context.Context, _ []any) error {
	s.mu.Lock()
	err := s.failure
	s.mu.Unlock()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, s.Deadline*2/3)
	defer cancel()
	t, _, err := s.driver.describe(ctx, s.topic)
	if errors.Is(err, broker.ErrNotFound) || err == nil && t.TopicID != s.topicID {
		s.abandon(broker.ErrNotFound) // its offsets would mean other records in a new topic of that name
		return broker.ErrNotFound
	} else if err != nil {
		return err
	}
	if exists, err := s.driver.hasOffsets(ctx, s.queue); !exists { // which asks the group's coordinator
		return cmp.Or(err, broker.ErrNotFound)
	}
	s.checkpoint(ctx, s.owned(), false)
	return nil
}

// Close has nothing to do to give messages back, since no commit passes them.
func (s *session) Close(ctx context.Context, _ []any) error {
	defer s.kill()
	defer context.AfterFunc(ctx, s.kill)()
	member, _ := s.client.GroupMetadata()
	close(s.closing)
	s.committer.Wait()
	s.turn.Lock()
	ledgers := s.release(s.partitions())
	err := s.commit(s.ctx, s.client, ledgers, true)
	s.turn.Unlock()
	if err == nil { // or the broker may be down, and the next session should not wait for this
		saving, cancel := context.WithTimeout(ctx, 2*time.Second) // which leaves time to leave the group
		s.checkpoint(saving, ledgers, true)
		cancel()
	}
	leaveErr := s.client.LeaveGroupContext(ctx)
	s.client.Close()
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		latest, _ := s.client.GroupMetadata()
		s.evict(cmp.Or(latest, member))
	}
	return cmp.Or(err, leaveErr)
}

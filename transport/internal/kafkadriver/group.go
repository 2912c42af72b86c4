package kafkadriver

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mailroom/mailroom/internal/wait"
)

// gained makes the ledgers of new partitions, before any of their records is fetched.
func (s *session) gained(ctx context.Context, client *kgo.Client, resp *kmsg.OffsetFetchResponse) error {
	gains, unsure := map[int32]*ledger{}, false
	for _, g := range resp.Groups {
		for _, t := range g.Topics {
			for _, p := range t.Partitions {
				if err := kerr.ErrorForCode(p.ErrorCode); err != nil {
					return err
				}
				m := mark{Offset: p.Offset}
				if p.Metadata != nil {
					m.Note = *p.Metadata
				}
				l := m.ledger()
				if m.mayBeCut() {
					s.restoreRuns(ctx, p.Partition, l)
				}
				gains[p.Partition], unsure = l, unsure || l.seen == unknown
			}
		}
	}
	if err := s.passExpired(ctx, gains); err != nil {
		return err
	}
	if unsure { // the last consumer died, and may have had any record that is there now
		ctx, cancel := context.WithTimeout(ctx, s.Deadline/3)
		ends, _ := s.driver.admin.ListEndOffsets(ctx, s.topic) // failing that, the first fetch tells
		cancel()
		for partition, l := range gains {
			if end, ok := ends.Lookup(s.topic, partition); ok && end.Err == nil && l.seen == unknown {
				l.seen = end.Offset
			}
		}
	}
	s.mu.Lock()
	maps.Copy(s.ledgers, gains)
	s.mu.Unlock()
	s.commitDirty(s.ctx, client) // which tells the next consumer if this one dies
	return nil
}

// passExpired finds what was dropped while no consumer had these partitions. A topic that is now empty gives no fetch that would tell.
func (s *session) passExpired(ctx context.Context, ledgers map[int32]*ledger) error {
	listing, cancel := context.WithTimeout(ctx, s.Deadline/3)
	defer cancel()
	starts, _ := s.driver.admin.ListStartOffsets(listing, s.topic) // failing that, the next record tells
	for partition, l := range ledgers {
		start, found := starts.Lookup(s.topic, partition)
		if !found || start.Err != nil {
			continue
		}
		if err := s.passDropped(ctx, partition, l, start.Offset); err != nil {
			return err
		}
	}
	return nil
}

// revoked hands partitions over. What is running gets a moment to finish, so as not to be repeated.
func (s *session) revoked(_ context.Context, client *kgo.Client, topics map[string][]int32) {
	partitions := topics[s.topic]
	s.awaitSettled(partitions)
	s.turn.Lock()
	defer s.turn.Unlock()
	if ledgers := s.release(partitions); len(ledgers) > 0 {
		s.Cede(isOf(slices.Collect(maps.Values(ledgers))))
		if s.commit(s.ctx, client, ledgers, true) == nil { // a failure only repeats messages
			ctx, cancel := context.WithTimeout(s.ctx, s.Deadline/6)
			defer cancel()
			s.checkpoint(ctx, ledgers, true)
		}
	}
}

func (s *session) awaitSettled(partitions []int32) {
	busy := func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return slices.ContainsFunc(partitions, func(p int32) bool { return s.ledgers[p] != nil && len(s.ledgers[p].open) > 0 })
	}
	for limit := time.After(min(s.Deadline/6, 2*time.Second)); busy(); {
		select {
		case <-s.acked:
		case <-limit:
			return
		case <-s.closing:
			return
		}
	}
}

// lost says that the partitions may be others' already.
func (s *session) lost(context.Context, *kgo.Client, map[string][]int32) {
	s.abandon(errors.New("the consumer is not in its group"))
}

// abandon ends the session, with no last commit.
func (s *session) abandon(cause error) {
	s.fail(cause)
	s.lose(slices.Collect(maps.Values(s.release(s.partitions()))))
}

// evict takes a member out of the group once its own client is closed. That client cannot leave
// while a rebalance waits for a slow member, and the group would then wait out its session too.
func (s *session) evict(member string) {
	if member == "" {
		return
	}
	ctx, cancel := context.WithTimeout(s.driver.life, time.Second)
	defer cancel()
	req := kmsg.NewPtrLeaveGroupRequest()
	req.Group, req.MemberID, req.Members = s.driver.groupOf(s.queue), member, []kmsg.LeaveGroupRequestMember{{MemberID: member}}
	_, _ = req.RequestWith(ctx, s.driver.client) // or its session runs out
}

func (s *session) owned() map[int32]*ledger {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.ledgers)
}

func (s *session) partitions() []int32 { return slices.Collect(maps.Keys(s.owned())) }

// release takes the ledgers of partitions out of use.
func (s *session) release(partitions []int32) map[int32]*ledger {
	s.mu.Lock()
	defer s.mu.Unlock()
	ledgers := map[int32]*ledger{}
	for _, p := range partitions {
		if l := s.ledgers[p]; l != nil {
			ledgers[p] = l
			delete(s.ledgers, p)
		}
	}
	return ledgers
}

func (s *session) commitChanges() {
	for {
		select {
		case <-s.toCommit:
		case <-s.closing:
			return
		}
		s.commitDirty(s.ctx, s.client)
		select {
		case <-time.After(s.driver.CommitEvery):
		case <-s.closing:
			return
		}
	}
}

// commitDirty has a failure tried again, or ends the session if that cannot help.
func (s *session) commitDirty(ctx context.Context, client *kgo.Client) {
	s.turn.Lock()
	defer s.turn.Unlock()
	s.mu.Lock()
	ledgers := maps.Clone(s.ledgers)
	maps.DeleteFunc(ledgers, func(_ int32, l *ledger) bool { return !l.dirty })
	s.mu.Unlock()
	err := s.commit(ctx, client, ledgers, false)
	if err == nil {
		return
	}
	if refusal, ok := errors.AsType[*kerr.Error](err); ok && !refusal.Retriable && !isAny(err, kerr.RebalanceInProgress, kerr.IllegalGeneration) {
		s.fail(classify(err))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range ledgers {
		l.dirty = true
	}
	wait.Poke(s.toCommit)
}

// commit is called in the session's turn.
func (s *session) commit(ctx context.Context, client *kgo.Client, ledgers map[int32]*ledger, final bool) (err error) {
	offsets, notes := map[int32]kgo.EpochOffset{}, map[int32]*string{}
	s.mu.Lock()
	for partition, l := range ledgers {
		if l.dirty = false; l.next != unknown {
			m := l.mark(final)
			offsets[partition], notes[partition] = kgo.EpochOffset{Epoch: -1, Offset: m.Offset}, &m.Note
		}
	}
	s.mu.Unlock()
	if len(offsets) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, s.Deadline)
	defer cancel()
	ctx = kgo.PreCommitFnContext(ctx, func(req *kmsg.OffsetCommitRequest) error {
		req.RetentionTimeMillis = s.driver.offsetRetention(s.queue)
		for _, t := range req.Topics {
			for i, p := range t.Partitions {
				t.Partitions[i].Metadata = notes[p.Partition]
			}
		}
		return nil
	})
	client.CommitOffsetsSync(ctx, map[string]map[int32]kgo.EpochOffset{s.topic: offsets},
		func(_ *kgo.Client, _ *kmsg.OffsetCommitRequest, resp *kmsg.OffsetCommitResponse, failure error) {
			if err = failure; err == nil {
				err = commitError(resp)
			}
		})
	return err
}

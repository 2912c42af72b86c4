package kafkadriver

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// checkpoint is a copy, in the roster, of a lasting queue's commits. A broker may let a group's
// offsets expire. Without the copy, the queue would then be taken for a new one, and would
// start after all that had waited for it. A checkpoint also has room for the runs that a commit leaves out.
//
// A queue's first checkpoint has all its partitions, so that no node sees half of it.
// Later ones have one each, since different nodes write them. This is part of the stored format.
type checkpoint struct {
	TopicID []byte         `json:"topicID"`
	Marks   map[int32]mark `json:"marks"`
}

const (
	checkpointEvery   = time.Hour // the most work that is repeated if a node crashes and its offsets then expire
	maxCheckpointNote = 100 << 10 // enough for 10,000 unsettled records
)

func (d *driver) checkpointPrefix(q broker.Queue) string { return "checkpoint/" + d.groupOf(q) + "/" }

func (d *driver) firstCheckpointKey(q broker.Queue) string { return d.checkpointPrefix(q) + "first" }

func (d *driver) checkpointKey(q broker.Queue, partition int32) string {
	return d.checkpointPrefix(q) + strconv.Itoa(int(partition))
}

// startsOf returns where a queue that has no offsets must start in each partition, and whether it is new.
func (d *driver) startsOf(ctx context.Context, q broker.Queue, topicID [16]byte) (marks map[int32]mark, isNew bool, err error) {
	var saved map[string]checkpoint
	if !q.Temporary {
		saved, err = entries[checkpoint](ctx, d, d.checkpointPrefix(q))
		if err != nil {
			return nil, false, err
		}
	}
	ends, err := bounds(ctx, d.admin.ListEndOffsets, d.Spell(q.Topic))
	if err != nil {
		return nil, false, err
	}
	starts := ends
	if q.Sole || len(saved) > 0 { // all that the topic has may be for this queue
		starts, err = bounds(ctx, d.admin.ListStartOffsets, d.Spell(q.Topic))
	}
	marks = map[int32]mark{}
	for partition, start := range starts {
		marks[partition] = (&ledger{next: start.Offset, seen: start.Offset}).mark(true)
		for _, key := range []string{d.firstCheckpointKey(q), d.checkpointKey(q, partition)} {
			m, found := saved[key].Marks[partition]
			ofThisTopic := slices.Equal(saved[key].TopicID, topicID[:]) && m.Offset <= ends[partition].Offset // and not an earlier one with its name
			if found && ofThisTopic {
				marks[partition] = m.ledger().mark(true) // which fits in a commit
			}
		}
	}
	return marks, len(saved) == 0, err
}

func (d *driver) deleteCheckpoints(ctx context.Context, q broker.Queue) error {
	saved, err := entries[checkpoint](ctx, d, d.checkpointPrefix(q))
	if len(saved) == 0 {
		return err
	}
	return d.aboutRoster(d.deleteKeys(ctx, d.rosterTopic, slices.Collect(maps.Keys(saved))))
}

// checkpoint saves the ledgers that have changed since they were last saved. Unless it is handing them over,
// it leaves out those that were looked at lately. A failure leaves an older checkpoint, which only repeats messages.
func (s *session) checkpoint(ctx context.Context, ledgers map[int32]*ledger, handOver bool) {
	d, due, changed := s.driver, map[*ledger]mark{}, map[string]checkpoint{}
	s.mu.Lock()
	for partition, l := range ledgers {
		if l.next == unknown || !handOver && time.Since(l.savedAt) < checkpointEvery {
			continue
		}
		m := l.markWithin(maxCheckpointNote, false)
		due[l] = m
		if m != l.saved && !s.queue.Temporary {
			changed[d.checkpointKey(s.queue, partition)] = checkpoint{s.topicID[:], map[int32]mark{partition: m}}
		}
		l.dirty = true // some services count an offset's life from its commit, even while its group has members
	}
	s.mu.Unlock()
	if len(due) == 0 || putEntries(ctx, d, changed) != nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for l, m := range due {
		l.saved, l.savedAt = m, time.Now()
	}
	wait.Poke(s.toCommit)
}

// restoreRuns gives a new ledger the runs that its commit had no room for. A failure only repeats messages.
func (s *session) restoreRuns(ctx context.Context, partition int32, l *ledger) {
	ctx, cancel := context.WithTimeout(ctx, s.Deadline/3)
	defer cancel()
	key := s.driver.checkpointKey(s.queue, partition)
	saved, _ := entries[checkpoint](ctx, s.driver, key)
	whole := saved[key].Marks[partition].ledger()
	continues := whole.next == l.next && len(whole.ahead) > len(l.ahead) && slices.Equal(whole.ahead[:len(l.ahead)], l.ahead)
	if continues && slices.Equal(saved[key].TopicID, s.topicID[:]) {
		l.ahead = whole.ahead
	}
}

package durable

import (
	"context"
	"maps"
	"slices"
	"sync"
)

// stalls is, for Health, the latest row of each kind that this node could not go on with, and will try again.
type stalls struct {
	mu     sync.Mutex
	byKind map[string]stall // the program's queues and types bound it
}

type stall struct {
	seq   int64
	cause error
}

func (ss *stalls) note(kind string, seq int64, cause error) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if ss.byKind == nil {
		ss.byKind = map[string]stall{}
	}
	ss.byKind[kind] = stall{seq, cause}
}

// stalledRows returns the causes of those that no node has settled since.
func (s *Store) stalledRows(ctx context.Context) (causes []error, err error) {
	ss := &s.stalls
	ss.mu.Lock()
	stalled := maps.Clone(ss.byKind)
	ss.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(stalled)) {
		row, remains := stalled[key], false
		err := s.read(ctx, `SELECT 1 FROM @messages WHERE seq = ?`, []any{row.seq}, func(scanner) { remains = true })
		if err != nil {
			return nil, err
		} else if remains {
			causes = append(causes, row.cause)
			continue
		}
		ss.mu.Lock()
		if ss.byKind[key].seq == row.seq {
			delete(ss.byKind, key)
		}
		ss.mu.Unlock()
	}
	return causes, nil
}

package shards

import (
	"slices"

	"github.com/mailroom/mailroom/transport"
)

// NewSingle is NewSet for a singleton, which needs only the shard of its name. That
// stays with its holder while the holder is ready, and is never handed over with a busy key.
func NewSingle(node uint64, name string, onFree func()) *Set {
	s := NewSet(node, onFree)
	s.isSingle, s.only = true, Of(name)
	return s
}

// SingleLease returns that of a singleton's shard, or nil. It needs no lock.
func (s *Set) SingleLease() *transport.Lease { return s.held[s.only].lease.Load() }

// preferOnly is findPreferred for a singleton that is ready.
func (s *Set) preferOnly(others []*Claim) (preferred Bits) {
	shard := uint64(s.only) //nolint:gosec // it is below Count
	isBetter := func(other *Claim) bool {
		return other.IsReady && (other.Holds.Has(s.only) || Score(other.Node, shard) > Score(s.Node, shard))
	}
	if s.Holds.Has(s.only) || !slices.ContainsFunc(others, isBetter) {
		preferred.Add(s.only)
	}
	return preferred
}

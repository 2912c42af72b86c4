package durable

import (
	"crypto/sha256"
	"encoding/binary"
	"iter"
	"math/bits"
)

// shardCount is how many shards the keys of a queue fall into. It is part of the stored format.
const shardCount = 64

// hashKey returns the number that stands for a key in the store. It is never 0, which is for a message with none.
func hashKey(key []byte) int64 {
	sum := sha256.Sum256(key)
	return int64(binary.BigEndian.Uint64(sum[:])>>2) | 1<<62 //nolint:gosec // it has 62 bits
}

func shardOf(keyHash int64) int { return int(keyHash % shardCount) }

// shardSet has a bit for each shard.
type shardSet uint64

func oneShard(shard int) shardSet { return 1 << shard }

func (s shardSet) has(shard int) bool { return s&oneShard(shard) != 0 }

func (s shardSet) hasKey(keyHash int64) bool { return s.has(shardOf(keyHash)) }

func (s shardSet) count() int { return bits.OnesCount64(uint64(s)) }

// first returns up to n of them.
func (s shardSet) first(n int) (some shardSet) {
	for shard := range s.all() {
		if some.count() < n {
			some |= oneShard(shard)
		}
	}
	return some
}

func (s shardSet) all() iter.Seq[int] {
	return func(yield func(int) bool) {
		for rest := s; rest != 0 && yield(bits.TrailingZeros64(uint64(rest))); {
			rest &= rest - 1
		}
	}
}

// stored returns the set as a column has it.
func (s shardSet) stored() int64 { return int64(s) } //nolint:gosec // the bits are kept

// holds is a condition that a row's key is in the set.
func (s shardSet) holds() query { return s.holdsHash(`key_hash`) }

func (s shardSet) holdsHash(column string) query {
	return sqlf(`(CAST(? AS BIGINT) >> CAST(`+column+` % 64 AS INTEGER)) & 1 = 1`, s.stored())
}

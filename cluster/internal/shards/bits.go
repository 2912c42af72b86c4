package shards

import (
	"encoding/binary"
	"math/bits"

	"github.com/cespare/xxhash/v2"
)

// Count is how many shards an Entities has. Every node must have the same, so it cannot change.
const Count = 4096

// Hash stands for a key.
type Hash uint64

// HashOf returns that of a key.
func HashOf(key string) Hash { return Hash(xxhash.Sum64String(key)) }

// Shard returns the one that the key is in.
func (h Hash) Shard() int { return int(h % Count) }

// Of returns the shard of a key.
func Of(key string) int { return HashOf(key).Shard() }

// Score ranks a node, by the hash of its name, for a shard or the hash of a key. The highest wins, so a change
// of nodes moves few. This is the finaliser of SplitMix64. Every node must compute the same, so it cannot change.
func Score(node, subject uint64) uint64 {
	score := node ^ subject
	score = (score ^ score>>30) * 0xbf58476d1ce4e5b9
	score = (score ^ score>>27) * 0x94d049bb133111eb
	return score ^ score>>31
}

// Bits is a set of shards.
type Bits [Count / 64]uint64

// BitsOf is the inverse of [Bits.Bytes]. Shards that data is too short for are not in it.
func BitsOf(data []byte) (b Bits) {
	for i := 0; i < len(b) && len(data) >= 8; i, data = i+1, data[8:] {
		b[i] = binary.LittleEndian.Uint64(data)
	}
	return b
}

// Bytes returns the set as it travels.
func (b *Bits) Bytes() (data []byte) {
	if *b != (Bits{}) {
		data, _ = binary.Append(nil, binary.LittleEndian, b[:]) // which fails only for a type with no size
	}
	return data
}

// Has reports whether a shard is in the set.
func (b *Bits) Has(shard int) bool { return b[shard/64]>>(shard%64)&1 == 1 }

// Add puts a shard in the set.
func (b *Bits) Add(shard int) { b[shard/64] |= 1 << (shard % 64) }

func (b *Bits) remove(shard int) { b[shard/64] &^= 1 << (shard % 64) }

// Or returns the union of two sets.
func (b Bits) Or(other Bits) Bits {
	for i := range b {
		b[i] |= other[i]
	}
	return b
}

func (b Bits) without(other Bits) Bits {
	for i := range b {
		b[i] &^= other[i]
	}
	return b
}

func (b Bits) and(other Bits) Bits { return b.without(b.without(other)) }

func (b Bits) all(yield func(shard int) bool) {
	for i, word := range b {
		for ; word != 0; word &= word - 1 {
			if !yield(i*64 + bits.TrailingZeros64(word)) {
				return
			}
		}
	}
}

package keyset_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/keyset"
)

func TestAMapAgreesWithGos(t *testing.T) {
	random, got, want := rand.New(rand.NewPCG(1, 0)), keyset.NewMap[int](), map[string]int{}
	for value := 1; value <= 20_000; value++ {
		key := strconv.Itoa(random.IntN(1 + value/20))
		check.Equal(t, got.Find(key), want[key])
		if random.IntN(2) == 0 {
			got.Put(got.KeyOf(key), value)
			want[key] = value
		} else {
			got.Remove(got.KeyOf(key))
			delete(want, key)
		}
		check.Equal(t, got.Len(), len(want))
	}
	check.Equal(t, slices.Sorted(got.Values), slices.Sorted(maps.Values(want)))
	check.Equal(t, got.Find(""), 0)
}

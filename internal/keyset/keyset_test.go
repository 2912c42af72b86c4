package keyset_test

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/clock"
	"github.com/mailroom/mailroom/internal/keyset"
)

func TestASetAgreesWithPlainMaps(t *testing.T) {
	for seed := range uint64(20) {
		random, clk := rand.New(rand.NewPCG(seed, 0)), clock.New()
		keys, limit := 1+random.IntN(300), 1+random.IntN(100)
		set, owners, done := keyset.New[int](time.Hour, limit), map[string]int{}, []string{}
		for step := range 5000 {
			name := strconv.Itoa(random.IntN(keys))
			key := set.KeyOf(name)
			owner, isOwned := set.Owner(key)
			want, wantOwned := owners[name]
			check.Equal(t, owner, want)
			check.Equal(t, isOwned, wantOwned)
			check.Equal(t, set.Remembers(key, clk), slices.Contains(done, name))
			switch random.IntN(3) {
			case 0:
				set.Claim(key, step)
				owners[name] = step
			case 1:
				set.Release(key)
				delete(owners, name)
			default:
				if set.Remember(key, clk.Now()); !slices.Contains(done, name) {
					done = append(done, name)[max(len(done)+1-limit, 0):]
				}
			}
		}
	}
}

package cluster

import "iter"

// spans is a list of numbers as it travels: pairs of a first number, and how many
// follow it in steps of one. A stream's tags and serials mostly do.
type spans []uint64

func (s spans) add(n uint64) spans {
	if last := len(s) - 2; last >= 0 && s[last]+s[last+1]+1 == n {
		s[last+1]++
		return s
	}
	return append(s, n, 0)
}

// all yields the numbers. A peer can make them endless, so the caller must have a limit.
func (s spans) all() iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		for i := 1; i < len(s); i += 2 {
			for step := uint64(0); step <= s[i]; step++ {
				if !yield(s[i-1] + step) {
					return
				}
			}
		}
	}
}

// numbers is spans that can be read by place. One span needs no list.
type numbers struct {
	first uint64
	list  []uint64
}

func (n numbers) at(place int) uint64 {
	if n.list == nil {
		return n.first + uint64(place)
	}
	return n.list[place]
}

// expand returns the numbers, and whether there are exactly count.
func (s spans) expand(count int) (numbers, bool) {
	if len(s) == 2 {
		return numbers{first: s[0]}, count > 0 && s[1] == uint64(count-1)
	}
	list := make([]uint64, 0, count)
	for n := range s.all() {
		if len(list) == count {
			return numbers{}, false
		}
		list = append(list, n)
	}
	return numbers{list: list}, len(list) == count
}

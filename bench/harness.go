package main

import (
	"fmt"
	"maps"
	"runtime"
	"slices"
	"syscall"
	"time"
)

// row is entrants that do the same work. The first is the one the others are compared to.
type row struct {
	name     string
	detail   string  // its sizes, if a seed chose them
	floor    float64 // the lowest rate that is good enough, as a multiple of the peer's or a plain send's; 0 if there is none
	rounds   int     // the most that it runs; 0 if there is no limit
	entrants []entrant
}

func (r row) atLeast(floor float64) row {
	r.floor = floor
	return r
}

// result is a row that has run.
type result struct {
	row
	times []float64 // the median of each entrant, or 0 if it measures no time
}

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "NOT MET"
}

// entrant sets itself up, calls one of the meter's methods, and cleans up.
type entrant struct {
	name string
	run  func(*meter)
}

// meter collects the figures of one entrant, by unit.
type meter struct{ samples map[string][]float64 }

const timeUnit = "ns/op"

func (m *meter) report(unit string, value float64) { m.samples[unit] = append(m.samples[unit], value) }

// time measures work, which returns once all of its ops have been handled.
// The CPU time is the whole process's, so it includes the collector.
func (m *meter) time(ops int, work func()) {
	m.timeCounted(func() int { work(); return ops })
}

// timeCounted is time for work that knows only at its end how many ops it did.
func (m *meter) timeCounted(work func() (ops int)) {
	runtime.GC()
	m.timeNow(work)
}

// timeNow is timeCounted for work that is under way, and so cannot wait for a collection.
func (m *meter) timeNow(work func() (ops int)) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	start, cpuBefore := time.Now(), cpuTime()
	ops := work()
	elapsed, cpu := time.Since(start), cpuTime()-cpuBefore
	runtime.ReadMemStats(&after)
	m.report(timeUnit, float64(elapsed)/float64(ops))
	m.report("CPU ns/op", float64(cpu)/float64(ops))
	m.report("allocs/op", float64(after.Mallocs-before.Mallocs)/float64(ops))
}

func cpuTime() time.Duration {
	var u syscall.Rusage
	ok(syscall.Getrusage(syscall.RUSAGE_SELF, &u))
	return time.Duration(u.Utime.Nano() + u.Stime.Nano())
}

// footprint measures the heap and goroutines that fill leaves behind, for n things.
func (m *meter) footprint(n int, fill func()) {
	heap, goroutines := atRest()
	fill()
	heapAfter, goroutinesAfter := atRest()
	m.report("B each", (heapAfter-heap)/float64(n))
	m.report("goroutines", goroutinesAfter-goroutines)
}

func atRest() (heap, goroutines float64) {
	time.Sleep(50 * time.Millisecond)
	runtime.GC()
	runtime.GC() // pools take two
	var s runtime.MemStats
	runtime.ReadMemStats(&s)
	return float64(s.HeapAlloc), float64(runtime.NumGoroutine())
}

func median(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

// run measures the entrants in turns, and prints their figures.
func (r row) run(rounds int) result {
	if r.rounds > 0 && r.rounds < rounds {
		rounds = r.rounds
		r.detail += fmt.Sprintf("; median of %d rounds", rounds)
	}
	meters := make([]meter, len(r.entrants))
	for i := range meters {
		meters[i].samples = map[string][]float64{}
	}
	for round := range rounds {
		for turn := range r.entrants {
			i := (round + turn) % len(r.entrants) // nobody always goes first
			r.entrants[i].run(&meters[i])
		}
	}
	if r.detail == "" {
		fmt.Printf("\n%s\n", r.name)
	} else {
		fmt.Printf("\n%s: %s\n", r.name, r.detail)
	}
	times := make([]float64, len(meters))
	for i, m := range meters {
		fmt.Printf("  %-30s", r.entrants[i].name)
		if samples := m.samples[timeUnit]; samples != nil {
			times[i] = median(samples)
			fmt.Printf(" %10.1f %s %6.2fx the time", times[i], timeUnit, times[i]/times[0])
		}
		for _, unit := range slices.Sorted(maps.Keys(m.samples)) {
			if unit != timeUnit {
				fmt.Printf(" %9.2f %s", median(m.samples[unit]), unit)
			}
		}
		fmt.Println()
	}
	return result{r, times}
}

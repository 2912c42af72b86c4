// Command bench runs Mailroom and its peers, interleaved in one process, and
// prints the median time, CPU time and allocations of each, and their ratios.
//
//	go run .                            # every table
//	go run . -table shapes -seed 7      # the traffic shapes, with other sizes
//	go run . -table features            # each feature beside a plain send
//	go run . -run '^ring$'              # one row
//	go run . -run '^ring$' -only mailroom -cpuprofile cpu.out
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"
)

// table is rows of one kind.
type table struct {
	name      string
	rows      []row
	summarize func([]result) // may be nil
}

func tables(seed uint64) []table {
	return []table{
		{"shapes", shapeRows(seed), summarizeRatios},
		{"features", featureRows(), summarizeFeatures},
		{"scale", scaleRows(), nil},
		{"decorators", chainRows(), nil},
		{"remote", remoteRows(seed, 0), summarizeRatios},
		{"distant", remoteRows(seed, time.Millisecond), summarizeRatios},
		{"store", storeRows(), nil},
		{"shared", sharedRows(seed), summarizeRatios},
		{"snapshot", snapshotRows(seed), nil},
		{"wallets", walletRows(seed), summarizeRatios},
		{"flow", flowRows(seed), summarizeFlows},
		{"listen", listenRows(), summarizeListeners},
		{"broker", brokerRows(), nil},
		{"replay", replayRows(), nil},
	}
}

// settings are the flags. An empty regular expression matches every name.
type settings struct {
	tables, rows, entrants regexp.Regexp
	seed                   uint64
	rounds                 int
	profile, allocs, chart string
}

func main() {
	var s settings
	all := regexp.MustCompile("")
	flag.TextVar(&s.tables, "table", all, "run only the tables that match this `regexp`: shapes, features, scale, decorators, remote, distant, store, shared, snapshot, wallets, flow, listen, broker, replay")
	flag.TextVar(&s.rows, "run", all, "run only the rows whose name matches this `regexp`")
	flag.TextVar(&s.entrants, "only", all, "run only the entrants whose name matches this `regexp`; for profiles")
	flag.Uint64Var(&s.seed, "seed", 1, "draw the sizes, senders and keys of the shapes, the remote, the shared and the flow rows from this seed")
	flag.IntVar(&s.rounds, "rounds", 9, "how many times each entrant runs")
	flag.StringVar(&s.allocs, "memprofile", "", "write a profile of allocations to this file")
	flag.StringVar(&s.profile, "cpuprofile", "", "write a CPU profile to this file")
	flag.StringVar(&s.chart, "chart", "", "draw the ratios to peers in this SVG file")
	flag.Parse()
	if err := s.run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

// chosen returns the tables, with only the rows and entrants that the flags ask for.
func (s *settings) chosen() (chosen []table) {
	for _, t := range tables(s.seed) {
		var rows []row
		for _, r := range t.rows {
			r.entrants = slices.DeleteFunc(r.entrants, func(e entrant) bool { return !s.entrants.MatchString(e.name) })
			if s.rows.MatchString(r.name) && len(r.entrants) > 0 {
				rows = append(rows, r)
			}
		}
		if s.tables.MatchString(t.name) && len(rows) > 0 {
			chosen = append(chosen, table{t.name, rows, t.summarize})
		}
	}
	return chosen
}

func (s *settings) run() error {
	if s.rounds < 1 {
		return fmt.Errorf("-rounds %d: give at least 1", s.rounds)
	}
	chosen := s.chosen()
	if len(chosen) == 0 {
		return errors.New("nothing matches -table, -run and -only together")
	}
	if s.profile != "" {
		f, err := os.Create(s.profile)
		if err != nil {
			return err
		}
		defer f.Close()
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	if s.allocs != "" {
		runtime.MemProfileRate = 4096
		f := must(os.Create(s.allocs))
		defer func() { ok(errors.Join(pprof.Lookup("allocs").WriteTo(f, 0), f.Close())) }()
	}
	fmt.Printf("%s %s/%s, %d cores, seed %d, median of %d rounds\n", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.GOMAXPROCS(0), s.seed, s.rounds)
	defer stopPostgres()
	defer removeEvents()
	var bars []bar
	for _, t := range chosen {
		fmt.Printf("\n== %s ==\n", t.name)
		var results []result
		for _, r := range t.rows {
			measured := r.run(s.rounds)
			results = append(results, measured)
			bars = append(bars, barsOf(measured)...)
		}
		if t.summarize != nil {
			t.summarize(results)
		}
	}
	if s.chart == "" {
		return nil
	}
	return os.WriteFile(s.chart, draw(bars), 0o644)
}

package tuning_test

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/actors/actorstest"
	"github.com/mailroom/mailroom/actors/tuning"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

const asYAML = `# tuned for the sale
subscriptions:
  mail: &mail
    concurrent: 2
    throughput: {limit: 3, per: 1m}
    retry:
      attempts: 2
  other:
    <<: *mail
    retry: {attempts: 3, first: 1s, limit: 1m}
    when_full: reject
    capacity: 1_000
`

const asJSON = "{\n\t\"subscriptions\": {\n\t\t\"mail\": {\"concurrent\": 2, \"throughput\": [{\"limit\": 3, \"per\": \"1m\"}], \"retry\": {\"attempts\": 2}}\n\t}\n}"

func TestAFileOverridesTheCode(t *testing.T) {
	windows := "\ufeff" + strings.ReplaceAll(asYAML, "\n", "\r\n")
	utf16 := check.Must(unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM).NewEncoder().String(windows))
	for _, content := range []string{asYAML, asJSON, windows, utf16} {
		path := filepath.Join(t.TempDir(), "tuning")
		check.OK(t, os.WriteFile(path, []byte(content), 0o600))
		synctest.Test(t, func(t *testing.T) {
			file := check.Must(tuning.Load(path))
			sys := actorstest.NewSystem(t, file.Option())
			var starts check.Log[time.Duration]
			begin := time.Now()
			handler := func(context.Context, int) error {
				starts.Add(time.Since(begin))
				time.Sleep(time.Second)
				return io.EOF
			}
			ref := check.Must(actors.Subscribe(sys, "mail", handler,
				actors.WithMailbox(mailbox.Concurrent(1), mailbox.Throughput(1, time.Hour)),
				actors.WithSupervisor(supervisor.Retry(9, supervisor.Delays(5*time.Second)))))
			check.Must(actors.Subscribe(sys, "other", handler))
			check.OK(t, file.Check())
			check.OK(t, errors.Join(ref.Tell(t.Context(), 1), ref.Tell(t.Context(), 2)))
			time.Sleep(time.Hour)
			check.Equal(t, starts.All(), []time.Duration{0, 0, 6 * time.Second, time.Minute})
		})
	}
}

func TestProblemsGiveTheirPlace(t *testing.T) {
	for setting, want := range map[string]string{
		"concurent: 2":                     `f.yaml:3:5: unknown field "concurent"; the fields here are capacity, concurrent`,
		"concurrent: 0":                    "f.yaml:3:17: expected a whole number of at least 1",
		"concurrent: 2.5":                  "f.yaml:3:17: expected a whole number",
		"concurrent:":                      "f.yaml:3:16: expected a whole number",
		"delay: 5":                         "f.yaml:3:12: expected a duration with its unit",
		"delay: -1s":                       "f.yaml:3:12: -1s is too short",
		"when_full: explode":               "f.yaml:3:16: expected wait, reject",
		"throughput: 100":                  "f.yaml:3:17: expected names with values",
		"throughput: {limit: 1}":           "f.yaml:3:17: a throughput needs both",
		"concurrent_by: []":                "f.yaml:3:20: expected a whole number",
		"shared: true":                     "f.yaml:3:13: expected names with values",
		"shared: {capacity: 1}":            "the fields here are concurrent, concurrent_by, throughput, throughput_by",
		"debounce:":                        "a debounce needs quiet, at_most or both",
		"retry: {first: 1m, limit: 1s}":    "f.yaml:3:12: a doubling wait",
		"retry: {first: 1s, delays: [1s]}": "f.yaml:3:12: give either",
		"delay: 1s\n    delay: 2s":         "line 4: mapping key \"delay\" already defined",
		"delay: [":                         "f.yaml: yaml: line 3",
		"delay: 1s\n---\nmore: 1":          "f.yaml:5:1: the file has a second document",
	} {
		_, err := tuning.Parse("f.yaml", []byte("subscriptions:\n  mail:\n    "+setting+"\n"))
		check.Is(t, err, actors.ErrInvalid)
		check.Says(t, err, want)
	}
	check.Says(t, check.Err(tuning.Parse("f.yaml", nil)), "f.yaml is empty")
	check.Is(t, check.Err(tuning.Load(filepath.Join(t.TempDir(), "none"))), fs.ErrNotExist)
}

func TestProblemsThatOnlyTheCodeReveals(t *testing.T) {
	file := check.Must(tuning.Parse("f.yaml", []byte("subscriptions:\n  a: {retry: {attempts: 2}, distinct_for: 1h, priorities: 999}\n  typo:\n")))
	sys := check.Must(actors.NewSystem(file.Option(), actors.WithLogger(slog.New(slog.DiscardHandler))))
	_, err := actors.Subscribe(sys, "a", func(context.Context, int) error { return nil })
	check.Says(t, err, "f.yaml:2:3", "no Retry", "no Distinct", "Priorities(999)")
	check.Says(t, sys.Close(), `f.yaml:3:3: nothing is named "typo"`) // since Check was never called
	check.Is(t, file.Check(), actors.ErrInvalid)
}

func TestOverridesAcceptEveryJSONEscape(t *testing.T) {
	for _, name := range []string{`parent\/child`, `\ud83d\udce8`} {
		if _, err := tuning.Parse("f.json", []byte(`{"subscriptions": {"`+name+`": {"capacity": 1}}}`)); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

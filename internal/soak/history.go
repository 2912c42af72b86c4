//go:build unix

package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// what is the kind of an event.
type what string

const (
	accepted what = "accepted" // a send returned nil, or an outbox row was committed
	refused  what = "refused"  // it returned an error, and so must not be handled
	unsure   what = "unsure"   // it returned an error that leaves its outcome open
	answered what = "answered" // a request got its handler's error, or a transfer its outcome
	asked    what = "asked"    // a transfer is about to have its first try
	audited  what = "audited"  // a wallet was read, after all the traffic
	handled  what = "handled"  // a handler succeeded, or its transaction was committed
	buried   what = "buried"   // a process heard of a dead letter
	dead     what = "dead"     // a dead letter was listed
	loaded   what = "loaded"   // a counter was made
	saved    what = "saved"    // it wrote its value
	fenced   what = "fenced"   // the database refused it either, for its epoch
	sampled  what = "sampled"
	faulted  what = "faulted"
	broken   what = "broken" // a process saw for itself that a promise was not kept
	ran      what = "ran"    // the span of the traffic
)

// note is the content of every message.
type note struct {
	Path string `json:",omitempty"`
	From string `json:",omitempty"` // the process that sent it
	N    int    `json:",omitempty"` // counts up for each path of each process
	Key  string `json:",omitempty"`
}

func (n note) String() string {
	return fmt.Sprintf("%s #%d from %s, key %q", n.Path, n.N, n.From, n.Key)
}

// poisoned messages always fail, and flaky ones at their first attempt.
func (n note) poisoned() bool { return n.N%37 == 9 }
func (n note) flaky() bool    { return n.N%11 == 2 }

// event is one line of a history. All processes read the same clock.
type event struct {
	What what
	By   string // a process: its node's name, a dot, and the number of its start
	At   time.Time
	note
	Since       time.Time `json:",omitzero"` // when the send or fault began
	ID          string    `json:",omitempty"`
	Attempt     int       `json:",omitempty"`
	Redelivered bool      `json:",omitempty"`
	Confirmed   bool      `json:",omitempty"` // the send waited for the handler
	Epoch       uint64    `json:",omitempty"`
	Value       int       `json:",omitempty"` // of a counter
	Nodes       []string  `json:",omitempty"` // that a message is for
	Text        string    `json:",omitempty"`
	Fault       faultKind `json:",omitempty"`
	Usage       usage     `json:",omitzero"`
	Payment     payment   `json:",omitzero"`
	Receipt     receipt   `json:",omitzero"`
	Wallet      wallet    `json:",omitzero"`
}

func nodeOf(process string) string {
	node, _, _ := strings.Cut(process, ".")
	return node
}

// history is one process's file. Each event is one unbuffered write, so SIGKILL loses none.
type history struct {
	by   string
	file *os.File
}

func openHistory(dir, by string) (*history, error) {
	file, err := os.OpenFile(filepath.Join(dir, by+".history"), os.O_CREATE|os.O_EXCL|os.O_WRONLY|os.O_APPEND, 0o600)
	return &history{by, file}, err
}

func (h *history) add(e event) {
	if e.By = cmp.Or(e.By, h.by); e.At.IsZero() {
		e.At = time.Now()
	}
	if err := json.NewEncoder(h.file).Encode(e); err != nil {
		panic(err) // a history with a gap proves nothing
	}
}

// readHistories returns the events of all processes, in order of time.
func readHistories(dir string) (events []*event, err error) {
	files, err := filepath.Glob(filepath.Join(dir, "*.history"))
	if err != nil {
		return nil, err
	}
	for _, file := range files {
		data, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		for line := range bytes.Lines(data) {
			if !bytes.HasSuffix(line, []byte("\n")) {
				break // SIGKILL cut the write short, so its caller never went on
			}
			e := new(event)
			if err := json.Unmarshal(line, e); err != nil {
				return nil, fmt.Errorf("%s: %w", file, err)
			}
			events = append(events, e)
		}
	}
	slices.SortStableFunc(events, func(a, b *event) int { return a.At.Compare(b.At) })
	return events, nil
}

package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

// command is what a counter takes. Every build registers add, and only newer ones addMore.
type command interface{ update() update }

type (
	add     update
	addMore update
)

func (a add) update() update     { return update(a) }
func (a addMore) update() update { return update(a) }

func commandKey[C command](c C) string { return c.update().Key }

// update adds one to a counter.
type update struct {
	Key, Sender string
	N           int           // it grows with each of the sender's
	Takes       time.Duration // in the handler
	StallsOn    string        // the node on which it takes stallTime longer
	OnlyAt      int           // if not 0, it is refused unless the counter has this value
}

const stallTime = 40 * time.Second

var errTooLate = errors.New("the counter has moved on")

// saved is a counter's state: its last update, and those before.
type saved struct {
	update update
	count  int
	before *saved
}

func (s *saved) value() int {
	if s == nil {
		return 0
	}
	return s.count
}

// counters is the database of some counter entities. It fences nothing, and notes each breach of a key's ownership.
type counters struct {
	began time.Time

	mu        sync.Mutex
	keys      map[string]*counterKey
	made      int
	started   map[update]bool
	confirmed []update
	failed    map[update]bool // their senders were told so, and such a one may arrive at any time
	late      []update
	breaches  []string
}

type counterKey struct {
	state   *saved
	last    *counter // to have started a message
	epoch   uint64
	running map[*counter]context.Context
	highest map[string]int // N, by sender
}

func newCounters() *counters {
	return &counters{began: time.Now(), keys: map[string]*counterKey{}, started: map[update]bool{}, failed: map[update]bool{}}
}

// counter is an entity that loads in create and saves on each message.
type counter struct {
	db     *counters
	key    *counterKey
	sys    *actors.System
	serial int
	state  *saved
}

func registerAdd(t *testing.T, sys *actors.System) {
	t.Helper()
	check.OK(t, actors.Register[add](sys, "add", actors.Key(commandKey[add])))
}

func (db *counters) host(sys *actors.System) (*actors.Ref[command], error) {
	return actors.Entities(sys, "counters", commandKey[command], func(_ context.Context, key string) (*counter, error) {
		db.mu.Lock()
		defer db.mu.Unlock()
		if db.keys[key] == nil {
			db.keys[key] = &counterKey{running: map[*counter]context.Context{}, highest: map[string]int{}}
		}
		db.made++
		return &counter{db, db.keys[key], sys, db.made, db.keys[key].state}, nil
	})
}

// Receive replies with the name of its node.
func (c *counter) Receive(ctx context.Context, cmd command) error {
	u := cmd.update()
	c.begin(ctx, u)
	if time.Sleep(u.Takes); u.StallsOn == c.sys.Name() {
		time.Sleep(stallTime)
	}
	if err := c.save(ctx, u); err != nil {
		return err
	}
	_ = actors.Reply(ctx, c.sys.Name()) // not every sender asks
	return nil
}

func (c *counter) begin(ctx context.Context, u update) {
	db, key, m, epoch := c.db, c.key, actors.MessageOf(ctx), actors.Self(ctx).Epoch()
	db.mu.Lock()
	defer db.mu.Unlock()
	breach := func(format string, args ...any) {
		db.breaches = append(db.breaches, fmt.Sprintf("%v: %s started %+v ", time.Since(db.began), c.sys.Name(), u)+fmt.Sprintf(format, args...))
	}
	for other, theirs := range key.running {
		if theirs.Err() == nil {
			breach("while %s ran a message of that key", other.sys.Name())
		}
	}
	if last := key.last; last != nil && last.serial > c.serial {
		breach("on an entity older than that of %s", last.sys.Name())
	} else if last != nil && (epoch < key.epoch || epoch == key.epoch && last.sys != c.sys) {
		breach("in epoch %d, after %s in %d", epoch, last.sys.Name(), key.epoch)
	}
	switch {
	case db.started[u] && !m.Redelivered && m.Attempt == 1:
		breach("again, and it was not marked as redelivered")
	case !db.started[u] && u.N < key.highest[u.Sender]:
		db.late = append(db.late, u)
	}
	key.last, key.epoch, key.running[c] = c, epoch, ctx
	db.started[u], key.highest[u.Sender] = true, max(u.N, key.highest[u.Sender])
}

func (c *counter) save(ctx context.Context, u update) error {
	c.db.mu.Lock()
	defer c.db.mu.Unlock()
	delete(c.key.running, c)
	if err := ctx.Err(); err != nil {
		return err
	} else if u.OnlyAt != 0 && u.OnlyAt != c.state.value() {
		return errTooLate
	}
	c.state = &saved{u, c.state.value() + 1, c.state}
	c.key.state = c.state
	return nil
}

// told notes what a sender that waited for an update heard, and returns it.
func (db *counters) told(u update, err error) error {
	db.mu.Lock()
	defer db.mu.Unlock()
	if err == nil {
		db.confirmed = append(db.confirmed, u)
	} else {
		db.failed[u] = true
	}
	return err
}

func (db *counters) total() (sum int) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for _, key := range db.keys {
		sum += key.state.value()
	}
	return sum
}

// verify fails the test for each kind of promise that was broken.
func (db *counters) verify(t *testing.T) {
	t.Helper()
	db.mu.Lock()
	defer db.mu.Unlock()
	kept := map[update]bool{}
	for _, key := range db.keys {
		for s := key.state; s != nil; s = s.before {
			kept[s.update] = true
		}
	}
	var lost, late []string
	for _, u := range db.confirmed {
		if !kept[u] {
			lost = append(lost, fmt.Sprintf("%+v", u))
		}
	}
	for _, u := range db.late {
		if !db.failed[u] {
			late = append(late, fmt.Sprintf("%+v", u))
		}
	}
	for what, list := range map[string][]string{"breaches of ownership": db.breaches, "confirmed updates lost": lost, "messages out of order": late} {
		if len(list) > 0 {
			t.Errorf("%d %s, first %q", len(list), what, list[:min(len(list), 3)])
		}
	}
}

package roster

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/internal/wait"
)

// maxEntries limits the roster. Past it, nothing more is written.
const maxEntries = 20_000

// leastCallLimit keeps a short deadline from failing the calls of a slow server.
const leastCallLimit = 30 * time.Second

// callLimit returns how long a node with that deadline lets a call of its box take.
func callLimit(deadline time.Duration) time.Duration { return max(deadline, leastCallLimit) }

// Box keeps the entries. A Read shows every Put that returned before it began.
type Box interface {
	Put(ctx context.Context, serial string, body []byte) error
	Read(ctx context.Context, use func(serial string, body []byte)) error
	Delete(ctx context.Context, serials []string) error
}

// Role is what this node does with a queue.
type Role struct {
	Takes     []Claim // in the same order at each call
	Knows     []Claim // it may meet these, and passes them over
	Evictable bool    // the queue is one node's, and its record may make way for others
}

// Config describes this node.
type Config struct {
	Box Box
	// Node returns its name, for people.
	Node func() string
	// Deadline is how long the node may take to answer a roll call. It reads the roster three times in that.
	Deadline time.Duration
	// Lease is how long it may pass messages over on the strength of one reading.
	Lease time.Duration
	// Roles returns what it does now.
	Roles func() map[Queue]Role
	// Refreshed is called after each try at reading and writing, and must not block.
	Refreshed func(error)
}

// Roster is one node's use of the roster.
type Roster struct {
	Config
	id      string
	view    atomic.Pointer[View]
	changed chan struct{}
	hurried chan struct{}

	turn     wait.Turn // to use the box, and these:
	revision int
	calledAt time.Time // when it last saw a new roll call
	round    int
	written  map[string]struct{} // its member entries that it has not deleted
	failure  error               // of the last read
	failedAt time.Time

	mu       sync.Mutex
	aside    map[Queue]int
	retiring map[Queue][]Claim
	ended    []string // trials, and repeats

	obstacles   map[Queue][]string // guarded by mu; each list is only appended to
	retirements []retirement       // guarded by mu, and replaced at each change

	gaveUpAt atomic.Pointer[time.Time] // when a wait for the box last ended without its answer
}

// New returns a roster that has not been read yet.
func New(config Config) *Roster {
	r := &Roster{
		Config: config, id: uuid.NewString(), changed: make(chan struct{}, 1), hurried: make(chan struct{}, 1), turn: wait.NewTurn(),
		written: map[string]struct{}{}, aside: map[Queue]int{}, retiring: map[Queue][]Claim{}, obstacles: map[Queue][]string{},
	}
	r.view.Store(new(View))
	return r
}

// Run keeps the roster and the view up to date until ctx ends. It does nothing while idle is true.
func (r *Roster) Run(ctx context.Context, idle func() bool) {
	period := r.Deadline / 3
	timer := time.NewTimer(period)
	defer timer.Stop()
	for last := time.Now(); ; {
		select {
		case <-ctx.Done():
			return
		case <-r.hurried:
			timer.Reset(time.Until(last.Add(min(r.Lease, period))))
			continue
		case <-r.changed:
		case <-timer.C:
		}
		if !idle() {
			_ = r.inTurn(ctx, r.refresh) // which reports its error
		}
		last = time.Now()
		timer.Reset(period)
	}
}

// Changed says that the node's roles have.
func (r *Roster) Changed() { wait.Poke(r.changed) }

// Hurry says that messages wait for news, so that the next reading comes within a lease.
func (r *Roster) Hurry() { wait.Poke(r.hurried) }

// Latest returns the last reading, which is empty at first.
func (r *Roster) Latest() *View { return r.view.Load() }

// For returns a view by which a message may be judged that came from q at that time.
// After a read has failed, it gives the same error for a lease.
func (r *Roster) For(ctx context.Context, q Queue, received time.Time) (*View, error) {
	if v := r.Latest(); v.isFreshFor(q, received) {
		return v, nil
	}
	err := r.inTurn(ctx, func(ctx context.Context) error {
		switch {
		case r.Latest().isFreshFor(q, received):
			return nil
		case r.failure != nil && time.Since(r.failedAt) < r.Lease:
			return r.failure
		}
		return r.read(ctx)
	})
	return r.Latest(), err
}

// Leave deletes this node's member entries, and its trials that have ended.
func (r *Roster) Leave(ctx context.Context) error {
	return r.inTurn(ctx, func(ctx context.Context) error {
		serials := r.endedTrials()
		for serial := range r.written {
			serials = append(serials, serial)
		}
		return r.delete(ctx, serials)
	})
}

func (r *Roster) inTurn(ctx context.Context, work func(context.Context) error) error {
	if err := r.turn.Take(ctx); err != nil {
		return err
	}
	defer r.turn.Release()
	return work(ctx)
}

// read replaces the view. It takes no longer than the call limit; see obsolete.
func (r *Roster) read(parent context.Context) error {
	ctx, cancel := context.WithTimeout(parent, callLimit(r.Deadline))
	defer cancel()
	last, began, entries := r.Latest(), time.Now(), map[string]*entry{}
	err := r.Box.Read(ctx, func(serial string, body []byte) {
		e := last.entries[serial]
		if e == nil {
			e = &entry{serial: serial, seen: time.Now()}
			if json.Unmarshal(body, e) != nil {
				return
			}
		}
		entries[serial] = e
	})
	if parent.Err() == nil {
		r.failure, r.failedAt = err, time.Now()
	}
	if err == nil {
		r.view.Store(newView(r.id, began, entries, last))
	}
	return err
}

// put returns the entry's serial even if it fails, since the box may have it all the same.
func (r *Roster) put(ctx context.Context, e entry) (serial string, err error) {
	if len(r.Latest().entries) >= maxEntries {
		return "", sentinel.Invalidf("it has %d entries; delete the subscriptions that are no longer used", maxEntries)
	}
	body, err := json.Marshal(e)
	if err != nil {
		return "", fmt.Errorf("encoding an entry: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, callLimit(r.Deadline))
	defer cancel()
	serial = uuid.Must(uuid.NewV7()).String()
	return serial, r.Box.Put(ctx, serial, body)
}

func (r *Roster) delete(ctx context.Context, serials []string) error {
	if len(serials) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callLimit(r.Deadline))
	defer cancel()
	if err := r.Box.Delete(ctx, serials); err != nil {
		return err
	}
	for _, serial := range serials {
		delete(r.written, serial)
	}
	r.forgetTrials(serials)
	return nil
}

package nats

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/mailroom/mailroom/transport/broker"
)

// The letter box is a stream with no consumers, and a subject for each letter.

// The letters of a small box are remembered, so that each is fetched once.
const (
	smallBoxLetters = 2000
	smallBoxBytes   = 2 << 20
	// smallBoxReads limits the open requests, since a cluster drops them all if it has 10,000.
	smallBoxReads = 256
)

// boxReading is what the last reading of a box found. It is not changed once it is made.
type boxReading struct {
	large   bool // and then it has nothing else
	created time.Time
	last    uint64                    // the stream's last place
	letters map[string]*storedMessage // by subject
}

// boxReadings has a reading for each of a Broker's two boxes.
type boxReadings struct {
	mu    sync.Mutex
	byBox map[string]boxReading
}

func (r *boxReadings) get(box string) boxReading {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byBox[box]
}

func (r *boxReadings) set(box string, reading boxReading) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byBox == nil {
		r.byBox = map[string]boxReading{}
	}
	r.byBox[box] = reading
}

func letterSubject(box, token string) string { return deadPrefix + nameOf(box) + "." + token }

func (d *driver) DeclareLetters(ctx context.Context, box string) error {
	return d.call(ctx, func(ctx context.Context, l *link) error {
		err := d.checkBox(ctx, l, box)
		if !isAbsent(err) {
			return err
		}
		_, err = d.createStream(ctx, l, jetstream.StreamConfig{
			Name: nameOf(box), Subjects: []string{letterSubject(box, "*")}, MaxMsgsPerSubject: 1, Storage: jetstream.FileStorage,
		})
		if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			return nil
		}
		return err
	})
}

// checkBox refuses a letter box that would drop letters, and remembers one that would not.
func (d *driver) checkBox(ctx context.Context, l *link, box string) error {
	stream, err := l.js.Stream(ctx, nameOf(box))
	if err == nil {
		err = d.checkStream(l, &stream.CachedInfo().Config, true)
	}
	if err == nil {
		d.checkedBoxes.Store(box, true)
	}
	return err
}

func (d *driver) PutLetter(ctx context.Context, box string, r broker.Record) error {
	l, err := d.connect(ctx)
	if err != nil {
		return err
	}
	if _, checked := d.checkedBoxes.Load(box); !checked { // with ManualTopology, nothing has declared it
		err = l.call(ctx, l.epoch.Load(), func(ctx context.Context) error { return d.checkBox(ctx, l, box) })
		if err != nil {
			return err
		}
	}
	return l.publish(ctx, l.publisher.prepare(letterSubject(box, nameOf(r.Headers[broker.SerialHeader])), r))
}

// Letters takes one round trip for a small box that has no new letters, and usually two for one that has.
func (d *driver) Letters(ctx context.Context, box string, use func(broker.Record)) error {
	l, err := d.connect(ctx)
	if err != nil {
		return err
	}
	reading, query := d.readings.get(box), map[string]any{}
	if !reading.large {
		query["subjects_filter"] = letterSubject(box, "*")
	}
	var info struct {
		Created time.Time
		State   jetstream.StreamState
	}
	if err := l.request(ctx, "STREAM.INFO."+nameOf(box), query, &info); err != nil {
		return err
	}
	state := &info.State
	large := state.Msgs > smallBoxLetters || state.Bytes > smallBoxBytes
	if large || reading.large {
		d.readings.set(box, boxReading{large: large})
		return l.readLargeBox(ctx, box, state, use)
	}
	if !info.Created.Equal(reading.created) {
		reading = boxReading{last: state.LastSeq}
	}
	letters, err := l.readSmallBox(ctx, box, state, reading)
	if err != nil {
		return err
	}
	d.readings.set(box, boxReading{created: info.Created, last: state.LastSeq, letters: letters})
	for _, m := range letters {
		use(recordOf(m.Header, bytes.Clone(m.Data)))
	}
	return nil
}

// readSmallBox fetches, all at once, the letters that an earlier reading lacks.
func (l *link) readSmallBox(ctx context.Context, box string, state *jetstream.StreamState, earlier boxReading) (map[string]*storedMessage, error) {
	letters := make(map[string]*storedMessage, len(state.Subjects))
	var missing []string
	for subject := range state.Subjects {
		if m := earlier.letters[subject]; m != nil {
			letters[subject] = m
		} else {
			missing = append(missing, subject)
		}
	}
	fetched := make([]*storedMessage, len(missing))
	readers, reading := errgroup.WithContext(ctx)
	readers.SetLimit(smallBoxReads)
	for i, subject := range missing {
		readers.Go(func() (err error) {
			fetched[i], err = l.get(reading, nameOf(box), map[string]any{"last_by_subj": subject})
			return err
		})
	}
	if err := readers.Wait(); err != nil {
		return nil, err
	}
	add := func(m *storedMessage) { letters[m.Subject] = m }
	from, to := state.LastSeq+1, state.LastSeq
	if earlier.last+uint64(len(missing)) < state.LastSeq { // a letter may have been written again
		from = earlier.last + 1
	}
	for _, m := range fetched {
		if m != nil {
			add(m)
		} else { // it has just been deleted, and a newer one may have taken its place
			to = state.LastSeq + smallBoxLetters
		}
	}
	return letters, l.walk(ctx, box, from, to, add)
}

// readLargeBox divides the stream among several readers.
func (l *link) readLargeBox(ctx context.Context, box string, state *jetstream.StreamState, use func(broker.Record)) error {
	if state.Msgs == 0 {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	abandoned := make(chan struct{})
	defer close(abandoned) // which frees the readers if use panics
	readers, ctx := errgroup.WithContext(ctx)
	found := make(chan *storedMessage)
	give := func(m *storedMessage) {
		select {
		case found <- m:
		case <-abandoned:
		}
	}
	var err error
	go func() {
		defer close(found)
		readers.SetLimit(l.parallelReads())
		// Each part is short, so that the server need not keep much of the stream in memory.
		step := max((state.LastSeq-state.FirstSeq+1)/state.Msgs, 1) * 64
		for from := state.FirstSeq; from <= state.LastSeq && ctx.Err() == nil; from += step {
			readers.Go(func() error { return l.walk(ctx, box, from, min(from+step-1, state.LastSeq), give) })
		}
		cut := ctx.Err()
		err = cmp.Or(readers.Wait(), cut)
	}()
	for m := range found {
		use(recordOf(m.Header, m.Data))
	}
	return err
}

// parallelReads is how many messages of the largest size come to twice pullBytes.
func (l *link) parallelReads() int { return max(2*pullBytes/max(int(l.conn.MaxPayload()), 1<<20), 1) }

// walk visits the letters from one place in the stream to another, both included.
func (l *link) walk(ctx context.Context, box string, from, to uint64, visit func(*storedMessage)) error {
	for from <= to {
		m, err := l.get(ctx, nameOf(box), map[string]any{"seq": from, "next_by_subj": ">"})
		if err != nil || m == nil || m.Place > to {
			return err
		}
		visit(m)
		from = m.Place + 1
	}
	return nil
}

func (d *driver) DeleteLetters(ctx context.Context, box string, serials []string) error {
	l, err := d.connect(ctx)
	if err != nil {
		return err
	}
	deleters, ctx := errgroup.WithContext(ctx)
	deleters.SetLimit(l.parallelReads())
	for _, serial := range serials {
		deleters.Go(func() error { return l.deleteLetter(ctx, box, serial) })
	}
	return deleters.Wait()
}

// deleteLetter looks up the letter's place. To purge its subject instead, the server
// would read a whole block of the stream from disk for each letter.
func (l *link) deleteLetter(ctx context.Context, box, serial string) error {
	query := map[string]any{"last_by_subj": letterSubject(box, nameOf(serial))}
	var failed error
	for tried := uint64(0); ; {
		m, err := l.get(ctx, nameOf(box), query)
		if err != nil || m == nil {
			return err
		}
		if m.Place == tried {
			return failed
		}
		tried = m.Place
		failed = l.request(ctx, "STREAM.MSG.DELETE."+nameOf(box), map[string]any{"seq": m.Place, "no_erase": true}, nil)
		if failed == nil {
			return nil
		}
		// Another node may have deleted it first, which the next lookup shows.
	}
}

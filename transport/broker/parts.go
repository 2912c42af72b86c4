package broker

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/sentinel"
)

// Another program may send a message so near the broker's limit that its dead letter is over it.
// That letter is kept in parts, which are records with serials of their own. Their bodies
// join to make the letter's letterHeader, a line feed, and its body.
const (
	partHeader = "mailroom-part"
	partFormat = "%s %d of %d at %d" // the letter's serial, the part's number from 1, their count, and the Unix time

	// otherHeaders is room for the headers that go with a letter or a moved message.
	otherHeaders = 1 << 10

	minPartSize = 1 << 10
	maxParts    = 1 << 12
	// maxSplit limits how many letters' parts are remembered.
	maxSplit = 10_000
)

// putLetter stores a letter whole if the broker takes it, and otherwise in parts.
func (b *Broker) putLetter(ctx context.Context, r Record) error {
	err, header := sentinel.ErrTooLarge, len(r.Headers[letterHeader])
	if header <= maxLetterHeader && header+otherHeaders+len(r.Body) <= b.profile.MaxSize {
		err = b.putRecord(ctx, r)
	}
	if !errors.Is(err, sentinel.ErrTooLarge) {
		return err
	}
	whole := slices.Concat([]byte(r.Headers[letterHeader]+"\n"), r.Body)
	least := max(minPartSize, len(whole)/maxParts+1)
	// The letter box may have a lower limit than the profile says.
	for size := min(len(whole)+2, b.profile.MaxSize) / 2; size >= least && errors.Is(err, sentinel.ErrTooLarge); size /= 2 {
		err = b.putParts(ctx, r, slices.Collect(slices.Chunk(whole, size)))
	}
	return err
}

func (b *Broker) putRecord(ctx context.Context, r Record) error {
	box := b.letterBox()
	return b.persist(ctx, box, true, func(ctx context.Context) error { return b.driver.PutLetter(ctx, box.Topic, r) })
}

func (b *Broker) putParts(ctx context.Context, letter Record, bodies [][]byte) error {
	var stored []string
	for i, body := range bodies {
		serial := uuid.Must(uuid.NewV7()).String()
		err := b.putRecord(ctx, Record{Body: body, Headers: map[string]string{
			SerialHeader: serial, actorHeader: letter.Headers[actorHeader], errorHeader: letter.Headers[errorHeader],
			partHeader: fmt.Sprintf(partFormat, letter.Headers[SerialHeader], i+1, len(bodies), time.Now().Unix()),
		}})
		if err != nil {
			if stored != nil {
				_ = b.driver.DeleteLetters(ctx, b.letterBox().Topic, stored) // or they are listed as a damaged letter
			}
			return err
		}
		stored = append(stored, serial)
	}
	b.split.remember(letter.Headers[SerialHeader], stored)
	return nil
}

// wholeLetters is the driver's Letters, with each letter in one record.
func (b *Broker) wholeLetters(ctx context.Context, use func(Record)) error {
	j := joiner{split: &b.split, use: use, sets: map[partsOf]*partSet{}}
	err := b.driver.Letters(ctx, b.letterBox().Topic, j.add)
	if err == nil {
		j.finish()
	}
	return err
}

// joiner puts letters together during one reading of the letter box.
type joiner struct {
	split *splitLetters
	use   func(Record)
	sets  map[partsOf]*partSet
}

// partsOf is one try at storing a letter in parts.
type partsOf struct {
	serial string
	count  int
}

type partSet struct {
	serials []string
	bodies  map[int][]byte // by number; nil once the letter is whole
	written time.Time
}

// add takes any record of the letter box.
func (j *joiner) add(r Record) {
	var of partsOf
	var number int
	var written int64
	if r.Headers[partHeader] == "" {
		j.use(r)
		return
	}
	_, err := fmt.Sscanf(r.Headers[partHeader], partFormat, &of.serial, &number, &of.count, &written)
	if err != nil || number < 1 || number > of.count {
		j.use(r) // as a damaged letter
		return
	}
	set := j.sets[of]
	if set == nil {
		set = &partSet{bodies: map[int][]byte{}}
		j.sets[of] = set
	}
	set.serials, set.written = append(set.serials, r.Headers[SerialHeader]), time.Unix(written, 0)
	if set.bodies == nil {
		return
	}
	set.bodies[number] = r.Body
	if len(set.bodies) == of.count {
		header, body, _ := bytes.Cut(set.join(), []byte("\n"))
		set.bodies = nil
		j.split.remember(of.serial, set.serials)
		j.use(Record{Headers: map[string]string{SerialHeader: of.serial, letterHeader: string(header)}, Body: body})
	}
}

func (s *partSet) join() (whole []byte) {
	for _, number := range slices.Sorted(maps.Keys(s.bodies)) {
		whole = append(whole, s.bodies[number]...)
	}
	return whole
}

// finish gives the parts of a writer that died as a damaged letter, so that they can be discarded.
// Their message was not acknowledged. Recent ones may still be getting the rest.
func (j *joiner) finish() {
	for _, set := range j.sets {
		if set.bodies != nil && time.Since(set.written) > Expiry {
			first := slices.Min(set.serials)
			j.split.remember(first, set.serials)
			j.use(Record{Headers: map[string]string{SerialHeader: first}, Body: set.join()})
		}
	}
}

// splitLetters remembers the parts of the letters that have been stored or listed, for their deletion.
type splitLetters struct {
	mu    sync.Mutex
	parts map[string][]string
}

func (s *splitLetters) remember(serial string, parts []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.parts == nil {
		s.parts = map[string][]string{}
	}
	for other := range s.parts { // one that is forgotten stays in the box, and is listed again
		if len(s.parts) < maxSplit {
			break
		}
		delete(s.parts, other)
	}
	s.parts[serial] = slices.Clone(parts)
}

func (s *splitLetters) forget(serials []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, serial := range serials {
		delete(s.parts, serial)
	}
}

// records returns the serials of the records that hold these letters.
func (s *splitLetters) records(serials []string) (records []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, serial := range serials {
		if parts := s.parts[serial]; parts != nil {
			records = append(records, parts...)
		} else {
			records = append(records, serial)
		}
	}
	return records
}

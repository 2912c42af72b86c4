package session

import (
	"bytes"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/transport"
)

func TestARecordIsReadAsItWasWritten(t *testing.T) {
	for seed := range uint64(1000) {
		var got transport.Message
		want := newDice(seed).record()
		record := RecordOf(&want, new([]byte)).appendTo(nil)
		for cut := range len(record) - len(want.Body) {
			check.True(t, !readRecord(record[:cut], new(transport.Message)), "seed %d: its first %d bytes pass for a record", seed, cut)
		}
		check.True(t, readRecord(record, &got), "seed %d: it is refused", seed)
		got.Body = bytes.Clone(got.Body) // which is only lent
		clear(record)                    // the frame is recycled
		check.Equal(t, got, want)
	}
}

func TestResultsAreReadAsTheyWereWritten(t *testing.T) {
	var frame []byte
	var tags []uint64
	var want, got []Result
	d := newDice(1)
	for i := range 2000 {
		tags, want = append(tags, d.number()), append(want, d.result())
		frame = appendResult(frame, tags[i], &want[i])
	}
	r, last := reader{data: frame}, new(Kind)
	for i := range want {
		check.Equal(t, r.number(), itemResult)
		tag, result := r.readResult(last)
		check.Equal(t, tag, tags[i])
		got = append(got, result)
	}
	check.OK(t, r.err())
	check.Equal(t, r.left(), 0)
	clear(frame)
	for i := range want {
		check.Equal(t, got[i], want[i])
	}
}

func TestMessagesKeepTheirKindsAsTheDictionaryIsEmptied(t *testing.T) {
	d, s := newDice(1), newSender(new(Buffers))
	var want []arrival
	arrived := 0
	in := NewInbound(receiver{func(a arrival) error {
		check.True(t, a.endpoint == want[arrived].endpoint && KindOf(&a.Message) == KindOf(&want[arrived].Message), "message %d came as %+v", arrived, a)
		arrived++
		return a.end(Result{})
	}}, new(Buffers))
	kinds, resets := []*Kind{d.kind()}, 0
	for n := 0; resets < 2 || len(s.streams) < 100; n++ {
		if d.flip() {
			kinds = append(kinds, d.kind())
		}
		l, entries := Label{Endpoint: d.Uint64N(3), Kind: kinds[max(len(kinds)-1-d.IntN(8), 0)]}, len(s.streams)
		want = append(want, arrival{Message: s.send(n, l, transport.Message{}), endpoint: l.Endpoint})
		if len(s.streams) < entries {
			resets++
		}
	}
	feed(t, &in.channel, written(&s.channel))
	feed(t, &s.channel, written(&in.channel))
	check.Equal(t, []int{arrived, len(s.results), len(in.intake.streams)}, []int{len(want), len(want), len(s.streams)})
}

func TestTheRingAgreesWithAMap(t *testing.T) {
	stragglers := 0
	for seed := range uint64(30) {
		u := unsettled[uint64]{spare: new(Buffers)}
		frames := backlog{spare: u.spare}
		var recent []uint64 // the tags that will end soon
		d, model, most := newDice(seed), map[uint64]string{}, 0
		remove := func(tag uint64) {
			want, isThere := model[tag]
			check.Equal(t, u.remove(tag, func(msg *uint64, record Record) {
				check.True(t, *msg == tag && record.Order == tag && string(record.appendTo(nil)) == want, "seed %d: tag %d has the wrong message", seed, tag)
			}), isThere)
			delete(model, tag)
		}
		takeAll := func() {
			stragglers += len(u.stragglers)
			tags := u.tags()
			check.True(t, slices.IsSorted(tags), "seed %d: the oldest is not first", seed)
			for _, tag := range tags {
				remove(tag)
			}
			check.Equal(t, len(model), 0)
		}
		for window := 1 << d.IntN(8); u.nextTag() < 3000; {
			msg, record := new(u.nextTag()), d.text()
			f := frames.last(len(record))
			f.bytes = append(f.bytes, record...)
			model[u.add(msg, f, len(record), *msg)] = record
			if d.IntN(8) == 0 { // it has been written and counted, so only its messages keep it from being recycled
				u.spare.release(frames.take())
			}
			if most = max(most, len(model)); d.IntN(50) > 0 {
				recent = append(recent, *msg)
			}
			for len(recent) > d.IntN(2*window) {
				i := d.IntN(min(len(recent), 5))
				remove(recent[i])
				recent = slices.Delete(recent, i, i+1)
			}
			if d.IntN(10) == 0 {
				remove(d.Uint64N(u.nextTag() + 20)) // a straggler, one that has ended, or one that is yet to come
			} else if d.IntN(2000) == 0 {
				takeAll()
			}
		}
		takeAll()
		check.True(t, len(u.marks.items) <= max(4*most, 16), "seed %d: a ring of %d for %d messages", seed, len(u.marks.items), most)
	}
	check.True(t, stragglers > 100, "there were only %d stragglers", stragglers)
}

func TestEqualMessagesShareARunAndEachEndsOnce(t *testing.T) {
	for seed := range uint64(30) {
		d, s := newDice(seed), newSender(new(Buffers))
		var arrived []arrival
		in := NewInbound(receiver{func(a arrival) error { arrived = append(arrived, a); return nil }}, new(Buffers))
		l, owners, sizes := Label{Kind: new(Kind)}, []int{0}, []int{}
		for serial := range 2000 {
			m := transport.Message{Serial: uint64(serial), Payload: transport.Payload{Body: []byte(d.text())}}
			s.send(owners[serial], l, m)
			owners, sizes = append(owners, owners[serial]+int(bit(d.IntN(50) == 0, 1))), append(sizes, RecordOf(&m, new([]byte)).Size())
		}
		check.True(t, s.unsettled.runs.end < 100, "seed %d: %d runs", seed, s.unsettled.runs.end)
		feed(t, &in.channel, written(&s.channel))

		wantResults, wantSizes := map[int]int{}, map[int]int{}
		for len(arrived) > 0 {
			i := int(bit(d.IntN(10) == 0, d.Uint64N(uint64(len(arrived)))))
			a, result := arrived[i], Result{Ending: Ending(bit(d.IntN(20) == 0, uint64(Released)))}
			arrived = slices.Delete(arrived, i, i+1)
			check.OK(t, a.end(result))
			if wantResults[owners[a.Serial]]++; result.Ending == Settled {
				wantSizes[owners[a.Serial]] += sizes[a.Serial]
			}
			if d.IntN(30) == 0 || len(arrived) == 0 {
				feed(t, &s.channel, written(&in.channel))
			}
		}
		check.Equal(t, s.sizes, wantSizes)
		for owner, want := range wantResults {
			check.Equal(t, len(s.results[owner]), want)
		}
		check.True(t, s.giveUp() == 0 && s.unsettled.runs.last() == nil, "seed %d: it still has some", seed)
	}
}

// brittle is a connection that breaks once it has written so many bytes.
type brittle struct {
	net.Conn
	left int
}

func (c *brittle) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p[:min(len(p), c.left)])
	if c.left -= n; n < len(p) {
		return n, errors.Join(io.ErrShortWrite, c.Close())
	}
	return n, err
}

func TestASessionResumesOverConnectionsThatBreakAtAnyByte(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) { resume(t, seed) })
	}
}

func resume(t *testing.T, seed uint64) {
	t.Helper()
	const messages = 300
	d, spare := newDice(seed), new(Buffers)
	results := make([]Result, messages)
	for n := range results {
		results[n] = d.result()
	}
	var arrived check.Log[transport.Message]
	var tasks sync.WaitGroup
	s, delays := newSender(spare), newDice(^seed)
	in := NewInbound(receiver{func(a arrival) error {
		arrived.Add(a.Message)
		result := results[a.Serial]
		if result.Ending == Moved || delays.flip() {
			return a.end(result)
		}
		delay := time.Duration(delays.IntN(1<<delays.IntN(8))) * time.Millisecond
		tasks.Go(func() {
			time.Sleep(delay)
			check.OK(t, a.end(result))
		})
		return nil
	}}, spare)

	connections, over := 0, make(chan struct{})
	tasks.Go(func() {
		for cuts := newDice(seed + 1<<32); !check.Closed(over); connections++ {
			near, far := net.Pipe()
			ours, theirs := &brittle{near, cuts.IntN(1 << cuts.IntN(20))}, &brittle{far, cuts.IntN(1 << cuts.IntN(18))}
			sent, answered, ended := in.Received(), s.Received(), make(chan error)
			idle := time.AfterFunc(20*time.Millisecond, func() { _ = near.Close() })
			go func() { ended <- in.Run(theirs, answered) }()
			err := errors.Join(s.Run(ours, sent), <-ended)
			idle.Stop()
			check.True(t, !errors.Is(err, ErrProtocol), "seed %d: %v", seed, err)
			time.Sleep(time.Duration(1+cuts.IntN(3)) * time.Millisecond)
		}
	})

	var want []transport.Message
	kinds := []*Kind{d.kind(), d.kind(), d.kind()}
	for n := range messages {
		m := d.record()
		if m.Serial = uint64(n); d.IntN(100) == 0 {
			m.Body = d.bytes(d.IntN(3 * frameTarget))
		}
		want = append(want, s.send(n, d.label(kinds[d.IntN(len(kinds))]), m))
		time.Sleep(time.Duration(d.IntN(2)) * time.Millisecond)
	}
	isDone := func() bool { return arrived.Len() >= messages }
	for began := time.Now(); !isDone() && time.Since(began) < time.Minute; {
		time.Sleep(time.Millisecond)
	}
	time.Sleep(128 * time.Millisecond) // for the slowest handler
	for began := time.Now(); !in.HasDelivered() && time.Since(began) < time.Minute; {
		time.Sleep(time.Millisecond)
	}
	s.Lock()
	check.True(t, in.HasDelivered() && s.giveUp() == 0, "seed %d: the sender lacks results", seed)
	s.Unlock()
	close(over)
	tasks.Wait()

	check.True(t, connections > 10, "seed %d: there were only %d connections", seed, connections)
	check.Equal(t, arrived.Len(), messages)
	for n, got := range arrived.All() {
		check.Equal(t, got, want[n])
		if record := RecordOf(&got, new([]byte)).Clone(); results[n] == (Result{}) {
			check.Equal(t, s.sizes[n], record.Size())
		} else {
			check.Equal(t, s.records[n], record)
		}
		check.Equal(t, s.results[n], results[n:n+1])
	}
}

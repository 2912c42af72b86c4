package durable

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/transport"
)

// ErrUnknownSchedule says that no schedule has the name.
var ErrUnknownSchedule = errors.New("mailroom: unknown schedule")

// Repeat stores a schedule that sends msg to its handler, once for the whole
// cluster each time that it fires. The type must be registered with actors.Via(store).
//
// Every node may call it at each start: it replaces the message, and keeps the
// next time and a pause unless the timing has changed. After downtime it fires
// once, not once for each tick that it missed. A run's ID is the name, "@" and
// the tick's time, and its failure does not affect the next.
func Repeat[T any](ctx context.Context, store *Store, name string, timing Timing, msg T, opts ...actors.SendOption) error {
	if store == nil {
		return invalidf("a schedule needs a store")
	}
	a, err := store.system()
	if err != nil {
		return err
	}
	if !storable(name) {
		return invalidf("a schedule's name must be 1 to 500 bytes of text")
	}
	if _, err := timing.Next(time.Now()); err != nil {
		return err
	}
	return a.conn.Prepare(ctx, msg, opts, func(ctx context.Context, m transport.Message, to transport.Address, via transport.Transport) error {
		if to != (transport.Address{}) || m.Want != transport.Nothing || m.GivenID != "" || !m.Due.IsZero() {
			return invalidf("a schedule takes none of To, OnlyFor, OnTopic, Confirm, ID, After and At")
		}
		if err := store.encode(&m, via); err != nil {
			return err
		}
		p := newParcel(&m, transport.Address{Kind: transport.Handler})
		return store.do(ctx, func(t *txn) {
			next, _ := timing.Next(time.UnixMicro(t.now)) // checked above
			t.timers = true
			t.exec(`INSERT INTO @schedules AS old (name, spec, zone, due, envelope, body) VALUES (?, ?, ?, ?, ?, ?)
				ON CONFLICT (name) DO UPDATE SET spec = excluded.spec, zone = excluded.zone, envelope = excluded.envelope, body = excluded.body,
				due = CASE WHEN old.spec = excluded.spec AND old.zone = excluded.zone THEN old.due ELSE excluded.due END`,
				name, timing.spec, timing.zone, next.UnixMicro(), encode(p.stored), p.body)
		})
	})
}

// fireSchedules is called with the lock of chores held. A tick's message and the
// schedule's next time are committed together.
func (t *txn) fireSchedules() {
	type tick struct {
		name   string
		timing Timing
		due    micros
		parcel parcel
	}
	var ticks []*tick
	t.query(`SELECT name, spec, zone, due, envelope, body FROM @schedules WHERE paused = 0 AND due <= ? ORDER BY due LIMIT 64`, []any{t.now}, func(scan scanner) {
		k, envelope := new(tick), []byte(nil)
		scan(&k.name, &k.timing.spec, &k.timing.zone, &k.due, &envelope, &k.parcel.body)
		k.parcel.stored = decodeStored(envelope)
		ticks = append(ticks, k)
	})
	for _, k := range ticks {
		next, err := k.timing.next(time.UnixMicro(k.due), time.UnixMicro(t.now))
		e := k.parcel.stored.GetEnvelope()
		if err != nil || e == nil { // it is damaged; Schedules shows it as paused
			t.exec(`UPDATE @schedules SET paused = 1 WHERE name = ?`, k.name)
			continue
		}
		e.Id = []byte(k.name + "@" + time.UnixMicro(k.due).UTC().Format(time.RFC3339Nano))
		t.exec(`UPDATE @schedules SET due = ? WHERE name = ?`, next.UnixMicro(), k.name)
		t.insert([]*parcel{&k.parcel})
	}
}

// ScheduleInfo describes a stored schedule.
type ScheduleInfo struct {
	Name   string
	Timing Timing
	Next   time.Time
	Paused bool
}

// Schedules lists the schedules, in order of name.
func (s *Store) Schedules(ctx context.Context) (list []ScheduleInfo, err error) {
	err = s.read(ctx, `SELECT name, spec, zone, due, paused FROM @schedules ORDER BY name`, nil, func(scan scanner) {
		var info ScheduleInfo
		var due, paused int64
		scan(&info.Name, &info.Timing.spec, &info.Timing.zone, &due, &paused)
		info.Next, info.Paused = time.UnixMicro(due), paused != 0
		list = append(list, info)
	})
	return list, err
}

// PauseSchedule keeps a schedule from firing.
func (s *Store) PauseSchedule(ctx context.Context, name string) error {
	return s.changeSchedule(ctx, name, `UPDATE @schedules SET paused = 1 WHERE name = ?`)
}

// ResumeSchedule undoes PauseSchedule. If it missed any ticks, it fires once now.
func (s *Store) ResumeSchedule(ctx context.Context, name string) error {
	return s.changeSchedule(ctx, name, `UPDATE @schedules SET paused = 0 WHERE name = ?`)
}

// DeleteSchedule deletes a schedule. Ticks that have fired still run.
func (s *Store) DeleteSchedule(ctx context.Context, name string) error {
	return s.changeSchedule(ctx, name, `DELETE FROM @schedules WHERE name = ?`)
}

func (s *Store) changeSchedule(ctx context.Context, name, statement string) error {
	found := false
	if storable(name) {
		if err := s.do(ctx, func(t *txn) { found, t.timers = t.exec(statement, name), true }); err != nil {
			return err
		}
	}
	if !found {
		return fmt.Errorf("%w %q", ErrUnknownSchedule, name)
	}
	return nil
}

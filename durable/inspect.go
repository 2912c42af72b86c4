package durable

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/mailroom/mailroom/internal/inspect"
	"github.com/mailroom/mailroom/internal/wire"
)

// inspect reads every row, to count them.
func (s *Store) inspect(ctx context.Context) (any, error) {
	var report inspect.Store
	var err error
	if report.Queues, err = s.Queues(ctx); err != nil {
		return nil, err
	}
	schedules, err := s.Schedules(ctx)
	for _, info := range schedules[:min(len(schedules), inspect.MaxListed)] {
		report.Schedules = append(report.Schedules, inspect.Schedule{
			Name: info.Name, Timing: strings.TrimSpace(info.Timing.spec + " " + info.Timing.zone), Next: info.Next, Paused: info.Paused,
		})
	}
	// A send that is awaited has a ticket too, and only its envelope tells it from a future.
	err = errors.Join(err, s.read(ctx, `SELECT count(*) FROM @messages WHERE ticket IS NOT NULL AND length(ticket) = 20`, nil, func(scan scanner) { scan(&report.Pending) }),
		s.read(ctx, `SELECT state, attempts, due, envelope FROM @messages WHERE ticket IS NOT NULL AND length(ticket) = 20 ORDER BY due, seq LIMIT ?`, []any{inspect.MaxListed}, func(scan scanner) {
			var p progress
			var envelope []byte
			scan(&p.state, &p.attempts, &p.due, &envelope)
			e := decodeStored(envelope).GetEnvelope()
			if e.GetWant() != wire.Envelope_ANY_REPLY {
				report.Pending--
				return
			}
			future := inspect.Future{ID: string(e.GetId()), Type: e.GetType(), State: string(storedBook{}.future(p).State), Attempts: p.attempts}
			if p.due > 0 && (p.state == scheduled || p.state == waiting) {
				future.Due = time.UnixMicro(p.due)
			}
			report.Futures = append(report.Futures, future)
		}))
	return report, err
}

func (b *memoryBook) inspect(context.Context) (any, error) {
	var report inspect.Store
	firstDue := func() {
		slices.SortFunc(report.Futures, func(a, b inspect.Future) int { return cmp.Or(a.Due.Compare(b.Due), cmp.Compare(a.ID, b.ID)) })
		report.Futures = report.Futures[:min(len(report.Futures), inspect.MaxListed)]
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, f := range b.byID {
		if f.message == nil {
			continue
		}
		report.Pending++
		report.Futures = append(report.Futures, inspect.Future{ID: f.id, Type: f.message.Type, State: string(f.State), Attempts: f.Attempts, Due: f.message.Due})
		if len(report.Futures) == 8*inspect.MaxListed {
			firstDue()
		}
	}
	firstDue()
	return report, nil
}

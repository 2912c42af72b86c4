package durable

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/mailroom/mailroom/actors"
)

func waitingf(format string, args ...any) error {
	return fmt.Errorf("%w: %w", actors.ErrWaiting, fmt.Errorf(format, args...))
}

// health returns the store's faults or, if it has none, what waits for another build.
func (s *Store) health(ctx context.Context) error {
	live, err := s.liveMembers(ctx)
	if err != nil {
		return err
	}
	problems, err := s.waitingInSubscriptions(ctx, live)
	if err != nil {
		return err
	}
	inLanes, err := s.waitingInLanes(ctx, live)
	if err != nil {
		return err
	}
	problems = append(problems, inLanes...)
	forHandlers, err := s.waitingForHandlers(ctx, live)
	if err != nil {
		return err
	}
	problems = append(problems, forHandlers...)
	stalled, err := s.stalledRows(ctx)
	if err != nil {
		return err
	}
	var faults []error
	for _, problem := range stalled {
		if errors.Is(problem, actors.ErrWaiting) {
			problems = append(problems, problem)
		} else {
			faults = append(faults, problem)
		}
	}
	if faults != nil {
		return errors.Join(faults...)
	}
	return errors.Join(problems...)
}

// waitingInSubscriptions finds the rows that no running node takes. It reads one
// entry of an index for each queue and mark, however many rows wait.
func (s *Store) waitingInSubscriptions(ctx context.Context, live roster) (waits []error, _ error) {
	idle, err := s.otherQueues(ctx, subscriptionPrefix, live.queues())
	if err != nil {
		return nil, err
	}
	for _, queue := range idle {
		waits = append(waits, waitingf("subscription %q has messages, and no node runs it; start one, or call DeleteSubscription", strings.TrimPrefix(queue, subscriptionPrefix)))
	}
	for _, queue := range live.queues() {
		name, isSubscription := strings.CutPrefix(queue, subscriptionPrefix)
		if !isSubscription {
			continue
		}
		types, err := s.typesSetAside(ctx, queue)
		if err != nil {
			return nil, err
		}
		for _, typ := range types {
			if !live.runs(queue, typ) {
				waits = append(waits, waitingf("subscription %q has messages of type %q, which no running node takes; start one, or call RetireType", name, typ))
			}
		}
	}
	return waits, nil
}

// waitingForHandlers finds the rows whose handler has run, and now runs nowhere.
func (s *Store) waitingForHandlers(ctx context.Context, live roster) (waits []error, _ error) {
	idle, err := s.otherQueues(ctx, handlerPrefix, live.queues())
	if err != nil || idle == nil {
		return nil, err
	}
	recorded := commands{}
	err = s.read(ctx, selectCommands, nil, recorded.collect)
	for _, queue := range idle {
		if _, hasRun := recorded[queue]; hasRun {
			waits = append(waits, waitingf("messages of type %q wait for their handler, and no node runs it; start one, or call RetireType with durable.Handler", strings.TrimPrefix(queue, handlerPrefix)))
		}
	}
	return waits, err
}

// waitingInLanes finds the outbox's rows that no running node can forward to their recipient.
func (s *Store) waitingInLanes(ctx context.Context, live roster) (waits []error, _ error) {
	queues, err := s.otherQueues(ctx, lanePrefix, live.queues())
	if err != nil {
		return nil, err
	}
	queues = append(queues, slices.DeleteFunc(live.queues(), func(queue string) bool { return !strings.HasPrefix(queue, lanePrefix) })...)
	queues = append(queues, s.relay.lanes.review(queues...)...)
	slices.Sort(queues)
	for _, queue := range slices.Compact(queues) {
		kind, name, _ := strings.Cut(strings.TrimPrefix(queue, lanePrefix), ":")
		own, retireWith := s.relay.lanes.typesOf(queue), "durable.Outbox"
		if strings.HasPrefix(queue, subscriberLane) {
			retireWith = "that name"
		}
		if own == nil && !slices.ContainsFunc(live, func(m member) bool { return len(m.GetTypes()) > 0 && roster{m}.runs(queue) }) {
			cure := "RetireType with " + retireWith
			if strings.HasPrefix(queue, subscriberLane) {
				cure = "DeleteSubscription"
			}
			waits = append(waits, waitingf("the outbox has messages%s for %s %q, and no node runs it; start one, or call %s", s.firstTypeIn(ctx, queue), kind, name, cure))
			continue
		}
		types, err := s.typesSetAside(ctx, queue)
		if err != nil {
			return nil, err
		}
		for _, typ := range types {
			if !slices.Contains(own, typ) && !live.runs(queue, typ) {
				waits = append(waits, waitingf("the outbox has messages of type %q for %s %q, which no running node takes; start one, or call RetireType with %s",
					typ, kind, name, retireWith))
			}
		}
	}
	return waits, nil
}

// firstTypeIn returns words that name the type of a queue's next row, or none if that cannot be read.
func (s *Store) firstTypeIn(ctx context.Context, queue string) (words string) {
	q := sqlf(`? LIMIT 1`, inEachIndex(` UNION ALL `, func(state string) query {
		return sqlf(`SELECT envelope FROM @messages WHERE queue = ? AND state = `+state, queue)
	}))
	_ = s.read(ctx, q.text, q.args, func(scan scanner) {
		var envelope []byte
		scan(&envelope)
		words = fmt.Sprintf(", the next a %q,", decodeStored(envelope).GetEnvelope().GetType())
	})
	return words
}

func (s *Store) typesSetAside(ctx context.Context, queue string) (types []string, err error) {
	for mark, more := belowEveryMark, true; more && err == nil; {
		more = false
		q := firstReady(`priority, seq, envelope`, sqlf(`queue = ? AND priority > ? AND priority < 0`, queue, mark), onlyOne, "")
		err = s.read(ctx, q.text, q.args, func(scan scanner) {
			var envelope []byte
			scan(&mark, new(int64), &envelope)
			types, more = append(types, decodeStored(envelope).GetEnvelope().GetType()), true
		})
	}
	return types, err
}

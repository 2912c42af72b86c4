package roster

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/wait"
)

// To retire a type drops messages and may delete a queue, so no node may begin to consume that queue meanwhile.
//
// The retiring member announces the queues, and waits until every other member has heard. A member
// that has heard has also said what it takes. A node that is about to consume a queue first has the
// role, and then looks for an announcement. So either the retirer sees the node, or the node waits.

// retirement is an announcement. It ends with its member.
type retirement struct {
	ID     string  `json:"id"`
	Queues []Queue `json:"queues"`
}

// WhileRetiring runs work once no running node takes a picked claim, and none can begin to consume one of the queues.
func (r *Roster) WhileRetiring(ctx context.Context, queues []Queue, pick Pick, work func() error) error {
	own := retirement{uuid.NewString(), queues}
	r.mu.Lock()
	r.retirements = append(slices.Clip(r.retirements), own)
	r.mu.Unlock()
	defer r.endRetirement(ctx, own.ID)

	hasNotHeard := func(m *member) bool { return m.Node != "" && !slices.Contains(m.Heard, own.ID) } // one with no name has no system
	if err := r.checkNoTaker(ctx, pick, hasNotHeard); err != nil {
		return err
	}
	answering, stop := context.WithCancel(ctx)
	var answerer sync.WaitGroup
	answerer.Go(func() {
		for wait.For(answering, min(r.Lease, r.Deadline/3)) == nil {
			_ = r.inTurn(answering, r.refresh) // which reports its error
		}
	})
	defer answerer.Wait()
	defer stop()
	return work()
}

func (r *Roster) endRetirement(ctx context.Context, id string) {
	r.mu.Lock()
	r.retirements = slices.DeleteFunc(slices.Clone(r.retirements), func(other retirement) bool { return other.ID == id })
	if len(r.retirements) == 0 {
		r.retirements = nil // as it is read back
	}
	r.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), r.Lease)
	defer cancel()
	_ = r.inTurn(ctx, r.refresh) // or the next refresh ends it, or a roll call
}

// AwaitRetirements returns once this node may consume the queues, in which it has its roles already.
// A broker that is full must be drained, so if the box fails it goes by the last reading.
func (r *Roster) AwaitRetirements(ctx context.Context, queues []Queue) error {
	if v := r.Latest(); v.self == nil || v.self.Node != r.Node() || time.Since(v.answered) >= r.Deadline {
		r.tryFor(ctx, r.Deadline/3, r.rejoin)
	}
	for slices.ContainsFunc(queues, r.isRetiring) {
		err := r.inTurn(ctx, r.rejoin)
		if err == nil && slices.ContainsFunc(queues, r.isRetiring) {
			err = wait.For(ctx, r.Lease)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// rejoin is a refresh that writes no record, since the node's queues may yet be refused.
func (r *Roster) rejoin(ctx context.Context) error {
	if err := r.read(ctx); err != nil {
		return err
	}
	wrote, err := r.writeMember(ctx, r.Roles())
	if wrote {
		err = errors.Join(err, r.read(ctx))
	}
	return err
}

// tryFor is inTurn for work that its caller can go on without. After a failure, it tries nothing for a deadline.
func (r *Roster) tryFor(parent context.Context, limit time.Duration, work func(context.Context) error) {
	ctx, cancel := context.WithTimeout(parent, limit)
	defer cancel()
	if at := r.gaveUpAt.Load(); at != nil && time.Since(*at) < r.Deadline {
		return
	}
	if r.inTurn(ctx, work) != nil && parent.Err() == nil {
		r.gaveUpAt.Store(new(time.Now()))
	}
}

// IsBeingDeleted reports whether a retirement is emptying q, in order to delete it. That takes more than
// a deadline, so a message that is sent after a false result is in time to be found.
func (r *Roster) IsBeingDeleted(ctx context.Context, q Queue) bool {
	now := time.Now()
	isEmptied := func() bool { return r.isRetiring(q) && len(r.Latest().Taken(q)) == 0 }
	if now.Sub(r.Latest().began) >= r.Deadline || isEmptied() { // which may be over
		r.tryFor(ctx, r.Lease, func(ctx context.Context) error {
			if r.Latest().began.After(now) {
				return nil
			}
			return r.read(ctx)
		})
	}
	return isEmptied()
}

// HasRetirements reports whether any is under way.
func (r *Roster) HasRetirements() bool { return r.anyRetirement(func(retirement) bool { return true }) }

func (r *Roster) isRetiring(q Queue) bool {
	return r.anyRetirement(func(one retirement) bool { return slices.Contains(one.Queues, q) })
}

func (r *Roster) anyRetirement(match func(retirement) bool) bool {
	r.mu.Lock()
	own := r.retirements
	r.mu.Unlock()
	return slices.ContainsFunc(own, match) || slices.ContainsFunc(r.Latest().retirements, match)
}

func (v *View) othersRetirements() (ids []string) {
	for _, one := range v.retirements {
		ids = append(ids, one.ID)
	}
	slices.Sort(ids)
	return ids
}

// Wanted returns what some build takes from q, or a running node is about to.
func (v *View) Wanted(q Queue) []Claim {
	claims := v.Taken(q)
	add := func(m *member) {
		if part := m.partIn(q); part != nil {
			claims = append(claims, part.Takes...)
		}
	}
	if v.self != nil {
		add(v.self)
	}
	for _, m := range v.others {
		add(m)
	}
	return claims
}

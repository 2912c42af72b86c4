package broker

import (
	"context"
	"errors"
	"time"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport"
)

var errNotOwner = errors.New("this node no longer owns the keys of its Entities")

// tenure is one stay of some keys on this node: a lease, which it renews until its entities have stopped.
type tenure struct {
	lease    *transport.Lease
	term     *transport.Term
	entities transport.Consumer
	ctx      context.Context // ends when the lease is given up
	cancel   context.CancelFunc
	renewal  context.Context // ends when the lease is free, or has lapsed
	finish   context.CancelFunc
}

// assurance is what a broker has said, less a margin for clocks that run at different rates.
type assurance struct {
	Assurance
	until time.Time
}

func assure(ctx context.Context, from Exclusive) (assurance, error) {
	asked := time.Now()
	a, err := from.Assure(ctx)
	return assurance{a, asked.Add(a.Lasts - a.Lasts/10)}, err
}

// newTenure returns one that lasts until the assurance runs out, unless its renew is running.
func newTenure(entities transport.Consumer, epoch uint64, a assurance) *tenure {
	t := &tenure{term: transport.NewTerm(a.until), entities: entities}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	t.renewal, t.finish = context.WithCancel(context.Background())
	t.lease = transport.NewLease(epoch, t.term, t.finish)
	return t
}

// renew returns once the lease is free or has lapsed. It lapses when ctx ends.
func (t *tenure) renew(ctx context.Context, from Exclusive, a assurance) {
	defer t.lapse()
	defer context.AfterFunc(ctx, t.lapse)()
	timer := time.AfterFunc(time.Until(a.until), t.lapse)
	defer timer.Stop()
	for pause := a.Lasts / 4; wait.For(t.renewal, pause) == nil; {
		try, cancel := context.WithTimeout(t.renewal, a.Lasts/2)
		next, err := assure(try, from)
		cancel()
		switch {
		case err != nil || !next.until.After(a.until):
			pause = a.Lasts / 20
		case t.term.Renew(next.until):
			a, pause = next, next.Lasts/4
			timer.Reset(time.Until(a.until))
		default:
			return
		}
	}
}

// giveUp lets no more messages start, and begins to stop the entities.
func (t *tenure) giveUp() {
	t.cancel()
	t.lease.GiveUp()
	t.entities.Rebalance()
}

// lapse is giveUp for keys that another node may have already.
func (t *tenure) lapse() {
	if !t.lease.IsFree() {
		t.term.End()
		t.giveUp()
	}
	t.finish()
}

// Lease implements transport.LeasedReceipt.
func (r *receipt) Lease(string) *transport.Lease {
	if t := r.hold.tenure; t != nil {
		return t.lease
	}
	return nil
}

package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/mailroom/mailroom/internal/wait"
)

// candidacy is one consumer of a seat.
type candidacy struct {
	*seat
	id       string
	consumer Session
	ctx      context.Context // ends when it has failed
	fail     context.CancelCauseFunc

	hasGivenWay bool
	highest     ballot
	kept        atomic.Pointer[[]any] // the token of highest
	term        atomic.Int64          // for its ballots, since the next owner may have other settings
}

func (s *seat) stand(ctx context.Context) (_ *candidacy, err error) {
	b, c := s.broker, &candidacy{seat: s, id: uuid.NewString()}
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	if !b.manual {
		if err := b.driver.Declare(ctx, s.queue); err != nil {
			return nil, err
		}
	}
	if err := c.send(ctx, ballot{}); err != nil {
		return nil, err
	}
	c.kept.Store(new([]any))
	c.ctx, c.fail = context.WithCancelCause(b.ctx)
	lose := func(func(any) bool) { c.fail(errNotOwner) }
	c.consumer, err = b.driver.Consume(ctx, s.queue, Consumption{
		Node: b.host.Load().Node, Prefetch: seatPrefetch, MaxHeld: 2 * seatPrefetch, Deadline: b.deadline, Lose: lose, Cede: lose,
	})
	if err != nil {
		c.fail(err)
		return nil, err
	}
	return c, nil
}

func (c *candidacy) send(ctx context.Context, v ballot) error {
	body := fmt.Appendf(nil, ballotFormat, v.epoch, c.id, v.isVacated, c.term.Load(), strings.Join(c.commands(), "\n"))
	return c.broker.driver.Send(ctx, Outgoing{Record: Record{ContentType: "text/plain", Body: body}, To: c.queue, ID: uuid.NewString(), Key: seatQueue})
}

// run returns nil if it has had the seat, and given it up by its own choice.
func (c *candidacy) run() error {
	defer c.close()
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer c.fail(nil)
	tasks.Go(c.keep)
	t, err := c.win(&tasks)
	if err != nil {
		return cmp.Or(context.Cause(c.ctx), err)
	}
	tasks.Go(func() { c.fail(c.preside(t)) })
	<-t.renewal.Done()
	if t.lease.IsFree() {
		c.vacated = t.lease.Epoch()
		ctx, cancel := context.WithTimeout(c.ctx, closeLimit)
		defer cancel()
		_ = c.send(ctx, ballot{epoch: c.vacated, isVacated: true}) // or the next owner waits out the term
	}
	return context.Cause(c.ctx)
}

// preside reads the ballots of the nodes that stand by, until the candidacy ends.
func (c *candidacy) preside(t *tenure) (err error) {
	for count := 0; err == nil && c.ctx.Err() == nil; {
		err = c.receive(c.ctx, func(v ballot) {
			if count++; v.by != c.id && v.epoch == 0 && c.shouldGiveWay(strings.Split(v.takes, "\n")) {
				c.hasGivenWay = true
				t.giveUp()
			}
		})
		if err == nil && count >= recastAfter {
			count, err = 0, c.send(c.ctx, ballot{epoch: t.lease.Epoch()})
		}
	}
	return err
}

func (c *candidacy) failOn(err error) {
	if err != nil {
		c.fail(err)
	}
}

// win returns once this node owns the keys.
func (c *candidacy) win(tasks *sync.WaitGroup) (*tenure, error) {
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	defer context.AfterFunc(c.standing, cancel)()
	exclusive, ok := c.consumer.(Exclusive)
	if !ok {
		return nil, errors.New("the driver has Entities, but its Session is not a broker.Exclusive")
	}
	last, err := c.outbid(ctx)
	if err != nil {
		return nil, err
	}
	a, err := assure(ctx, exclusive)
	if err == nil && a.EndsWithConnection && last.epoch > 0 && !last.isVacated && last.epoch != c.vacated {
		if err = wait.For(ctx, max(a.Lasts, last.term)); err == nil { // the last owner may not know yet
			a, err = assure(ctx, exclusive)
		}
	}
	if err == nil && a.EndsWithConnection {
		c.term.Store(int64(a.Lasts))
		err = c.send(ctx, ballot{epoch: c.highest.epoch})
	}
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.standing.Err(); err != nil {
		return nil, err
	}
	t := newTenure(c.listener.consumer, c.highest.epoch, a)
	tasks.Go(func() { t.renew(c.ctx, exclusive, a) })
	close(c.changed)
	c.tenure, c.changed = t, make(chan struct{})
	return t, nil
}

// outbid returns once the highest ballot is this candidacy's, with the highest of the others.
func (c *candidacy) outbid(ctx context.Context) (last ballot, err error) {
	for bid := uint64(0); err == nil && (bid == 0 || c.highest.by != c.id); {
		if len(*c.kept.Load()) > 0 && c.highest.epoch >= bid {
			bid = max(c.highest.epoch+1, uint64(time.Now().UnixMicro())) // the clock is for a broker that has lost the seat
			err = c.send(ctx, ballot{epoch: bid})
		}
		if err == nil {
			err = c.receive(ctx, func(v ballot) {
				if v.by != c.id && v.outranks(last) {
					last = v
					c.term.Store(int64(v.term))
				}
			})
		}
	}
	return last, err
}

func (v ballot) outranks(other ballot) bool {
	return v.epoch > other.epoch || v.epoch == other.epoch && (v.isVacated || v.by == other.by && !other.isVacated)
}

// receive takes some ballots, and acknowledges all but the highest.
func (c *candidacy) receive(ctx context.Context, watch func(ballot)) error {
	deliveries, err := c.consumer.Receive(ctx, seatPrefetch)
	var spent []any
	for _, d := range deliveries {
		var v ballot
		if _, err := fmt.Sscanf(string(d.Body), ballotFormat, &v.epoch, &v.by, &v.isVacated, &v.term, &v.takes); err != nil {
			v = ballot{}
		}
		watch(v)
		if len(*c.kept.Load()) == 0 || v.outranks(c.highest) {
			c.highest, spent = v, append(spent, *c.kept.Swap(&[]any{d.Token})...)
		} else {
			spent = append(spent, d.Token)
		}
	}
	if err != nil || len(spent) == 0 {
		return err
	}
	return c.consumer.Ack(ctx, spent)
}

func (c *candidacy) keep() {
	for deadline := c.broker.deadline; wait.For(c.ctx, keepInterval(deadline)) == nil; {
		ctx, cancel := context.WithTimeout(c.ctx, deadline)
		c.failOn(c.consumer.Keep(ctx, *c.kept.Load()))
		if len(*c.kept.Load()) == 0 && c.standing.Err() == nil {
			_ = c.send(ctx, ballot{}) // or the next will do
		}
		cancel()
	}
}

func (c *candidacy) close() {
	c.fail(nil)
	ctx, cancel := context.WithTimeout(c.broker.last, closeLimit)
	defer cancel()
	_ = c.consumer.Close(ctx, *c.kept.Load()) // or the seat passes on after the deadline
}

//go:build unix

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mailroom/mailroom/cluster"
)

const (
	drainLimit = time.Minute     // for the backlog, once the traffic has stopped
	overtime   = 5 * time.Minute // for all that is not traffic
)

// soak is one run.
type soak struct {
	seed    uint64
	length  time.Duration
	plan    []step
	swallow []note
	dir     string
	out     io.Writer
}

// run leaves the histories in dir. An error means that it could not finish them.
func (k soak) run(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, k.length+overtime)
	defer cancel()
	var srv servers
	defer srv.close()
	if err := srv.start(ctx, k.dir); err != nil {
		return err
	}
	f := new(fleet)
	if f.history, err = openHistory(k.dir, "soak"); err != nil {
		return err
	}
	defer f.history.file.Close()
	defer f.close()
	if err := k.launch(ctx, f, &srv); err != nil {
		return err
	}
	if err := k.torment(ctx, cancel, f); err != nil {
		return err
	}
	if err := drain(ctx, f, &srv); err != nil {
		return err
	}
	var stops errgroup.Group
	for _, s := range f.slots {
		stops.Go(s.stop)
	}
	if err := stops.Wait(); err != nil {
		return err
	}
	if err := srv.auditWallets(ctx, k.dir, f.history); err != nil {
		return err
	}
	return srv.collect(ctx, f.history)
}

func (k soak) launch(ctx context.Context, f *fleet, srv *servers) error {
	var addrs []string
	for range workers {
		addr, err := freeAddr(addrs)
		if err != nil {
			return err
		}
		addrs = append(addrs, addr)
	}
	secret, gap := cluster.NewSecret(), 3*time.Second
	if k.length < 2*time.Minute {
		gap = time.Second // or it would have too little traffic to prove anything
	}
	for i, addr := range addrs {
		store, err := newProxy(srv.database.Host)
		if err != nil {
			return err
		}
		broker, err := newProxy(srv.nats.Addr().String())
		if err != nil {
			store.close()
			return err
		}
		database := *srv.database
		database.Host = store.addr()
		s := &slot{node: nodeName(i), store: store, broker: broker, settings: settings{
			Dir: k.dir, Bind: addr, Seeds: addrs, Secret: secret, Store: database.String(), Broker: "nats://" + broker.addr(),
			Seed: k.seed<<32 + uint64(i), Gap: gap, Swallow: k.swallow, Counters: srv.database.String(),
		}}
		f.slots = append(f.slots, s)
		if err := s.start(ctx); err != nil {
			return err
		}
	}
	return nil
}

// torment follows the plan, and calls abort if a step fails.
func (k soak) torment(ctx context.Context, abort func(), f *fleet) error {
	began := time.Now()
	failures := make([]error, len(k.plan))
	var steps sync.WaitGroup
	var printing sync.Mutex
	for i, st := range k.plan {
		steps.Go(func() {
			if !sleep(ctx, st.at) {
				return
			}
			printing.Lock()
			fmt.Fprintf(k.out, "%8v  %s: %s for %v\n", st.at.Round(time.Second), nodeName(st.victim), st.kind, st.length.Round(100*time.Millisecond))
			printing.Unlock()
			if err := f.inflict(ctx, st); err != nil && ctx.Err() == nil {
				failures[i] = err
				abort()
			}
		})
	}
	sleep(ctx, k.length)
	steps.Wait()
	f.history.add(event{What: ran, Since: began})
	return cmp.Or(errors.Join(failures...), ctx.Err())
}

// drain stops the traffic, and waits for what it has left.
func drain(ctx context.Context, f *fleet, srv *servers) error {
	for _, s := range f.slots {
		s.tell(func(o *order) { o.Quiet = true })
	}
	return awaitBacklog(ctx, srv, f.history)
}

// awaitBacklog waits until the servers have had no backlog for a second.
func awaitBacklog(ctx context.Context, srv *servers, h *history) error {
	const pause = 200 * time.Millisecond
	for began, empty := time.Now(), time.Duration(0); empty < time.Second && sleep(ctx, pause); {
		switch n, err := srv.backlog(ctx); {
		case err != nil:
			return err
		case n == 0:
			empty += pause
		case time.Since(began) > drainLimit:
			h.add(event{What: broken, Text: fmt.Sprintf("%d messages were still in the store or broker %v after the traffic", n, drainLimit)})
			return nil
		default:
			empty = 0
		}
	}
	return ctx.Err()
}

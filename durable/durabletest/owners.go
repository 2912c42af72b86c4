package durabletest

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/mailbox"
)

// ownerCases has nodes that come and go while each key gets messages of two types.
func ownerCases() []testCase {
	return []testCase{
		{"KeysSpreadAndKeepTheirOrderAcrossTypes", keysSpread},
		{"EntitiesSpreadAndKeepTheirOrderAcrossTypes", entitiesSpread},
	}
}

// posting is the Nth message of a key: a credit or a debit.
type (
	posting interface{ place() job }
	credit  job
	debit   job
)

func (c credit) place() job { return job(c) }
func (d debit) place() job  { return job(d) }

func postingKey[P posting](p P) string { return p.place().Key }

// ledger checks what all the nodes do with the postings.
type ledger struct {
	w        *world
	mu       sync.Mutex
	accounts map[string]*account
}

type account struct {
	next      int
	isRunning bool
	last      *node    // which ran its latest posting
	entity    *cashier // the latest, which may have stopped
}

const ledgerKeys = 32

// note changes a key's account, with the lock held.
func (l *ledger) note(key string, change func(*account)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.accounts[key] == nil {
		l.accounts[key] = new(account)
	}
	change(l.accounts[key])
}

func (l *ledger) post(n *node, j job) {
	l.note(j.Key, func(a *account) {
		if a.isRunning || j.N != a.next {
			l.w.Errorf("key %s got %d when %d was next; another was running: %t", j.Key, j.N, a.next, a.isRunning)
		}
		a.next, a.isRunning, a.last = j.N+1, true, n
	})
	time.Sleep(time.Millisecond) // so that shards move while postings run
	l.note(j.Key, func(a *account) { a.isRunning = false })
}

// survey returns the nodes that ran the keys' latest postings, and the fewest postings that a key has had.
func (l *ledger) survey() (nodes map[*node]bool, fewest int) {
	nodes = map[*node]bool{}
	for key := range ledgerKeys {
		l.note(strconv.Itoa(key), func(a *account) {
			if nodes[a.last] = true; key == 0 || a.next < fewest {
				fewest = a.next
			}
		})
	}
	return nodes, fewest
}

func (w *world) postingNode() *node {
	n := w.start()
	check.OK(w.T, errors.Join(
		actors.Register[credit](n.System, "credit", actors.Via(n.store), actors.Key(postingKey[credit])),
		actors.Register[debit](n.System, "debit", actors.Via(n.store), actors.Key(postingKey[debit])),
	))
	return n
}

// joinAndStop keeps a backlog for every key while nodes join and stop. After each change, every node must get keys.
func (w *world) joinAndStop(consume func(*ledger, *node), send func(*node, posting) error) {
	const backlog = 4
	l, sender, sent := &ledger{w: w, accounts: map[string]*account{}}, w.postingNode(), 0
	var nodes []*node
	topUp := func() {
		for _, fewest := l.survey(); sent < fewest+backlog; sent++ {
			var wg sync.WaitGroup
			for key := range ledgerKeys {
				var p posting = credit{sent, strconv.Itoa(key)}
				if (sent+key)%3 == 0 {
					p = debit(p.place())
				}
				wg.Go(func() {
					err := send(sender, p)
					for tries := 0; tries < 10 && errors.Is(err, durable.ErrUnavailable) && !errors.Is(err, actors.ErrOutcomeUnknown); tries++ {
						err = send(sender, p) // the other nodes can keep a file busy
					}
					if err != nil {
						w.Error(err)
					}
				})
			}
			wg.Wait()
		}
	}
	for _, joins := range []bool{true, true, true, false, true, false, false} {
		if joins {
			nodes = append(nodes, w.postingNode())
			consume(l, nodes[len(nodes)-1])
		} else {
			check.OK(w.T, nodes[0].stop(time.Minute))
			nodes = nodes[1:]
		}
		w.await("every node to have keys", func() bool {
			topUp()
			latest, _ := l.survey()
			for _, n := range nodes {
				if !latest[n] {
					return w.Failed()
				}
			}
			return len(latest) == len(nodes) || w.Failed()
		})
		topUp()
	}
	w.awaitNoRows(sender)
	_, fewest := l.survey()
	check.Equal(w.T, fewest, sent)
}

func keysSpread(w *world) {
	w.joinAndStop(func(l *ledger, n *node) {
		check.Must(actors.Subscribe(n.System, "ledger", func(_ context.Context, p posting) error {
			l.post(n, p.place())
			return nil
		}, actors.WithMailbox(mailbox.Concurrent(4))))
	}, func(n *node, p posting) error { return actors.Publish(w.Context(), n.System, p) })
}

// cashier is the entity of a key.
type cashier struct {
	ledger     *ledger
	node       *node
	key        string
	epoch      uint64
	hasStopped bool // under the ledger's lock
}

func (c *cashier) Receive(_ context.Context, p posting) error {
	c.ledger.post(c.node, p.place())
	return nil
}

func (c *cashier) OnStop(context.Context) error {
	time.Sleep(time.Millisecond) // as if it saved its state
	c.ledger.note(c.key, func(*account) { c.hasStopped = true })
	return nil
}

func entitiesSpread(w *world) {
	w.joinAndStop(func(l *ledger, n *node) {
		check.Must(actors.Entities(n.System, "cashiers", postingKey[posting], func(ctx context.Context, key string) (*cashier, error) {
			c := &cashier{ledger: l, node: n, key: key, epoch: actors.Self(ctx).Epoch()}
			l.note(key, func(a *account) {
				switch before := a.entity; {
				case before == nil:
				case !before.hasStopped:
					w.Errorf("key %s has two entities", key)
				case before.node != n && c.epoch <= before.epoch:
					w.Errorf("key %s moved from the epoch %d to %d", key, before.epoch, c.epoch)
				}
				a.entity = c
			})
			return c, nil
		}))
	}, func(n *node, p posting) error { return actors.Send(w.Context(), n.System, p) })
}

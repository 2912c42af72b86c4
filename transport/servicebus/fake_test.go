//go:build unix

package servicebus

import (
	"cmp"
	"context"
	"math"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"
)

// service is a fake namespace. It keeps to the documented rules, and where those
// leave a choice it takes the one that is harder on the driver.
type service struct {
	mu      sync.Mutex
	tier    string
	down    bool
	epoch   int           // connections of an earlier one are dead
	skew    time.Duration // of its clock
	serial  int64
	clients int // that are open
	topics  map[string]*topic
	stores  map[entity]*store
}

type topic struct {
	admin.TopicProperties
	seen map[string]bool // the IDs, if it detects duplicates
}

// store is a queue or a subscription.
type store struct {
	admin.SubscriptionProperties
	entries     []*entry
	dead        []*entry // all that have gone to deadQueue
	deadQueue   *store
	partitioned *bool
	sessions    map[string]*fakeReceiver
	links       []*fakeReceiver
	used        time.Time
	changed     chan struct{}
}

type entry struct {
	azservicebus.Message
	session  string // in lower case
	number   int64
	enqueued time.Time
	due      time.Time // while it is scheduled
	gone     time.Time // from when it is not listed, once it is cancelled
	failures uint32

	holder *fakeReceiver
	token  [16]byte
	until  time.Time // of its own lock, or of its way back after a release
}

// never is how the service spells a duration that has not been set.
const never = "P10675199DT2H48M5.4775807S"

func newService() *service {
	return &service{tier: "Standard", topics: map[string]*topic{}, stores: map[entity]*store{}}
}

func (s *service) now() time.Time { return time.Now().Add(s.skew) }

func (s *service) next() int64 { s.serial++; return s.serial }

// do changes or reads the service.
func (s *service) do(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
	for _, st := range s.stores {
		st.wake()
	}
}

// kill drops every connection and lock.
func (s *service) kill() {
	s.do(func() {
		s.down = true
		s.epoch++
		for _, st := range s.stores {
			st.links = nil
			clear(st.sessions)
			for _, e := range st.entries {
				e.holder, e.until = nil, time.Time{}
			}
		}
	})
}

func (s *service) resume() { s.do(func() { s.down = false }) }

func (st *store) wake() {
	close(st.changed)
	st.changed = make(chan struct{})
}

func durationOf(text *string, otherwise time.Duration) time.Duration {
	if text == nil {
		return otherwise
	}
	d, err := time.ParseDuration(strings.ToLower(strings.TrimPrefix(*text, "PT")))
	if err != nil { // days, which no test waits for
		return otherwise
	}
	return d
}

func (st *store) lock() time.Duration { return durationOf(st.LockDuration, 0) }

func fold(e entity) entity { return entity{strings.ToLower(e.name), strings.ToLower(e.subscription)} }

// find returns a store as it is by now, or nil.
func (s *service) find(e entity) *store {
	st := s.stores[fold(e)]
	if st == nil || s.now().Sub(st.used) > durationOf(st.AutoDeleteOnIdle, math.MaxInt64) {
		delete(s.stores, fold(e))
		return nil
	}
	st.advance(s.now(), s.next)
	st.deadQueue.advance(s.now(), s.next)
	return st
}

func (st *store) advance(now time.Time, next func() int64) {
	for id, r := range st.sessions {
		if now.After(r.until) {
			delete(st.sessions, id)
		}
	}
	expired := map[string]bool{}
	for _, e := range slices.Clone(st.entries) {
		switch {
		case !e.gone.IsZero():
			if now.After(e.gone) {
				st.remove(e)
			}
		case !e.due.IsZero():
			if now.After(e.due) {
				st.remove(e)
				e.due, e.enqueued, e.number = time.Time{}, now, next()
				st.entries = append(st.entries, e)
			}
		case e.holder != nil:
			if *st.RequiresSession && st.sessions[e.session] != e.holder || !*st.RequiresSession && now.After(e.until) {
				st.fail(e)
			}
		case e.TimeToLive != nil && now.Sub(e.enqueued) > *e.TimeToLive:
			st.remove(e)
			expired[e.session] = *st.RequiresSession
		}
	}
	st.entries = slices.DeleteFunc(st.entries, func(e *entry) bool { return expired[e.session] }) // a session expires as a whole
}

func (st *store) deadLetter(e *entry) {
	st.dead = append(st.dead, e)
	st.deadQueue.entries = append(st.deadQueue.entries, e)
	st.deadQueue.wake()
}

func (st *store) remove(e *entry) {
	st.entries = slices.DeleteFunc(st.entries, func(other *entry) bool { return other == e })
}

// fail counts a delivery that has ended with no completion.
func (st *store) fail(e *entry) {
	e.holder, e.until = nil, time.Time{}
	if e.failures++; int64(e.failures) >= int64(*st.MaxDeliveryCount) {
		st.remove(e)
		st.deadLetter(e)
	}
	st.wake()
}

// process is one user of the service, and its fake admin client.
type process struct {
	*service
	cut      bool
	noManage bool
	busyFor  string // the call that is refused as server-busy
	refused  int
	peeked   int // messages
}

func status(code int) error { return &azcore.ResponseError{StatusCode: code} }

func manage[T any](ctx context.Context, p *process, f func() (T, error)) (none T, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case ctx.Err() != nil:
		return none, ctx.Err()
	case p.down || p.cut:
		return none, status(http.StatusServiceUnavailable)
	case p.noManage:
		return none, status(http.StatusUnauthorized)
	}
	return f()
}

var legalName = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$`)

// checkNew refuses a name that is illegal or taken. Topics and queues share theirs.
func (s *service) checkNew(e entity) error {
	switch {
	case !legalName.MatchString(e.name) || len(e.name) > 260 || !e.isQueue() && (!legalName.MatchString(e.subscription) || len(e.subscription) > 50):
		return status(http.StatusBadRequest)
	case s.find(e) != nil || e.isQueue() && s.topics[fold(e).name] != nil:
		return status(http.StatusConflict)
	case !e.isQueue() && s.topics[fold(e).name] == nil:
		return status(http.StatusNotFound)
	}
	return nil
}

func (s *service) create(e entity, p admin.SubscriptionProperties) error {
	if p.LockDuration == nil {
		p.LockDuration = new("PT1M")
	}
	if p.MaxDeliveryCount == nil {
		p.MaxDeliveryCount = new(int32(10))
	}
	p.DefaultMessageTimeToLive = cmp.Or(p.DefaultMessageTimeToLive, new(never))
	p.RequiresSession = new(valueOf(p.RequiresSession))
	st := &store{SubscriptionProperties: p, sessions: map[string]*fakeReceiver{}, used: s.now(), changed: make(chan struct{})}
	st.deadQueue = &store{changed: make(chan struct{})}
	st.deadQueue.LockDuration, st.deadQueue.RequiresSession, st.deadQueue.MaxDeliveryCount = p.LockDuration, new(false), new(anyDeliveries)
	if err := s.checkNew(e); err != nil {
		return err
	} else if st.lock() < 5*time.Second || st.lock() > 5*time.Minute || durationOf(p.AutoDeleteOnIdle, time.Hour) < 5*time.Minute || *p.MaxDeliveryCount < 1 {
		return status(http.StatusBadRequest)
	}
	s.stores[fold(e)] = st
	return nil
}

func (s *service) delete(e entity) error {
	if s.find(e) == nil {
		return status(http.StatusNotFound)
	}
	delete(s.stores, fold(e))
	return nil
}

func (p *process) GetNamespaceProperties(ctx context.Context, _ *admin.GetNamespacePropertiesOptions) (admin.GetNamespacePropertiesResponse, error) {
	return manage(ctx, p, func() (r admin.GetNamespacePropertiesResponse, _ error) { r.SKU = p.tier; return r, nil })
}

func (p *process) serviceTime(context.Context) (time.Time, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.down || p.cut {
		return time.Time{}, status(http.StatusServiceUnavailable)
	}
	return p.now().Truncate(time.Second), nil
}

func (p *process) GetTopic(ctx context.Context, name string, _ *admin.GetTopicOptions) (*admin.GetTopicResponse, error) {
	return manage(ctx, p, func() (r *admin.GetTopicResponse, _ error) {
		if t := p.topics[strings.ToLower(name)]; t != nil {
			r = &admin.GetTopicResponse{TopicName: name, TopicProperties: t.TopicProperties}
		}
		return r, nil
	})
}

func (p *process) CreateTopic(ctx context.Context, name string, o *admin.CreateTopicOptions) (admin.CreateTopicResponse, error) {
	return manage(ctx, p, func() (r admin.CreateTopicResponse, err error) {
		if err := p.checkNew(entity{name: name}); err != nil {
			return r, err
		}
		t := &topic{TopicProperties: valueOf(valueOf(o).Properties)}
		if valueOf(valueOf(valueOf(o).Properties).RequiresDuplicateDetection) {
			t.seen = map[string]bool{}
		}
		p.topics[strings.ToLower(name)] = t
		return r, nil
	})
}

func (p *process) GetQueue(ctx context.Context, name string, _ *admin.GetQueueOptions) (*admin.GetQueueResponse, error) {
	return manage(ctx, p, func() (r *admin.GetQueueResponse, _ error) {
		if st := p.find(entity{name: name}); st != nil {
			r = new(admin.GetQueueResponse)
			r.RequiresSession, r.MaxDeliveryCount, r.LockDuration = st.RequiresSession, st.MaxDeliveryCount, st.LockDuration
			r.DefaultMessageTimeToLive, r.AutoDeleteOnIdle, r.EnablePartitioning = st.DefaultMessageTimeToLive, st.AutoDeleteOnIdle, st.partitioned
		}
		return r, nil
	})
}

func (p *process) CreateQueue(ctx context.Context, name string, o *admin.CreateQueueOptions) (admin.CreateQueueResponse, error) {
	return manage(ctx, p, func() (r admin.CreateQueueResponse, _ error) {
		q := valueOf(valueOf(o).Properties)
		return r, p.create(entity{name: name}, admin.SubscriptionProperties{
			RequiresSession: q.RequiresSession, MaxDeliveryCount: q.MaxDeliveryCount, LockDuration: q.LockDuration, AutoDeleteOnIdle: q.AutoDeleteOnIdle,
		})
	})
}

func (p *process) DeleteQueue(ctx context.Context, name string, _ *admin.DeleteQueueOptions) (admin.DeleteQueueResponse, error) {
	return manage(ctx, p, func() (r admin.DeleteQueueResponse, _ error) { return r, p.delete(entity{name: name}) })
}

func (p *process) GetSubscription(ctx context.Context, topic, name string, _ *admin.GetSubscriptionOptions) (*admin.GetSubscriptionResponse, error) {
	return manage(ctx, p, func() (r *admin.GetSubscriptionResponse, _ error) {
		if st := p.find(entity{topic, name}); st != nil {
			r = &admin.GetSubscriptionResponse{SubscriptionProperties: st.SubscriptionProperties}
		}
		return r, nil
	})
}

func (p *process) CreateSubscription(ctx context.Context, topic, name string, o *admin.CreateSubscriptionOptions) (admin.CreateSubscriptionResponse, error) {
	return manage(ctx, p, func() (r admin.CreateSubscriptionResponse, _ error) {
		return r, p.create(entity{topic, name}, valueOf(valueOf(o).Properties))
	})
}

func (p *process) DeleteSubscription(ctx context.Context, topic, name string, _ *admin.DeleteSubscriptionOptions) (admin.DeleteSubscriptionResponse, error) {
	return manage(ctx, p, func() (r admin.DeleteSubscriptionResponse, _ error) { return r, p.delete(entity{topic, name}) })
}

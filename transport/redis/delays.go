package redis

import (
	"context"
	"maps"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

// maxWatched limits the topics of a mover. Beyond it, only their consumers move their entries.
const maxWatched = 10_000

// mover moves delayed entries into their streams when they are due. A consumer does that
// as it fetches, but a topic may have only other programs' consumers, or none.
type mover struct {
	client goredis.UniversalClient
	ctx    context.Context
	cancel context.CancelFunc
	task   sync.WaitGroup

	mu      sync.Mutex
	due     map[string]time.Time // when to look at each topic that has delayed entries
	running bool
}

func newMover(client goredis.UniversalClient) *mover {
	m := &mover{client: client, due: map[string]time.Time{}}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	return m
}

// watch says that a topic has an entry that is due after a delay.
func (m *mover) watch(topic string, delay time.Duration) {
	at := time.Now().Add(delay)
	m.mu.Lock()
	defer m.mu.Unlock()
	earlier, watched := m.due[topic]
	if watched && earlier.Before(at) || !watched && len(m.due) >= maxWatched || m.ctx.Err() != nil {
		return
	}
	m.due[topic] = at
	if !m.running {
		m.running = true
		m.task.Go(m.run)
	}
}

func (m *mover) run() {
	for wait.For(m.ctx, look) == nil {
		topics, watching := m.takeDue()
		if !watching {
			return
		}
		for _, topic := range topics {
			m.move(topic)
		}
	}
}

// takeDue removes and returns the topics that are due. With none watched, the goroutine must end.
func (m *mover) takeDue() (topics []string, watching bool) {
	now := time.Now()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.running = len(m.due) > 0
	maps.DeleteFunc(m.due, func(topic string, at time.Time) bool {
		if at.After(now) {
			return false
		}
		topics = append(topics, topic)
		return true
	})
	return topics, m.running
}

func (m *mover) move(topic string) {
	for {
		next, err := moveScript.Run(m.ctx, m.client, keysOf(broker.Queue{Topic: topic})).Int64()
		switch {
		case err != nil: // the topic's sends and consumers report what is wrong
			m.watch(topic, time.Second)
		case next > 0:
			m.watch(topic, time.Duration(next)*time.Millisecond)
		case next == 0:
			continue
		}
		return
	}
}

// stop lets no more work begin. A call that is under way ends when the client is closed.
func (m *mover) stop() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.cancel()
}

package durable

import (
	"context"
	"time"

	"github.com/mailroom/mailroom/transport"
)

// sideWriters is how many transactions may store sends while the keeper's is under way. Each takes a connection only meanwhile.
const sideWriters = 2

// farRound is how long the keeper's rounds must take for a send to be better off not waiting for the next.
const farRound = 2 * time.Millisecond

// startSideWriter begins one if that would be of use. It needs the lock.
func (k *keeper) startSideWriter() {
	if k.inRound && k.isFar && k.sideWriters < sideWriters && !k.isSideWriterStarting && len(k.writes) > 0 && k.writes[len(k.writes)-1].isSimple() {
		k.sideWriters++
		k.isSideWriterStarting = true
		k.store.tasks.Go(k.writeBeside)
	}
}

// isSimple reports whether a write is a send that needs nothing else of a round. One whose outcome is awaited is better off in one, which can also lease it.
func (w *write) isSimple() bool {
	return w.parcel != nil && !w.parcel.isForLater() && w.parcel.want() == transport.Nothing
}

// writeBeside stores sends until there are none.
func (k *keeper) writeBeside() {
	w := writer{store: k.store, needsNoMoment: true}
	ctx, cancel := context.WithTimeout(k.store.ctx, writeLimit)
	err := w.connect(ctx) // first, so that no send waits for the pool
	cancel()
	k.mu.Lock()
	k.isSideWriterStarting = false
	for err == nil {
		p := &plan{writes: k.takeWrites((*write).isSimple), own: map[string]appetite{}}
		if len(p.writes) == 0 {
			break
		}
		for s := range k.sources {
			s.noteAppetite(p.own, s.roomAfter(0))
		}
		k.mu.Unlock()
		var last *txn
		err = k.transact(&w, func(t *txn) {
			t.own = p.own
			t.findSubscribers(p.parcels(), nil)
			t.insertSends(p.parcels())
			last = t
		})
		if err == nil {
			p.news, p.isPutOff = last.news, last.hasGuessedWrong
		}
		tell(k.sortWrites(p, err), err)
		k.mu.Lock()
		k.noteNews(p.news, nil)
	}
	k.sideWriters--
	broadcast(&k.changed)
	k.mu.Unlock()
	w.release()
}

package cluster

import "time"

// A write costs as much as some dozens of messages, so the writer lets a long stream get ahead.
// It sleeps meanwhile: Go does not poll the network on a core where a goroutine only yields.
const (
	aStream     = 8                // messages in each frame
	gatherAfter = 1024             // messages in such frames
	gatherFor   = time.Millisecond // at most
)

// gathering decides when a session's bursts wait for more. The node's lock guards it.
type gathering struct {
	streak int // messages of the stream
	wanted int // bytes that would end the wait; 0 if there is none
	timer  *time.Timer
}

// tookAll is told of a frame that emptied the queue, and how many messages it has in bursts.
func (o *outbound) tookAll(messages int) {
	g := &o.gathering
	if messages < aStream {
		g.streak = 0
		return
	} else if g.streak = min(g.streak+messages, gatherAfter); g.streak < gatherAfter {
		return
	}
	if g.wanted = frameTarget; g.timer != nil {
		g.timer.Reset(gatherFor)
		return
	}
	g.timer = time.AfterFunc(gatherFor, func() {
		o.node.mu.Lock()
		defer o.node.mu.Unlock()
		if g.wanted > 0 {
			g.streak = 0
			o.stopGathering()
		}
	})
}

// gathered is told the size of each message that is put in a burst, and reports whether that ends a wait.
func (o *outbound) gathered(size int) bool {
	g := &o.gathering
	if g.wanted > size {
		g.wanted -= size
		return false
	}
	return o.stopGathering()
}

func (o *outbound) stopGathering() (stopped bool) {
	if stopped = o.gathering.wanted > 0; stopped {
		o.gathering.wanted = 0
		o.poke()
	}
	return stopped
}

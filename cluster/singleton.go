package cluster

import "github.com/mailroom/mailroom/transport"

// candidacy is the listener of a singleton, which takes no messages, and claims one shard as an Entities claims many.
type candidacy struct{ *listener }

func (c candidacy) Lease() *transport.Lease { return c.shards.SingleLease() }

func (c candidacy) Review() { c.node.wakeHandOver() }

// typesTaken returns the Types of its view of the shards.
func (l *listener) typesTaken() int {
	if l.candidate != nil && l.candidate.IsReady() {
		return 1
	}
	return len(l.instance.types)
}

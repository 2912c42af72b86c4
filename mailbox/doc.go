// Package mailbox decides when a message may start. Pass its behaviours to actors.WithMailbox.
//
// However they are listed, they apply in three steps: admit ([NoDuplicates],
// [Distinct], [Capacity]), hold ([Delay], [Debounce], retry waits), and release ([Priorities],
// [OrderedBy], [FairBy], the limits [Throughput] and [Concurrent], which can be
// by key or [Shared], and then any [Custom] limit).
// With none, a mailbox runs one message at a time in each sender's order, holds
// 10,000, and makes senders wait when it is full. A waiting message costs no goroutine.
//
// Key functions run on the sender's goroutine, and a panic in one fails that
// send. An empty key is no key: never a duplicate, and never ordered, limited or debounced. A bad
// setting is an error from the call that registers the actor.
//
// The rest of the package is the [Mailbox] itself, which package actors makes
// for each actor. A program has no need to call it. Its files follow a message:
//
//	admit.go    accepts it, drops it, or has its sender wait (senders.go)
//	queue.go    lines it up: in a line of chunks (order.go), behind its key (lanes.go), or until it is due
//	take.go     chooses what starts next, with the turns (turns.go) and limits (quotas.go) of its flow keys (flow.go)
//	worker.go   runs the handler
//	settle.go   asks the supervisor what follows
//	conclude.go counts the outcome, and tells whoever follows the message (ticket.go, wait.go)
package mailbox

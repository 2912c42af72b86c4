package transport

// Flow says what an endpoint's mailbox does with keys that promise no order. A transport that
// has [Features.Flows] keeps that promise across all that it holds, by each message's FlowKey.
type Flow struct {
	// HasKeys says that it limits, debounces or takes turns by key. One flow key must then not keep the others' messages from it.
	HasKeys bool
	// Debounces says that all the messages of one flow key must reach the same instance.
	Debounces bool
	// Capacity is how many messages it holds. One key can have only as many as it leaves free.
	Capacity int
}

// FlowReceipt is a Receipt that hears when its message waits for its key, and so leaves the mailbox free for others.
// The calls alternate, do not block, and are made with the mailbox's lock held. A Resume may follow the message's end.
type FlowReceipt interface {
	Receipt
	// HoldBack says that the message waits for the limit of a key or, if that is empty, to be debounced.
	HoldBack(key string)
	// Resume undoes HoldBack.
	Resume()
}

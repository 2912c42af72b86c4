package mailbox

// A goroutine starts with a small stack, which the runtime doubles by copying it, at a cost for each call that
// is on it. To tell a sink of an outcome takes a deep one, since a reply is encoded there. So a
// worker that will do that gets its stack while that is still shallow, in one step.

// deepStack is what it asks for.
const deepStack = 6 << 10

// growStack does nothing if the stack is large enough. The runtime makes room for its frame whatever the argument, which is false.
//
//go:noinline
func growStack(isUsed bool) byte {
	if !isUsed {
		return 0
	}
	var frame [deepStack]byte
	return firstOf(&frame)
}

//go:noinline
func firstOf(frame *[deepStack]byte) byte { return frame[0] }

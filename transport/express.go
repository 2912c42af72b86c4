package transport

// A transport may use these to spare the commonest messages a record each.

// Express is a Transport with a quicker way to send a [Plain] message.
type Express interface {
	// PutPlain accepts m for all destinations of its type, as a Subscription or
	// Handler, or else does nothing and reports false. It does not block, or keep m or its Body.
	PutPlain(kind Kind, m *Plain) bool
}

// Plain is a [Message] that has only these fields.
type Plain struct {
	Type        string
	ContentType string
	Body        []byte
	Origin      string
	Serial      uint64
	Sender      string
	Value       any
}

// Run is messages that differ only in their serials and bodies.
type Run struct {
	Sizes    []uint32
	Bodies   []byte // one after another; only lent
	Receipts RunReceipts
}

// RunReceipts answers for the messages of a Run, by their place in it. No method blocks or panics.
type RunReceipts interface {
	Serial(place int) uint64
	// Handled stands for a Settle with the zero Result.
	Handled(place int)
	// Receipt is for a message that may end in another way.
	Receipt(place int) InstantReceipt
}

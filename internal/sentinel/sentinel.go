// Package sentinel holds the sentinel errors that packages below actors also return.
// Package actors exports and describes them.
package sentinel

import (
	"errors"
	"fmt"
)

// The sentinels.
var (
	ErrStopped        = errors.New("mailroom: stopped")
	ErrMailboxFull    = errors.New("mailroom: mailbox full")
	ErrNoHandler      = errors.New("mailroom: no handler")
	ErrOutcomeUnknown = errors.New("mailroom: outcome unknown")
	ErrUnknownNode    = errors.New("mailroom: unknown node")
	ErrTooLarge       = errors.New("mailroom: message too large")
	ErrInvalid        = errors.New("mailroom: invalid")
	ErrNoReply        = errors.New("mailroom: no reply")
	ErrDeadlock       = errors.New("mailroom: deadlock")
	ErrNameTaken      = errors.New("mailroom: already taken")
	ErrRestartLimit   = errors.New("mailroom: too many restarts")
	ErrMissed         = errors.New("mailroom: missed messages")
	ErrWaiting        = errors.New("mailroom: messages are waiting for another build")
)

// Invalidf returns an error that matches ErrInvalid.
func Invalidf(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrInvalid, fmt.Errorf(format, args...))
}

// Unsupportedf returns an error that matches ErrInvalid and errors.ErrUnsupported.
func Unsupportedf(format string, args ...any) error {
	return Invalidf("%w: %w", errors.ErrUnsupported, fmt.Errorf(format, args...))
}

// Require returns nil if ok, and otherwise the error.
func Require(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

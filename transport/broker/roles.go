package broker

import "strings"

// ForHandler reports whether the queue is a handler's. Its consumers pass over all that a
// Broker sends to its topic with no To.Name, so a driver may keep such messages out of it.
func (q Queue) ForHandler() bool { return strings.HasPrefix(q.Name, handlerPrefix) }

// IsRoster reports whether a letter box is the roster, which is small enough for a driver to keep a copy of.
func IsRoster(box string) bool { return strings.HasSuffix(box, rosterSuffix) }

const rosterSuffix = ".roster"

// RosterBox returns the name of the roster, as the driver is given it.
func (b *Broker) RosterBox() string { return b.prefix + rosterSuffix }

// LetterBox returns the name of the box of dead letters, as the driver is given it.
func (b *Broker) LetterBox() string { return b.prefix + ".dead" }

// handles returns the wire name for which a handler's queue is named.
func (q Queue) handles() string { return strings.TrimPrefix(q.Name, handlerPrefix) }

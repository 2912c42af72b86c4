// Package permits counts, for each key of a limit, the starts of the last period or the messages that are running.
//
// A limit that several nodes share is split between them. Each posts a claim to some of its permits on a [Board], then reads
// the others' claims, and uses no more than those leave. Whichever posted last has seen all the rest, so together they never
// use more than the limit. Within its claim a node counts for itself, and so most messages wait for no other node.
package permits

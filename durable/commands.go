package durable

import (
	"slices"
	"strings"
)

// The store records each queue that has had a handler, and the Entities that last took it as a command, if any did. A build that lacks
// a command still reads that queue's rows into its lines. When one comes first, it leaves the row ready, with its key blocked behind it.

// commands is that record: the name of an Entities, by queue. It is empty for an ordinary handler.
type commands map[string]string

const selectCommands = `SELECT name, control FROM @controls WHERE name LIKE '` + handlerPrefix + `%'`

func (c commands) collect(scan scanner) {
	var queue string
	var entities []byte
	scan(&queue, &entities)
	c[queue] = string(entities)
}

// recordCommands notes those that a member takes. It needs the members' lock.
func (t *txn) recordCommands(m member, known commands) {
	for _, queue := range m.GetQueues() {
		before, isKnown := known[queue]
		if (!isKnown || before != m.GetEntities()) && !m.GetLeaving() && strings.HasPrefix(queue, handlerPrefix) {
			t.run(`INSERT INTO @controls (name, version, control) VALUES (?, 0, ?) ON CONFLICT (name) DO UPDATE SET control = excluded.control`, queue, []byte(m.GetEntities()))
		}
	}
}

// lackedBy returns, in order, the queues that other builds of a member's Entities have taken, and that it does not.
func (c commands) lackedBy(m member) (queues []string) {
	for queue, name := range c {
		if name != "" && name == m.GetEntities() && !slices.Contains(m.GetQueues(), queue) {
			queues = append(queues, queue)
		}
	}
	slices.Sort(queues)
	return queues
}

// leaveToAnotherBuild returns the outcome of a row of such a queue. It needs the keeper's lock.
func (h *hold) leaveToAnotherBuild() outcome {
	isFirst := true // only that may leave its line
	if c := h.cell; c != nil {
		c.isCut, isFirst = true, c.holds[0] == h
	}
	return outcome{hold: h, deferred: isFirst, attempts: h.attempts}
}

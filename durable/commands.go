package durable

import (
	"slices"
	"strings"
)

// Each command of an Entities has a queue of its own, and the store records which Entities last took it. A build that lacks
// a command still reads that queue's rows into its lines. When one comes first, it leaves the row ready, with its key blocked behind it.

// commands is that record: the name of an Entities, by queue.
type commands map[string]string

// readCommands returns them once it has run.
func (t *txn) readCommands() commands {
	found := commands{}
	t.ask(`SELECT name, control FROM @controls WHERE name LIKE '`+handlerPrefix+`%'`, nil, func(scan scanner) {
		var queue string
		var entities []byte
		scan(&queue, &entities)
		found[queue] = string(entities)
	})
	return found
}

// recordCommands notes those of an Entities, and forgets those that have become an ordinary handler's. It needs the members' lock.
func (t *txn) recordCommands(m member, known commands) {
	for _, queue := range m.GetQueues() {
		switch name := m.GetEntities(); {
		case m.GetLeaving() || known[queue] == name || !strings.HasPrefix(queue, handlerPrefix):
		case name == "":
			t.run(`DELETE FROM @controls WHERE name = ?`, queue)
		default:
			t.run(`INSERT INTO @controls (name, version, control) VALUES (?, 0, ?) ON CONFLICT (name) DO UPDATE SET control = excluded.control`, queue, []byte(name))
		}
	}
}

// lackedBy returns, in order, the queues that other builds of a member's Entities have taken, and that it does not.
func (c commands) lackedBy(m member) (queues []string) {
	for queue, name := range c {
		if name == m.GetEntities() && !slices.Contains(m.GetQueues(), queue) {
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

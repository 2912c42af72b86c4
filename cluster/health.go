package cluster

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"github.com/mailroom/mailroom/actors"
)

// ErrNoMajority says that a node is cut off from most of its cluster, and so runs no entities
// and reaches none. Requests and confirmed sends to entities fail with it, and other messages wait.
// Nor does it run a singleton, or start any message under a shared limit.
var ErrNoMajority = errors.New("mailroom: this node is cut off from most of its cluster")

func (n *Node) errNoMajority() error {
	if n.roster.LacksSeeds() {
		return fmt.Errorf("%w: the seeds %s do not answer; mend the network, or take those that have stopped for good out of Config.Seeds, or give them to Node.Remove", ErrNoMajority, quoteAll(n.silentSeeds))
	}
	return fmt.Errorf("%w: it does not hear from %s; mend the network, start those nodes again under their names, or call Node.Remove for any that has stopped for good",
		ErrNoMajority, quoteAll(slices.Collect(maps.Values(n.roster.Silent()))))
}

func quoteAll(names []string) string {
	return strings.Trim(fmt.Sprintf("%q", slices.Compact(slices.Sorted(slices.Values(names)))), "[]")
}

// waitingError is a trouble that other nodes must mend. Like messages that wait for another build, it does not make this node unready.
type waitingError struct{ error }

func (e waitingError) Unwrap() []error { return []error{e.error, actors.ErrWaiting} }

func (n *Node) health() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.err != nil {
		return n.err
	} else if n.isOutnumbered && (len(n.routes.entities)+len(n.table.entities) > 0 || n.sharing.hasBoards) {
		return n.errNoMajority()
	}
	problems := slices.Clone(n.rejections)
	if names := n.uninformed(n.table.unheard); names != "" {
		problems = append(problems, fmt.Errorf("mailroom: %s cannot be reached, and may not know all that this node subscribes to", names))
	}
	if names := n.silentOnPosts(); names != "" {
		problems = append(problems, fmt.Errorf("mailroom: this node gets no more permits of a shared limit until it hears from %s", names))
	}
	for g := range n.routes.waiting {
		for ks := range g.waiting {
			if why := g.whyHeld(ks.held[0]); why != nil {
				problems = append(problems, fmt.Errorf("%d messages wait: %w", g.held, why))
				break
			}
		}
	}
	if len(problems) == 0 {
		return nil
	}
	slices.SortFunc(problems, func(a, b error) int { return strings.Compare(a.Error(), b.Error()) })
	return waitingError{errors.Join(problems...)}
}

// uninformed returns the names of the members that lack a version of this node's table, or "".
func (n *Node) uninformed(version uint64) string {
	var names []string
	for id := range n.roster.Others {
		if p := n.peers[id]; p != nil && p.seen < version && !p.leaving && p.refusedAt.IsZero() {
			names = append(names, n.roster.NameOf(id))
		}
	}
	return quoteAll(names)
}

// warnIfUnheard is called as a wait for the peers to learn of a change has ended.
func (n *Node) warnIfUnheard(version uint64, change string) {
	if names := n.uninformed(version); names != "" {
		n.table.unheard = max(n.table.unheard, version)
		n.log(slog.LevelWarn, "some nodes do not know of a change yet, and send nothing for it until they do", "change", change, "nodes", names)
	}
}

// whyHeld returns why a message has nowhere to go, or nil if that is only a hand-over.
func (g *group) whyHeld(e *entry) error {
	n := g.node
	switch holder := g.holder(e.key); {
	case g.isEntities && n.isOutnumbered:
		return n.errNoMajority()
	case g.pinned == nil && len(g.instances) == 0:
		return fmt.Errorf("%w: no node that can be reached runs %s now", actors.ErrNoHandler, g)
	case !g.isEntities:
	case holder != nil && !holder.takes(e.kind.Type):
		return fmt.Errorf("%w: node %q owns keys of %s, and does not take a %s", actors.ErrWaiting, holder.peer.name, g, e.kind.Type)
	case holder == nil && len(n.roster.Silent()) > 0:
		return fmt.Errorf("some keys of %s have no owner that can be reached, since this node does not hear from %s", g, quoteAll(slices.Collect(maps.Values(n.roster.Silent()))))
	}
	return nil
}

package tuning

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/mailroom/mailroom/internal/rate"
	"github.com/mailroom/mailroom/mailbox"
)

// Keys are functions, and only the code knows whether a limit must hold for all nodes. So a file changes the values of these behaviours, and adds none.

// limitKind is a field that sets limits.
type limitKind struct{ isRate, isKeyed, isShared bool }

// names returns the field's, and that of its behaviour in the code.
func (k limitKind) names() (field, behavior string) {
	field, behavior = "concurrent", "Concurrent"
	if k.isRate {
		field, behavior = "throughput", "Throughput"
	}
	if k.isKeyed {
		field, behavior = field+"_by", behavior+"By"
	}
	if k.isShared {
		return "shared: {" + field + ": ...}", "Shared(" + behavior + ")"
	}
	return field, behavior
}

// twin returns the shared kind for one that is not, and the reverse.
func (k limitKind) twin() limitKind {
	k.isShared = !k.isShared
	return k
}

// matches leaves out a LimitBy, whose numbers come from its function.
func (k limitKind) matches(q mailbox.Quota) bool {
	return q.N > 0 && k == limitKind{isRate: q.Per != mailbox.AtOnce, isKeyed: q.Of != nil, isShared: q.IsShared}
}

// isIn reports whether the code has such a limit.
func (k limitKind) isIn(c *mailbox.Config) bool {
	switch {
	case k.isKeyed || k.isShared:
		return slices.ContainsFunc(c.Quotas, k.matches)
	case k.isRate:
		return len(c.Rates) > 0
	}
	return c.Workers > 0
}

// limitFields reads the limits of one subscription.
type limitFields struct {
	*reader
	behave func(...mailbox.Behavior)
	given  map[limitKind]bool
}

// fieldsOf returns the four fields, which are the same inside "shared" and beside it.
func (l limitFields) fieldsOf(isShared bool) map[string]func(*yaml.Node) {
	read := func(k limitKind) func(*yaml.Node) {
		k.isShared = isShared
		return func(n *yaml.Node) {
			l.given[k] = true
			if limits := l.limits(n, k); k.isKeyed || k.isShared {
				l.behave(setQuotas(l.place(n), k, limits))
			} else {
				l.behave(l.setLocal(l.place(n), k, limits))
			}
		}
	}
	return map[string]func(*yaml.Node){
		"concurrent":    read(limitKind{}),
		"concurrent_by": read(limitKind{isKeyed: true}),
		"throughput":    read(limitKind{isRate: true}),
		"throughput_by": read(limitKind{isRate: true, isKeyed: true}),
	}
}

// limits reads a field's value. A limit on what runs together has no period.
func (r *reader) limits(n *yaml.Node, k limitKind) (limits []rate.Limit) {
	list := items(n)
	if !k.isRate && (!k.isKeyed || len(list) == 0) {
		list = []*yaml.Node{n}
	}
	for _, item := range list {
		if k.isRate {
			limits = append(limits, r.rate(item))
		} else {
			limits = append(limits, rate.Limit{N: r.count(item)})
		}
	}
	return limits
}

func (r *reader) rate(n *yaml.Node) (limit rate.Limit) {
	before := len(r.problems)
	r.fields(n, map[string]func(*yaml.Node){
		"limit": func(n *yaml.Node) { limit.N = r.count(n) },
		"per":   func(n *yaml.Node) { limit.Per = r.duration(n, 1) },
	})
	if (limit.N == 0 || limit.Per == 0) && len(r.problems) == before {
		r.fail(n, "a throughput needs both limit and per, as in {limit: 100, per: 1s}")
	}
	return limit
}

// setLocal sets Throughput or Concurrent. Where the code has only a shared one, whoever sets no value for that probably means it.
func (l limitFields) setLocal(place string, k limitKind, limits []rate.Limit) mailbox.Behavior {
	return func(c *mailbox.Config) {
		field, _ := k.names()
		sharedField, shared := k.twin().names()
		c.Require(k.isIn(c) || !k.twin().isIn(c) || l.given[k.twin()],
			"%s: %s is for each node, but the code has %s, for all nodes together; write %s, with %[2]s beside it if each node needs a limit too",
			place, field, shared, sharedField)
		if k.isRate {
			c.Rates = slices.Clone(limits)
		} else {
			c.Workers = limits[0].N
		}
	}
}

// setQuotas gives the code's limits of one kind new values, in their order. With none, it lifts them.
func setQuotas(place string, k limitKind, limits []rate.Limit) mailbox.Behavior {
	return func(c *mailbox.Config) {
		field, behavior := k.names()
		inCode := slices.DeleteFunc(slices.Clone(c.Quotas), func(q mailbox.Quota) bool { return !k.matches(q) })
		switch {
		case len(inCode) == 0:
			cure := "only the code can add one"
			if twinField, twin := k.twin().names(); k.twin().isIn(c) {
				cure = fmt.Sprintf("for its %s, write %s", twin, twinField)
			}
			c.Require(false, "%s: %s: the code gives it no %s; %s", place, field, behavior, cure)
		case k.isKeyed && len(limits) > 0 && len(limits) != len(inCode):
			c.Require(false, "%s: %s: the code has %v; give one value for each, in that order", place, field, inCode)
		default:
			c.Quotas = slices.DeleteFunc(c.Quotas, k.matches)
			for i, limit := range limits {
				q := inCode[min(i, len(inCode)-1)]
				q.N, q.Per = limit.N, limit.Per
				c.Quotas = append(c.Quotas, q)
			}
		}
	}
}

func (r *reader) debounce(n *yaml.Node) mailbox.Behavior {
	var quiet, atMost time.Duration
	place, before := r.place(n), len(r.problems)
	r.fields(n, map[string]func(*yaml.Node){
		"quiet":   func(n *yaml.Node) { quiet = r.duration(n, 1) },
		"at_most": func(n *yaml.Node) { atMost = r.durationOrForever(n) },
	})
	if quiet == 0 && atMost == 0 && len(r.problems) == before {
		r.fail(n, "a debounce needs quiet, at_most or both, as in {quiet: 2s, at_most: 1m}")
	}
	return func(c *mailbox.Config) {
		d := rate.Debounce{Quiet: cmp.Or(quiet, c.Debounce.Quiet), AtMost: cmp.Or(atMost, c.Debounce.AtMost)}
		c.Require(c.DebounceKey != nil, "%s: debounce: the code gives it no Debounce; only the code can add one", place)
		c.Require(c.DebounceKey == nil || d.Check() == nil, "%s: debounce: at_most would be %v, which is shorter than quiet, %v", place, d.AtMost, d.Quiet)
		c.Debounce = d
	}
}

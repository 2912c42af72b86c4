package tuning

import (
	"maps"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/supervisor"
)

func (r *reader) document(root *yaml.Node, f *File) {
	r.fields(root, map[string]func(*yaml.Node){"subscriptions": func(n *yaml.Node) {
		r.each(n, func(name, settings *yaml.Node) {
			f.entries[name.Value] = &entry{place: r.place(name), opts: r.subscription(settings)}
		})
	}})
}

func (r *reader) subscription(settings *yaml.Node) (opts []actors.Option) {
	behave := func(b ...mailbox.Behavior) { opts = append(opts, actors.WithMailbox(b...)) }
	counted := func(behavior func(int) mailbox.Behavior) func(*yaml.Node) {
		return func(n *yaml.Node) { behave(behavior(r.count(n))) }
	}
	limits := limitFields{r, behave, map[limitKind]bool{}}
	fields := map[string]func(*yaml.Node){
		"capacity":       counted(mailbox.Capacity),
		"priorities":     counted(mailbox.Priorities),
		"max_scheduled":  counted(mailbox.MaxScheduled),
		"max_remembered": counted(mailbox.MaxRemembered),
		"delay":          func(n *yaml.Node) { behave(mailbox.Delay(r.duration(n, 0))) },
		"when_full":      func(n *yaml.Node) { behave(mailbox.WhenFull(r.overflow(n))) },
		"debounce":       func(n *yaml.Node) { behave(r.debounce(n)) },
		"shared":         func(n *yaml.Node) { r.fields(n, limits.fieldsOf(true)) },
		"distinct_for":   func(n *yaml.Node) { behave(r.distinctFor(n)) },
		"retry":          func(n *yaml.Node) { opts = append(opts, actors.WithSupervisor(r.retry(n))) },
	}
	maps.Copy(fields, limits.fieldsOf(false))
	r.fields(settings, fields)
	return opts
}

func (r *reader) overflow(n *yaml.Node) mailbox.Overflow {
	rule, ok := map[string]mailbox.Overflow{
		"wait": mailbox.Wait, "reject": mailbox.Reject, "drop_oldest": mailbox.DropOldest, "drop_newest": mailbox.DropNewest,
	}[strings.ToLower(strings.TrimSpace(n.Value))]
	if !ok {
		r.fail(n, "expected wait, reject, drop_oldest or drop_newest, not %q", n.Value)
	}
	return rule
}

func (r *reader) durationOrForever(n *yaml.Node) time.Duration {
	if strings.EqualFold(strings.TrimSpace(n.Value), "forever") {
		return mailbox.Forever
	}
	return r.duration(n, 1)
}

func (r *reader) distinctFor(n *yaml.Node) mailbox.Behavior {
	window := r.durationOrForever(n)
	return func(c *mailbox.Config) {
		c.Require(c.Remember > 0, "distinct_for: the code gives it no Distinct key")
		c.Remember = window
	}
}

func (r *reader) retry(n *yaml.Node) supervisor.Policy {
	var attempts int
	var first, limit time.Duration
	var delays supervisor.Backoff
	r.fields(n, map[string]func(*yaml.Node){
		"attempts": func(n *yaml.Node) { attempts = r.count(n) },
		"first":    func(n *yaml.Node) { first = r.duration(n, 1) },
		"limit":    func(n *yaml.Node) { limit = r.duration(n, 1) },
		"delays": func(n *yaml.Node) {
			var waits []time.Duration
			for _, item := range items(n) {
				waits = append(waits, r.duration(item, 0))
			}
			delays = supervisor.Delays(waits...)
		},
	})
	wait := delays
	switch {
	case first == 0 && limit == 0:
	case delays != nil:
		r.fail(n, "give either delays, or first and limit")
	case first == 0 || limit < first:
		r.fail(n, "a doubling wait needs first, and a limit no shorter")
	default:
		wait = supervisor.Exponential(first, limit)
	}
	return supervisor.AdjustRetry(attempts, wait)
}

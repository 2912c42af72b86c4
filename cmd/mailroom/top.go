package main

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cmd/mailroom/internal/text"
	"github.com/mailroom/mailroom/internal/api"
)

const (
	rateSamples = 5
	askAtOnce   = 16
	// liveNameWidth keeps one long name from pushing the figures off the screen.
	liveNameWidth = 40
)

// top is the settings of that command.
type top struct {
	filter, sort   string
	limit          int
	nameWidth      int
	once, allNodes bool
	interval       time.Duration
}

// census is the actors of the nodes that were asked.
type census struct {
	pages    []api.Actors
	problems []string // of the nodes that gave none
}

func (a *app) topCommand() *cobra.Command {
	t := top{nameWidth: maxCell}
	cmd := &cobra.Command{
		Use:   "top [PART-OF-NAME]",
		Short: "Show which mailboxes are backing up, and why",
		Long: `Show the mailboxes with the deepest first, and what each is waiting on.

On a terminal it refreshes until Ctrl-C. It prints once when it is piped, and
with --once or --json. Rates are messages a second, over the last five seconds.`,
		Args:              arguments(0, 1),
		ValidArgsFunction: firstArgument(a.complete(actorNames)),
		RunE: a.withConsole(func(ctx context.Context, c client, args []string) error {
			t.filter = strings.Join(args, "")
			switch {
			case t.interval < 100*time.Millisecond:
				return usagef("--interval is %v; give at least 100ms", t.interval)
			case t.allNodes && c.node != "":
				return usagef("give --node or --all-nodes, not both")
			}
			if err := checkLimit(t.limit); err != nil {
				return err
			}
			if fd, ok := terminalOf(a.stdout); ok && !t.once && !a.json && a.getenv("TERM") != "dumb" {
				t.nameWidth = liveNameWidth
				return a.watch(ctx, t.interval, sizeOf(fd), func(ctx context.Context) (string, error) {
					found, err := t.ask(ctx, c)
					return t.render(found), err
				})
			}
			return a.topOnce(ctx, c, t)
		}),
	}
	flags := cmd.Flags()
	flags.BoolVar(&t.once, "once", false, "print once, even on a terminal")
	flags.BoolVarP(&t.allNodes, "all-nodes", "A", false, "show the actors of every node")
	flags.StringVar(&t.sort, "sort", api.SortBacklog, "the `order`: backlog or name")
	flags.IntVar(&t.limit, "limit", 50, "the most actors to show, up to 1000")
	flags.DurationVar(&t.interval, "interval", time.Second, "the time between refreshes")
	completeFlag(cmd, "sort", cobra.FixedCompletions([]string{api.SortBacklog, api.SortName}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func checkLimit(limit int) error {
	if limit < 1 || limit > api.MaxPage {
		return usagef("--limit is %d; give 1 to %d", limit, api.MaxPage)
	}
	return nil
}

func (a *app) topOnce(ctx context.Context, c client, t top) error {
	found, err := t.ask(ctx, c)
	switch {
	case err != nil:
		return err
	case !a.json:
		fmt.Fprint(a.out, t.render(census{pages: found.pages}))
	case t.allNodes:
		err = a.printJSON(found.pages)
	default:
		err = a.printJSON(found.pages[0])
	}
	if len(found.problems) > 0 {
		return failf(exitOther, "%s", strings.Join(found.problems, "\n"))
	}
	return err
}

func (t top) ask(ctx context.Context, c client) (found census, err error) {
	nodes := []string{c.node}
	if t.allNodes {
		if nodes, err = nodeNames(ctx, c, ""); err != nil {
			return found, err
		}
	}
	query := url.Values{"q": {t.filter}, "sort": {t.sort}, "limit": {strconv.Itoa(t.limit)}}
	pages, errs := make([]api.Actors, len(nodes)), make([]error, len(nodes))
	var asking sync.WaitGroup
	turns := make(chan struct{}, askAtOnce)
	for i, node := range nodes {
		turns <- struct{}{}
		asking.Go(func() {
			errs[i] = c.on(node).get(ctx, api.PathActors, query, &pages[i])
			<-turns
		})
	}
	asking.Wait()
	for i, err := range errs {
		if err != nil {
			found.problems = append(found.problems, fmt.Sprintf("%s is left out: %v", nodes[i], err))
		} else {
			found.pages = append(found.pages, pages[i])
		}
	}
	if len(found.pages) == 0 {
		return found, cmp.Or(errs...)
	}
	return found, nil
}

func (t top) render(found census) string {
	type row struct {
		node string
		api.Actor
	}
	var rows []row
	var nodes []string
	total := 0
	for _, page := range found.pages {
		nodes, total = append(nodes, page.Node), total+page.Total
		for _, actor := range page.Actors {
			rows = append(rows, row{page.Node, actor})
		}
	}
	slices.SortStableFunc(rows, func(a, b row) int {
		if t.sort == api.SortName {
			return cmp.Compare(a.Name, b.Name)
		}
		return cmp.Compare(depthOf(b.Actor), depthOf(a.Actor))
	})
	rows = rows[:min(len(rows), t.limit)]

	var table text.Table
	table.Add("NODE", "ACTOR", "DEPTH", "OLDEST", "IN/S", "OUT/S", "DEAD", "STATE")
	for _, r := range rows {
		oldest := "-"
		if depthOf(r.Actor) > 0 {
			oldest = span(r.OldestSeconds)
		}
		in, out := ratesOf(r.History)
		table.Add(r.node, text.Clip(r.Name, t.nameWidth), depthOf(r.Actor), oldest, in, out, r.Ledger.Dead, stateOf(r.Actor))
	}
	if !t.allNodes {
		for i := range table {
			table[i] = table[i][1:]
		}
	}
	title := count(total, "actor") + " on " + strings.Join(nodes, ", ")
	if len(rows) < total {
		title = fmt.Sprintf("%d of %s", len(rows), title)
	}
	if t.filter != "" {
		title += fmt.Sprintf(", with %q in the name", t.filter)
	}
	var b strings.Builder
	for _, line := range append([]string{title}, found.problems...) {
		b.WriteString(text.Line(line) + "\n")
	}
	return b.String() + "\n" + table.String()
}

// depthOf leaves out the messages that are not yet due.
func depthOf(actor api.Actor) int64 { return actor.Ledger.Pending - int64(actor.Later) }

func ratesOf(history []api.Sample) (in, out string) {
	recent := history[max(0, len(history)-rateSamples):]
	if len(recent) == 0 {
		return "-", "-"
	}
	var sum api.Sample
	for _, s := range recent {
		sum.In, sum.Out = sum.In+s.In, sum.Out+s.Out
	}
	n := float64(len(recent))
	return fmt.Sprintf("%.1f", sum.In/n), fmt.Sprintf("%.1f", sum.Out/n)
}

// stateOf says what an actor is waiting on, and what else is of note.
func stateOf(actor api.Actor) string {
	var parts []string
	add := func(is bool, part string) {
		if is {
			parts = append(parts, part)
		}
	}
	waiting := actor.Waiting
	if actor.WaitingLimit != "" {
		waiting += " " + text.Clip(actor.WaitingLimit, 60)
	}
	if actor.WaitingKey != "" {
		waiting += fmt.Sprintf(" %q", text.Clip(actor.WaitingKey, 40))
	}
	if actor.WaitingSeconds >= 1 {
		waiting += " for " + span(actor.WaitingSeconds)
	}
	add(actor.Paused, "paused")
	add(actor.Draining, "draining")
	add(actor.Waiting != "" && actor.Waiting != string(actors.WaitPause), waiting)
	add(actor.Parked > 1 || actor.Parked == 1 && actor.Waiting != string(actors.WaitParked), count(actor.Parked, "parked key"))
	add(actor.Running > 0, fmt.Sprintf("%d running", actor.Running))
	add(actor.Senders > 0, "full, with "+count(actor.Senders, "sender")+" waiting")
	add(actor.Later > 0, fmt.Sprintf("%d for later", actor.Later))
	add(actor.Restarts > 0, count(actor.Restarts, "restart"))
	return cmp.Or(strings.Join(parts, ", "), "-")
}

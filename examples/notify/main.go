// Command notify sends the notifications of several tenants from three nodes, through one provider.
// The nodes share the provider's limit, the tenants take turns, and a burst of edits becomes one notification.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/cluster"
	"github.com/mailroom/mailroom/mailbox"
)

type (
	notification struct{ Tenant, Text string }
	edit         struct {
		Tenant, Document string
		Version          int
	}
)

func tenantOf(n notification) string { return n.Tenant }

func documentOf(e edit) string { return e.Tenant + "/" + e.Document }

func (e edit) text() string { return fmt.Sprintf("%s is at version %d", e.Document, e.Version) }

func main() {
	if err := run(os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	p, cfg := new(provider), cluster.Config{Secret: cluster.NewSecret()}
	var nodes []*actors.System
	for _, name := range []string{"north", "east", "west"} {
		sys, err := actors.NewSystem(actors.NodeName(name), actors.WithLogger(slog.New(slog.DiscardHandler)))
		if err != nil {
			return err
		}
		defer sys.Close()
		if err := wire(sys, name, p); err != nil {
			return err
		}
		node, err := cluster.Join(ctx, sys, cfg)
		if err != nil {
			return err
		}
		nodes, cfg.Seeds = append(nodes, sys), append(cfg.Seeds, node.Addr())
	}
	begin := time.Now()
	expected, err := traffic(ctx, out, nodes)
	if err != nil {
		return err
	}
	if err := p.await(ctx, expected); err != nil {
		return err
	}
	p.report(out, begin)
	return nil
}

// wire is what every node runs.
func wire(sys *actors.System, node string, p *provider) error {
	registered := errors.Join(
		actors.Register[notification](sys, "notification", actors.FlowKey(tenantOf)),
		actors.Register[edit](sys, "edit", actors.FlowKey(documentOf)), // so that a document's edits meet on one node
	)
	_, notifying := actors.Handle(sys, "notify", func(_ context.Context, n notification) error { return p.push(node, n) },
		actors.WithMailbox(
			// A call reaches the provider a little after its permit, so the rate leaves room for those on their way.
			mailbox.Shared(mailbox.Throughput(providerRate-providerSlots, time.Second), mailbox.Concurrent(providerSlots)),
			mailbox.FairBy(tenantOf),
		))
	_, editing := actors.Handle(sys, "edits", func(ctx context.Context, e edit) error {
		return actors.Send(ctx, sys, notification{e.Tenant, e.text()}, actors.Confirm())
	}, actors.WithMailbox(mailbox.Debounce(documentOf, 500*time.Millisecond, 5*time.Second), mailbox.Concurrent(10)))
	return errors.Join(registered, notifying, editing)
}

// traffic has one tenant fill the mailboxes, and the others come after it. It returns the texts that must arrive.
func traffic(ctx context.Context, out io.Writer, nodes []*actors.System) (expected []string, err error) {
	notify := func(tenant, what string, count int) {
		fmt.Fprintf(out, "%s sends %d %ss, through all the nodes\n", tenant, count, what)
		for n := range count {
			text := fmt.Sprint(what, " ", n+1)
			expected, err = append(expected, text), errors.Join(err, actors.Send(ctx, nodes[n%len(nodes)], notification{tenant, text}))
		}
	}
	notify("acme", "offer", 80)
	notify("globex", "password reset", 3)

	const edits = 10
	for i, document := range []string{"budget", "roadmap"} {
		fmt.Fprintf(out, "initech edits its %s %d times\n", document, edits)
		for version := range edits {
			err = errors.Join(err, actors.Send(ctx, nodes[i], edit{"initech", document, version + 1}))
		}
		expected = append(expected, edit{"initech", document, edits}.text())
	}
	return expected, err
}

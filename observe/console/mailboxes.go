package console

import (
	"context"
	"net/http"
	"strings"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/api"
)

// listActors chooses a page from the census, and then looks at each of its actors afresh.
func (a *agent) listActors(_ context.Context, c call) (any, error) {
	p := c.params()
	offset, limit, order := p.number("offset", 0, 0), p.limit(), byBacklog
	switch sort := p.Get("sort"); {
	case p.err != nil:
		return nil, p.err
	case sort == api.SortName:
		order = byName
	case sort != "" && sort != api.SortBacklog:
		return nil, badf("sort is %q; give %s or %s", sort, api.SortBacklog, api.SortName)
	}
	part, parent, anyParent := strings.ToLower(p.Get("q")), p.Get("parent"), !p.Has("parent")
	entries, total := a.sampler.census().first(offset+limit, order, func(e *entry) bool {
		return (anyParent || e.parent == parent) && (part == "" || strings.Contains(strings.ToLower(e.name), part))
	})
	entries = entries[min(offset, len(entries)):]
	charted := min(len(entries), maxPicked)
	if p.Get("history") == "false" {
		charted = 0
	}
	a.sampler.watch(entries[:charted])

	page := api.Actors{Node: a.sys.Name(), Total: total, Actors: []api.Actor{}}
	for i, e := range entries {
		if info, err := a.sys.Actor(e.name); err == nil { // or it has stopped since
			page.Actors = append(page.Actors, a.sampler.describe(info, i < charted))
		}
	}
	return page, nil
}

func actorOf(info actors.ActorInfo) api.Actor {
	return api.Actor{
		Name: info.Name, Kind: string(info.Kind), Type: info.Type, Ledger: api.Ledger(info.Stats), Capacity: info.Capacity,
		Running: info.Running, Later: info.Later, Senders: info.Senders, Children: info.Children, Restarts: info.Restarts,
		Parked: info.Parked, Paused: info.Paused, Draining: info.Draining, OldestSeconds: info.Oldest.Seconds(),
		Waiting: string(info.Waiting), WaitingKey: cut(info.WaitingKey, maxLine), WaitingLimit: info.WaitingLimit, WaitingSeconds: info.WaitingFor.Seconds(),
		History: []api.Sample{},
	}
}

func (a *agent) pause(_ context.Context, c call) (any, error) { return a.change(c, a.sys.Pause) }

func (a *agent) resume(_ context.Context, c call) (any, error) { return a.change(c, a.sys.Resume) }

func (a *agent) change(c call, apply func(name string) error) (any, error) {
	var target api.Name
	switch err := c.decode(&target); {
	case err != nil:
		return nil, err
	case target.Name == "":
		return nil, badf("give the name of an actor")
	case target.Name == ownName: // once paused, no other node could resume it
		return nil, failf(http.StatusNotFound, "%q is the console's own handler", ownName)
	}
	if err := apply(target.Name); err != nil {
		return nil, err
	}
	info, err := a.sys.Actor(target.Name)
	return a.sampler.describe(info, true), err
}

package process

import (
	"fmt"
	"sync"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/mailbox"
)

// Directory finds the actors that have a mailbox by name, and keeps the sums of those that have ended.
type Directory struct {
	limit int

	mu        sync.Mutex
	processes map[string]*Process
	groups    map[string]*Group
}

// Group is the sum of some actors that have ended.
type Group struct {
	Name     string
	Ledger   mailbox.Ledger
	Restarts int64
}

const (
	maxGroups  = 200
	otherGroup = "other"
)

func (d *Directory) claim(p *Process) error {
	name, group := p.def.Name, p.def.Receiver.GroupName()
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.processes[name] != nil:
		return fmt.Errorf("%w: there is an actor named %q; stop it, or choose another name", sentinel.ErrNameTaken, name)
	case len(d.processes) >= d.limit:
		return sentinel.Invalidf("actor %q: the system already has %d actors; see MaxActors", name, len(d.processes))
	case d.processes == nil:
		d.processes, d.groups = map[string]*Process{}, map[string]*Group{}
	}
	d.processes[name], p.def.group = p, d.group(group)
	return nil
}

func (d *Directory) group(name string) *Group {
	if g := d.groups[name]; g != nil {
		return g
	} else if len(d.groups) >= maxGroups && name != otherGroup {
		return d.group(otherGroup)
	}
	d.groups[name] = &Group{Name: name}
	return d.groups[name]
}

func (d *Directory) release(p *Process, final mailbox.Ledger, restarts int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.processes, p.def.Name)
	p.def.group.Ledger.Add(final)
	p.def.group.Restarts += restarts
}

// Find returns nil if no actor has the name.
func (d *Directory) Find(name string) *Process {
	d.mu.Lock()
	defer d.mu.Unlock()
	if p := d.processes[name]; p != nil && p.def.isListed.Load() {
		return p
	}
	return nil
}

// All returns the living actors, and the sums of all the others.
func (d *Directory) All() (living []*Process, ended []Group) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range d.processes {
		if p.def.isListed.Load() {
			living = append(living, p)
		}
	}
	for _, g := range d.groups {
		ended = append(ended, *g)
	}
	return living, ended
}

// GroupName returns that of the group in which the actor is counted, or "" for the root.
func (p *Process) GroupName() string {
	if p.isListener() {
		return p.def.Name
	} else if p.def.group == nil {
		return ""
	}
	return p.def.group.Name
}

package process

import "github.com/mailroom/mailroom/supervisor"

// A listener is a child of the root that has a mailbox, but no protoactor process, no entry
// in the directory and no children. All those of one type share a name, which is also their group's.

func (p *Process) isListener() bool { return p.def.Settings.IsListener }

// Dismiss stops a listener without running its queued messages, and cancels its handlers. The cause may be nil.
func (p *Process) Dismiss(cause error) {
	isFirst := false
	p.change(func() {
		isFirst = !p.isHalted && !p.isClosed
		if isFirst {
			p.isHalted, p.extras().cause = true, cause
		}
	})
	p.change(func() { // only now that its mailbox starts no other
		if p.current != nil {
			p.current.lifetime.Cancel()
		}
	})
	if isFirst {
		p.StopSoon()
	}
}

// raiseListener passes over a restart, since a listener has no state to drop.
func (p *Process) raiseListener(do supervisor.Directive, err error) {
	if do == supervisor.Stop || do == supervisor.Escalate {
		p.Dismiss(err)
	}
}

package mailbox

import (
	"log/slog"

	"github.com/mailroom/mailroom/supervisor"
)

// directListener returns what follows a listener's failure. One that no policy has dealt with ends the
// listener, and so does Park, since nobody could find the listener to unpark it. It is called with no lock held.
func (m *Mailbox[T]) directListener(d supervisor.Decision, run *attempt) supervisor.Directive {
	if d.Retry || d.Err == nil || d.Directive != supervisor.Report && d.Directive != supervisor.Park {
		return d.Directive
	}
	if run.panicked {
		m.env.Log(slog.LevelError, "a listener panicked", "actor", m.owner.Name(), "error", run.err)
	}
	return supervisor.Stop
}

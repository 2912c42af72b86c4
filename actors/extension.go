package actors

import (
	"context"
	"errors"
	"fmt"

	"github.com/mailroom/mailroom/internal/guard"
	"github.com/mailroom/mailroom/internal/process"
)

// Extension ties a transport, store or other service to a system's life. Any of
// its functions may be nil.
type Extension struct {
	// Name is unique within the system.
	Name string
	// Start runs when the extension is added. If it fails, it is not added.
	Start func(context.Context, *System) error
	// Drain runs when Shutdown begins, and should stop the intake of messages.
	// Its context ends when Shutdown's time runs out.
	Drain func(context.Context) error
	// Flush runs after every actor has stopped, and should send what is still
	// waiting. It must return soon after Shutdown's time, its context, runs out.
	Flush func(context.Context) error
	// Close runs after that, for the latest extension first.
	// Its context has 10 s of its own.
	Close func(context.Context) error
	// Inspect reports the extension's state to [System.Inspect].
	Inspect func(context.Context) (any, error)
	// Health tells [System.Health] why the extension cannot do its work now.
	Health func(context.Context) error
}

// WithExtension adds an extension as the system starts.
func WithExtension(ext Extension) SystemOption {
	return func(c *systemConfig) error {
		c.extensions = append(c.extensions, ext)
		return nil
	}
}

// Extend starts an extension and adds it to a running system.
func (s *System) Extend(ctx context.Context, ext Extension) error {
	hooks := process.Extension{Name: ext.Name, Drain: ext.Drain, Flush: ext.Flush, Close: ext.Close, Health: ext.Health, Inspect: ext.Inspect}
	return s.core().Tree().Extensions.Add(hooks, func() error {
		if ext.Start == nil {
			return nil
		}
		return ext.Start(ctx, s)
	})
}

// Health returns nil if the system is running, its store can be reached, its brokers are consuming for
// every actor, and it has given up no [Singleton]. Otherwise it says what is wrong. If that is only
// that messages wait for another build, the error matches [ErrWaiting].
func (s *System) Health(ctx context.Context) error {
	tree := s.core().Tree()
	if tree.IsClosing() {
		return tree.ErrClosing()
	}
	var waiting []error
	faults := s.core().SingletonFaults()
	for _, ext := range tree.Extensions.List() {
		if ext.Health == nil {
			continue
		}
		if err := guard.Isolate(func() error { return ext.Health(ctx) }); errors.Is(err, ErrWaiting) {
			waiting = append(waiting, fmt.Errorf("%s: %w", ext.Name, err))
		} else if err != nil {
			faults = append(faults, fmt.Errorf("%s: %w", ext.Name, err))
		}
	}
	if faults != nil {
		return errors.Join(faults...)
	}
	return errors.Join(waiting...)
}

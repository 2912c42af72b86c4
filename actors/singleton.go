package actors

import (
	"context"

	"github.com/mailroom/mailroom/internal/router"
	"github.com/mailroom/mailroom/internal/sentinel"
)

// Singleton calls run on one of the nodes that have called it with this name. The system's store decides which,
// or else its cluster; with neither, or with [Local], it runs here. With no store, call it after cluster.Join.
//
// run must return once its context ends. That happens at Shutdown, at a pause, and when the node's lease
// runs out, and always before another node starts. To fence its writes, use the Epoch of [Self].
// It stays on its node until that stops, pauses it or loses its lease. It also moves when its node cannot reach every member.
//
// After an error or a panic, run is called again with supervisor.CreateBackoff, for ever unless a policy
// says otherwise. A node whose supervisor gives up logs that, and leaves the work to the others.
// Its [System.Health] then fails, until Singleton is called with the name again.
// If run returns nil, it is not called again until the singleton has a new epoch.
//
// It takes the options [WithSupervisor], [HealthCheck], [StopWhen], [Paused] and [Local].
func Singleton(s *System, name string, run func(context.Context) error, opts ...Option) error {
	if name == "" {
		return sentinel.Invalidf("a singleton needs a name")
	} else if run == nil {
		return sentinel.Invalidf("actor %q: its function is nil", name)
	}
	return router.StartSingleton(s.core(), name, run, withCode(opts, run))
}

func (info *ActorInfo) describeSingleton(a *router.Actor) {
	s := a.Process().SingletonInfo()
	info.Type, info.Capacity, info.Epoch, info.Children = "", 0, s.Epoch, s.Children
	if s.IsRunning {
		info.Running = 1
	} else if s.RestartIn > 0 {
		info.Waiting, info.WaitingFor = WaitRestart, s.RestartIn
	}
}

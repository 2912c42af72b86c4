package actors_test

import (
	"context"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
)

// asideWay is what a job has its stateful actor do.
type asideWay int

const (
	stashOnce asideWay = iota + 1
	unstash
	answerAtOnce
	answerLater
	failLater
)

// asideRules says whether a scenario sets messages aside, and which it has stashed.
type asideRules struct {
	isOn    bool
	stashed map[job]bool
}

func (s *scenario) chooseAsides() {
	s.aside = asideRules{isOn: s.kind != actors.KindSubscription && s.chance(2), stashed: map[job]bool{}}
}

func (s *scenario) asideWay() asideWay {
	if !s.aside.isOn || s.chance(2) {
		return 0
	}
	return []asideWay{stashOnce, stashOnce, unstash, answerAtOnce, answerLater, failLater}[s.IntN(6)]
}

// wasStashed needs the lock.
func (s *scenario) wasStashed(j job) bool { return s.aside.stashed[j] }

// stashes reports whether the job has been stashed, and so has not run.
func (s *scenario) stashes(ctx context.Context, j job) (is bool) {
	if j.Aside == unstash {
		check.OK(s.t, actors.Unstash(ctx))
	}
	s.note(func() { is = j.Aside == stashOnce && !s.aside.stashed[j] && s.runs[j] == 0 })
	if !is {
		return false
	} else if err := actors.Stash(ctx); err != nil {
		check.Is(s.t, err, actors.ErrMailboxFull)
		return false
	}
	s.note(func() { s.aside.stashed[j] = true })
	return true
}

// reply ends a job that has succeeded.
func (s *scenario) reply(ctx context.Context, j job) error {
	if j.Aside < answerAtOnce {
		return actors.Reply(ctx, j)
	}
	answer := check.Must(actors.DeferReply[job](ctx))
	switch j.Aside {
	case answerAtOnce:
		answer(j, nil)
	case answerLater:
		time.AfterFunc(3*j.Takes, func() { answer(j, nil) })
	default:
		s.note(func() { delete(s.succeeded, j) })
		time.AfterFunc(3*j.Takes, func() { answer(j, errBoom) })
	}
	return nil
}

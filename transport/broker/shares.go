package broker

import (
	"context"
	"maps"
	"slices"

	"github.com/mailroom/mailroom/transport"
)

// Where a broker shares a queue's keys between consumers, a session has a tenure for each
// of its shares. Two queues would be shared out differently, so Entities can have only one.

// share is a part of a queue that a session has. The token is that of any of its messages.
type share struct {
	*tenure
	token any
}

// checkOneQueue refuses Entities that would have several queues on such a broker.
func (l *listener) checkOneQueue(types []string) error {
	b, queues := l.broker, map[Queue]struct{}{}
	if !l.endpoint.Keyed || !b.profile.SharesKeys {
		return nil
	}
	for _, name := range types {
		t := &b.catalogue.Load().byName[name].Type
		for _, topic := range append([]string{""}, l.endpoint.Topics...) {
			queues[b.queueOf(transport.Handler, "", t, topic)] = struct{}{}
		}
		for _, q := range l.formerQueues(t) {
			queues[q] = struct{}{}
		}
	}
	if len(queues) > 1 {
		return b.unsupportedf("shares out each queue's keys by itself, so a key of %q would have an entity for each of its %d queues; "+
			"wrap its commands in one type, with no Alias and no FromTopics", l.endpoint.Name, len(queues))
	}
	return nil
}

// findTenure gives a message for Entities the tenure of its key. It is called in the session's turn.
func (h *hold) findTenure(ctx context.Context, entities transport.Consumer) error {
	s := h.session
	if h.tenure = s.seated; h.tenure != nil {
		return nil
	}
	s.mu.Lock()
	h.tenure = s.shares[h.Share].tenure
	s.mu.Unlock()
	if h.tenure != nil {
		return nil
	} else if s.exclusive == nil {
		return errNotOwner
	}
	b := s.feed.broker
	ctx, cancel := context.WithTimeout(ctx, b.deadline)
	defer cancel()
	a, err := assure(ctx, s.exclusive)
	for failures := 0; err != nil && backOff(ctx, failures); failures++ {
		a, err = assure(ctx, s.exclusive)
	}
	if err != nil {
		return err
	}
	t := newTenure(entities, a.Epoch, a)
	s.mu.Lock()
	defer s.mu.Unlock()
	if h.gone || s.ctx.Err() != nil { // its share went meanwhile
		return s.ctx.Err() // with none, a hold that has not gone would be acknowledged
	}
	h.tenure, s.shares[h.Share] = t, share{t, h.Token}
	s.renewals.Go(func() {
		t.renew(s.feed.ctx, s.exclusive, a)
		s.mu.Lock()
		defer s.mu.Unlock()
		if _, isWanted := s.shares[h.Share]; isWanted {
			s.fail(errNotOwner)
		}
	})
	return nil
}

// takeShares forgets the shares that match, with the lock held.
func (s *session) takeShares(which func(token any) bool) []share {
	taken := slices.DeleteFunc(slices.Collect(maps.Values(s.shares)), func(sh share) bool { return !which(sh.token) })
	maps.DeleteFunc(s.shares, func(_ any, sh share) bool { return which(sh.token) })
	return taken
}

// cede is Consumption.Cede.
func (s *session) cede(which func(any) bool) {
	shares := s.takeBack(which)
	for _, sh := range shares {
		sh.giveUp()
	}
	s.disown(s.feed.broker.last)
	for _, sh := range shares {
		<-sh.renewal.Done()
	}
}

// lose is Consumption.Lose.
func (s *session) lose(which func(any) bool) {
	for _, sh := range s.takeBack(which) {
		sh.lapse()
	}
}

// vacate is called once the session has ended. It returns when the entities of its shares have stopped, or their leases have lapsed.
func (s *session) vacate() {
	if s.seated != nil && s.feed.intake.Err() == nil {
		s.seated.giveUp() // a consumer that takes no seat may get the queue next
	}
	s.mu.Lock()
	shares := slices.Collect(maps.Values(s.shares)) // they stay, for a cede or a loss that comes meanwhile
	s.mu.Unlock()
	for _, sh := range shares {
		sh.giveUp()
	}
	s.renewals.Wait()
}

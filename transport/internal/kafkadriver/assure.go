package kafkadriver

import (
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mailroom/mailroom/transport/broker"
)

func (s *session) rebalanceTimeout() time.Duration { return max(2*s.Deadline, time.Minute) }

// Assure sends a heartbeat of its own, since the client does not say when it sent one. The epoch is the group's generation.
func (s *session) Assure(ctx context.Context) (broker.Assurance, error) {
	req, asked := kmsg.NewPtrHeartbeatRequest(), time.Now()
	req.Group = s.driver.groupOf(s.queue)
	req.MemberID, req.Generation = s.client.GroupMetadata()
	resp, err := req.RequestWith(ctx, s.driver.client)
	if err != nil {
		return broker.Assurance{}, err
	}
	a := broker.Assurance{Lasts: s.Deadline, Epoch: uint64(max(req.Generation, 0))}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch err = kerr.ErrorForCode(resp.ErrorCode); {
	case err == nil:
		s.stableAt = asked
	case errors.Is(err, kerr.RebalanceInProgress): // it drops a member that is slow to join, whatever its heartbeats
		if left := s.stableAt.Add(s.rebalanceTimeout()).Sub(asked); left > time.Second {
			a.Lasts, err = min(a.Lasts, left), nil
		}
	}
	return a, err
}

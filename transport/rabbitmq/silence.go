package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// A server that is killed while it makes a quorum queue can come back without the queue's log: see
// saveQueue. That queue never elects a leader, and calls on it are never answered. A client cannot
// tell it from one that has messages and lacks a quorum, so only the user can delete it.

// longSilence is more than a queue takes to elect a leader.
const longSilence = 3 * time.Second

// explainSilence names the causes and cures, if a wait for a queue has been long and its time has run out.
func explainSilence(err error, began time.Time, queue string) error {
	if !errors.Is(err, context.DeadlineExceeded) || time.Since(began) < longSilence {
		return err
	}
	return fmt.Errorf(`%s did not answer; the server may have an alarm, or the queue no quorum. If the server's log says "Starting member as a new one" `+
		`of a queue that has no other member, delete that with "rabbitmqctl delete_queue", and the nodes make it again: %w`, queue, err)
}

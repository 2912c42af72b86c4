package nats

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
)

// leastLevel is the JetStream API level of server 2.12. An older server ignores the
// settings that it does not know, so it would confirm a delayed message and never deliver it.
const leastLevel = 2

func (l *link) tooOld(version string) error {
	return sentinel.Unsupportedf("the JetStream server is too old to delay messages or keep their order (it says that it is version %s); upgrade it to 2.12 or later",
		cmp.Or(version, l.conn.ConnectedServerVersion()))
}

// checkHost refuses a stream or consumer that is on an old server. That can happen after
// Open, in a cluster of mixed versions or after a downgrade.
func (l *link) checkHost(metadata map[string]string) error {
	level, _ := strconv.Atoi(metadata["_nats.level"])
	if level < leastLevel {
		return l.tooOld(metadata["_nats.ver"])
	}
	return nil
}

// checkStream refuses one that would drop a confirmed message before it is handled.
// In a letter box each message has its own subject, so a limit for each subject is harmless.
func (d *driver) checkStream(l *link, c *jetstream.StreamConfig, isLetterBox bool) error {
	if err := l.checkHost(c.Metadata); err != nil {
		return err
	}
	var fault string
	switch discardsOld := c.Discard == jetstream.DiscardOld; {
	case c.NoAck:
		return sentinel.Invalidf("stream %s confirms no message; turn off its no_ack", c.Name)
	case d.acceptsLoss(c.Name):
		return nil
	case c.MaxAge > 0:
		fault = "drops messages at its max_age; set that to 0"
	case discardsOld && (c.MaxMsgs > 0 || c.MaxBytes > 0):
		fault = "drops old messages at its max_msgs or max_bytes; set discard to new"
	case c.MaxMsgsPerSubject > 0 && !isLetterBox && (discardsOld || !c.DiscardNewPerSubject):
		fault = "drops old messages at its max_msgs_per_subject; set discard to new, and discard_new_per_subject"
	case c.Storage == jetstream.MemoryStorage:
		fault = "loses its messages at a restart; make it with file storage"
	case c.PersistMode == jetstream.AsyncPersistMode:
		fault = "confirms messages before it writes them; make it with the default persist_mode"
	case c.SubjectTransform != nil:
		fault = "may store messages under a subject that no queue reads; remove its subject_transform"
	default:
		return d.checkReplicas(c)
	}
	return sentinel.Invalidf("stream %s %s, or name the stream in Config.AcceptLoss", c.Name, fault)
}

// checkConsumer refuses one that would lose messages, or their order.
func checkConsumer(q broker.Queue, c *jetstream.ConsumerConfig) error {
	var fault string
	switch subject := subjectOf(q.Topic); {
	case c.AckPolicy != jetstream.AckExplicitPolicy:
		fault = "does not have explicit acknowledgements"
	case c.FilterSubject != subject && !slices.Equal(c.FilterSubjects, []string{subject}):
		fault = "does not have the filter " + subject
	case c.MaxDeliver > 0 || len(c.BackOff) > 0:
		fault = "has a limit on deliveries, or a back-off"
	case c.HeadersOnly:
		fault = "delivers only headers"
	case c.InactiveThreshold > 0 && !q.Temporary:
		fault = "is deleted when it is inactive"
	case q.Ordered && c.PriorityPolicy != jetstream.PriorityPolicyPinned:
		fault = "keeps no order, which needs the priority policy pinned_client"
	default:
		return nil
	}
	return sentinel.Invalidf("consumer %s %s; change it, or delete it once it is empty", consumerOf(q), fault)
}

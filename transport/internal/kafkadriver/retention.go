package kafkadriver

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
)

// checkQueue refuses a lasting queue whose topic would drop messages sooner than one that the driver makes, or lose them in a power cut.
// A topic that has passed is not asked again, since to stop consuming it would only lose more.
// A topic whose settings cannot be read passes, and a session reports what it drops.
func (d *driver) checkQueue(ctx context.Context, q broker.Queue) error {
	topic := d.Spell(q.Topic)
	if q.Temporary || slices.Contains(d.AcceptLoss, topic) || !d.checked.when(topic).IsZero() {
		return nil
	}
	actual, replicas, err := d.settingsOf(ctx, topic)
	if err != nil {
		return err
	}
	wanted := d.Configs(Messages, 1)
	refuse := func(setting, value string) error {
		return sentinel.Invalidf("its %s of %s would drop messages that are not handled yet; set that to %s, or name %q in Config.AcceptLoss",
			setting, actual[setting], value, topic)
	}
	if actual.compacts() && !settings(wanted).compacts() {
		return refuse("cleanup.policy", "delete")
	}
	for _, setting := range []string{"retention.ms", "retention.bytes"} {
		if wanted[setting] != "" && isLess(actual[setting], wanted[setting]) {
			return refuse(setting, wanted[setting])
		}
	}
	if err := d.checkSyncs(topic, Messages, actual, replicas); err != nil {
		return err
	}
	d.checked.add(topic)
	return nil
}

// checkBox refuses a letter box that expires, or might. It asks again each minute, since nothing would show that loss.
func (d *driver) checkBox(ctx context.Context, topic string) error {
	if slices.Contains(d.AcceptLoss, topic) || time.Since(d.checked.when(topic)) < time.Minute {
		return nil
	}
	actual, replicas, err := d.settingsOf(ctx, topic)
	if err != nil {
		return err
	}
	policy := actual["cleanup.policy"]
	if policy == "" {
		return sentinel.Invalidf("its cleanup.policy cannot be read, so what it keeps might expire; %s, or make sure that the policy is compact and name %q in Config.AcceptLoss",
			d.ToDescribe, topic)
	}
	keepsAll := actual["retention.ms"] == "-1" && !isLess(actual["retention.bytes"], "-1")
	if strings.Contains(policy, "delete") && !keepsAll {
		return sentinel.Invalidf("it would let what it keeps expire; set its cleanup.policy to compact")
	}
	if err := d.checkSyncs(topic, Letters, actual, replicas); err != nil {
		return err
	}
	d.checked.add(topic)
	return nil
}

// checkSyncs refuses a topic that syncs less often, or confirms with fewer copies, than one that the driver would make with as many replicas.
func (d *driver) checkSyncs(topic string, use Use, actual settings, replicas int16) error {
	const setting, inSync = "flush.messages", "min.insync.replicas"
	if least := d.Configs(use, replicas)[inSync]; least != "" && isLess(actual[inSync], least) && actual[setting] != "1" {
		return sentinel.Invalidf("with a %s of %s, its leader alone can confirm a message, which a power cut would then lose; set that to %s, or name %q in Config.AcceptLoss",
			inSync, actual[inSync], least, topic)
	}
	wanted := d.Configs(use, replicas)[setting]
	if len(actual) == 0 || !isLess(wanted, actual[setting]) {
		return nil
	}
	return sentinel.Invalidf("with a replication factor of %d, a power cut would lose messages that it has confirmed but not synced; set its %s to %s, or name %q in Config.AcceptLoss",
		replicas, setting, wanted, topic)
}

// settings are a topic's, in lower case.
type settings map[string]string

func (s settings) compacts() bool { return strings.Contains(s["cleanup.policy"], "compact") }

// isLess compares two limits. One that is negative or missing is no limit.
func isLess(limit, other string) bool {
	a, err := strconv.ParseInt(limit, 10, 64)
	if err != nil || a < 0 {
		return false
	}
	b, err := strconv.ParseInt(other, 10, 64)
	return err != nil || b < 0 || a < b
}

// settingsOf returns no settings if the service cannot tell them, or this user may not ask. replicas is the fewest that a partition has.
func (d *driver) settingsOf(ctx context.Context, topic string) (_ settings, replicas int16, _ error) {
	t, _, err := d.describe(ctx, topic)
	if err != nil {
		return nil, 0, err
	}
	described, err := patiently(ctx, func() (kadm.ResourceConfig, error) {
		all, err := d.admin.DescribeTopicConfigs(ctx, topic)
		if err != nil || len(all) == 0 {
			return kadm.ResourceConfig{}, err
		}
		return all[0], all[0].Err
	})
	if err != nil {
		if isAny(err, kerr.TopicAuthorizationFailed, kerr.ClusterAuthorizationFailed, kerr.UnsupportedVersion) || d.lacks(ctx, kmsg.DescribeConfigs) {
			return nil, 0, nil
		}
		return nil, 0, fmt.Errorf("reading its settings: %w", err)
	}
	actual := settings{}
	for _, c := range described.Configs {
		actual[c.Key] = strings.ToLower(c.MaybeValue())
	}
	fewest := math.MaxInt16
	for _, p := range t.Partitions {
		fewest = min(fewest, len(p.Replicas))
	}
	return actual, int16(fewest), nil
}

// lacks reports whether the service says that it has no such request.
func (d *driver) lacks(ctx context.Context, key kmsg.Key) bool {
	req := kmsg.NewPtrApiVersionsRequest()
	req.ClientSoftwareName, req.ClientSoftwareVersion = "mailroom", "1"
	resp, err := req.RequestWith(ctx, d.client)
	if err != nil || resp.ErrorCode != 0 {
		return false
	}
	return !slices.ContainsFunc(resp.ApiKeys, func(k kmsg.ApiVersionsResponseApiKey) bool { return k.ApiKey == key.Int16() })
}

// checkedTopics remembers when each topic last passed its check.
type checkedTopics struct {
	mu sync.Mutex
	at map[string]time.Time
}

func (c *checkedTopics) when(topic string) time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.at[topic]
}

func (c *checkedTopics) forget(topic string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.at, topic)
}

func (c *checkedTopics) add(topic string) {
	const limit = 10_000 // topics can come from each send
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.at == nil || len(c.at) >= limit {
		c.at = map[string]time.Time{}
	}
	c.at[topic] = time.Now()
}

// passDropped moves a partition's ledger up to the start of its log, and first reports any
// unsettled records that were before it. Only one call at a time may move a ledger's next.
func (s *session) passDropped(ctx context.Context, partition int32, l *ledger, start int64) error {
	s.mu.Lock()
	from, count := l.next, l.unsettledBefore(start)
	s.mu.Unlock()
	if count > 0 && useOf(s.queue) != Replies { // nobody waits for a reply that long
		what := fmt.Sprintf("up to %d messages, between offsets %d and %d of partition %d, were deleted from the topic", count, from, start-1, partition)
		err := s.driver.bus.ReportDropped(ctx, s.queue, what)
		if err != nil {
			return fmt.Errorf("%s, and that could not be recorded: %w", what, err)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if from != unknown && from < start {
		l.skip(start - 1)
	}
	return nil
}

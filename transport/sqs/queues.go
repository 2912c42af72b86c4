package sqs

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"

	"github.com/mailroom/mailroom/internal/names"
	"github.com/mailroom/mailroom/internal/wait"
	"github.com/mailroom/mailroom/transport/broker"
)

const (
	retention = 14 * 24 * 60 * 60 // seconds, the most

	// settling is how long after it is made a queue can be used.
	settling = time.Second

	// SQS keeps a deleted queue's name from use for a minute. So that a node can start
	// again sooner, a Temporary queue has spare names, which end in "---1" and so on.
	spareNames  = 99
	spareMarker = "---"

	maxURLs = 10_000 // that are remembered

	policy = `{"Version":"2012-10-17","Statement":[{"Effect":"Allow","Principal":{"Service":"sns.amazonaws.com"},` +
		`"Action":"sqs:SendMessage","Resource":%q,"Condition":{"ArnEquals":{"aws:SourceArn":%q}}}]}`
)

// stemOf leaves room for a spare's number and fifoSuffix in the 80 bytes of a name.
func stemOf(q broker.Queue) string {
	rule := names.Rule{Extra: "_", Max: 70}
	if q.Name == "" { // of the letter box
		return rule.Join(q.Topic)
	}
	return rule.Join(q.Topic, q.Name)
}

func queueName(q broker.Queue) string { return stemOf(q) + suffixOf(q) }

func (d *driver) Declare(ctx context.Context, q broker.Queue) (err error) {
	if q.Temporary {
		if err := d.takeLease(ctx, q); err != nil {
			return err
		}
	}
	var topic string
	if hasTopic(q) {
		if topic, err = d.declareTopic(ctx, q); err != nil || q.Name == "" {
			return err
		}
	}
	ready, err := d.declareQueue(ctx, q, topic)
	if err == nil {
		err = d.addWatch(ctx, q)
	}
	if err != nil {
		return err
	}
	return wait.For(ctx, time.Until(ready))
}

// declareQueue makes a queue, subscribes it unless topicARN is empty, and returns when it can be used.
func (d *driver) declareQueue(ctx context.Context, q broker.Queue, topicARN string) (ready time.Time, err error) {
	candidates, err := d.namesFor(ctx, q)
	if err != nil {
		return ready, err
	}
	for _, name := range candidates {
		var url string
		if url, ready, err = d.makeQueue(ctx, name, topicARN); codeOf(err) == "QueueDeletedRecently" {
			continue
		} else if err != nil {
			break
		}
		if d.remember(q, url); topicARN != "" {
			err = d.subscribe(ctx, topicARN, name)
		}
		break
	}
	return ready, err
}

// allNames returns the names that a queue may have.
func allNames(q broker.Queue) []string {
	all := []string{queueName(q)}
	if q.Temporary {
		stem := stemOf(q)
		for i := range spareNames {
			all = append(all, stem+spareMarker+strconv.Itoa(i+1)+suffixOf(q))
		}
	}
	return all
}

// namesFor returns the names that a queue may take. One that is in use, or that a
// crash has left, comes first.
func (d *driver) namesFor(ctx context.Context, q broker.Queue) ([]string, error) {
	all := allNames(q)
	if !q.Temporary {
		return all, nil
	}
	if url := d.recall(q); url != "" {
		return slices.Insert(all, 0, path.Base(url)), nil
	}
	urls, err := d.findLeftovers(ctx, q)
	for _, url := range urls {
		all = slices.Insert(all, 0, path.Base(url))
	}
	return all, err
}

// findLeftovers returns the URLs of the queues that have one of q's names.
func (d *driver) findLeftovers(ctx context.Context, q broker.Queue) ([]string, error) {
	out, err := d.sqs.ListQueues(ctx, &awssqs.ListQueuesInput{QueueNamePrefix: aws.String(stemOf(q))})
	if err != nil {
		return nil, classify(err)
	}
	all := allNames(q)
	return slices.DeleteFunc(out.QueueUrls, func(url string) bool { return !slices.Contains(all, path.Base(url)) }), nil
}

// makeQueue calls CreateQueue even for a queue that is found, since only that tells
// one that is being deleted, and would lose what it is sent.
func (d *driver) makeQueue(ctx context.Context, name, topicARN string) (url string, ready time.Time, err error) {
	if url, err = d.findQueue(ctx, name); unlessMissing(err) != nil {
		return "", ready, err
	}
	attributes := map[string]string{"MessageRetentionPeriod": strconv.Itoa(retention)}
	if strings.HasSuffix(name, fifoSuffix) {
		attributes["FifoQueue"], attributes["DeduplicationScope"], attributes["FifoThroughputLimit"] = "true", "messageGroup", "perMessageGroupId"
	}
	if topicARN != "" {
		attributes["Policy"] = fmt.Sprintf(policy, queueARN(topicARN, name), topicARN)
	}
	out, err := d.sqs.CreateQueue(ctx, &awssqs.CreateQueueInput{QueueName: &name, Attributes: attributes})
	switch {
	case url != "" && (err == nil || codeOf(err) == "QueueNameExists"): // it compares only the attributes that it is given
		return url, ready, d.checkQueue(ctx, url, topicARN)
	case err != nil:
		return "", ready, classify(err)
	}
	return aws.ToString(out.QueueUrl), time.Now().Add(settling), nil
}

func (d *driver) Remove(ctx context.Context, q broker.Queue) error {
	if q.Temporary {
		return d.removeLeased(ctx, q)
	}
	d.used.forget(q) // its watch goes when a node finds no queue to rescue
	return d.removeKnown(ctx, q)
}

// removeKnown removes a queue under the name that this node uses for it, fit or not.
func (d *driver) removeKnown(ctx context.Context, q broker.Queue) (err error) {
	url := d.recall(q)
	if url == "" {
		url, err = d.findQueue(ctx, queueName(q))
	}
	if unlessMissing(err) != nil {
		return err
	}
	if err := d.remove(ctx, q, url); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.urls, q)
	return nil
}

// remove takes an empty url for a queue that has gone, and may have left its subscription.
func (d *driver) remove(ctx context.Context, q broker.Queue, url string) error {
	name := path.Base(cmp.Or(url, queueName(q)))
	if err := unlessMissing(d.detach(ctx, q, name)); err != nil || url == "" {
		return err
	}
	_, err := d.sqs.DeleteQueue(ctx, &awssqs.DeleteQueueInput{QueueUrl: &url})
	return unlessMissing(classify(err))
}

func (d *driver) findQueue(ctx context.Context, name string) (string, error) {
	out, err := d.sqs.GetQueueUrl(ctx, &awssqs.GetQueueUrlInput{QueueName: &name})
	if err != nil {
		return "", classify(err)
	}
	return aws.ToString(out.QueueUrl), nil
}

// urlOf checks a queue that it has not seen before, since it may not have been declared.
func (d *driver) urlOf(ctx context.Context, q broker.Queue) (string, error) {
	if url := d.recall(q); url != "" {
		return url, nil
	}
	url, err := d.findQueue(ctx, queueName(q))
	if err != nil {
		return "", err
	}
	if err := d.checkQueue(ctx, url, ""); err != nil {
		return "", err
	}
	d.remember(q, url)
	return url, nil
}

func (d *driver) recall(q broker.Queue) string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.urls[q]
}

func (d *driver) remember(q broker.Queue, url string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.urls) >= maxURLs { // a spare name could not be found again
		maps.DeleteFunc(d.urls, func(q broker.Queue, _ string) bool { return !q.Temporary })
	}
	d.urls[q] = url
}

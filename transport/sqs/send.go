package sqs

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sns"
	snstypes "github.com/aws/aws-sdk-go-v2/service/sns/types"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/google/uuid"

	"github.com/mailroom/mailroom/transport/broker"
)

func (d *driver) Send(ctx context.Context, m broker.Outgoing) error {
	in := &awssqs.SendMessageInput{DelaySeconds: seconds(min(m.Delay, maxDelay))}
	body, attributes := encode(m.Record, m.Delay)
	if in.MessageBody, in.MessageAttributes = &body, attributes; m.To.Ordered {
		in.MessageGroupId, in.MessageDeduplicationId = groupOf(m.Key), fresh()
	}
	if m.To.Name == "" {
		return d.publish(ctx, m.To, in)
	}
	url, err := d.urlOf(ctx, m.To)
	if err == nil {
		d.used.note(m.To, nil) // with ManualTopology, nothing has declared it
		in.QueueUrl = &url
		_, err = d.sqs.SendMessage(ctx, in)
	}
	return classify(err)
}

// publish sends a message through SNS, which has no delay: see [session.postpone].
func (d *driver) publish(ctx context.Context, to broker.Queue, m *awssqs.SendMessageInput) error {
	arn, err := d.topicARN(ctx, to)
	if err != nil {
		return err
	}
	attributes := make(map[string]snstypes.MessageAttributeValue, len(m.MessageAttributes))
	for name, value := range m.MessageAttributes {
		attributes[name] = snstypes.MessageAttributeValue{DataType: value.DataType, StringValue: value.StringValue}
	}
	_, err = d.sns.Publish(ctx, &sns.PublishInput{
		TopicArn: &arn, Message: m.MessageBody, MessageAttributes: attributes,
		MessageGroupId: m.MessageGroupId, MessageDeduplicationId: m.MessageDeduplicationId,
	})
	return classify(err)
}

// fresh returns a deduplication ID that drops nothing, or a group that waits for no other.
func fresh() *string { return aws.String(uuid.NewString()) }

// groupOf returns the message group of a key.
func groupOf(key string) *string {
	if key == "" {
		return fresh()
	} else if len(key) > 128 || strings.ContainsFunc(key, func(r rune) bool { return r <= ' ' || r > '~' }) {
		sum := sha256.Sum256([]byte(key))
		key = hex.EncodeToString(sum[:])
	}
	return &key
}

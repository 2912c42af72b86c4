package servicebus

import (
	"context"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"
)

// These are the parts of the SDK that the driver uses, with the SDK's own signatures.

type manager interface {
	serviceTime(context.Context) (time.Time, error) // the driver's own: see sdkManager
	GetNamespaceProperties(context.Context, *admin.GetNamespacePropertiesOptions) (admin.GetNamespacePropertiesResponse, error)
	GetTopic(context.Context, string, *admin.GetTopicOptions) (*admin.GetTopicResponse, error)
	CreateTopic(context.Context, string, *admin.CreateTopicOptions) (admin.CreateTopicResponse, error)
	GetQueue(context.Context, string, *admin.GetQueueOptions) (*admin.GetQueueResponse, error)
	CreateQueue(context.Context, string, *admin.CreateQueueOptions) (admin.CreateQueueResponse, error)
	DeleteQueue(context.Context, string, *admin.DeleteQueueOptions) (admin.DeleteQueueResponse, error)
	GetSubscription(context.Context, string, string, *admin.GetSubscriptionOptions) (*admin.GetSubscriptionResponse, error)
	CreateSubscription(context.Context, string, string, *admin.CreateSubscriptionOptions) (admin.CreateSubscriptionResponse, error)
	DeleteSubscription(context.Context, string, string, *admin.DeleteSubscriptionOptions) (admin.DeleteSubscriptionResponse, error)
}

type sender interface {
	SendMessage(context.Context, *azservicebus.Message, *azservicebus.SendMessageOptions) error
	CancelScheduledMessages(context.Context, []int64, *azservicebus.CancelScheduledMessagesOptions) error
	Close(context.Context) error
}

type reader interface {
	ReceiveMessages(context.Context, int, *azservicebus.ReceiveMessagesOptions) ([]*azservicebus.ReceivedMessage, error)
	PeekMessages(context.Context, int, *azservicebus.PeekMessagesOptions) ([]*azservicebus.ReceivedMessage, error)
	CompleteMessage(context.Context, *azservicebus.ReceivedMessage, *azservicebus.CompleteMessageOptions) error
	Close(context.Context) error
}

type receiver interface {
	reader
	RenewMessageLock(context.Context, *azservicebus.ReceivedMessage, *azservicebus.RenewMessageLockOptions) error
	AbandonMessage(context.Context, *azservicebus.ReceivedMessage, *azservicebus.AbandonMessageOptions) error
}

type sessionReceiver interface {
	reader
	RenewSessionLock(context.Context, *azservicebus.RenewSessionLockOptions) error
}

// client is one connection, which is made at its first use. The SDK mends a broken
// one only in some of its retries, and never to accept a session, so the driver
// replaces a client that has failed. Close also closes all that the client has made.
type client interface {
	sender(name string) (sender, error)
	receiver(e entity) (receiver, error)
	deadLetterReceiver(e entity) (receiver, error)
	accept(ctx context.Context, e entity, session string) (sessionReceiver, error)
	acceptNext(ctx context.Context, e entity) (sessionReceiver, error)
	Close(context.Context) error
}

type sdkClient struct{ *azservicebus.Client }

func (c sdkClient) sender(name string) (sender, error) { return c.NewSender(name, nil) }

func (c sdkClient) receiver(e entity) (receiver, error) { return c.newReceiver(e, nil) }

func (c sdkClient) deadLetterReceiver(e entity) (receiver, error) {
	return c.newReceiver(e, &azservicebus.ReceiverOptions{SubQueue: azservicebus.SubQueueDeadLetter})
}

func (c sdkClient) newReceiver(e entity, options *azservicebus.ReceiverOptions) (receiver, error) {
	if e.isQueue() {
		return c.NewReceiverForQueue(e.name, options)
	}
	return c.NewReceiverForSubscription(e.name, e.subscription, options)
}

func (c sdkClient) accept(ctx context.Context, e entity, session string) (sessionReceiver, error) {
	if e.isQueue() {
		return c.AcceptSessionForQueue(ctx, e.name, session, nil)
	}
	return c.AcceptSessionForSubscription(ctx, e.name, e.subscription, session, nil)
}

func (c sdkClient) acceptNext(ctx context.Context, e entity) (sessionReceiver, error) {
	if e.isQueue() {
		return c.AcceptNextSessionForQueue(ctx, e.name, nil)
	}
	return c.AcceptNextSessionForSubscription(ctx, e.name, e.subscription, nil)
}

package actors

import (
	"time"

	"github.com/mailroom/mailroom/internal/router"
)

// SendOption is a setting of one send.
type SendOption = router.SendOption

// Confirm makes a send wait until every handler is done with the message, and
// return their errors, joined. If the sender gives up, the message goes on, and
// a later failure is dead-lettered.
func Confirm() SendOption { return router.SendOption{Kind: router.Confirm} }

// To sends to the node with this name, and no other.
func To(node string) SendOption { return router.SendOption{Kind: router.To, Name: node} }

// OnlyFor makes a Publish reach the subscription with this name, and no other. A store
// or broker keeps it until that runs. Elsewhere, its absence is [ErrNoHandler].
func OnlyFor(subscription string) SendOption {
	return router.SendOption{Kind: router.OnlyFor, Name: subscription}
}

// OnTopic sends one message to this topic, in place of its type's. If the type goes to a broker, the topic is the
// broker's. In memory and the cluster, a Publish reaches those who [Listen] on the topic, and no subscription.
func OnTopic(name string) SendOption { return router.SendOption{Kind: router.OnTopic, Name: name} }

// ByKey gives the message its key, in place of the type's registered [Key].
func ByKey(key string) SendOption { return router.SendOption{Kind: router.ByKey, Name: key} }

// ID gives the message its ID.
func ID(id string) SendOption { return router.SendOption{Kind: router.ID, Name: id} }

// After holds the message for d. It then takes its place in line.
func After(d time.Duration) SendOption { return router.SendOption{Kind: router.After, Wait: d} }

// At holds the message until t. It then takes its place in line.
func At(t time.Time) SendOption { return router.SendOption{Kind: router.At, At: t} }

// Priority gives the message its level, from 1, in a mailbox with Priorities.
func Priority(level int) SendOption { return router.SendOption{Kind: router.Priority, Level: level} }

// Header attaches text that travels with the message.
func Header(key, value string) SendOption {
	return router.SendOption{Kind: router.Header, Name: key, Value: value}
}

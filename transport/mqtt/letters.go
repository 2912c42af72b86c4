package mqtt

import (
	"context"

	"github.com/eclipse/paho.golang/paho"

	"github.com/mailroom/mailroom/transport/broker"
)

// A letter is a retained message, on a topic of its own below the box.

func letterTopic(box, serial string) string { return topicOf(box) + "/_letter/" + levelOf(serial) }

// lettersOf returns the filter that matches all the letters of a box.
func lettersOf(box string) string { return topicOf(box) + "/_letter/+" }

func (*driver) DeclareLetters(context.Context, string) error { return nil }

func (d *driver) PutLetter(ctx context.Context, box string, r broker.Record) error {
	return d.publish(ctx, retain(messageOf(letterTopic(box, r.Headers[broker.SerialHeader]), r)))
}

func (d *driver) Letters(ctx context.Context, box string, use func(broker.Record)) error {
	if !broker.IsRoster(box) {
		return d.scan(ctx, lettersOf(box), func(p *paho.Publish) { use(letterOf(p)) })
	}
	letters, err := d.mirrored(ctx, box)
	for _, p := range letters {
		use(letterOf(p))
	}
	return err
}

func letterOf(p *paho.Publish) broker.Record {
	r := recordOf(p)
	if p.Properties.User.Get(emptyProperty) != "" {
		r.Body = nil
	}
	return r
}

func (d *driver) DeleteLetters(ctx context.Context, box string, serials []string) error {
	topics := make([]string, len(serials))
	for i, serial := range serials {
		topics[i] = letterTopic(box, serial)
	}
	return d.deleteRetained(ctx, topics)
}

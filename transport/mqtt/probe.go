package mqtt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/eclipse/paho.golang/paho"

	"github.com/mailroom/mailroom/internal/sentinel"
	"github.com/mailroom/mailroom/transport/broker"
)

// Mosquitto confirms a message that it drops because a session is full, and does not
// tell a client its limits. So Open fills a scratch session and sees what comes back.
// A session gets one copy of a message for each of its filters that matches, so a few
// small messages make a long queue.
const (
	probeLevels   = 10 // which 1,024 filters match
	probeMessages = 11
	probePayload  = 400 // bytes, which come to over 4 MiB
	probeExpiry   = 120 // seconds, in case this process dies
	probePause    = 200 * time.Millisecond
)

// checkServer refuses one that drops what it has confirmed, or does not keep to a consumer's window.
func (d *driver) checkServer(ctx context.Context, sender *conn) error {
	kept, complete, err := d.probe(ctx, sender)
	overruns := false
	if err == nil && complete {
		overruns, err = d.overrunsWindow(ctx, sender)
	}
	switch {
	case errors.Is(err, sentinel.ErrInvalid):
		return fmt.Errorf("mqtt: checking that the server keeps a long queue, which Config.AcceptLoss skips: %w", err)
	case err != nil:
		return fmt.Errorf("%w: mqtt: checking that the server keeps a long queue, which Config.AcceptLoss skips: %w", broker.ErrUnavailable, err)
	case !complete:
		return sentinel.Invalidf("mqtt: the server kept only %d of the messages that it confirmed for a consumer that was away; "+
			"set Config.AcceptLoss, or give mosquitto.conf these lines, of which the last three keep messages through a crash and cannot be checked: "+
			`"max_queued_messages 0", "max_queued_bytes 0", "persistence true", "autosave_on_changes true", "autosave_interval 1"`, kept)
	case overruns:
		return sentinel.Unsupportedf("mqtt: the server sends a consumer more messages than it asks for, as Mosquitto 2.0.11 does, " +
			"which is unsafe under a backlog; upgrade it to Mosquitto 2.0.20 or later, or set Config.AcceptLoss")
	}
	return nil
}

// overrunsWindow acknowledges one message of a full window, and sees whether more than one comes for it.
func (d *driver) overrunsWindow(ctx context.Context, sender *conn) (bool, error) {
	const window = 2
	c, err := d.connect(ctx, login{window: window})
	if err != nil {
		return false, err
	}
	defer c.close()
	filler := &paho.Publish{Topic: ownTopics + "probe/" + newID()}
	mark := &paho.Publish{Topic: filler.Topic + "/mark"} // with QoS 0, which no window holds back
	if err := c.collect(ctx, filler.Topic, mark.Topic); err != nil {
		return false, err
	}
	if err := sender.publish(ctx, slices.Repeat([]*paho.Publish{filler}, 3*window)...); err != nil {
		return false, err
	}
	first, err := c.takeDue(ctx)
	if err != nil {
		return false, err
	}
	if err := errors.Join(ack(ctx, tokensOf(first[:1])), c.sync(ctx), c.write(ctx, mark.Packet())); err != nil {
		return false, err
	}
	limited, cancel := context.WithTimeout(ctx, probePause) // in case a server does hold the mark back
	defer cancel()
	for count := len(first); count <= window+1; count++ {
		next, err := c.take(limited, 1)
		if err != nil || next[0].Topic == mark.Topic {
			return false, cmp.Or(context.Cause(c.ctx), ctx.Err())
		}
	}
	return true, nil
}

func (d *driver) probe(ctx context.Context, sender *conn) (kept int, complete bool, err error) {
	name := newID()
	scratch := login{id: "mailroom-probe-" + name, expiry: probeExpiry, window: maxWindow}
	base := ownTopics + "probe/" + name[:16]
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
		defer cancel()
		_ = d.erase(ctx, scratch.id) // or else it expires
	}()
	if err := d.fill(ctx, sender, scratch, base); err != nil {
		return 0, false, err
	}
	c, err := d.connect(ctx, scratch)
	if err != nil {
		return 0, false, err
	}
	defer c.close()
	return countKept(ctx, c, base)
}

// fill makes the scratch session, and sends it the filler and then a last message while it is away.
func (d *driver) fill(ctx context.Context, sender *conn, scratch login, base string) error {
	c, err := d.connect(ctx, scratch)
	if err != nil {
		return err
	}
	for part := range slices.Chunk(append(overlappingFilters(base), base+"/+"), 128) { // a server may take only small packets
		if err = c.collect(ctx, part...); err != nil {
			break
		}
	}
	c.close()
	if err != nil {
		return err
	}
	filler := &paho.Publish{Topic: base + strings.Repeat("/x", probeLevels), Payload: make([]byte, probePayload)}
	return sender.publish(ctx, append(slices.Repeat([]*paho.Publish{filler}, probeMessages), &paho.Publish{Topic: base + "/last"})...)
}

// overlappingFilters returns all the filters that match base and probeLevels levels named x.
func overlappingFilters(base string) []string {
	filters := []string{base}
	for range probeLevels {
		var longer []string
		for _, filter := range filters {
			longer = append(longer, filter+"/x", filter+"/+")
		}
		filters = longer
	}
	return filters
}

// countKept reads the scratch session. Whenever nothing comes, it acknowledges what has, in
// case the server waits for that, and sends a mark. If a mark comes first, the last message was dropped.
// It does not acknowledge sooner, since Mosquitto may write its whole database each time.
func countKept(ctx context.Context, c *conn, base string) (kept int, complete bool, err error) {
	var unacked []*token
	for quiet := time.Duration(0); quiet < markLimit; {
		limited, cancel := context.WithTimeout(ctx, probePause)
		batch, err := c.take(limited, maxWindow)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
			quiet += probePause
			err = errors.Join(ack(ctx, unacked), c.publish(ctx, &paho.Publish{Topic: base + "/mark"}))
			unacked = nil
		}
		if err != nil {
			return 0, false, err
		}
		for _, a := range batch {
			switch lastLevel(a.Topic) {
			case "last": // a server that drops the oldest leaves an odd number
				return kept, kept > 0 && kept%probeMessages == 0, nil
			case "mark":
				return kept, false, nil
			}
			kept++
			quiet = 0
		}
		unacked = append(unacked, tokensOf(batch)...)
	}
	return 0, false, errNoMark
}

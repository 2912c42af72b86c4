package session

import (
	"strings"
	"testing"

	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/wire"
	"github.com/mailroom/mailroom/transport"
)

// noticer has notices that each fill a frame. The first few must go together.
type noticer struct {
	*sender
	left, together int
}

func (n *noticer) Notice() (*wire.Control, bool) {
	if n.left == 0 {
		return nil, false
	}
	n.left, n.together = n.left-1, n.together-1
	return &wire.Control{Table: &wire.Table{Name: strings.Repeat("n", frameTarget)}}, n.together > 0
}

func TestNoticesTakeTurnsWithMessages(t *testing.T) {
	s := &noticer{sender: newSender(new(Buffers)), left: 5, together: 3}
	s.Outbound = NewOutbound[int](s, s, new(Buffers))
	for n := range 5 {
		s.send(n, Label{Kind: new(Kind)}, transport.Message{Payload: transport.Payload{Body: make([]byte, frameTarget)}})
	}
	s.nextFrame() // the ping
	order := ""
	for f := s.nextFrame(); f != nil; f = s.nextFrame() {
		order += map[bool]string{true: "n", false: "m"}[f.bytes[headerSize] == itemControl]
	}
	check.Equal(t, order, "nnnmnmnmmm")
}

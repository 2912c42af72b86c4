package cluster

import (
	"errors"
	"net"
	"sync"
)

// recordBytes is the most that TLS puts in a record, and so in one system call.
const recordBytes = 16 << 10

// bufferFrom returns an empty one, with room for the records of a frame or two.
func bufferFrom(spare *sync.Pool) *[]byte {
	if b, ok := spare.Get().(*[]byte); ok {
		return b
	}
	return new(make([]byte, 0, 10*recordBytes))
}

// cork lies under TLS, and joins the records of one large write.
type cork struct {
	net.Conn
	spare *sync.Pool

	mu   sync.Mutex // the reader writes too, as when TLS changes keys
	held *[]byte    // nil while it is open
}

// around runs write, and then sends what that has written.
func (c *cork) around(write func() error) error {
	c.mu.Lock()
	c.held = bufferFrom(c.spare)
	c.mu.Unlock()
	err := write()
	c.mu.Lock()
	defer c.mu.Unlock()
	err = errors.Join(err, c.flush())
	c.spare.Put(c.held)
	c.held = nil
	return err
}

func (c *cork) Write(record []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held == nil {
		return c.Conn.Write(record)
	}
	if len(*c.held)+len(record) > cap(*c.held) {
		if err := c.flush(); err != nil {
			return 0, err
		}
	}
	*c.held = append(*c.held, record...)
	return len(record), nil
}

func (c *cork) flush() error {
	_, err := c.Conn.Write(*c.held)
	*c.held = (*c.held)[:0]
	return err
}

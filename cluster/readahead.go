package cluster

import (
	"net"
	"sync"
)

// readAhead lies under TLS, which reads about a record at a time. While more than that is
// arriving, it reads many in one system call. A quiet connection holds no buffer.
type readAhead struct {
	net.Conn
	spare *sync.Pool

	buffer *[]byte
	unread []byte // of that
	isBusy bool   // the last read of the connection suggests that more is waiting
}

func (r *readAhead) Read(p []byte) (int, error) {
	if len(r.unread) == 0 && !r.isBusy {
		r.release()
		n, err := r.Conn.Read(p)
		r.isBusy = n == len(p)
		return n, err
	}
	if len(r.unread) == 0 {
		if r.buffer == nil {
			r.buffer = bufferFrom(r.spare)
		}
		all := (*r.buffer)[:cap(*r.buffer)]
		n, err := r.Conn.Read(all)
		if n == 0 { // or the error comes again
			return 0, err
		}
		r.unread, r.isBusy = all[:n], n >= recordBytes
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

func (r *readAhead) release() {
	if r.buffer != nil {
		r.spare.Put(r.buffer)
		r.buffer, r.unread = nil, nil
	}
}

package main

import (
	"net"
	"sync"
	"time"
)

// distant is some TCP proxies. Each holds every chunk for a time in each direction, and does not limit bandwidth.
type distant struct {
	mu      sync.Mutex
	proxies map[string]net.Listener
	conns   []net.Conn
	tasks   sync.WaitGroup
}

// reach returns an address that leads to addr, so far away.
func (d *distant) reach(addr string, distance time.Duration) string {
	if distance == 0 {
		return addr
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.proxies == nil {
		d.proxies = map[string]net.Listener{}
	}
	if d.proxies[addr] == nil {
		proxy := must(net.Listen("tcp", "127.0.0.1:0"))
		d.proxies[addr] = proxy
		d.tasks.Go(func() { d.serve(proxy, addr, distance) })
	}
	return d.proxies[addr].Addr().String()
}

func (d *distant) serve(proxy net.Listener, addr string, distance time.Duration) {
	for {
		near, err := proxy.Accept()
		if err != nil {
			return
		}
		far, err := net.Dial("tcp", addr)
		if err != nil {
			_ = near.Close()
			continue
		}
		d.mu.Lock()
		if d.conns = append(d.conns, near, far); d.proxies == nil {
			_, _ = near.Close(), far.Close()
		}
		d.mu.Unlock()
		d.tasks.Go(func() { relay(near, far, distance) })
		d.tasks.Go(func() { relay(far, near, distance) })
	}
}

func relay(from, to net.Conn, distance time.Duration) {
	type chunk struct {
		data []byte
		due  time.Time
	}
	chunks, written := make(chan chunk, 4096), make(chan struct{})
	go func() {
		defer close(written)
		defer to.Close()
		for c := range chunks {
			time.Sleep(time.Until(c.due))
			_, _ = to.Write(c.data) // if that fails, so does the other direction's read
		}
	}()
	for buffer := make([]byte, 256<<10); ; {
		n, err := from.Read(buffer)
		if err != nil {
			break
		}
		chunks <- chunk{append([]byte(nil), buffer[:n]...), time.Now().Add(distance)}
	}
	close(chunks)
	<-written
}

func (d *distant) close() {
	d.mu.Lock()
	for _, proxy := range d.proxies {
		_ = proxy.Close()
	}
	for _, c := range d.conns {
		_ = c.Close()
	}
	d.proxies = nil
	d.mu.Unlock()
	d.tasks.Wait()
}

package testenv

import (
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Proxy is a faulty network link in front of a real server.
type Proxy struct {
	Addr string

	// Down refuses new connections.
	Down atomic.Bool
	// Frozen holds all traffic, without closing anything.
	Frozen atomic.Bool
	// Mute discards what the server sends.
	Mute atomic.Bool
	// Writes counts the chunks that clients have sent.
	Writes atomic.Int64

	target  string
	trigger atomic.Pointer[func([]byte) bool]
	mu      sync.Mutex
	conns   map[net.Conn]bool
}

// StartProxy starts a proxy to target.
func StartProxy(t TB, target string) *Proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	p := &Proxy{Addr: listener.Addr().String(), target: target, conns: map[net.Conn]bool{}}
	t.Cleanup(func() {
		_ = listener.Close()
		p.Down.Store(true)
		p.Frozen.Store(false)
		p.Cut()
	})
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go p.serve(client)
		}
	}()
	return p
}

// Cut closes every open connection.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for conn := range p.conns {
		_ = conn.Close()
	}
}

// LoseReply lets the next request that matches reach the server, and cuts its
// connection in place of the reply. The channel closes once it has matched.
func (p *Proxy) LoseReply(matches func(request []byte) bool) <-chan struct{} {
	var once atomic.Bool
	fired := make(chan struct{})
	p.trigger.Store(new(func(request []byte) bool {
		if once.Load() || !matches(request) || once.Swap(true) {
			return false
		}
		close(fired)
		return true
	}))
	return fired
}

func (p *Proxy) serve(client net.Conn) {
	defer client.Close()
	server, err := net.DialTimeout("tcp", p.target, time.Second)
	if err != nil {
		return
	}
	defer server.Close()
	p.mu.Lock()
	p.conns[client] = true
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.conns, client)
	}()
	if p.Down.Load() {
		return
	}

	var doomed atomic.Bool
	go p.pump(server, client, func(chunk []byte) (pass, open bool) {
		p.Writes.Add(1)
		if trigger := p.trigger.Load(); trigger != nil && (*trigger)(chunk) {
			doomed.Store(true)
		}
		return true, true
	})
	p.pump(client, server, func([]byte) (pass, open bool) { return !p.Mute.Load(), !doomed.Load() })
}

func (p *Proxy) pump(to, from net.Conn, inspect func([]byte) (pass, open bool)) {
	defer to.Close()
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		for p.Frozen.Load() {
			time.Sleep(5 * time.Millisecond)
		}
		if err != nil {
			return
		}
		pass, open := inspect(buffer[:n])
		if !open {
			return
		}
		if pass {
			if _, err := to.Write(buffer[:n]); err != nil {
				return
			}
		}
	}
}

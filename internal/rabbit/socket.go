package rabbit

import (
	"net"
	"sync"
)

// chunk is a piece of the write buffer, which so grows without copying, and
// holds no memory while idle.
type chunk [64 << 10]byte

var chunks = sync.Pool{New: func() any { return new(chunk) }}

// socket gathers writes. amqp091 flushes after every publish and ack, and holds
// its locks while it does; here a write only appends to a buffer, and whatever
// piles up during one system call goes out in the next.
//
// The buffer is bounded by its writers: publishes by the confirm window, acks
// by the prefetch.
type socket struct {
	net.Conn

	mu      sync.Mutex
	ready   sync.Cond
	pending [][]byte // each the start of a chunk
	err     error
}

func newSocket(conn net.Conn) *socket {
	s := &socket{Conn: conn}
	s.ready.L = &s.mu
	go s.flush()
	return s
}

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return 0, s.err
	}
	for rest := p; len(rest) > 0; {
		last := len(s.pending) - 1
		if last < 0 || len(s.pending[last]) == len(chunk{}) {
			fresh, _ := chunks.Get().(*chunk)
			s.pending = append(s.pending, fresh[:0])
			last++
		}
		n := min(len(rest), len(chunk{})-len(s.pending[last]))
		s.pending[last] = append(s.pending[last], rest[:n]...)
		rest = rest[n:]
	}
	s.ready.Signal()
	return len(p), nil
}

func (s *socket) flush() {
	var buffer, scratch [][]byte
	for {
		s.mu.Lock()
		for len(s.pending) == 0 && s.err == nil {
			s.ready.Wait()
		}
		buffer, s.pending = s.pending, buffer[:0]
		closed := s.err != nil
		s.mu.Unlock()
		if closed {
			return
		}
		scratch = append(scratch[:0], buffer...)
		if _, err := new(net.Buffers(scratch)).WriteTo(s.Conn); err != nil {
			_ = s.fail(err)
			return
		}
		for _, written := range buffer {
			chunks.Put((*chunk)(written[:len(chunk{})]))
		}
		clear(buffer)
	}
}

func (s *socket) Close() error { return s.fail(net.ErrClosed) }

func (s *socket) fail(err error) error {
	s.mu.Lock()
	if s.err == nil {
		s.err = err
	}
	s.ready.Signal()
	s.mu.Unlock()
	return s.Conn.Close()
}

package rabbit

import (
	"net"
	"sync"
)

// keepBuffer is the largest write buffer that is kept for reuse.
const keepBuffer = 4 << 20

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
	pending []byte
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
	s.pending = append(s.pending, p...)
	s.ready.Signal()
	return len(p), nil
}

func (s *socket) flush() {
	var buffer []byte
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
		if _, err := s.Conn.Write(buffer); err != nil {
			_ = s.fail(err)
			return
		}
		if cap(buffer) > keepBuffer {
			buffer = nil
		}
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

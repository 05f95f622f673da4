package main

import (
	"net"
	"os"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

const roundTrip = time.Millisecond

// behindSlowLink returns an address that reaches addr with a round trip of at
// least a millisecond. The link is another process, so its allocations are not counted.
func behindSlowLink(scope *testenv.Scope, addr string) string {
	link := testenv.Addr(scope)
	testenv.Run(scope, &testenv.Process{Path: must(os.Executable()), Args: []string{"-delay-to", addr, link}, Ready: testenv.Listening(link)})
	return link
}

// slowLink delays what clients send, without limiting how much is on its way.
func slowLink(listen, target string) {
	type chunk struct {
		data []byte
		due  time.Time
	}
	pass := func(to, from net.Conn, delay time.Duration) {
		chunks := make(chan chunk, 1024)
		defer close(chunks)
		go func() {
			defer to.Close()
			for c := range chunks {
				time.Sleep(time.Until(c.due))
				_, _ = to.Write(c.data)
			}
		}()
		for buffer := make([]byte, 64<<10); ; {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			chunks <- chunk{append([]byte(nil), buffer[:n]...), time.Now().Add(delay)}
		}
	}
	for listener := must(net.Listen("tcp", listen)); ; {
		client, server := must(listener.Accept()), must(net.Dial("tcp", target))
		go pass(server, client, roundTrip)
		go pass(client, server, 0)
	}
}

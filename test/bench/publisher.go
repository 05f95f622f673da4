package main

import (
	"fmt"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// stockPublisher is watermill-amqp's, with confirms and a pool of channels.
func stockPublisher(channels int) message.Publisher {
	config := wamqp.NewDurableQueueConfig(broker().URL())
	config.Publish.ConfirmDelivery, config.Publish.ChannelPoolSize = true, channels
	return must(wamqp.NewPublisher(config, watermill.NopLogger{}))
}

func (b *bench) publisher() {
	for _, v := range []struct {
		queueType              string
		callers, perCall, size int
		floor                  float64
	}{
		{"classic", 1, 100, 256, 8}, {"quorum", 1, 100, 256, 8}, {"classic", 64, 1, 256, 1.5}, {"quorum", 64, 1, 256, 1.5},
		{"classic", 1, 1, 100, 0}, {"classic", 16, 1, 100, 0}, {"classic", 256, 1, 100, 0}, {"classic", 16, 1, 1_000_000, 0},
	} {
		name := fmt.Sprintf("publisher, %s queue, %s, %d a call, %s", v.queueType, callersName(v.callers), v.perCall, bytesName(v.size))
		b.compare(name, func(scope *testenv.Scope) (func() result, []side) {
			ids, body := newKeys(0), document(v.size)
			run := func(p message.Publisher) func() result {
				scope.Cleanup(func() { check(p.Close()) })
				return func() result {
					scope := &testenv.Scope{}
					defer scope.Close()
					queue, _ := newQueue(scope, v.queueType)
					return b.load(v.callers, v.perCall, func() {
						messages := make([]*message.Message, v.perCall)
						for i := range messages {
							messages[i] = message.NewMessage(ids.next(), body)
						}
						check(p.Publish(queue, messages...))
					})()
				}
			}
			return run(must(publisher.New(publisher.Config{URL: broker().URL()}))),
				[]side{baseline("stock, with confirms and a channel pool", v.floor, run(stockPublisher(v.callers)), run(stockPublisher(max(1, v.callers/4))))}
		})
	}
}

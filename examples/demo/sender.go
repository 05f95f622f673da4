package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/publisher"
)

func runSender(ctx context.Context, amqpURL string, orders, rounds int, pause time.Duration) error {
	to, err := publisher.New(publisher.Config{URL: amqpURL})
	if err != nil {
		return err
	}
	defer to.Close()
	for {
		if err := sendRound(ctx, amqpURL, orders, to); err != nil {
			return err
		}
		rounds--
		if rounds <= 0 {
			return nil
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil
		}
	}
}

// sendRound reads the ledger from a queue that lasts as long as the round.
func sendRound(ctx context.Context, amqpURL string, orders int, to *publisher.Publisher) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	conn, err := amqp.Dial(amqpURL)
	if err != nil {
		return err
	}
	defer conn.Close()
	ch, err := conn.Channel()
	if err != nil {
		return err
	}
	queue, err := ch.QueueDeclare("round-"+rand.Text()[:8], false, true, true, false, nil)
	if err != nil {
		return err
	}
	deliveries, err := ch.Consume(queue.Name, "", true, true, false, false, nil)
	if err != nil {
		return err
	}

	ledger := make(chan line)
	go func() {
		seen := map[string]bool{} // a line may be sent twice too
		for d := range deliveries {
			var l line
			if seen[d.MessageId] || json.Unmarshal(d.Body, &l) != nil {
				continue
			}
			seen[d.MessageId] = true
			select {
			case ledger <- l:
			case <-ctx.Done():
				return
			}
		}
	}()
	return run(ctx, orders, queue.Name, to, ledger)
}

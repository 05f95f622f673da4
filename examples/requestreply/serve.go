package main

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/components/requestreply"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
)

// payFunc does the work of a command.
type payFunc func(context.Context, charge) (receipt, error)

// serve answers every call, and pays for each order once.
func serve(c *consumer.Consumer, guard *dedup.Guard, backend requestreply.Backend[receipt], pay payFunc) {
	eachCall := &dedup.MiddlewareConfig{Key: dedup.KeyFromHeader(requestreply.OperationIDMetadataKey)}
	c.HandleQueue(consumer.Queue{Name: commandQueue, Dedup: eachCall}, consumer.JSON(func(ctx context.Context, cmd charge) error {
		paid, err := payOnce(ctx, guard, cmd, pay)
		if err != nil && !dedup.IsPermanent(err) {
			return err // The caller takes the first reply as final, so it gets none yet.
		}
		return backend.OnCommandProcessed(ctx, requestreply.BackendOnCommandProcessedParams[receipt]{
			Command: cmd, CommandMessage: consumer.MessageOf(ctx), HandlerResult: paid, HandleErr: err,
		})
	}))
}

// payOnce returns the order's receipt, fresh or stored.
func payOnce(ctx context.Context, guard *dedup.Guard, cmd charge, pay payFunc) (paid receipt, err error) {
	order := dedup.Call{Scope: "charge", Key: cmd.Order, Fingerprint: fmt.Append(nil, cmd.Cents), Wait: dedup.NoWait}
	result, err := guard.Do(ctx, order, func(ctx context.Context) ([]byte, error) {
		fresh, err := pay(ctx, cmd)
		if err != nil {
			return nil, err
		}
		return json.Marshal(fresh)
	})
	if err != nil {
		return paid, err
	}
	err = json.Unmarshal(result.Data, &paid)
	return paid, err
}

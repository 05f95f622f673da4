package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/components/requestreply"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

const replyPrefix = "replies."

// link is one process's means to make calls and to answer them.
type link struct {
	replyQueue string
	commands   *cqrs.CommandBus
	backend    requestreply.Backend[receipt]
	opened     []io.Closer
}

func connect(ctx context.Context, url string) (*link, error) {
	l := &link{replyQueue: replyPrefix + watermill.NewUUID()}
	err := l.openCommands(url)
	if err == nil {
		err = l.openReplies(ctx, url)
	}
	if err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

// openCommands makes a bus on which a command that no queue takes is an error.
func (l *link) openCommands(url string) error {
	p, err := publisher.New(publisher.Config{URL: url})
	if err != nil {
		return err
	}
	l.opened = append(l.opened, p)
	l.commands, err = cqrs.NewCommandBusWithConfig(p, cqrs.CommandBusConfig{
		Marshaler:            cqrs.JSONMarshaler{},
		GeneratePublishTopic: func(cqrs.CommandBusGeneratePublishTopicParams) (string, error) { return commandQueue, nil },
		OnSend: func(command cqrs.CommandBusOnSendParams) error {
			return publisher.SetProperties(command.Message, publisher.Properties{ReplyTo: l.replyQueue})
		},
	})
	return err
}

func (l *link) openReplies(ctx context.Context, url string) error {
	incoming, err := l.listen(ctx, url)
	if err != nil {
		return err
	}
	// A reply that no queue takes is no failure: its caller has gone.
	replies, err := publisher.New(publisher.Config{URL: url, AllowUnroutable: true})
	if err != nil {
		return err
	}
	l.opened = append(l.opened, replies)
	l.backend, err = requestreply.NewPubSubBackend(requestreply.PubSubBackendConfig{
		Publisher:              replies,
		GeneratePublishTopic:   replyQueueOf,
		AckCommandErrors:       true,
		SubscriberConstructor:  func(requestreply.PubSubBackendSubscribeParams) (message.Subscriber, error) { return incoming, nil },
		GenerateSubscribeTopic: func(requestreply.PubSubBackendSubscribeParams) (string, error) { return l.replyQueue, nil },
	}, requestreply.BackendPubsubJSONMarshaler[receipt]{})
	return err
}

// replyQueueOf keeps a caller from having a reply sent to a queue of another kind.
func replyQueueOf(call requestreply.PubSubBackendPublishParams) (string, error) {
	queue := consumer.DeliveryOf(call.CommandMessage).ReplyTo
	if !strings.HasPrefix(queue, replyPrefix) {
		return "", dedup.Permanent(fmt.Errorf("the command's reply-to does not start with %q", replyPrefix))
	}
	return queue, nil
}

// listen shares one queue, which ends with this process, among all of its calls.
func (l *link) listen(ctx context.Context, url string) (message.Subscriber, error) {
	config := wamqp.NewNonDurableQueueConfig(url)
	config.Queue.Exclusive = true
	config.Marshaler = consumer.Marshaler{}
	subscriber, err := wamqp.NewSubscriber(config, watermill.NopLogger{})
	if err != nil {
		return nil, err
	}
	l.opened = append(l.opened, subscriber)
	fanOut, err := gochannel.NewFanOut(subscriber, watermill.NopLogger{})
	if err != nil {
		return nil, err
	}
	fanOut.AddSubscription(l.replyQueue)
	ended := make(chan error, 1)
	go func() { ended <- fanOut.Run(ctx) }()
	select {
	case <-fanOut.Running():
		l.opened = append(l.opened, fanOut)
		return fanOut, nil
	case err := <-ended:
		return nil, errors.Join(errors.New("cannot listen for replies"), err)
	}
}

func (l *link) call(ctx context.Context, cmd charge) (receipt, error) {
	reply, err := requestreply.SendWithReply(ctx, l.commands, l.backend, cmd)
	return reply.HandlerResult, errors.Join(err, reply.Error)
}

func (l *link) close() {
	for _, opened := range slices.Backward(l.opened) {
		_ = opened.Close()
	}
}

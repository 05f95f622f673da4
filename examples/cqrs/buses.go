package main

import (
	"context"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

func newBuses(p message.Publisher) (*cqrs.CommandBus, *cqrs.EventBus, error) {
	commands, err := cqrs.NewCommandBusWithConfig(p, cqrs.CommandBusConfig{
		Marshaler:            marshaler,
		GeneratePublishTopic: func(cqrs.CommandBusGeneratePublishTopicParams) (string, error) { return "hotel.commands", nil },
	})
	if err != nil {
		return nil, nil, err
	}
	events, err := cqrs.NewEventBusWithConfig(p, cqrs.EventBusConfig{
		Marshaler:            marshaler,
		GeneratePublishTopic: func(cqrs.GenerateEventPublishTopicParams) (string, error) { return "hotel.events", nil },
		OnPublish:            nameEvent,
	})
	return commands, events, err
}

// nameEvent gives an event the same ID each time that its command is tried. A
// command that causes several events of one type must add what tells them apart.
func nameEvent(event cqrs.OnEventSendParams) error {
	if command := dedup.StableKey(event.Message.Context()); command != "" {
		event.Message.UUID = publisher.StableID(event.EventName, command)
	}
	return publisher.SetProperties(event.Message, publisher.Properties{Type: event.EventName, ContentType: "application/json"})
}

// send gives a command an ID from its booking, in place of the marshaler's random one.
func send(ctx context.Context, commands *cqrs.CommandBus, booking string, command any) error {
	return commands.SendWithModifiedMessage(ctx, command, func(msg *message.Message) error {
		msg.UUID = publisher.StableID(marshaler.Name(command), booking)
		return nil
	})
}

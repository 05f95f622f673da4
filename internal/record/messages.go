package record

import (
	"maps"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"
)

// EncodeMessages returns the payload of an [Outputs] record.
func EncodeMessages(messages []*message.Message) []byte {
	var data []byte
	for _, msg := range messages {
		if msg == nil {
			continue
		}
		data = AppendField(data, msg.UUID)
		data = AppendNumber(data, len(msg.Metadata))
		for _, name := range slices.Sorted(maps.Keys(msg.Metadata)) {
			data = AppendField(AppendField(data, name), msg.Metadata[name])
		}
		data = AppendField(data, msg.Payload)
	}
	return data
}

// DecodeMessages reverses [EncodeMessages].
func DecodeMessages(data []byte) ([]*message.Message, error) {
	var messages []*message.Message
	r := Reader{Rest: data}
	for len(r.Rest) > 0 {
		msg := message.NewMessage(string(r.Field()), nil)
		for n := r.Count(); n > 0 && r.Err == nil; n-- {
			name := string(r.Field())
			msg.Metadata[name] = string(r.Field())
		}
		msg.Payload = r.Field()
		messages = append(messages, msg)
	}
	if r.Err != nil {
		return nil, r.Err
	}
	return messages, nil
}

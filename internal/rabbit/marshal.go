package rabbit

import (
	"encoding/json"
	"fmt"
	"math/big"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
)

// MarshalWith fills out with what marshal makes of msg, and then with the properties
// of msg. Those are hidden from marshal, which might make a header of them.
func MarshalWith(marshal func(*message.Message) (amqp.Publishing, error), msg *message.Message, out *Outgoing) error {
	properties, err := PropertiesOf(msg)
	if err != nil {
		return err
	}
	if HasProperties(msg) {
		msg = msg.CopyWithContext()
		delete(msg.Metadata, propertiesEntry)
	}
	out.Publishing, err = marshal(msg)
	if err != nil {
		return err
	}
	properties.ApplyTo(out)
	return nil
}

// Marshaler converts between Watermill's messages and AMQP's.
type Marshaler struct{}

// Marshal writes the ID to Watermill's header and to message_id.
func (Marshaler) Marshal(msg *message.Message) (amqp.Publishing, error) {
	if len(msg.UUID) > MaxName {
		return amqp.Publishing{}, fmt.Errorf("%w: its ID has %d bytes, and the limit is %d", ErrInvalid, len(msg.UUID), MaxName)
	}
	publishing, err := wamqp.DefaultMarshaler{}.Marshal(msg)
	publishing.MessageId = msg.UUID
	// Forwarded metadata may hold these as text, where the broker needs its own types.
	for _, name := range [...]string{deaths, DeliveryCount, "CC", "BCC"} {
		delete(publishing.Headers, name)
	}
	return publishing, err
}

// Unmarshal never fails: every header becomes text.
func (Marshaler) Unmarshal(d amqp.Delivery) (*message.Message, error) {
	msg := message.NewMessage(IDOf(&d), d.Body)
	for name, value := range d.Headers {
		if name != wamqp.DefaultMessageUUIDHeaderKey {
			msg.Metadata[name] = Text(value)
		}
	}
	return msg, nil
}

// IDOf returns the ID in Watermill's header, or else message_id.
func IDOf(d *amqp.Delivery) string {
	if id := Text(d.Headers[wamqp.DefaultMessageUUIDHeaderKey]); id != "" {
		return id
	}
	return d.MessageId
}

// Text returns a header value as text. Tables and arrays become JSON.
func Text(value any) string {
	switch value := value.(type) {
	case string:
		return value
	case nil:
		return ""
	case []byte:
		return string(value)
	case time.Time:
		return value.UTC().Format(time.RFC3339)
	case amqp.Decimal:
		scale := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(value.Scale)), nil)
		return new(big.Rat).SetFrac(big.NewInt(int64(value.Value)), scale).FloatString(int(value.Scale))
	case amqp.Table, []any:
		text, _ := json.Marshal(plain(value)) // plain leaves nothing that can fail
		return string(text)
	}
	return fmt.Sprint(value)
}

// plain replaces what JSON has no form for with its text.
func plain(value any) any {
	switch value := value.(type) {
	case amqp.Table:
		fields := make(map[string]any, len(value))
		for name, field := range value {
			fields[name] = plain(field)
		}
		return fields
	case []any:
		items := make([]any, len(value))
		for i, item := range value {
			items[i] = plain(item)
		}
		return items
	case []byte, time.Time, amqp.Decimal:
		return Text(value)
	case float32, float64:
		if text := Text(value); !json.Valid([]byte(text)) {
			return text
		}
	}
	return value
}

package rabbit

import (
	"cmp"
	"fmt"
	"maps"
	"net/url"
	"strconv"
	"strings"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
)

// A message's properties are one entry in its metadata, described in docs/formats.md.
//
// The entry borrows the name of the header that holds a message's ID, because
// Watermill's marshalers never turn that header into metadata, nor that metadata
// into a header. So even behind a stock subscriber no producer can write the
// entry, and steer the outputs of a handler that copies its input's metadata.
const (
	propertiesEntry  = wamqp.DefaultMessageUUIDHeaderKey
	propertiesMark   = "amqp-properties/"
	propertiesPrefix = propertiesMark + "1?"
)

var errUnreadableProperties = fmt.Errorf("%w: its properties are damaged, or were written by a later release", ErrInvalid)

// Properties is what a user sets for one message. It is publisher.Properties,
// which describes the fields.
type Properties struct {
	RoutingKey    string
	Type          string
	ContentType   string
	CorrelationID string
	ReplyTo       string
	Priority      uint8
	Expiration    time.Duration
}

// SetProperties replaces the properties of msg.
func SetProperties(msg *message.Message, p Properties) {
	// The map is replaced, as outputs may share theirs with the input or each other.
	metadata := make(message.Metadata, len(msg.Metadata)+1)
	maps.Copy(metadata, msg.Metadata)
	delete(metadata, propertiesEntry)
	if p != (Properties{}) {
		metadata[propertiesEntry] = p.encode()
	}
	msg.Metadata = metadata
}

// HasProperties reports whether msg has properties, be they readable or not.
func HasProperties(msg *message.Message) bool {
	return strings.HasPrefix(msg.Metadata[propertiesEntry], propertiesMark)
}

// PropertiesOf returns the properties of msg, or [ErrInvalid] if they cannot be read.
func PropertiesOf(msg *message.Message) (Properties, error) {
	if !HasProperties(msg) {
		return Properties{}, nil
	}
	query, known := strings.CutPrefix(msg.Metadata[propertiesEntry], propertiesPrefix)
	values, queryErr := url.ParseQuery(query)
	priority, priorityErr := strconv.ParseUint(cmp.Or(values.Get("priority"), "0"), 10, 8)
	expiration, expirationErr := time.ParseDuration(cmp.Or(values.Get("expiration"), "0"))
	if !known || cmp.Or(queryErr, priorityErr, expirationErr) != nil {
		return Properties{}, errUnreadableProperties
	}
	return Properties{
		RoutingKey: values.Get("routing_key"), Type: values.Get("type"), ContentType: values.Get("content_type"),
		CorrelationID: values.Get("correlation_id"), ReplyTo: values.Get("reply_to"),
		Priority: uint8(priority), Expiration: expiration,
	}, nil
}

// encode gives plain ASCII, so that a binary correlation ID survives a store that
// keeps metadata as JSON or text.
func (p Properties) encode() string {
	values := url.Values{
		"routing_key": {p.RoutingKey}, "type": {p.Type}, "content_type": {p.ContentType},
		"correlation_id": {p.CorrelationID}, "reply_to": {p.ReplyTo},
	}
	maps.DeleteFunc(values, func(_ string, value []string) bool { return value[0] == "" })
	if p.Priority != 0 {
		values.Set("priority", strconv.Itoa(int(p.Priority)))
	}
	if p.Expiration != 0 {
		values.Set("expiration", p.Expiration.String())
	}
	return propertiesPrefix + values.Encode()
}

// ApplyTo writes the properties that are set over those of out.
func (p Properties) ApplyTo(out *Outgoing) {
	out.Key = cmp.Or(p.RoutingKey, out.Key)
	out.Type = cmp.Or(p.Type, out.Type)
	out.ContentType = cmp.Or(p.ContentType, out.ContentType)
	out.CorrelationId = cmp.Or(p.CorrelationID, out.CorrelationId)
	out.ReplyTo = cmp.Or(p.ReplyTo, out.ReplyTo)
	out.Priority = cmp.Or(p.Priority, out.Priority)
	out.Expiration = cmp.Or(p.ExpirationText(), out.Expiration)
}

// ExpirationText returns the expiration as AMQP has it, in milliseconds, or "" for
// none. It rounds away from zero, as "0" would drop a message that has to wait at all.
func (p Properties) ExpirationText() string {
	if p.Expiration == 0 {
		return ""
	}
	millis := p.Expiration.Milliseconds() + int64(cmp.Compare(p.Expiration%time.Millisecond, 0))
	return strconv.FormatInt(millis, 10)
}

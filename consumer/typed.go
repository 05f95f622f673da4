package consumer

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// ErrUndecodable means that a typed handler could not decode a payload. It is
// permanent, so the message is parked.
var ErrUndecodable = dedup.Permanent(errors.New("the payload cannot be decoded"))

// JSON returns a handler that decodes each payload into a T, as encoding/json
// does, and passes that to handler. A byte order mark is allowed. A payload that
// is empty, null, not UTF-8 or not exactly one T gives [ErrUndecodable].
func JSON[T any](handler func(ctx context.Context, value T) error) message.NoPublishHandlerFunc {
	if handler == nil {
		return nil
	}
	return Decode(unmarshalJSON, func(ctx context.Context, value *T) error { return handler(ctx, *value) })
}

// Decode is [JSON] for any format. The Unmarshal method of each of Watermill's
// CQRS marshalers serves as unmarshal. If that fails, the error is [ErrUndecodable],
// unless it has the verdict of dedup.Defer or dedup.RetryAfter, as it should when
// something like a schema registry is down.
func Decode[T any](unmarshal func(msg *message.Message, into any) error, handler func(ctx context.Context, value *T) error) message.NoPublishHandlerFunc {
	if unmarshal == nil || handler == nil {
		return nil // Run reports a nil handler.
	}
	return func(msg *message.Message) error {
		value := new(T)
		err := unmarshal(msg, value)
		switch dedup.VerdictOf(err).Kind {
		case dedup.VerdictDone:
			return handler(context.WithValue(msg.Context(), messageKey{}, msg), value)
		case dedup.VerdictDefer, dedup.VerdictRetryAfter:
			return err
		}
		return fmt.Errorf("%w as %v: %w", ErrUndecodable, reflect.TypeFor[T](), decodeError{err})
	}
}

type messageKey struct{}

// MessageOf returns the message that a typed handler was called for, given the
// handler's context, and nil for any other context.
func MessageOf(ctx context.Context) *message.Message {
	msg, _ := ctx.Value(messageKey{}).(*message.Message)
	return msg
}

// Payloads that encoding/json would take for a zero value, alter or report poorly.
var (
	errEmpty   = errors.New("it is empty")
	errNull    = errors.New("it is null")
	errNotUTF8 = errors.New("it is not UTF-8 text")
)

func unmarshalJSON(msg *message.Message, into any) error {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), msg.Payload)
	if err != nil || !utf8.Valid(text) {
		return errNotUTF8
	}
	switch string(bytes.TrimSpace(text)) {
	case "":
		return errEmpty
	case "null":
		return errNull
	}
	return json.Unmarshal(text, into)
}

// decodeError words a decoder's error without its text. Decoders quote what they
// could not read, and a reason goes to logs and headers.
type decodeError struct{ cause error }

func (e decodeError) Unwrap() error { return e.cause }

func (e decodeError) Error() string {
	for _, harmless := range [...]error{errEmpty, errNull, errNotUTF8} {
		if errors.Is(e.cause, harmless) {
			return harmless.Error()
		}
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](e.cause); ok {
		return fmt.Sprintf("it stops being valid JSON at byte %d", syntax.Offset)
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](e.cause); ok {
		kind, _, _ := strings.Cut(mismatch.Value, " ") // A number's digits follow its kind.
		if mismatch.Field == "" {
			return fmt.Sprintf("a JSON %s does not fit %v", kind, mismatch.Type)
		}
		return fmt.Sprintf("a JSON %s does not fit %v in the field %q", kind, mismatch.Type, mismatch.Field)
	}
	return fmt.Sprintf("its decoder returned a %T, whose text is left out as it may quote the payload", e.cause)
}

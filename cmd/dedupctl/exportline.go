package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/tidwall/gjson"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const exportVersion = 1

// exportLine is one line of an export file. docs/formats.md describes it.
type exportLine struct {
	Version int `json:"version"`

	MessageID       text   `json:"message_id,omitempty"`
	Exchange        text   `json:"exchange,omitempty"`
	RoutingKey      text   `json:"routing_key,omitempty"`
	Type            text   `json:"type,omitempty"`
	ContentType     text   `json:"content_type,omitempty"`
	ContentEncoding text   `json:"content_encoding,omitempty"`
	CorrelationID   text   `json:"correlation_id,omitempty"`
	ReplyTo         text   `json:"reply_to,omitempty"`
	Expiration      text   `json:"expiration,omitempty"`
	UserID          text   `json:"user_id,omitempty"`
	AppID           text   `json:"app_id,omitempty"`
	Priority        uint8  `json:"priority,omitempty"`
	Timestamp       *int64 `json:"timestamp,omitempty"`

	Reason   text   `json:"reason,omitempty"`
	ParkedAt string `json:"parked_at,omitempty"`
	Attempts uint32 `json:"attempts,omitempty"`
	Returns  uint32 `json:"returns,omitempty"`
	Crashes  uint32 `json:"crashes,omitempty"`
	Stamp    string `json:"stamp,omitempty"`

	Headers headerTable `json:"headers,omitempty"`
	Body    *text       `json:"body"`
}

// encodeLine returns a line of JSON, with its line end, that is safe to show on a terminal.
func encodeLine(p rabbit.Parked) (string, error) {
	d := p.Message
	line := exportLine{
		Version: exportVersion, MessageID: text(d.MessageId), Exchange: text(d.Exchange), RoutingKey: text(d.RoutingKey), Type: text(d.Type),
		ContentType: text(d.ContentType), ContentEncoding: text(d.ContentEncoding), CorrelationID: text(d.CorrelationId), ReplyTo: text(d.ReplyTo),
		Expiration: text(d.Expiration), UserID: text(d.UserId), AppID: text(d.AppId), Priority: d.Priority,
		Reason: text(p.Reason), Attempts: uint32(p.Attempts), Returns: uint32(p.Returns), Crashes: uint32(p.Crashes),
		Headers: headerTable(d.Headers), Body: new(text(d.Body)),
	}
	if !d.Timestamp.IsZero() {
		line.Timestamp = new(d.Timestamp.Unix())
	}
	if !p.ParkedAt.IsZero() {
		line.ParkedAt = p.ParkedAt.Format(time.RFC3339)
	}
	if p.Stamp != (rabbit.Stamp{}) {
		line.Stamp = p.Stamp.String()
	}
	encoded, err := marshalReadably(line)
	return escapeJSON(string(encoded)) + "\n", err
}

// marshalReadably leaves <, > and & as they are, for whoever mends a body.
func marshalReadably(value any) ([]byte, error) {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return bytes.TrimSpace(out.Bytes()), err
}

// decodeLine reverses encodeLine. Its errors quote no body and no header's value.
func decodeLine(data []byte) (rabbit.Parked, error) {
	if err := checkLine(data); err != nil {
		return rabbit.Parked{}, err
	}
	var line exportLine
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&line)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return rabbit.Parked{}, fmt.Errorf("%q must be %s", wrong.Field, expected(wrong.Type))
	} else if err != nil {
		return rabbit.Parked{}, errors.New(strings.TrimPrefix(err.Error(), "json: "))
	}
	return line.parked()
}

// checkLine refuses what the JSON decoder would misread in silence, or explain badly.
func checkLine(data []byte) error {
	if !utf8.Valid(data) {
		return errors.New("it is not UTF-8; save the file as UTF-8")
	}
	if broken, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(data, new(json.RawMessage))); ok {
		return fmt.Errorf("its JSON breaks off or is damaged at byte %d; each message is one object on one line", broken.Offset)
	}
	parsed := gjson.ParseBytes(data)
	if !parsed.IsObject() {
		return errors.New("it is not a JSON object; each message is one object on one line")
	}
	// A later version may have other fields, so this comes before their names are checked.
	switch version := parsed.Get("version"); {
	case version.Type == gjson.String:
		return errors.New(`"version" must be a number, without quotes`)
	case version.Type != gjson.Number:
		return fmt.Errorf(`it lacks "version":%d, so it is not from dead export`, exportVersion)
	case version.Num != exportVersion:
		return fmt.Errorf("its version is %v, and this dedupctl reads version %d", version.Num, exportVersion)
	}
	return checkNames(parsed, strings.ToLower)
}

// checkNames refuses an object that has a name twice, once fold has been applied.
func checkNames(object gjson.Result, fold func(string) string) (err error) {
	seen := map[string]bool{}
	object.ForEach(func(name, _ gjson.Result) bool {
		if seen[fold(name.Str)] {
			err = fmt.Errorf("%.255q is given twice", name.Str)
		}
		seen[fold(name.Str)] = true
		return err == nil
	})
	return err
}

func (l exportLine) parked() (p rabbit.Parked, err error) {
	if l.Body == nil {
		return p, errors.New(`it has no "body"; an empty one is "body":""`)
	}
	p.Message = amqp.Delivery{
		MessageId: string(l.MessageID), Exchange: string(l.Exchange), RoutingKey: string(l.RoutingKey), Type: string(l.Type),
		ContentType: string(l.ContentType), ContentEncoding: string(l.ContentEncoding), CorrelationId: string(l.CorrelationID), ReplyTo: string(l.ReplyTo),
		Expiration: string(l.Expiration), UserId: string(l.UserID), AppId: string(l.AppID), Priority: l.Priority,
		Headers: amqp.Table(l.Headers), Body: []byte(*l.Body),
	}
	if l.Timestamp != nil {
		p.Message.Timestamp = time.Unix(*l.Timestamp, 0)
	}
	p.History = rabbit.History{Reason: string(l.Reason), Attempts: int(l.Attempts), Returns: int(l.Returns), Crashes: int(l.Crashes)}
	if l.ParkedAt != "" {
		p.ParkedAt, err = parseTime(l.ParkedAt)
	}
	if err != nil {
		return p, errors.New(`"parked_at" must be a time with its zone, such as 2027-01-02T15:04:05Z`)
	}
	stamp, ok := rabbit.ParseStamp(l.Stamp)
	if !ok && l.Stamp != "" {
		return p, errors.New(`"stamp" must be as it was exported, or left out`)
	}
	p.Stamp = stamp
	return p, nil
}

package outboxdb

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/delayed"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// MaxName is the most bytes in a topic or an event's ID, as in AMQP.
const MaxName = 255

// Errors of [Tables.Add] and [Tables.Read].
var (
	ErrInvalid = errors.New("the event is invalid")
	ErrCorrupt = errors.New("its row is corrupt")
)

// entryOverhead is what AMQP adds to the name and value of each metadata entry.
const entryOverhead = 6

// Limits is the most bytes in an event, and in its metadata alone.
type Limits struct{ Event, Metadata int }

// Add inserts events through tx. It checks them all before it writes any.
func (t *Tables) Add(ctx context.Context, tx sqldb.Session, topic string, events []*message.Message, limits Limits) error {
	entries := make([]Entry, len(events))
	for i, event := range events {
		var err error
		entries[i].Size, err = prepare(topic, event, limits)
		if err != nil {
			return dedup.Permanent(fmt.Errorf("event %d of %d: %w: %w", i+1, len(events), ErrInvalid, err))
		}
	}
	stamp := sqldb.NewStamp()
	for len(events) > 0 {
		n := len(Batch(entries, len(entries)))
		if _, err := tx.Exec(ctx, t.insert(topic, events[:n], stamp)); err != nil {
			return err
		}
		events, entries = events[n:], entries[n:]
	}
	return nil
}

// prepare gives event an ID and its context's delay, and returns its size.
func prepare(topic string, event *message.Message, limits Limits) (int64, error) {
	switch {
	case event == nil:
		return 0, errors.New("it is nil")
	case len(topic) > MaxName:
		return 0, fmt.Errorf("its topic has %d bytes, and may have %d", len(topic), MaxName)
	case len(event.UUID) > MaxName:
		return 0, fmt.Errorf("its ID has %d bytes, and may have %d", len(event.UUID), MaxName)
	case event.UUID == "":
		event.UUID = uuid.Must(uuid.NewV7()).String()
	}
	delayed.Stamp(event)
	metadata := 0
	for name, value := range event.Metadata {
		metadata += len(name) + len(value)
	}
	if headers := metadata + entryOverhead*len(event.Metadata); headers > limits.Metadata {
		return 0, fmt.Errorf("its metadata has %d bytes, and Config.MaxMetadataSize is %d", headers, limits.Metadata)
	}
	size := len(event.Payload) + metadata
	if size > limits.Event {
		return 0, fmt.Errorf("its payload and metadata have %d bytes, and Config.MaxEventSize is %d", size, limits.Event)
	}
	return int64(size), nil
}

func (t *Tables) insert(topic string, events []*message.Message, stamp int64) *sqldb.Query {
	ids, data, sizes := make([][]byte, len(events)), make([][]byte, len(events)), make([]int64, len(events))
	for i, event := range events {
		ids[i], data[i] = []byte(event.UUID), encode(event)
		sizes[i] = int64(len(data[i]))
	}
	return t.dialect.Query("INSERT INTO ", t.events, " (topic, stamp, added_at, size, id, data)").Rows(
		sqldb.Column{Bytes: slices.Repeat([][]byte{[]byte(topic)}, len(events))},
		sqldb.Column{Ints: slices.Repeat([]int64{stamp}, len(events))},
		sqldb.Column{Ints: make([]int64, len(events)), FromNow: true},
		sqldb.Column{Ints: sizes},
		sqldb.Column{Bytes: ids},
		sqldb.Column{Bytes: data},
	)
}

// encode returns an event's data column. The ID has a column of its own, by which
// operators find the event, so it is left empty here.
func encode(event *message.Message) []byte {
	return record.EncodeMessages([]*message.Message{{Metadata: event.Metadata, Payload: event.Payload}})
}

func decode(id string, data []byte) (*message.Message, error) {
	events, err := record.DecodeMessages(data)
	if err != nil || len(events) != 1 {
		return nil, fmt.Errorf("event %q: %w", id, ErrCorrupt)
	}
	events[0].UUID = id
	return events[0], nil
}

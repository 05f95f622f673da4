package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/consumer/consumertest"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

type invoice struct {
	Payer string
	Cents int16
	Due   time.Time
	Lines map[string]int
	Tax   int `json:",string"`
}

func brokerless(t *testing.T, handler message.NoPublishHandlerFunc) *consumertest.Queue {
	return consumertest.New(t, consumer.Config{}, consumer.Queue{Name: "invoices"}, handler)
}

func TestJSONDecodesWhatProducersWrite(t *testing.T) {
	const clean = `{"payer":"Zoë","cents":5,"new":true}`
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	require.NoError(t, err)
	var got []invoice
	queue := brokerless(t, consumer.JSON(func(ctx context.Context, value invoice) error {
		assert.NotEmpty(t, dedup.StableKey(ctx))
		assert.Equal(t, "invoices", consumer.DeliveryOf(consumer.MessageOf(ctx)).Queue)
		got = append(got, value)
		return nil
	}))
	for i, payload := range []string{clean, "\ufeff" + clean, " " + clean + "\r\n", utf16} {
		require.Equal(t, consumertest.Handled, queue.Deliver(message.NewMessage(fmt.Sprint(i), []byte(payload))).Outcome)
		assert.Equal(t, invoice{Payer: "Zoë", Cents: 5}, got[i])
	}
}

func TestJSONParksWhatItCannotDecodeAndQuotesNoPayload(t *testing.T) {
	for _, handler := range []message.NoPublishHandlerFunc{
		consumer.JSON(func(context.Context, invoice) error { return nil }),
		consumer.JSON(func(context.Context, *invoice) error { return nil }),
	} {
		queue := brokerless(t, handler)
		for payload, want := range map[string]string{
			``:                         "it is empty",
			"\ufeff \n":                "it is empty",
			`null`:                     "it is null",
			"\ufeff null\r\n":          "it is null",
			`{} secret`:                "at byte 4",
			`{}{"payer":"secret"}`:     "at byte 3",
			`{"payer":"secret`:         "at byte 16",
			"{\"payer\":\"Zo\xeb\"}":   "not UTF-8",
			`["secret"]`:               "a JSON array does not fit consumer_test.invoice",
			`{"cents":"secret"}`:       `a JSON string does not fit int16 in the field "Cents"`,
			`{"cents":4111111}`:        `a JSON number does not fit int16 in the field "Cents"`,
			`{"lines":{"secret":"x"}}`: `in the field "Lines"`,
			`{"due":"secret"}`:         "*time.ParseError",
			`{"tax":"secret"}`:         "its decoder returned",
		} {
			result := queue.Deliver(message.NewMessage("1", []byte(payload)))
			require.Equal(t, consumertest.Parked, result.Outcome, "%q", payload)
			assert.Zero(t, result.Retries)
			assert.ErrorIs(t, result.Err, consumer.ErrUndecodable)
			assert.ErrorContains(t, result.Err, want)
			assert.NotRegexp(t, "secret|4111111|'", result.Err.Error())
		}
	}
}

func TestTypedHandlersKeepVerdicts(t *testing.T) {
	failing := consumer.JSON(func(context.Context, int) error { return errBoom })
	assert.Equal(t, 4, brokerless(t, failing).Deliver(message.NewMessage("1", []byte("1"))).Retries)

	registryDown := func(*message.Message, any) error { return dedup.Defer(errBoom, time.Second) }
	waiting := consumer.Decode(registryDown, func(context.Context, *int) error { return nil })
	assert.Equal(t, consumertest.Waiting, brokerless(t, waiting).Deliver(message.NewMessage("1", nil)).Outcome)
}

func TestMissingTypedHandlerIsReportedAtTheStart(t *testing.T) {
	r := newRig(t, dedup.Config{})
	for _, handler := range []message.NoPublishHandlerFunc{
		consumer.ByType(nil),
		consumer.ByRoutingKey(consumer.Handlers{"a": r.effect, "b": consumer.JSON[int](nil)}),
		consumer.ByName(nil, consumer.Handlers{"a": r.effect}),
	} {
		c := r.consumer(consumer.Config{})
		c.Handle(r.queue, handler)
		assert.ErrorContains(t, c.Run(t.Context()), "handler is nil")
	}
}

func TestCQRSMarshalerChoosesAndDecodes(t *testing.T) {
	var marshaler cqrs.JSONMarshaler
	var got invoice
	queue := brokerless(t, consumer.ByName(marshaler.NameFromMessage, consumer.Handlers{
		marshaler.Name(invoice{}): consumer.Decode(marshaler.Unmarshal, func(_ context.Context, value *invoice) error {
			got = *value
			return nil
		}),
	}))
	deliver := func(value any) consumertest.Result {
		msg, err := marshaler.Marshal(value)
		require.NoError(t, err)
		return queue.Deliver(msg)
	}
	assert.Equal(t, consumertest.Handled, deliver(invoice{Cents: 7}).Outcome)
	assert.EqualValues(t, 7, got.Cents)
	assert.ErrorIs(t, deliver("another type").Err, consumer.ErrUnknownType)
}

func TestTypeIsChosenAlikeAfterARetryAndAReplay(t *testing.T) {
	for name, by := range map[string]func(consumer.Handlers) message.NoPublishHandlerFunc{
		"type": consumer.ByType, "routing key": consumer.ByRoutingKey,
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, dedup.Config{})
			paid, voided, unknown := r.queue+".paid", r.queue+".voided", r.queue+".Paid"
			// Each message fails, is retried and parked, and after its replay is retried once more.
			handler := func(kind string) message.NoPublishHandlerFunc {
				return consumer.JSON(func(ctx context.Context, sentAs string) error {
					assert.Equal(t, kind, sentAs)
					if r.tries.Add(kind) <= 3 {
						return errBoom
					}
					return r.effect(consumer.MessageOf(ctx))
				})
			}
			c := r.consumer(consumer.Config{RetryDelays: quickly[:1]})
			c.HandleQueue(consumer.Queue{Name: r.queue, Bindings: []consumer.Binding{{Exchange: "amq.topic", Key: r.queue + ".*"}}},
				by(consumer.Handlers{paid: handler(paid), voided: handler(voided)}))
			stop := testenv.Start(t, c)

			p := openPublisher(t, "amq.topic")
			for _, kind := range []string{paid, voided, unknown} {
				msg := message.NewMessage(kind, fmt.Appendf(nil, "%q", kind))
				properties := publisher.Properties{RoutingKey: kind}
				if name == "type" {
					properties = publisher.Properties{Type: kind}
				}
				require.NoError(t, errors.Join(publisher.SetProperties(msg, properties), p.Publish(r.queue+".any", msg)))
			}
			for _, parked := range broker().Take(t, r.queue+".dead", 3) {
				if parked.MessageId == unknown {
					assert.Contains(t, parked.Headers["x-dedup-reason"], fmt.Sprintf("its %s is %q, and the handlers are for [%q %q]", name, unknown, paid, voided))
					assert.Equal(t, "1", parked.Headers["x-dedup-attempts"])
				} else {
					r.send(rabbit.FreshCopy(&parked, r.queue).Publishing)
				}
			}
			r.finish(stop, 2, 2)
		})
	}
}

func TestPropertiesChooseAHandlerWithNoBroker(t *testing.T) {
	var ledger testenv.Ledger
	queue := brokerless(t, consumer.ByRoutingKey(consumer.Handlers{
		"eu": consumer.ByType(consumer.Handlers{"paid": func(msg *message.Message) error {
			assert.Zero(t, publisher.PropertiesOf(msg))
			if ledger.Add(msg.UUID) == 1 {
				return errBoom
			}
			return nil
		}}),
	}))
	msg := message.NewMessage("1", nil)
	assert.ErrorIs(t, queue.Deliver(msg).Err, consumer.ErrUnknownType)
	require.NoError(t, publisher.SetProperties(msg, publisher.Properties{RoutingKey: "eu", Type: "paid"}))
	assert.Equal(t, consumertest.Handled, queue.Deliver(msg).Outcome)
	assert.Equal(t, consumertest.Skipped, queue.Deliver(msg).Outcome)
	assert.Equal(t, 2, ledger.Count("1"))
}

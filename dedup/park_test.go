package dedup_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestParkTakesPermanentFailuresInEveryOrder(t *testing.T) {
	for _, order := range permutations([]string{"guard", "park", "retry", "timeout"}) {
		t.Run(fmt.Sprint(order), func(t *testing.T) {
			simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
				router, bus, start := newRouter(t)
				var parked testenv.Ledger
				park, err := r.Park(publisherFunc(func(msg *message.Message) {
					assert.NoError(t, msg.Context().Err())
					assert.Equal(t, "orders", msg.Metadata.Get(middleware.PoisonedTopicKey))
					assert.Equal(t, "charge", msg.Metadata.Get(middleware.PoisonedHandlerKey))
					parked.Add(fmt.Sprintf("%s: %.25s", msg.UUID, msg.Metadata.Get(middleware.ReasonForPoisonedKey)))
				}), "parked")
				require.NoError(t, err)
				for _, name := range order {
					router.AddMiddleware(map[string]message.HandlerMiddleware{
						"guard": r.MiddlewareWith(dedup.MiddlewareConfig{Key: dedup.KeyFromID, ComparePayload: true}), "park": park,
						"timeout": middleware.Timeout(time.Second),
						"retry":   middleware.Retry{MaxRetries: 1, InitialInterval: time.Millisecond}.Middleware,
					}[name])
				}
				mended := make(chan struct{})
				router.AddConsumerHandler("charge", "orders", bus, func(msg *message.Message) error {
					first := r.tries.Add(msg.UUID) <= 3
					switch {
					case msg.UUID == "hopeless" && !isClosed(mended):
						return dedup.Permanent(errBoom)
					case msg.UUID == "deferred" && first:
						return dedup.Defer(dedup.Permanent(errBoom), time.Second)
					case msg.UUID == "failing" && first:
						return errBoom
					}
					r.ledger.Add(msg.UUID)
					return nil
				})
				start()
				require.NoError(t, bus.Publish("orders", newMessage("hopeless"), newMessage("deferred"), newMessage("failing"), newMessage("")))
				time.Sleep(time.Minute)
				close(mended)
				require.NoError(t, bus.Publish("orders", newMessage("hopeless"), message.NewMessage("failing", []byte("other"))))
				time.Sleep(time.Minute)

				assert.Equal(t, map[string]int{"hopeless": 1, "deferred": 1, "failing": 1}, r.ledger.Counts())
				assert.Equal(t, map[string]int{"hopeless: boom": 1, ": dedup: no idempotency key": 1, "failing: dedup: the key was alread": 1}, parked.Counts())
				assert.Equal(t, 3, r.Events.Count(dedup.DeadLettered))
				assert.NotContains(t, r.Log.String(), "Park middleware")
			})
		})
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestMessageIsKeptUntilItIsParked(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		var reason string
		park, err := r.Park(&failingOnce{Publisher: publisherFunc(func(msg *message.Message) {
			reason = msg.Metadata.Get(middleware.ReasonForPoisonedKey)
		})}, "parked")
		require.NoError(t, err)
		h := park(r.Middleware(failingWith(dedup.Permanent(errors.New("no\r\ncard\x00" + strings.Repeat("é", 5000))))))

		start := time.Now()
		require.ErrorContains(t, errOf(h(newMessage("a"))), `cannot park the message in "parked"`)
		assert.Equal(t, time.Second, time.Since(start))
		require.NoError(t, errOf(h(newMessage("a"))))
		assert.Equal(t, time.Second, time.Since(start), "a message that is parked is not held")
		assert.Equal(t, "no  card "+strings.Repeat("é", 507)+"?", reason)
	})
}

func TestParkLeavesARefusalAlone(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		park, err := r.Park(publisherFunc(func(*message.Message) { t.Error("it was parked") }), "parked")
		require.NoError(t, err)
		r.store.fail()
		require.ErrorIs(t, errOf(park(r.Middleware(r.effect))(newMessage("a"))), dedup.ErrUnavailable)
		require.ErrorIs(t, errOf(r.Middleware(park(r.effect))(newMessage("a"))), dedup.ErrUnavailable)

		_, err = r.Park(nil, "parked")
		require.ErrorContains(t, err, "needs a publisher")
	})
}

func TestPermanentFailureWithoutParkIsPacedAndNamesTheCure(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		conflicting := r.MiddlewareWith(dedup.MiddlewareConfig{Scope: "ship", ComparePayload: true})(r.effect)
		require.NoError(t, errOf(conflicting(message.NewMessage("a", nil))))
		hopeless := r.MiddlewareWith(dedup.MiddlewareConfig{Scope: "charge"})(failingWith(dedup.Permanent(errBoom)))
		start := time.Now()
		for range 45 {
			require.ErrorIs(t, errOf(conflicting(newMessage("a"))), dedup.ErrConflict)
			require.ErrorIs(t, errOf(hopeless(newMessage("a"))), errBoom)
		}
		assert.Equal(t, 90*time.Second, time.Since(start))
		assert.Equal(t, 4, strings.Count(r.Log.String(), "Park middleware"), "once a minute for each scope")
	})
}

func TestReaderOfTheParkedTopicSeesEveryFailure(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, bus, start := newRouter(t)
		park, err := r.Park(bus, "parked")
		require.NoError(t, err)
		router.AddMiddleware(r.Middleware, park)
		router.AddConsumerHandler("charge", "orders", bus, func(msg *message.Message) error {
			return dedup.Permanent(r.failingFirst(3)(msg))
		})
		router.AddConsumerHandler("ship", "orders", bus, func(*message.Message) error {
			r.ledger.Add("shipped")
			return nil
		})
		router.AddHandler("relay", "parked", bus, "orders", bus, message.PassthroughHandler)
		start()
		for range 2 {
			require.NoError(t, bus.Publish("orders", newMessage("a")))
			time.Sleep(time.Minute)
			assert.Equal(t, map[string]int{"a": 1, "shipped": 1}, r.ledger.Counts())
		}
	})
}

func TestSkippedMessageFromAPoisonQueueIsLogged(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, bus, start := newRouter(t)
		poison, err := middleware.PoisonQueue(bus, "failed")
		require.NoError(t, err)
		router.AddMiddleware(r.Middleware, poison)
		router.AddConsumerHandler("charge", "orders", bus, r.failingFirst(2))
		router.AddConsumerHandler("ship", "orders", bus, func(*message.Message) error { return nil })
		router.AddHandler("relay", "failed", bus, "orders", bus, message.PassthroughHandler)
		start()
		require.NoError(t, bus.Publish("orders", newMessage("a")))
		time.Sleep(time.Minute)
		assert.Equal(t, 1, strings.Count(r.Log.String(), "leave the Guard off"))
		assert.Contains(t, r.Log.String(), "scope=relay")
	})
}

package dedup_test

import (
	"strconv"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// before returns a message whose subscriber says that next follows it.
func before(id, next string) *message.Message {
	msg, _ := hooked(id, dedup.Terms{Next: func() *message.Message { return newMessage(next) }})
	return msg
}

func TestCompletionCarriesTheNextClaim(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		handler := r.Middleware(func(msg *message.Message) ([]*message.Message, error) {
			n, _ := strconv.Atoi(msg.UUID)
			assert.Equal(t, dedup.Claimed, r.state(t, msg.UUID))
			assert.True(t, n == 0 || r.state(t, strconv.Itoa(n-1)) == dedup.Done, "the last one is not recorded")
			return r.effect(msg)
		})
		for n := range 10 {
			require.NoError(t, errOf(handler(before(strconv.Itoa(n), strconv.Itoa(n+1)))))
		}
		assert.EqualValues(t, 11, r.store.calls.Load())

		time.Sleep(time.Second)
		assert.Equal(t, dedup.Absent, r.state(t, "10"), "it never came")

		for _, pair := range [][2]string{{"10", "3"}, {"3", "11"}, {"11", "11"}, {"11", ""}} {
			require.NoError(t, errOf(handler(before(pair[0], pair[1]))))
		}
		assert.Equal(t, 12, r.ledger.Keys())
		assert.Empty(t, r.ledger.Doubled())
	})
}

func TestUnansweredClaimAheadIsNeitherUsedNorLeft(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		loseReply := func(op dedup.Op) error {
			if op.Verb == dedup.Claim && op.ID.Key == "b" {
				return errBoom
			}
			return nil
		}
		r.store.after.Store(&loseReply)
		handler := r.Middleware(r.effect)
		require.NoError(t, errOf(handler(before("a", "b"))))
		time.Sleep(time.Second)
		assert.Equal(t, dedup.Done, r.state(t, "a"))
		assert.Equal(t, dedup.Absent, r.state(t, "b"))
		require.ErrorIs(t, errOf(handler(before("b", "c"))), dedup.ErrUnavailable)
	})
}

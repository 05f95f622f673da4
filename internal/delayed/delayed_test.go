package delayed_test

import (
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/internal/delayed"
)

func TestStamp(t *testing.T) {
	in := func(d time.Duration) string { return time.Now().Add(d).UTC().Format(time.RFC3339) }
	tomorrow := time.Now().Add(24 * time.Hour).UTC()
	asked, soon, over := tomorrow.Format(time.RFC3339), in(time.Hour), in(-time.Second)
	withDelay := delay.WithContext(t.Context(), delay.Until(tomorrow))

	for name, c := range map[string]struct{ before, after string }{
		"no delay in the metadata":   {"", asked},
		"a delay that still lasts":   {soon, soon},
		"an inherited, spent delay":  {over, asked},
		"a time that cannot be read": {"soon", asked},
	} {
		shared := message.Metadata{delay.DelayedUntilKey: c.before, delay.DelayedForKey: "1s", "tenant": "a"}
		msg := &message.Message{Metadata: shared}
		msg.SetContext(withDelay)
		delayed.Stamp(msg)
		assert.Equal(t, c.after, msg.Metadata[delay.DelayedUntilKey], name)
		assert.Equal(t, "a", msg.Metadata["tenant"], name)
		assert.Equal(t, c.before, shared[delay.DelayedUntilKey], "a shared map is left alone")
	}

	bare := &message.Message{}
	bare.SetContext(t.Context())
	delayed.Stamp(bare)
	assert.Empty(t, bare.Metadata)
	bare.SetContext(withDelay)
	delayed.Stamp(bare)
	assert.Equal(t, asked, bare.Metadata[delay.DelayedUntilKey])
	assert.NotEmpty(t, bare.Metadata[delay.DelayedForKey])
	delayed.Stamp(nil)
}

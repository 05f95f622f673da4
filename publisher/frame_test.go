package publisher_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

func withHeader(size int) *message.Message {
	msg := message.NewMessage("1", nil)
	msg.Metadata.Set("pad", strings.Repeat("x", size))
	return msg
}

func TestSmallFrameTakesOrdinaryMessagesOnly(t *testing.T) {
	frames := []int{8192}
	// From 4.1 the broker lets no client connect with a smaller frame than that.
	if strings.HasPrefix(broker().Ctl("version"), "3.") {
		frames = append(frames, 4096)
	}
	for _, frame := range frames {
		t.Run(fmt.Sprint(frame), func(t *testing.T) {
			server := testenv.StartRabbitMQWith(t, fmt.Sprintf("frame_max = %d\n", frame))
			server.Declare(t, "q", nil)
			p, err := publisher.New(publisher.Config{URL: server.URL(), Timeout: 3 * time.Second})
			require.NoError(t, err)
			defer p.Close()

			assert.ErrorIs(t, p.Publish("q", blank(), withHeader(2*frame)), publisher.ErrInvalid)
			assert.ErrorIs(t, p.Publish("q", withHeader(frame-500)), publisher.ErrInvalid, "it leaves no room for a history")
			require.NoError(t, p.Publish("q", blank(), withHeader(frame*2/3)))
			assert.Equal(t, 2, server.Depth(t, "q"))
		})
	}
}

func TestDefaultFrameTakesWhatItAlwaysDid(t *testing.T) {
	p, _ := open(t, publisher.Config{})
	broker().Declare(t, "q", nil)
	// This is the most that the first release accepted with this topic and ID.
	const largest = 126_631
	require.NoError(t, p.Publish("q", withHeader(largest)))
	require.ErrorIs(t, p.Publish("q", withHeader(124<<10)), publisher.ErrInvalid)
}

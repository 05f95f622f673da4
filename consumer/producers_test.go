package consumer_test

import (
	"os/exec"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// Each script sends order-1 twice and order-2 once, with the real library.
func TestOtherPeoplesProducers(t *testing.T) {
	for name, producer := range map[string]struct {
		program, script string
		key             dedup.KeyFunc
		want            []string
	}{
		"pika":                    {"python3", "pika_producer.py", nil, []string{"order-1", "order-2"}},
		"php-amqplib":             {"php", "php_producer.php", nil, []string{"order-1", "order-2"}},
		"Celery":                  {"python3", "celery_producer.py", dedup.KeyFromHeader("id"), []string{"order-1", "order-2"}},
		"Celery with its retries": {"python3", "celery_producer.py", dedup.KeyFromHeader("id", "retries"), []string{"7:order-1,1:0,", "7:order-1,1:1,", "7:order-2,1:0,"}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, dedup.Config{})
			broker().Declare(t, r.queue, nil)
			stop := r.start(consumer.Config{RetryDelays: quickly, Dedup: dedup.MiddlewareConfig{Key: producer.key}}, func(msg *message.Message) error {
				id, _ := dedup.IDFromContext(msg.Context())
				if r.tries.Add(id.Key) == 1 {
					return errBoom // so that its headers are copied too
				}
				r.ledger.Add(id.Key)
				return nil
			})
			out, err := exec.CommandContext(t.Context(), testenv.Tool(t, producer.program), "testdata/"+producer.script, broker().URL(), r.queue).CombinedOutput()
			require.NoError(t, err, "%s", out)
			r.finish(stop, len(producer.want), 3)
			for _, key := range producer.want {
				assert.Equal(t, 1, r.ledger.Count(key), key)
			}
		})
	}
}

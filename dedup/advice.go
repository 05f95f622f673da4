package dedup

import (
	"context"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"
)

// advice is a log line about something that only a change to the program cures.
type advice string

const (
	adviceKeyless advice = "dedup: a message has no ID, so it runs unguarded and its duplicates run too; " +
		"have its producer set one, or set MiddlewareConfig.Key"
	adviceTransaction advice = "dedup: a handler uses watermill-sql's transaction, so the Guard cannot skip its duplicates; " +
		"unless it calls the inbox's DoTx, wrap it in the inbox's HandlerTx, which records them in that transaction"
	advicePark advice = "dedup: a message failed permanently, and comes back every second unless a poison queue takes it; " +
		"add the Guard's Park middleware"
	adviceRelay advice = "dedup: a message that was poisoned on another topic was skipped as a duplicate; " +
		"if this handler reads a poison topic, or passes requeued messages on, leave the Guard off it, or they are lost"
	advicePool advice = "dedup: the store did not answer for a message of watermill-sql's; if the two share a pool, " +
		"each subscription holds a connection while its message is handled, so give the pool more than there are subscriptions"
	adviceManualAck advice = "dedup: NATS took a message back before it was handled; " +
		"it is lost unless the subscriber's SubscribeOptions include nats.ManualAck()"
)

// Each advice is logged once in adviceInterval for each scope.
const (
	adviceInterval = time.Minute
	maxAdvised     = 1024
)

type advised struct {
	scope  string
	advice advice
}

func newAdvicePaces() *lru.Cache[advised, *rate.Sometimes] {
	paces, _ := lru.New[advised, *rate.Sometimes](maxAdvised) // It fails only for a size below one.
	return paces
}

// advise logs text, unless it has lately done so for the scope of id.
func (l *Layer) advise(ctx context.Context, id ID, text advice, err error) {
	key := advised{id.Scope, text}
	l.advicePaces.ContainsOrAdd(key, &rate.Sometimes{Interval: adviceInterval})
	if pace, ok := l.advicePaces.Get(key); ok {
		pace.Do(func() {
			l.config.Logger.WarnContext(ctx, string(text), "namespace", id.Namespace, "scope", id.Scope, "key", id.Key, "error", err)
		})
	}
}

package dedup

import (
	"context"
	"fmt"

	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

// Limits, in bytes.
const (
	MaxKey  = 512 // of a key
	MaxName = 255 // of a namespace or a scope
)

// ID names a record. Different IDs never share one, whatever bytes they hold.
type ID struct {
	Namespace string // the service
	Scope     string // the handler, queue or job within it
	Key       string // the unit of work
}

// Validate returns [ErrNoKey] or [ErrTooLong] if id cannot name a record.
func (id ID) Validate() error {
	switch {
	case id.Key == "":
		return ErrNoKey
	case len(id.Key) > MaxKey:
		return fmt.Errorf("%w: the key has %d bytes and the limit is %d; use a shorter key, or a hash of it",
			ErrTooLong, len(id.Key), MaxKey)
	case len(id.Scope) > MaxName || len(id.Namespace) > MaxName:
		return fmt.Errorf("%w: a namespace or scope may have %d bytes; set a shorter one", ErrTooLong, MaxName)
	}
	return nil
}

type idKey struct{}

// ContextWithID returns a context for work that runs under id. It is for tests,
// and for packages that run work without a Guard.
func ContextWithID(ctx context.Context, id ID) context.Context {
	return context.WithValue(ctx, idKey{}, &id)
}

// IDFromContext returns the ID under which the calling handler runs. A lock
// does not change it.
func IDFromContext(ctx context.Context) (ID, bool) {
	id, ok := ctx.Value(idKey{}).(*ID)
	if !ok {
		return ID{}, false
	}
	return *id, true
}

// StableKey returns a UUID derived from the ID under which the calling handler
// runs, or "" outside one. It is the same on every attempt and in every
// release: pass it to a payment provider as the idempotency key.
func StableKey(ctx context.Context) string {
	id, ok := IDFromContext(ctx)
	if !ok {
		return ""
	}
	return stableid.UUID(id.Namespace, id.Scope, id.Key)
}

package dedup

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// Config sets up a [Guard]. Only Namespace is required.
type Config struct {
	// Namespace names the service. Replicas of a service share it; different
	// services must not.
	Namespace string
	// Lease is how long a claim outlives a dead owner. A live owner renews it,
	// so it need not cover the handler's run. Default 30 s, at least 10 ms.
	Lease time.Duration
	// Retention is how long completed work is remembered. Default 24 h.
	Retention time.Duration
	// Wait is how long to wait for another owner, or for a message's store to
	// come back. Default 5 min; [NoWait] for none.
	Wait time.Duration
	// MaxRun caps renewal. After it the handler's context is cancelled with
	// [ErrRanTooLong] and the claim is left to expire. Default 15 min.
	MaxRun time.Duration
	// CacheSize is how many keys completed by this Guard are also kept in
	// memory, to answer duplicates with no store call. A cached key does not
	// see another process forget it. Default 0, no cache.
	CacheSize int
	// Observer is told of every outcome. Default none.
	Observer Observer
	// Logger gets store outages and broken guarantees. Default slog.Default().
	Logger *slog.Logger
}

// NoWait is a Wait that gives up at the first sight of another owner.
const NoWait time.Duration = -1

const (
	defaultLease     = 30 * time.Second
	defaultRetention = 24 * time.Hour

	minLease = 10 * time.Millisecond
	maxTTL   = 100 * 365 * 24 * time.Hour
)

func (c Config) withDefaults() Config {
	c.Lease = cmp.Or(c.Lease, defaultLease)
	c.Retention = cmp.Or(c.Retention, defaultRetention)
	c.Wait = cmp.Or(c.Wait, 5*time.Minute)
	c.MaxRun = cmp.Or(c.MaxRun, 15*time.Minute)
	c.Logger = usercode.Logger(c.Logger)
	return c
}

func (c Config) validate() error {
	switch {
	case c.Namespace == "":
		return errors.New("dedup: Config.Namespace is required; set it to the service's name")
	case len(c.Namespace) > MaxName:
		return fmt.Errorf("%w: Config.Namespace may have %d bytes", ErrTooLong, MaxName)
	case c.MaxRun < 0:
		return fmt.Errorf("dedup: Config.MaxRun is %v; it must be positive", c.MaxRun)
	case c.CacheSize < 0:
		return fmt.Errorf("dedup: Config.CacheSize is %d; it must not be negative", c.CacheSize)
	}
	return validateTTLs(c.Lease, c.Retention)
}

func validateTTLs(lease, retention time.Duration) error {
	switch {
	case lease < minLease || lease > maxTTL:
		return fmt.Errorf("dedup: Lease is %v; it must be between %v and 100 years", lease, minLease)
	case retention < time.Millisecond || retention > maxTTL:
		return fmt.Errorf("dedup: Retention is %v; it must be between 1ms and 100 years", retention)
	}
	return nil
}

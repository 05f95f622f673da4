// Package clock waits in a way that can be stopped.
package clock

import (
	"context"
	"time"
)

// Sleep waits for d or until ctx ends, and reports whether ctx has outlasted d.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

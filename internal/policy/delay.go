package policy

import (
	"fmt"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
)

// DelayedUntil returns when a message is due by Watermill's delay metadata, or the
// zero time if it has none. Header returns one of the message's headers.
func DelayedUntil(header func(name string) string, now func() time.Time) (time.Time, error) {
	until, period := strings.TrimSpace(header(delay.DelayedUntilKey)), strings.TrimSpace(header(delay.DelayedForKey))
	if until == "" && period == "" {
		return time.Time{}, nil
	}
	length, lengthErr := time.ParseDuration(strings.ToLower(period))
	if until == "" {
		if lengthErr != nil {
			return time.Time{}, fmt.Errorf("its %s header is %.40q, which is not a duration such as 1h30m", delay.DelayedForKey, period)
		}
		return now().Add(length), nil
	}
	due, err := time.Parse(time.RFC3339, strings.ToUpper(until))
	if err != nil {
		return time.Time{}, fmt.Errorf("its %s header is %.40q, which is not a time such as 2027-01-02T15:04:05Z", delay.DelayedUntilKey, until)
	}
	// Watermill cuts off the fraction of a second, which would make the message early.
	if lengthErr == nil && length > 0 && due.Nanosecond() == 0 {
		due = due.Add(time.Second)
	}
	return due, nil
}

package examples

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCQRS(t *testing.T) {
	t.Parallel()
	broker().DeleteAtEnd(t, "hotel.commands")
	broker().DeleteAtEnd(t, "hotel.events")
	assert.Equal(t, "booked room 12 for B-1\ncancelled B-1\n", output(t, "go", "run", "./examples/cqrs", "-amqp", broker().URL()))
}

package policy_test

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
)

// Two releases sort messages side by side, so these values must never change.
func TestPartitionOfIsGolden(t *testing.T) {
	assert.Equal(t, 0xCBF43926%16, policy.PartitionOf("123456789", 16))
	assert.Equal(t, 0xCBF43926%7, policy.PartitionOf("123456789", 7))
	assert.Equal(t, 0xE8B7BE43%64, policy.PartitionOf("a", 64))
}

// Replicas take their rounds in any order, from any start, and come to even shares.
func TestSharesSettle(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		partitions, replicas := 1+random.IntN(64), 1+random.IntN(20)
		held, wanting, free := make([]int, replicas), make([]bool, replicas), partitions
		for i := range held {
			held[i] = random.IntN(free + 1)
			free -= held[i]
		}
		round := func() {
			for _, i := range random.Perm(replicas) {
				wanting[i] = false
				share := policy.Share{Partitions: partitions, Replicas: replicas, OthersWant: slices.Contains(wanting, true)}
				target := min(share.Most(), held[i]+free)
				free += held[i] - target
				held[i] = target
				wanting[i] = target < share.Least()
			}
		}
		for range 6 {
			round()
		}
		settled := slices.Clone(held)
		round()
		require.Equal(t, settled, held)
		require.Zero(t, free, held)
		require.LessOrEqual(t, slices.Max(held)-slices.Min(held), 1, held)
	}
}

func TestDelayedUntil(t *testing.T) {
	noon := time.Date(2027, 1, 2, 12, 0, 0, 0, time.UTC)
	for name, test := range map[string]struct {
		until, period string
		due           time.Time
		problem       string
	}{
		"none":                        {},
		"as Watermill writes it":      {until: "2027-01-02T12:00:00Z", period: "1h0m0s", due: noon.Add(time.Second)},
		"a delay of zero":             {until: "2027-01-02T12:00:00Z", period: "0s", due: noon},
		"a time alone":                {until: "2027-01-02T12:00:00Z", due: noon},
		"a fraction and a zone":       {until: "2027-01-02T13:00:00.5+01:00", period: "1h", due: noon.Add(500 * time.Millisecond)},
		"lower case, with a line end": {until: "2027-01-02t12:00:00z\r\n", due: noon},
		"a duration alone":            {period: "90S", due: now.Add(90 * time.Second)},
		"no zone":                     {until: "2027-01-02 12:00", problem: "not a time"},
		"no unit":                     {period: "5000", problem: "not a duration"},
	} {
		headers := map[string]string{"_watermill_delayed_until": test.until, "_watermill_delayed_for": test.period}
		due, err := policy.DelayedUntil(func(name string) string { return headers[name] }, func() time.Time { return now })
		if test.problem != "" {
			require.ErrorContains(t, err, test.problem, name)
			continue
		}
		require.NoError(t, err, name)
		assert.True(t, test.due.Equal(due), "%s: %v", name, due)
	}
}

package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDemoFailsIfOursLosesOrDoubles(t *testing.T) {
	require.ErrorContains(t, show(2, map[string]tally{ours: {map[string]int{charged: 1}, map[string]int{"a": 1}}}), "lost 1 orders and doubled 0")
	require.ErrorContains(t, show(1, map[string]tally{ours: {map[string]int{charged: 2}, map[string]int{"a": 2}}}), "lost 0 orders and doubled 1")
}

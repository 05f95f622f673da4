// Package faults holds the tests that kill processes and break servers. The
// build tag soak makes them run at full length; docs/guarantees.md lists them.
package faults

// Package dedup makes at-least-once delivery safe. A [Guard] claims a key
// before work runs, records completion so that repeats are skipped, and
// releases the claim on failure so that a retry can run.
//
// Add [Guard.Middleware] to a Watermill router, or wrap a plain function in
// [Guard.Do]. Records live in a [Store]: memstore, redisstore or sqlstore.
//
// Nothing is lost, and one owner runs at a time while leases hold. A crash
// between an effect and its completion, or a store that forgets, runs the work
// again. Package inbox closes that gap for SQL writes; for calls to other
// services, pass on [StableKey].
package dedup

// Package redistest holds the tests of redisstore on each way of running Redis.
package redistest

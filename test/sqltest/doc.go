// Package sqltest holds the tests of sqlstore and inbox, which share their
// database servers.
package sqltest

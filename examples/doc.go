// Package examples holds the tests that run each example as its user would.
package examples

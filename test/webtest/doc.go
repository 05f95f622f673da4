// Package webtest runs the HTTP middleware in real frameworks, and against real clients.
package webtest

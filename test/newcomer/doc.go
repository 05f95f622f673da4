// Package newcomer holds the tests of what a new user meets first: the docs, and
// installing the module from outside its checkout.
package newcomer

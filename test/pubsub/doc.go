// Package pubsub runs Watermill's own suite on the publisher and the subscriber.
package pubsub

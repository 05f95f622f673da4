// Package transition states the rules of [dedup.Verb] as one pure function, for
// stores that decide in Go.
package transition

import "github.com/watermilldedup/watermill-dedup/dedup"

// Apply returns the reply to op, given the live record that it finds, and the
// record to leave in its place if the reply says that op applied.
func Apply(found dedup.Record, op dedup.Op) (reply dedup.Reply, next dedup.Record) {
	absent := found.State == dedup.Absent
	own := !absent && found.Owner == op.Owner
	held := own && found.State == dedup.Claimed

	switch op.Verb {
	case dedup.Claim:
		reply.Applied = absent || held
		if !reply.Applied {
			reply.Record = found
		}
		next = dedup.Record{State: dedup.Claimed, Owner: op.Owner, Data: op.Data, TTL: op.TTL}
	case dedup.Renew:
		reply.Applied, next = held, found
		next.TTL = op.TTL
	case dedup.Complete:
		bare := len(op.Data) == 0
		reply.Applied = absent || own || bare && found.State == dedup.Done && len(found.Data) == 0
		next = dedup.Record{State: dedup.Done, TTL: op.TTL}
		if !bare {
			next.Owner, next.Data = op.Owner, op.Data
		}
	case dedup.Release:
		reply.Applied = held
	case dedup.Read:
		reply.Record = found
	case dedup.Forget:
		reply.Applied = found.State == dedup.Done
	}
	return reply, next
}
